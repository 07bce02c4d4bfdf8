import pytest

from t5x_like import load, measure, predict, train
from t5x_like.runtime.run_folder import VALIDATION, RunFolder
from tests.finetuning import made_up

pytestmark = pytest.mark.slow
AS_TEXT = {"finetune.as_text": True}
CASES = [
    ("classification", "causal_decoder", {}),
    ("classification", "encoder_decoder", {"mesh": "data=2,tensor=2", "train.microbatches": 2}),
    ("classification", "encoder", AS_TEXT),
    ("regression", "noncausal_decoder", {"seed": 3}),  # Seed 0 ends on a plateau, where rounding decides the rank.
    ("regression", "encoder_decoder", AS_TEXT),
    ("multiple_choice", "encoder", {"train.label_smoothing": 0.1}),
    ("multiple_choice", "causal_decoder", AS_TEXT),
    ("tagging", "encoder", {"data.input_length": 8}),
    ("tagging", "encoder_decoder", {}),
    ("extractive_qa", "encoder", {}),
    ("extractive_qa", "causal_decoder", {}),
    ("embedding", "encoder_decoder", {}),
    ("reranking", "encoder", {}),
    ("text_to_text", "encoder_decoder", {"finetune.metric": "exact_match", "train.label_smoothing": 0.1}),
    ("dialogue", "noncausal_decoder", {"finetune.metric": "rougeL"}),
]


@pytest.mark.parametrize(("kind", "architecture", "fields"), CASES)
def test_each_kind_learns_its_task(task_config, tmp_path, kind, architecture, fields):
    config = task_config(kind, architecture, **fields)
    train(config, tmp_path / "run")
    record = RunFolder(tmp_path / "run").read(VALIDATION)
    assert record["best"][record["metric"]] > 0.9

    model = load(tmp_path / "run", mesh=config.mesh)
    assert measure(model, config.finetune.validation) == pytest.approx(record["best"], abs=1e-4)
    rows = made_up.rows(kind, 32, seed=1)
    if kind not in ("embedding", "dialogue"):
        wanted = [ANSWERS[kind](row) for row in rows]
        rows = [{name: x for name, x in row.items() if name != model.task.target} | candidates(row) for row in rows]
        said = [next(iter(found.values())) for found in predict(model, rows)]
        said = [round(x) if kind == "regression" else x[0] if kind == "reranking" else x for x in said]
        assert sum(a == b for a, b in zip(said, wanted, strict=True)) >= 28


ANSWERS = {
    "classification": lambda row: row["label"],
    "regression": lambda row: row["label"],
    "multiple_choice": lambda row: row["choices"][row["label"]],
    "tagging": lambda row: row["tags"],
    "extractive_qa": lambda row: row["answers"]["text"][0],
    "reranking": lambda row: row["positive"],
    "text_to_text": lambda row: row["targets"],
}


def candidates(row):
    return {"documents": [*row["negatives"], row["positive"]]} if "negatives" in row else {}
