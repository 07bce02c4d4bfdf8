import pytest

from t5x_like.data.tokenizers import byte_tokenizer
from t5x_like.errors import UserError
from t5x_like.evaluation.results import Settings
from t5x_like.evaluation.tasks import TaskSources, load_suite
from t5x_like.finetuning.multitask import prepare_multitask
from t5x_like.study.sweep.task_data import _stamp
from tests.evaluation.made_up_sets import write_rows

BYTES = byte_tokenizer()


def write_babi(folder, rooms=("hall", "garden")):
    for split in ("train", "test"):
        rows = [
            {"task": f"qa{n}_name", "inputs": f"In {split} {n}, Jo is in the {room}. Where is Jo?", "targets": room}
            for n in range(1, 21)
            for room in rooms
        ]
        write_rows(folder / "babi" / f"{split}.jsonl", rows)
    return folder


def test_the_mixture_and_the_suite_share_no_task(tmp_path):
    store = prepare_multitask(write_babi(tmp_path), BYTES, tmp_path / "store", sets=["babi"], held_out=["babi"])
    assert [source.name for source in store.sources] == [f"babi:qa{n}" for n in (1, 4, 6, 7, 8, 9, 15)]
    inputs = store.sources[-1].splits["train"]["inputs"]
    assert BYTES.decode(inputs.tokens).count("In train 15,") == len(inputs) == 2

    tasks, _ = load_suite("babi", TaskSources(tmp_path), Settings(shots=1))
    assert list(tasks) == ["qa11", "qa12", "qa13"]
    example = tasks["qa12"].prompts["fixed"][0]
    assert example[:3] == ("In test 12, Jo is in the hall. Where is Jo?", ("garden", "hall"), (1,))
    assert example.shots[0].startswith("In train 12,")


@pytest.mark.parametrize(("sets", "held_out"), [("babi,babi:qa12", {}), ("babi", {"held_out": "babi:qa4"})])
def test_a_scored_task_is_refused_in_the_mixture(tmp_path, sets, held_out):
    with pytest.raises(UserError, match=r"babi:qa\d+ is held out"):
        prepare_multitask(write_babi(tmp_path), BYTES, tmp_path / "store", sets=sets, **held_out)
    assert prepare_multitask(tmp_path, BYTES, tmp_path / "store", sets=sets, allow_held_out=True, **held_out).tokens


def test_a_sweep_notices_a_change_to_one_tasks_file(tmp_path):
    before = _stamp(write_babi(tmp_path), ["babi:qa2"], None)
    assert _stamp(write_babi(tmp_path, ("hall", "attic")), ["babi:qa2"], None) != before


def test_a_users_own_set_of_that_name_stays_an_ordinary_one(tmp_path):
    write_rows(tmp_path / "babi" / "train.jsonl", [{"inputs": "Where is Jo?", "targets": "hall"}])
    store = prepare_multitask(tmp_path, BYTES, tmp_path / "store", sets=["babi"])
    assert [source.name for source in store.sources] == ["babi"]


def test_each_set_has_its_own_limit_and_a_task_is_validated_on_its_test_rows(tmp_path):
    write_rows(tmp_path / "mine" / "train.jsonl", [{"inputs": f"Is {n} odd?", "targets": "no"} for n in range(9)])
    rooms, sets = ("hall", "garden", "attic"), ["babi:qa1", "babi:qa4", "mine"]
    limit = {"babi:qa1": 1, "babi:*": None, "*": 5}
    store = prepare_multitask(write_babi(tmp_path, rooms), BYTES, tmp_path / "store", sets=sets, limit=limit)
    assert [len(source.splits["train"]["inputs"]) for source in store.sources] == [1, 3, 5]
    assert BYTES.decode(store.sources[1].splits["validation"]["inputs"].tokens).count("In test 4,") == 3
    with pytest.raises(UserError, match="Did you mean 'mine'"):
        prepare_multitask(tmp_path, BYTES, tmp_path / "other", sets=sets, limit={"mien": 5})
