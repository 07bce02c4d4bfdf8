"""Real sweeps. All but the slow ones train a single shape of model, so that they share one compilation."""

import dataclasses
import json
import re
import shutil

import pytest

from t5x_like import Adapt, Finetune, Grid, report, sweep, train
from t5x_like.cli.main import main
from t5x_like.config.loading import load_config
from t5x_like.data.store import Store
from t5x_like.data.store.writer import write_store
from t5x_like.errors import UserError
from t5x_like.runtime.mesh import make_mesh
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.analysis.runs import RunState, collect
from t5x_like.study.report.sections import suites
from t5x_like.study.sweep import lr_search
from t5x_like.study.sweep.agenda import NO_DATA
from t5x_like.study.sweep.folder import SweepFolder
from t5x_like.study.sweep.recipes import recipes_of
from t5x_like.training.evaluators import HeldoutEvaluator
from tests.study.made_up_sweeps import both_pages, read_csv

STAGES = [Adapt("more", share=0.5), Adapt("yet_more", after="more", share=0.5), Finetune("tune")]
GRID = Grid({}, seeds=[0], stages=STAGES, suites=["t0"])
TUNINGS = {"tune": "pretrain", "more_tune": "more"}


@pytest.fixture(scope="module")
def quick(quick):
    return quick | {"train.loggers": ()}


@pytest.fixture(scope="module")
def first(quick, tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "first"
    return path, sweep(GRID, path, quick)


@pytest.fixture
def moved(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "moved")


def losses(path):
    return [row["loss"] for row in RunFolder(path).metrics()]


def states(path):
    return {(run.entry.stage, run.entry.cell, run.entry.seed): run.state for run in collect([path]).runs}


@pytest.mark.slow
def test_a_file_of_ones_own_is_scored_without_task_data_and_again_when_its_template_changes(quick, tmp_path):
    (tmp_path / "quiz.csv").write_text("question,answer\nIs it a list?,yes\nIs it a set?,no\n")
    grid = Grid({}, seeds=[0], suites=[str(tmp_path / "quiz.csv")])
    for opening in ("", "Tell me: "):
        template = {"jinja": opening + "{{ question }} ||| {{ answer }}", "answer_choices": "no ||| yes"}
        (tmp_path / "quiz.yaml").write_text(json.dumps({"templates": {"ask": template}}))
        assert sweep(grid, tmp_path / "study", quick).skipped == {}
    results = tmp_path.glob("study/*/seed-0/evaluation/quiz*.json")
    assert len({json.loads(result.read_text())["metrics"]["logprob"] for result in results}) == 2


def test_a_sweep_says_before_it_trains_which_stages_lack_task_data(quick, tmp_path, caplog):
    sweep(GRID, tmp_path / "study", quick, setup_only=True)
    assert re.search(r"need task data, and are skipped: tune, evaluate\. .*`data=`", caplog.text)


def test_stages_that_need_task_data_are_skipped_and_recorded(first):
    path, outcome = first
    assert outcome == (3, 0, {}, {"tune": NO_DATA, "evaluate": NO_DATA})
    folder = SweepFolder.open(path)
    assert [stage.skipped for stage in folder.stages] == ["", "", "", NO_DATA]
    assert folder.suites_skipped == NO_DATA
    assert list(states(path).values()) == [RunState.FINISHED] * 3


def test_adaptations_that_change_nothing_add_up_to_one_long_run(first, quick, tmp_path):
    train(load_config("tiny", quick | {"train.steps": 12}), tmp_path / "whole")
    parts = [losses(first[0] / "base" / stage / "seed-0") for stage in ("", "more", "yet_more")]
    assert [loss for part in parts for loss in part] == losses(tmp_path / "whole")


def test_the_same_sweep_again_trains_only_what_is_missing(moved, quick):
    before = losses(last := moved / "base/yet_more/seed-0")
    shutil.rmtree(last)
    assert sweep(GRID, moved, quick)[:3] == (1, 2, {})
    assert losses(last) == before


def test_a_seed_added_later_joins_those_before_it(moved, quick):
    assert sweep(dataclasses.replace(GRID, seeds=[7]), moved, quick, stages=["pretrain"])[:3] == (1, 0, {})
    assert set(states(moved)) == {("pretrain", "base", 7), *((x, "base", 0) for x in ("pretrain", "more", "yet_more"))}
    assert [stage.name for stage in SweepFolder.open(moved).stages if stage.skipped] == ["tune"]
    assert losses(moved / "base/seed-7") != losses(moved / "base/seed-0")


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, {"train.z_loss": 0.5}, "train.z_loss was 0.0001 and is now 0.5"),
        ({}, {"train.steps": 8}, "init_step was 6 and is now 8"),
        ({"seeds": [1]}, {"train.steps": 8}, "has another budget"),
        ({"learning_rates": [0.1, 0.2]}, {}, "was fixed, and would now be picked"),
    ],
)
def test_a_grid_that_disagrees_with_the_folder_changes_nothing(moved, quick, changes, overrides, message):
    before = (moved / "sweep.json").read_text()
    with pytest.raises(UserError, match=message):
        sweep(dataclasses.replace(GRID, **changes), moved, quick | overrides)
    assert (moved / "sweep.json").read_text() == before


