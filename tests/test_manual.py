"""Runs what the manual prints."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from t5x_like import load_config
from t5x_like.runtime.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("t5x-like ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_bytes().decode(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert anchor in ["", *headings], f"{file}#{anchor}"


def test_every_printed_command_has_arguments_that_exist():
    from t5x_like.cli.main import _parser
    from t5x_like.cli.options import split_overrides

    printed = [words for page in PAGES for words in commands(page)]
    assert len(printed) > 10
    for words in printed:
        rest, overrides = split_overrides(words)
        _parser(rest[0]).parse_args(rest)
        load_config("tiny", overrides)


def test_the_guide_adds_an_objective(text_store, tmp_path):
    (source,) = blocks("docs/adding-an-objective.md", "python")
    assert len(source.splitlines()) <= 20
    (tmp_path / "deletion.py").write_text(source)
    (tmp_path / "store").symlink_to(text_store)
    for words in commands("docs/adding-an-objective.md"):
        subprocess.run([sys.executable, "-m", "t5x_like", *words, "--config.mesh=data=1"], cwd=tmp_path, check=True)
    first, *_, last = RunFolder(tmp_path / "run").metrics()
    assert last["loss"] < first["loss"]
    assert (tmp_path / "run/imports/deletion.py").read_text() == source


def test_the_config_file_of_the_manual_loads(tmp_path):
    (tmp_path / "deep.py").write_text(*blocks("docs/training.md", "python"))
    assert load_config(tmp_path / "deep.py").model.layers == 4


@pytest.mark.oracle
def test_the_readmes_python():
    theirs = pytest.importorskip("transformers").pipeline("text-generation", "openai-community/gpt2")
    exec(*blocks("README.md", "python"), found := {})
    assert found["rome"] < found["paris"] < 0
    (expected,) = theirs("The capital of France is", max_new_tokens=8, do_sample=False, return_full_text=False)
    assert found["text"] == expected["generated_text"]
