"""Two real processes on loopback give what one gives, and only the first prints and writes."""

import json
import tarfile
from pathlib import Path

import pytest

from t5x_like.cli.main import main
from t5x_like.inference.export import export
from t5x_like.inference.loading import load
from t5x_like.interop.exporting import export_model
from tests import processes
from tests.evaluation.made_up_sets import ROWS, write_rows, write_sets
from tests.interop.small_models import small

pytestmark = pytest.mark.slow
PAIRS = [{"inputs": "The baker mends" + " the fence" * (n % 4), "targets": f" on day {n}"} for n in range(40)]


@pytest.fixture
def run(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run"


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [value]


def on_two(*words, mesh="fsdp=2", devices=1):
    leader, other = processes.run([*words, "--json", f"--mesh={mesh}"], processes=2, devices=devices)
    assert (leader.status, other.status) == (0, 0), leader.err + other.err
    assert not other.out
    return leader


@pytest.fixture
def agree(capsys):
    def compare(*words, alone=(), **job):
        assert main([*map(str, [*words, *alone]), "--json", "--mesh=data=1"]) == 0
        one, two = (
            list(map(json.loads, out.splitlines())) for out in (capsys.readouterr().out, on_two(*words, **job).out)
        )
        assert leaves(one)
        assert leaves(two) == [pytest.approx(x, 1e-4, 1e-4) if isinstance(x, float) else x for x in leaves(one)]

    return compare


def test_scoring(agree, run, tmp_path):
    agree("score", run, write_rows(tmp_path / "pairs.jsonl", PAIRS), mesh="fsdp=2,tensor=2", devices=2)


@pytest.mark.parametrize("method", [["--temperature=2", "--stop=e"], ["--beams=2"]], ids=["sampling", "beams"])
def test_generation_from_a_hugging_face_folder(agree, tmp_path, method):
    export_model(small("llama", layers=1), tmp_path / "model")
    prompts = write_rows(tmp_path / "prompts.jsonl", PAIRS[:3])
    agree("generate", tmp_path / "model", "--file", prompts, "--max-new-tokens=12", *method)


def test_filling_masks(agree, tmp_path, mask_tokenizer):
    export_model(small("bert", mask_tokenizer, layers=1), tmp_path / "model")
    agree("fill-mask", tmp_path / "model", "A <mask> of <mask>.")


def test_evaluation_is_written_once_and_then_found(agree, run, tmp_path):
    data = write_sets(tmp_path / "data", **{name: [ROWS[name]] * 2 for name in ("piqa", "winogrande_xl")})
    words = ["eval", run, "--tasks=eai", "--data", data, "--out", tmp_path / "host-{host}"]
    agree(*words, alone=["--out", tmp_path / "alone"])
    assert [file.name for file in tmp_path.glob("host-*/evaluation/*")] == ["eai.json"]
    assert not (tmp_path / "host-1").exists()
    assert "already in" in on_two(*words[:-1], tmp_path / "host-0").err
    on_two(*words)  # Only the first host sees the stored result, and the other must not be left to score alone.


def test_export(run, tmp_path):
    export(load(run, mesh="data=1"), tmp_path / "alone")
    on_two("export", run, "--out", tmp_path / "both")
    assert (tmp_path / "both/model.safetensors").read_bytes() == (tmp_path / "alone/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--prompt=Host {host}"], "Host 1 has other text"), (["--prompt=A", "--mesh=data=1"], "uses 1 of the 2 hosts")],
)
def test_a_mistake_ends_both(run, words, message):
    for ended in processes.run(["generate", run, *words], processes=2):
        assert (ended.status, ended.out) == (2, "")
        assert message in ended.err