def test_a_folder_that_is_a_run_is_refused(moved, quick):
    with pytest.raises(UserError, match="is a run or a store"):
        sweep(GRID, moved / "base/seed-0", quick)


def test_a_batch_that_no_cell_can_divide_stops_the_sweep_at_once(quick, tmp_path):
    with pytest.raises(UserError, match="must be a multiple of 3"):
        sweep(GRID, tmp_path / "out", quick | {"train.microbatches": 3})
    assert not (tmp_path / "out").exists()


def test_too_little_held_out_text_to_compare_on_stops_the_sweep_at_once(quick, text_store, english, tmp_path):
    tokenizer = Store.open(text_store).tokenizer
    ids = tokenizer.encode_batch([*english[:5], "One short line of text."])
    splits = {"train": {"targets": ids[:-1]}, "validation": {"targets": ids[-1:]}}
    store = write_store(tmp_path / "store", tokenizer, {"english": splits})
    with pytest.raises(UserError, match="Prepare more validation text"):
        sweep(GRID, tmp_path / "out", quick | {"data.path": str(store.path)})
    assert not (tmp_path / "out").exists()


def test_a_failed_cell_takes_its_later_stages_with_it_and_no_others(quick, tmp_path):
    grid = Grid({"train.learning_rate": [1e30, 0.03]}, seeds=[0], stages=STAGES[:1])
    outcome = sweep(grid, tmp_path, quick)
    diverged, orphan = outcome.failed.values()
    assert "non-finite" in diverged
    assert "starts from the stage pretrain" in orphan
    assert outcome.trained == 2
    assert {cell for (_, cell, _), state in states(tmp_path).items() if state is RunState.FAILED} == {
        "learning_rate=1e+30"
    }


def test_an_interruption_stops_the_sweep_even_if_its_save_fails(quick, tmp_path, monkeypatch):
    def interrupted(job, path):
        try:
            raise KeyboardInterrupt
        finally:
            raise OSError("No space left on device")

    monkeypatch.setattr("t5x_like.study.sweep.work_items.train", interrupted)
    with pytest.raises(KeyboardInterrupt, match="seed-0 could not be saved: No space"):
        sweep(Grid({}), tmp_path, quick)


def test_a_cell_takes_the_rate_that_does_best_into_its_seeds_and_stages(quick, tmp_path):
    grid = Grid({}, seeds=[0, 1], learning_rates=[1e30, 0.03, 1e-6], stages=STAGES[:1])
    assert sweep(grid, tmp_path, quick)[:3] == (4, 0, {})
    folder = SweepFolder.open(tmp_path)
    trials = folder.trials_of("base")
    assert trials.scores[1] < trials.scores[0]
    assert (trials.picked, trials.scores[2]) == (0.03, None)
    assert {folder.run(entry).read("run")["config"]["train"]["learning_rate"] for entry in folder.entries} == {0.03}
    assert len(losses(tmp_path / "base/rates/1e-06/seed-0")) == len(losses(tmp_path / "base/seed-0")) == 6
    assert sweep(grid, tmp_path, quick)[:3] == (0, 4, {})


def test_rates_are_picked_on_text_that_cells_are_not_compared_on(quick):
    job = recipes_of(Grid({}), quick)[0].job
    spare, compared = lr_search.spare_probe(job).pairs, HeldoutEvaluator(job, make_mesh("data=1")).probe.pairs
    assert len(spare) == len(compared) == 8
    assert not set(spare) & set(compared)


