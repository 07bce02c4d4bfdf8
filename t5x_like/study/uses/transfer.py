"""Transfer to new tasks: a short finetuning on generated reading tasks, scored on others that were held out of it."""

import json
from pathlib import Path
from typing import Any

from t5x_like.errors import UserError
from t5x_like.storage.paths import require_local
from t5x_like.storage.records import write_atomically
from t5x_like.study.stages import Downstream
from t5x_like.study.uses import stories
from t5x_like.study.uses.record import HELD_OUT_TASK, TRANSFER

_MOST_ROWS = 1_000_000
_STEPS = 300
_RATES = (0.003, 0.01, 0.03)
# A story takes about 45 tokens of a vocabulary of 1,024, so a sequence of 128 packs two or three.
_SETTINGS = {"data.input_length": 112, "data.target_length": 16, "model.dropout": 0.0, "heldout.every": 0}


def transfer_stage(folder: str | Path, *, train_rows: int = 6000, test_rows: int = 1000, **fields: Any) -> Downstream:
    """Writes the reading tasks of the use `transfer`, and returns the stage that finetunes on them.

    Every model ranks the same answers as text. The files are the same on every machine.

    Args:
        folder: Where to write train.jsonl, tuning.jsonl and held_out.jsonl.
        train_rows: Stories of the held-in tasks to learn from.
        test_rows: Stories of the held-out tasks to be scored on. Half as many held-in ones pick the learning rate.
        **fields: Those of `Downstream`, in the place of this stage's own. `overrides` are added to its own.

    Example:
        stage = t5x_like.transfer_stage("reading", test_rows=400, overrides={"train.steps": 200})
    """
    for name, count, tasks in (("train_rows", train_rows, stories.HELD_IN), ("test_rows", test_rows, stories.HELD_OUT)):
        if not isinstance(count, int) or not len(tasks) <= count <= _MOST_ROWS:
            raise UserError(f"`{name}=` is {count!r}. Give a whole number from {len(tasks)} to {_MOST_ROWS:,}.")
    require_local(folder, f"A task's files must be on a disk, and {folder} is not. Give a local folder.")
    files = {name: Path(folder).expanduser() / f"{name}.jsonl" for name in ("train", "tuning", "held_out")}
    task = {"kind": "classification", "as_text": True, "labels": stories.ANSWERS}
    own: dict[str, Any] = {
        "name": TRANSFER,
        "description": "Finetuning on generated reading tasks, scored on others that were held out.",
        "task": task | {"train": str(files["train"]), "validation": str(files["held_out"])},
        "metrics": ("accuracy",),
    }
    overrides = {**_SETTINGS, **fields.get("overrides", {})}
    if "share" not in fields and "finetune.epochs" not in overrides:
        overrides.setdefault("train.steps", _STEPS)
    is_given = "train.learning_rate" in overrides or fields.get("rate_from")
    if (rates := fields.get("learning_rates", () if is_given else _RATES)) or fields.get("rate_from"):
        own |= {"learning_rates": rates, "tuning": str(files["tuning"])}
    own |= {**fields, "overrides": overrides}
    stage = Downstream(**own)

    _write(files["train"], "task", list(stories.stories(stories.HELD_IN, train_rows, seed=0)))
    _write(files["tuning"], "task", list(stories.stories(stories.HELD_IN, test_rows // 2, seed=1)))
    _write(files["held_out"], HELD_OUT_TASK, list(stories.stories(stories.HELD_OUT, test_rows, seed=2)))
    return stage


def _write(file: Path, column: str, rows: list[tuple[str, str, str]]) -> None:
    """A file that is right already is left alone, since a changed one is tokenized again."""
    data = "".join(json.dumps(dict(zip((column, "text", "label"), row, strict=True))) + "\n" for row in rows).encode()
    if not file.is_file() or file.read_bytes() != data:
        write_atomically(file, data)
