"""Runs the manual's shell and Python blocks: each page in order, in a folder of its own, all in this process.

An example runs unless NOT_RUN lists it. It runs as it is printed, but for these rules:

- An input that it names, and that no earlier example wrote, comes from manual_inputs.py. So do public models, as
  small random ones in folders of their names, except those in REAL_MODELS.
- Its `--out` is removed first, since a page's examples may be alternatives.
- Its command gets the flags in SHRINK, unless it is a dry run. `launch` becomes one.
- A model is loaded on one device, unless the example names a mesh.
- A sweep is set up whole, and then pretrains alone.
- What would read sets from the hub reads the folder task-data.
- A Python block that begins `# NAME.py` is saved under that name. A config is loaded, and a grid gets a dry run.
"""

import contextlib
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

import t5x_like
from t5x_like.cli.main import main
from t5x_like.data.store import Store
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.sweep.agenda import dry_run
from tests.manual_inputs import Inputs

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
DOCS = [page for page in sorted((ROOT / "docs").rglob("*.md")) if page.parent.name != "reference"]
PAGES = {"README.md": ROOT / "README.md"} | {str(page.relative_to(ROOT / "docs")): page for page in DOCS}
REAL_MODELS = ("openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct")

BUCKET, INSTALLS, TIMING = "It needs a bucket.", "It installs packages.", "It is a timing at full size."
ITS_TIME = "It takes the time that it is given. See test_compare.py."
# By page, and then by words that the example contains.
NOT_RUN = {
    "README.md": {
        **dict.fromkeys(["pip install", "make demo"], INSTALLS),
        "make test": "It installs packages and runs the tests.",
        "t5x-like compare": ITS_TIME,
    },
    "adaptation.md": {"t5x-like": "test_adapting_path.py runs these, on a mock of the hub."},
    "compare.md": dict.fromkeys(["t5x-like compare", "t5x_like.compare"], ITS_TIME),
    "accelerators.md": {
        "pip install": INSTALLS,
        "--kind h100": "It needs the GPU compiler. test_gpu_compiler.py runs it.",
        "benchmarks/gpu.py": "It needs a GPU.",
    },
    "data.md": {
        "gs://my-bucket/store": BUCKET,
        "prepare hub:": "It reads a data set from the hub. test_hub_corpus.py reads such names from a mock.",
        "hf://datasets/": "It reads files from the hub. test_hub_corpus.py reads such globs from a mock.",
    },
    "figures.md": {
        "pytest -s": "It is a test itself.",
        "python benchmarks/": TIMING,
        **dict.fromkeys(["minilm", "t5-small"], "It is a result at full size."),
    },
    "harness.md": {
        "pip install": INSTALLS,
        "lm_eval.simple_evaluate": "It downloads PIQA from the hub.",
    },
    "hosts.md": dict.fromkeys(["export T5X_LIKE_", "--out /shared/run"], "It needs two machines."),
    "install.md": {"pip install": INSTALLS},
    "launch.md": {
        **dict.fromkeys(["ssh-add", "gcloud compute"], "It needs a TPU slice."),
        **dict.fromkeys(["docker build", "docker run", "apptainer build"], "It needs a container runtime."),
    },
    "scaling.md": {"--out scaling-study": "No flag shrinks its FLOP budgets. The line above it is its dry run."},
    "checkpointing.md": {"gs://my-bucket/run": BUCKET},
}

TINY = {
    **{"mesh": "data=1", "model.layers": 1, "model.width": 32, "model.heads": 2, "model.mlp_size": 64},
    **{"model.vocab_size": None, "data.length": 32, "train.steps": 4, "train.batch_size": 4, "train.microbatches": 1},
    **{"train.warmup_steps": 1, "train.log_every": 1, "heldout.every": 0, "heldout.examples": 4, "heldout.batches": 1},
    **{"heldout.prefix_bytes": 24, "heldout.continuation_bytes": 8},
}
_CONFIG, _DEVICE = [f"--config.{field}={value}" for field, value in TINY.items()], ["--mesh=data=1"]
SHRINK = {
    "train": _CONFIG,
    "sweep": [*_CONFIG, "--seeds=0"],
    **dict.fromkeys(["eval", "harness"], (*_DEVICE, "--limit=2")),
    **dict.fromkeys(["score", "generate", "fill-mask", "predict", "embed"], _DEVICE),
}


def examples(page):
    """Each Python block, and each command of a shell block, with its language."""
    for language, block in re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", PAGES[page].read_text("utf-8")):
        if language in ("sh", "bash", "shell", "console"):
            yield from (("sh", line) for line in block.replace("\\\n", "").splitlines() if line.strip())
        elif language in ("python", "py"):
            yield "python", block