def test_finetuning_on_a_set_that_is_scored_is_refused_before_any_training(quick, task_data, tmp_path):
    grid = Grid({}, stages=[Finetune("tune", sets=["quiz"])], suites=["quiz"])
    with pytest.raises(UserError, match="quiz is held out"):
        sweep(grid, tmp_path / "out", quick, data=task_data)
    assert not (tmp_path / "out/base").exists()


def test_set_up_needs_no_devices_and_is_repeated_only_when_the_task_data_changes(
    quick, task_data, tmp_path, monkeypatch
):
    grid = Grid({}, stages=[Finetune("tune", sets=["moods"])], suites=["quiz"])

    def set_up(data):
        sweep(grid, tmp_path / "out", quick | {"mesh": "data=64"}, data=data, setup_only=True)
        return SweepFolder.open(tmp_path / "out").overlap()["sets"]["quiz"]["examples"]

    assert set_up(task_data) == 8
    copy = shutil.copytree(task_data, tmp_path / "copy", copy_function=shutil.copy)
    with monkeypatch.context() as patch:
        for name in ("prepare_multitask", "load_suite", "overlap"):
            patch.delattr(f"t5x_like.study.sweep.task_data.{name}")
        assert set_up(copy) == 8
    (file := copy / "quiz/validation.jsonl").write_text(file.read_text().partition("\n")[2])
    assert set_up(copy) == 7
    assert not (tmp_path / "out/base").exists()


def test_the_overlap_check_can_be_put_off_and_the_report_says_so(quick, task_data, tmp_path, monkeypatch):
    def set_up(limit=None, **options):
        sweep(Grid({}, suites=["quiz"], limit=limit), out, quick, data=task_data, setup_only=True, **options)
        return suites.overlap(collect([out])).blocks[0].text

    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.delattr("t5x_like.study.sweep.task_data.overlap")
        assert set_up(overlap_check=False).endswith("The sweep was told not to check.")
    assert set_up().startswith("2 of 8")
    assert set_up(overlap_check=False).startswith("2 of 8")
    assert set_up(limit=4, overlap_check=False).startswith("Not checked")  # What was found is of other examples.


@pytest.mark.slow
def test_a_folder_from_before_workers_is_taken_up_with_nothing_done_again(quick, task_data, tmp_path, monkeypatch):
    grid, out = Grid({}, seeds=[0], suites=["quiz"]), tmp_path / "out"
    sweep(grid, out, quick, data=task_data)
    listed, found = (json.loads((out / name).read_text()) for name in ("sweep.json", "overlap.json"))
    del listed["lengths"], listed["learning_rates"], found["skipped"], found["checked"]["stamp"]
    (out / "sweep.json").write_text(json.dumps(listed))
    (out / "overlap.json").write_text(json.dumps(found))
    (out / "base/seed-0/evaluation/.swept.json").unlink()
    for name in ("study.task_data.overlap", "study.units.train", "evaluation.measuring.measure"):
        monkeypatch.delattr(f"t5x_like.{name}")
    assert sweep(grid, out, quick, data=task_data)[:3] == (0, 1, {})


@pytest.mark.slow
def test_task_data_given_later_completes_the_stages_and_the_report(moved, quick, task_data):
    recipe = {"data.input_length": 24, "data.target_length": 8, "train.learning_rate": 0.1}
    tunings = [Finetune(x, after=after, sets=["moods"], share=3, overrides=recipe) for x, after in TUNINGS.items()]
    comparison = {"first": "tune/base", "second": "pretrain/base", "metric": "quiz/bits_per_byte"}
    finding = {"name": "1", "claim": "Finetuning helps.", "comparisons": [comparison]}
    stages = [*(dataclasses.replace(stage, evaluate=False) for stage in STAGES[:2]), *tunings]
    grid = Grid({}, seeds=[0, 1, 2], stages=stages, suites=["quiz"], findings=[finding])
    assert sweep(grid, moved, quick, data=task_data) == (12, 3, {}, {})
    assert len(list(moved.glob("mixtures/*"))) == 1
    record = RunFolder(moved / "base/more_tune/seed-2").read("run")
    assert (record["config"]["init_from"], record["carried"]["steps"]) == (str(moved / "base/more/seed-2"), 0)
    assert SweepFolder.open(moved).overlap()["sets"]["quiz"]["rows"] == [0, 1]

    # With the task data and then without, nothing is done again and nothing is forgotten.
    written = {file: file.stat().st_mtime_ns for file in moved.rglob("*.json") if file.name != "sweep.json"}
    assert sweep(grid, moved, quick, data=task_data)[:3] == (0, 15, {})
    assert sweep(grid, moved, quick)[:3] == (0, 9, {})
    assert written == {file: file.stat().st_mtime_ns for file in written}

    report([moved])
    rows = read_csv(moved / "results.csv")
    assert [row["status"] for row in rows] == ["finished"] * 15
    assert {row["stage"] for row in rows if row["quiz_acc"]} == {"pretrain", *TUNINGS}
    assert [row["verdict"] for row in read_csv(moved / "verdicts.csv")] == ["reproduced"]
    for page in both_pages(moved):
        assert "2 of 8 evaluation examples" in page.text
        assert "Too short to check: 6 examples" in page.text
        assert "did not run" not in page.text


