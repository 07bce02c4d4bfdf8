"""Accelerator images often lack seqio and TensorFlow. Only seqio Tasks and `--data tfds` may need them."""

import json
import os
import subprocess
import sys

import pytest

from tests.evaluation.made_up_sets import ROWS, write_rows, write_sets

_LEAN = """
import sys
sys.modules.update(dict.fromkeys("seqio tensorflow tensorflow_datasets tensorflow_text tensorboard t5".split()))
from t5x_like.cli.main import main
sys.exit(main())
"""
_TEMPLATE = """
templates:
  only: {name: only, jinja: "{{ premise }} So ||| {{ answer_choices[label] }}", answer_choices: "yes ||| no"}
"""


def lean(*words):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", _LEAN, *map(str, words)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)


@pytest.mark.parametrize("words", ["prepare --task=any", "train --config=tiny --config.data.task=any"])
def test_a_task_says_what_is_missing(tmp_path, words):
    done = lean(*words.split(), f"--out={tmp_path}")
    assert done.returncode == 2
    assert "pip install seqio" in done.stderr


@pytest.mark.slow
def test_the_whole_study_runs_from_plain_files(english, tmp_path):
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": text} for text in english])
    data = write_sets(tmp_path / "tasks", super_glue_rte=[ROWS["super_glue_rte"]] * 2)
    write_rows(data / "paws/train.jsonl", [{"premise": f"Boat {n}.", "label": n % 2} for n in range(20)])
    for name in ("super_glue_rte", "paws"):
        (data / name / "templates.yaml").write_text(_TEMPLATE)
    settings = {"data.path": tmp_path / "store", "data.length": 32, "train.steps": 4, "train.batch_size": 8}
    settings |= {"model.layers": 1, "model.width": 16, "model.mlp_size": 16, "heldout.batches": 1}
    settings |= {"heldout.examples": 4, "heldout.prefix_bytes": 24, "heldout.continuation_bytes": 8}
    overrides = [f"--config.{field}={value}" for field, value in settings.items()]
    for words in (
        ["prepare", corpus, "--vocab-size=512", "--out", tmp_path / "store"],
        ["sweep", "wang2022:demo", "--seeds=0", "--data", data, "--out", tmp_path / "study", *overrides],
        ["report", tmp_path / "study"],
    ):
        done = lean(*words)
        assert done.returncode == 0, done.stderr
    scored = json.loads((tmp_path / "study/causal_decoder-lm/mtf/seed-0/evaluation/t0.limit-8.json").read_text())
    assert list(scored["sets"]) == ["super_glue_rte"]