class Reader:
    """Follows one page. `names` are its Python's variables, and `printed` is what its commands wrote."""

    def __init__(self, inputs):
        self.inputs, self.names, self.printed = inputs, {}, ""

    def provide(self, words):
        for word in words:
            path = re.split("[=:]", word)[-1]
            for name in {path, path.partition("/")[0]} & self.inputs.makers.keys():
                self.inputs.provide(name)

    def shell(self, line):
        self.provide(word for word in line.split() if "*" in word)
        # Bash does the quoting, globs and redirection. It has only its built-ins, so it can install or submit nothing.
        script = "set -e; PATH=/nonexistent; t5x-like() { printf '%s\\0' \"$@\"; }\n" + line
        *words, _ = subprocess.run(["bash", "-c", script], check=True, stdout=subprocess.PIPE).stdout.split(b"\0")
        if words:
            self.command([word.decode() for word in words])

    def command(self, words):
        if words[0] == "launch":
            words.insert(2, "--dry-run")
        else:
            assert not any("://" in word or word.startswith("/") for word in words), "It reaches outside its folder."
        if words[0] in ("eval", "harness") and "--data" not in words:
            words += ["--data", "task-data"]
        out = words.index("--out") + 1 if "--out" in words else 0
        self.provide(word for place, word in enumerate(words) if place != out and words[place - 1] != "--config")
        lines = [words]
        if "--dry-run" not in words:
            if out and Path(words[out]).is_dir():
                shutil.rmtree(words[out])
            lines = [words := [*words, *SHRINK.get(words[0], ())]]
            if words[0] == "sweep" and "--setup-only" not in words:
                lines = [[*words, "--setup-only"], [*words, "--stages=pretrain"]]
        for line in lines:
            with contextlib.redirect_stdout(io.StringIO()) as written:
                status = main(line)
            assert status == 0, written.getvalue()
            self.printed += written.getvalue()

    def python(self, block):
        self.provide(re.findall(r'"([\w./-]+)"', block))
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block, "utf-8")
        else:
            exec(block, self.names)
        if "def get_config(" in block:
            Path("config.py").write_text(block, "utf-8")
            self.names["config"] = t5x_like.load_config("config.py")
        if grid := self.names.pop("get_grid", None):
            self.provide(["store"])
            assert not any(cell["refused"] for cell in dry_run(grid(), {"data.path": "store"})["cells"])


def check_results(page, reader):
    """What a page says of its examples' results, beyond that they work."""
    names = reader.names
    match page:
        case "README.md":
            assert Path("wang/report.html").is_file()
        case "inference.md":
            assert names["new"] < names["old"] < 0
            assert names["text"] == "Das Haus ist alt."
        case "add-your-own/objective.md":
            assert Path("run/imports/deletion.py").read_text("utf-8") == Path("deletion.py").read_text("utf-8")
            assert RunFolder(Path("run")).read("run")["config"]["objective_args"] == {"rate": 0.3}
        case "data.md":
            assert {source.name: source.weight for source in Store.open("blend").sources} == {"books": 3, "news": 1}
        case "training.md":
            assert names["config"].model.layers == 4
        case "planning.md":
            shown = re.search(r"(?ms)^```\n(Parameters .*?)^```", PAGES[page].read_text("utf-8"))[1]
            assert shown in reader.printed


@pytest.fixture(scope="module")
def inputs(english, text_store, tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("inputs"), english, text_store, TINY)


@pytest.fixture
def reader(inputs, tmp_path, monkeypatch):
    def only_real_models(download, name, *args, **kwargs):
        assert name in REAL_MODELS, f"{name} needs a stand-in in manual_inputs.py."
        return download(name, *args, **kwargs)

    def evaluate(*args, data="task-data", evaluate=t5x_like.evaluate, **kwargs):
        inputs.provide(data)
        return evaluate(*args, data=data, **kwargs)

    for name in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, functools.partial(only_real_models, getattr(huggingface_hub, name)))
    monkeypatch.setattr(t5x_like, "evaluate", evaluate)
    monkeypatch.setattr(t5x_like, "load", functools.partial(t5x_like.load, mesh="data=1"))  # Eight GPT-2s take 12 GB.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return Reader(inputs)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples_run(page, reader):
    if page == "harness.md":
        pytest.importorskip("lm_eval")
    reader.names["t5x_like"] = t5x_like  # A page may take this import for granted.
    for language, source in examples(page):
        if not any(words in source for words in NOT_RUN.get(page, ())):
            try:
                reader.shell(source) if language == "sh" else reader.python(source)
            except (Exception, SystemExit) as error:
                raise AssertionError(f"This example of {page} fails:\n{source}") from error
    check_results(page, reader)


@pytest.mark.parametrize("page", NOT_RUN)
def test_what_is_listed_as_not_run_is_still_in_the_manual(page):
    assert [words for words in NOT_RUN[page] if not any(words in source for _, source in examples(page))] == []


def test_the_notebook_runs_and_its_runs_open_without_it(tmp_path):
    cells = json.loads((ROOT / "docs" / "idea_to_verdict.ipynb").read_bytes())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    small = {name: value for name, value in TINY.items() if name != "data.length"}
    code = [re.sub(r'"train.steps": \d+', repr(small)[1:-1], re.sub(r"seeds=\[.*?\]", "seeds=[0]", x)) for x in code]
    script = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in json.load(sys.stdin):
    for _ in range(1 + cell.count("@t5x_like.register")):
        shell.run_cell(cell, store_history=True).raise_error()
"""
    own = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    subprocess.run([sys.executable, "-c", script], input=json.dumps(code).encode(), cwd=tmp_path, env=own, check=True)
    model = t5x_like.load(tmp_path / "study" / "mixer=gated" / "seed-0", mesh="data=1")
    assert "gate" in model.params["decoder"]["layer_0"]["attention"]