@pytest.mark.slow
def test_the_command_exits_with_1_when_a_cell_fails_and_the_report_says_why(quick, tmp_path, capsys):
    grid = "Grid({'architecture': ['causal_decoder', 'encoder']}, stages=[Finetune('tune')])"
    (file := tmp_path / "two.py").write_text(f"from t5x_like import Finetune, Grid\ndef get_grid(): return {grid}")
    overrides = [f"--config.{field}={value}" for field, value in quick.items() if field != "train.loggers"]
    assert main(["sweep", str(file), f"--out={tmp_path}", "--seeds=0", *overrides]) == 1
    assert "1 runs trained, 0 were finished, 1 failed." in capsys.readouterr().out
    assert main(["report", str(tmp_path)]) == 0
    for page in both_pages(tmp_path):
        assert "An encoder sees every token at once" in page.text
        assert NO_DATA in page.text


@pytest.mark.parametrize(
    ("change", "message"),
    [({"train.learning_rate": 0.001}, "learning_rate was 0.03"), ({"train.steps": 9}, "budget was")],
)
def test_a_cell_that_the_grid_dropped_may_differ_in_the_axes_alone(quick, moved, change, message):
    with pytest.raises(UserError, match=f"outside the axes: .*{message}"):
        sweep(Grid({"train.z_loss": [0.0]}, seeds=[0]), moved, quick | change)


def test_a_dry_run_gives_the_folders_refusal_and_writes_nothing(moved, quick, tmp_path, capsys):
    before = {file: file.stat().st_mtime_ns for file in moved.rglob("*")}
    assert sweep(GRID, moved, quick, dry_run=True)["runs"] == 3
    with pytest.raises(UserError, match=r"train\.learning_rate was 0\.03 and is now 0\.5"):
        sweep(GRID, moved, quick | {"train.learning_rate": 0.5}, dry_run=True)
    assert sweep(GRID, tmp_path / "new", quick, dry_run=True)["runs"] == 3 and not (tmp_path / "new").exists()
    (tmp_path / "grid.py").write_text("import t5x_like\nget_grid = lambda: t5x_like.Grid({})")
    command = ["sweep", str(tmp_path / "grid.py"), "--dry-run", f"--config.data.path={quick['data.path']}"]
    assert main([*command, "--out", str(moved)]) == main([*command, "--out", quick["data.path"]]) == 2
    assert "is a run or a store" in capsys.readouterr().err
    assert before == {file: file.stat().st_mtime_ns for file in moved.rglob("*")}


def test_a_finished_runs_damaged_scores_are_made_again(moved, quick):
    files = [moved / "base/seed-0" / name for name in ("evaluation/continuation.json", "example.json")]
    sound = [file.read_text() for file in files]
    files[0].write_text("")
    files[1].write_text('{"format_version": 1}')
    assert sweep(GRID, moved, quick)[:3] == (1, 2, {})
    assert [file.read_text() for file in files] == sound


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: [Grid({}, config=load_config("tiny"))], "config is a Config"),
        (lambda: [{"model.width": [16]}], "The grid is a dict"),
        (lambda: [Adapt("more", overrides=["objective"])], "as dicts"),
        (lambda: [Grid({}, stages=[Adapt("more", overrides={"train.optimizer.name": "adamw"})])], "needs the same one"),
    ],
)
def test_a_newcomers_mistake_is_named_before_any_training(quick, mistake, message):
    with pytest.raises(UserError, match=message):
        sweep(*mistake(), overrides=quick, dry_run=True)


def test_a_cell_that_cannot_train_is_named_at_the_start(quick, tmp_path, caplog):
    sweep(Grid({"model.mixer": ["full", "windw"]}), tmp_path, quick, setup_only=True)
    assert "pretrain/mixer=windw cannot train" in caplog.text
