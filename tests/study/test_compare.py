"""`compare` reads tasks as they come, fills its time, and refuses what cannot work before it trains."""

import dataclasses
import json
import random
import re
from pathlib import Path

import pandas as pd
import pytest

import t5x_like
from t5x_like.cli.main import main
from t5x_like.study.compare import choosing, command, timing
from t5x_like.study.compare.axes import Axes
from t5x_like.study.compare.corpus import Corpora
from t5x_like.study.compare.plan import Plan
from t5x_like.study.compare.sizing import FIRST_SHARE, SIZES, Work, seconds_in
from t5x_like.study.compare.tasks import read_tasks
from t5x_like.study.sweep.recipes import recipes_of
from t5x_like.study.sweep.running import Outcome
from tests.finetuning import made_up

WORDS = ["river", "ferry", "miller", "bridge", "market", "harbor", "stone", "rain", "noon", "boat"]


def text(number):
    return " ".join(random.Random(number).choices(WORDS, k=6))


def table(path, row, count=120):
    pd.DataFrame(map(row, range(count))).to_csv(path, index=False)
    return path


def labeled(number):
    return {"text": text(number), "label": "wet" if "river" in text(number) else "dry"}


def parts_of(task, folder):
    files = task.write(folder, 1000, 30)
    return {part: pd.read_json(file, lines=True, dtype=False).to_dict("records") for part, file in files.items()}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Two corpora, of which only the second has digits."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "words.txt").write_text("\n".join(f"{text(n)}." for n in range(4000)))
    (folder / "sums.txt").write_text("\n".join(f"{n} + 1 is {n + 1}." for n in range(8000)))
    return [str(folder / "words.txt"), str(folder / "sums.txt")]


@pytest.mark.parametrize(
    ("row", "kind", "inputs", "target"),
    [
        (labeled, "classification", "text", "label"),
        (
            lambda n: {"Class Index": n % 4 + 1, "Title": text(n), "Description": text(-n)},
            "classification",
            "Title,Description",
            "Class Index",
        ),
        (lambda n: {"id": n, "mood": "ab"[n % 2], "post": text(n)}, "classification", "post", "mood"),
        (
            lambda n: {"sentence1": text(n), "sentence2": text(-n), "label": n / 7},
            "regression",
            "sentence1,sentence2",
            "label",
        ),
        (lambda n: {"words": text(n).split(), "pos": [x[0] for x in text(n).split()]}, "tagging", "words", "pos"),
        (lambda n: {"text": text(n), "label": " ".join(x[0] for x in text(n).split())}, "tagging", "text", "label"),
        (
            lambda n: {"question": text(n), "choices": ["a", "b"], "label": "AB"[n % 2]},
            "multiple_choice",
            "question",
            "label",
        ),
        (lambda n: {"prompt": text(n), "completion": text(-n)}, "text_to_text", "prompt", "completion"),
        (lambda n: {"document": text(n), "summary": text(-n)}, "summarization", "document", "summary"),
    ],
)
def test_a_tasks_kind_and_columns_are_inferred(tmp_path, row, kind, inputs, target):
    (task,) = read_tasks([table(tmp_path / "My task.csv", row)], {})
    spec = task.task.spec
    assert (task.name, spec.kind, ",".join(spec.inputs), spec.target) == ("My task", kind, inputs, target)
    (again,) = read_tasks([task.write(tmp_path, 1000, 30)["train"]], {})
    assert (again.task.spec.kind, again.task.spec.labels) == (kind, spec.labels)


@pytest.mark.parametrize(
    ("row", "count", "message"),
    [
        (lambda n: {"a": text(n), "b": n % 2, "c": n % 3}, 120, r"do not say what the task is: a, b, c.*task.target=C"),
        (labeled, 20, "20 rows .* at least 50"),
        (lambda n: {"text": text(n), "label": "same"}, 120, "nothing to learn|label"),
        (lambda n: {"text": text(n), "label": -1 if n == 77 else n % 3}, 120, "line 79 has the label '-1'"),
    ],
)
def test_a_task_that_is_not_plain_is_refused_with_its_cause(tmp_path, row, count, message):
    with pytest.raises(t5x_like.UserError, match=message):
        read_tasks([table(tmp_path / "task.csv", row, count)], {})


def test_what_cannot_be_inferred_can_be_stated(tmp_path):
    file = table(tmp_path / "task.csv", lambda n: {"a": text(n), "b": n % 2, "c": n % 3})
    (task,) = read_tasks([file], {"task.inputs": "a", "task.target": "c", "task.metric": "f1"})
    assert (task.task.spec.kind, task.task.spec.labels, task.metric) == ("classification", ("0", "1", "2"), "f1")


def test_the_three_parts_share_no_input_and_mix_a_sorted_file(tmp_path):
    (task,) = read_tasks([table(tmp_path / "task.csv", lambda n: {"text": text(n // 2), "label": n // 100}, 200)], {})
    parts = parts_of(task, tmp_path)
    texts = [{row["text"] for row in rows} for rows in parts.values()]
    assert sum(map(len, texts)) == len(set.union(*texts)) == 100
    assert all({row["label"] for row in rows} == {"0", "1"} for rows in parts.values())


def test_a_users_own_validation_rows_are_the_ones_judged_on(tmp_path):
    table(tmp_path / "news_dev.csv", lambda n: labeled(n + 110), 20)
    beside = table(tmp_path / "news_train.csv", labeled)
    marked = table(tmp_path / "all.csv", lambda n: labeled(n) | {"split": "train" if n < 110 else "dev"}, 130)
    for task in read_tasks([beside, marked], {}):
        parts = parts_of(task, tmp_path)
        assert {row["text"] for row in parts["validation"]} == set(map(text, range(110, 130)))
        assert {row["text"] for row in parts["train"] + parts["tuning"]} == set(map(text, range(110)))


def test_times_are_read_with_their_units():
    assert list(map(seconds_in, ["90s", "30m", "1.5 hours", "1h30m", "1D", 45])) == [90, 1800, 5400, 5400, 86_400, 45]
    for wrong in ["30", "", "soon", "-5m", "0m", "999d", float("nan")]:
        with pytest.raises(t5x_like.UserError, match="with its unit"):
            seconds_in(wrong)


@pytest.mark.parametrize(("seconds", "workers", "rate"), [(1800, 2, 1e11), (8 * 3600, 16, 1e12), (86_400, 1, 5e15)])
def test_the_planned_work_fills_its_share_of_the_time(seconds, workers, rate):
    work = Work(seconds, workers, cells=7, tasks=2)
    pace = work.guess(size := work.size(rate, 1), rate)
    pretraining, finetuning = work.steps(pace, spent=30)
    steps = pretraining * work.pretrainings + finetuning * 2 * work.runs * 1.15
    assert 30 + work.fixed_seconds + 7 * steps * pace / workers == pytest.approx(FIRST_SHARE * seconds, rel=0.01)
    assert size == SIZES[0] or pretraining * size.tokens_a_step >= 7 * size.parameters
    assert work.size(100 * rate, 1).parameters > size.parameters or size == SIZES[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--time", "20s"], r"too short to say anything.* Give --time \d+m or more"),
        (["--vary", "model.mixer=full"], "two or more"),
        (["--vary", "model.mixer=full,gatd"], "Unknown mixer 'gatd'"),
        (["--vary", "mixture=1:1,1:2:3"], "'1:2:3' needs a weight for each"),
        (["--vary", "seed=1,2"], "sets seed itself"),
        (["--config.architecture=encoder"], "varies architecture"),
        (["--task", "transfer.csv"], "'transfer' is a use of every comparison"),
        (["--task", "nowhere.csv"], "no file at nowhere.csv"),
    ],
)
def test_a_mistake_is_named_before_any_text_is_prepared(corpus, tmp_path, capsys, flags, message):
    assert main(["compare", *corpus, "--out", str(tmp_path / "out"), "--workers=1", *flags]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out" / "store").exists()


def test_a_folder_of_other_files_is_left_alone(corpus, tmp_path):
    (tmp_path / "grid.py").write_text("mine")
    with pytest.raises(t5x_like.UserError, match="is no comparison"):
        t5x_like.compare(corpus, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_stores_of_other_mixtures_and_epochs_share_their_held_out_text(corpus, tmp_path):
    corpora = Corpora(tmp_path / "text", {name: [Path(name)] for name in corpus}, {})
    corpora.take(dict.fromkeys(corpus, 10**6), 20_000, corpus)
    base = corpora.store(tmp_path / "store", corpora.characters, corpora.vocabulary(420, corpora.characters))
    stores = Axes.of(["mixture=1:0,1:3", "epochs=1,4"], corpus, {}).stores(corpora, corpus, base, tmp_path, 120_000)

    def texts(store, split):
        field = store.sources[0].splits[split]["targets"]
        return [store.tokenizer.decode(field[n]) for n in range(len(field))]

    held_out = texts(base, "validation")
    assert held_out and all(texts(store, "validation") == held_out for store in stores.values())
    assert not any(block in document for block in held_out for document in texts(base, "train"))
    sizes = {name: sum(map(len, texts(store, "train"))) for name, store in stores.items()}
    assert sizes == pytest.approx({"1+0_1": 120_000, "1+0_4": 30_000, "1+3_1": 120_000, "1+3_4": 30_000}, rel=0.15)
    sums = sum(len(document) for document in texts(stores["1+3_1"], "train") if "+" in document)
    assert sums / sizes["1+3_1"] == pytest.approx(0.75, abs=0.03)
    assert not any("+" in document for document in texts(stores["1+0_1"], "train"))


@pytest.fixture
def chosen(corpus, tmp_path, monkeypatch):
    """Chooses a grid for half an hour on a machine of two cores, on which a step takes 30 ms for each GFLOP."""

    def seconds_a_step(grid, recipes, *_):
        return [3e-11 * recipe.job.cost.flops_per_step for recipe in recipes]

    def grid(vary=(), tasks=(), **overrides):
        files = {name: [Path(name)] for name in corpus}
        request = choosing.Request(corpus, files, tasks, Axes.of(vary, corpus, overrides), overrides, {})
        return Plan({}, choosing.choose(request, tmp_path, 1800, 2, lambda: 0.0), seeds=2).to_grid()

    monkeypatch.setattr(timing, "seconds_a_step", seconds_a_step)
    monkeypatch.setattr(timing, "matmul_rate", lambda: 1e11)
    return grid


def test_tokenizers_get_equal_flops_and_a_try_that_was_refused_leaves_nothing_in_the_way(chosen):
    with pytest.raises(t5x_like.UserError, match="too short"):
        chosen("tokenizer=520,400", **{"train.steps": 10**6})
    jobs = [recipe.job for recipe in recipes_of(chosen("tokenizer=900,400"), {}) if not recipe.parent]
    flops = [job.config.train.steps * job.cost.flops_per_step for job in jobs]
    assert flops[0] == pytest.approx(flops[1], rel=0.02)
    assert jobs[0].cost.flops_per_step > jobs[1].cost.flops_per_step
    assert 100 < 3e-11 * sum(flops) * 4.7 / 2 < 1800 * FIRST_SHARE


def test_a_tasks_files_and_the_comparisons_own_are_no_part_of_the_corpus(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("book.txt", "train.csv", "dev.csv", "out/uses.csv"):
        (tmp_path / name).write_text("text")
    of_tasks = command.files_of([tmp_path / "train.csv"], {})
    assert command._corpus_files(str(tmp_path), of_tasks, tmp_path / "out") == [tmp_path / "book.txt"]


def test_an_edited_grid_is_not_written_over(tmp_path):
    plan = Plan({})
    for source in ("first", "second"):
        command._save_grid(plan, tmp_path, source)
    assert (tmp_path / "grid.py").read_text() == "second"
    (tmp_path / "grid.py").write_text("mine")
    command._save_grid(plan, tmp_path, "third")
    assert (tmp_path / "grid.py").read_text() == "mine"


def test_the_saved_grid_is_the_one_that_runs_and_tunes_every_cell_alike(chosen, tmp_path):
    grid = chosen(tasks=read_tasks([table(tmp_path / 'it\'s "news".csv', labeled)], {}))
    (tmp_path / "grid.py").write_text(command.source_of(grid))
    saved = t5x_like.load_grid(tmp_path / "grid.py")
    assert t5x_like.sweep(saved, dry_run=True) == t5x_like.sweep(grid, dry_run=True)
    assert dataclasses.replace(saved, stages=(), budgets=grid.budgets) == dataclasses.replace(grid, stages=())

    pretraining = [recipe.job for recipe in recipes_of(saved, {}) if not recipe.parent]
    assert len(pretraining) == 7
    tokens = [job.config.train.steps * job.cost.tokens_per_step for job in pretraining]
    assert tokens == pytest.approx([tokens[0]] * 7, rel=0.02)
    assert saved.extend_rates and all(len(each.learning_rates) == 3 for each in (saved, *saved.stages))
    assert [stage.title for stage in saved.stages][1:] == ['it\'s "news"']


@pytest.mark.parametrize(("steps", "is_short"), [(2, True), (500, False)])
def test_a_time_that_allows_little_finetuning_gets_a_warning(tmp_path, caplog, steps, is_short):
    [task] = read_tasks([table(tmp_path / "news.csv", labeled)], {})
    choosing._Finetuning(steps, SIZES[0], 32, 4.0, 1).stage(task, tmp_path, 1)
    assert ("a finetuning on news reads at most about" in caplog.text) is is_short


@pytest.mark.parametrize("seconds_a_seed", [40, 120, 230])
def test_seeds_fill_the_time_that_is_left(tmp_path, monkeypatch, seconds_a_seed):
    """The sweep is a clock here, which charges two more seeds for the trials and 20 seconds for each start."""
    clock = {"now": 50.0, "seeds": -2}

    def sweep(grid, *_, **__):
        clock.update(now=clock["now"] + 20 + seconds_a_seed * (len(grid.seeds) - clock["seeds"]), seeds=len(grid.seeds))
        return Outcome(0, 0, {}, {})

    for name, stand_in in {"sweep": sweep, "recipes_of": lambda *_: [], "_leaders": lambda *_: {}}.items():
        monkeypatch.setattr(command, name, stand_in)
    plan = Plan({}, {"axes": [], "stages": []}, seconds_before=50, seeds=2)
    command._sweep_until(plan, tmp_path, 1000, 1, lambda: clock["now"])
    assert clock["now"] == pytest.approx(1000, rel=0.1)
    assert plan.seeds == clock["seeds"]


@pytest.mark.slow
def test_a_users_idea_is_compared_to_a_recommendation_and_the_same_line_resumes(corpus, tmp_path, capsys, monkeypatch):
    """The budgets are fixed, and the time is too short for more seeds, so that no result depends on the clock."""
    monkeypatch.setattr(Work, "steps", lambda *_: (10, 30))
    monkeypatch.setattr(Work, "size", lambda *_: SIZES[0]._replace(length=32, batch_size=8, vocabulary=512))
    monkeypatch.setattr(choosing, "_rates", lambda *_: [0.01])
    monkeypatch.setattr(Work, "check", lambda *_: None)
    monkeypatch.setattr(choosing, "MORE_RATES", 0)
    easy = table(tmp_path / "easy.csv", labeled, 600)
    noise = made_up.write(
        tmp_path / "noise.jsonl", [{"text": text(n), "label": random.Random(-n - 1).choice("ab")} for n in range(600)]
    )
    idea = Path(__file__).parents[1] / "plugins" / "idea.py"
    line = ["compare", corpus[0], "--imports", str(idea), "--vary", "model.mixer=full,gated", "--time=1s", "--json"]
    line += ["--task", str(easy), "--task", noise, "--out", str(tmp_path / "out"), "--workers=1"]
    line += [
        "--config.mesh=data=1",
        "--config.model.layers=1",
        "--config.model.width=32",
        "--config.heldout.examples=48",
    ]
    assert main(line) == 0
    found = json.loads(capsys.readouterr().out)["recommendations"]
    assert list(found) == ["continuation", "infilling", "transfer", "easy", "noise"]
    assert found["easy"]["cell"] in ("mixer=full", "mixer=gated")
    assert 1 >= found["easy"]["score"] > found["easy"]["baseline"] >= 0.4
    assert found["noise"]["cell"] is None
    assert "easy" in (tmp_path / "out" / "report.html").read_text()

    monkeypatch.setattr("t5x_like.training.trainer.Trainer.step", None)
    assert main(line) == 0
    assert json.loads(capsys.readouterr().out)["recommendations"] == found
    assert main([*line, "--config.model.mlp_size=32"]) == 2
    assert "differs in its overrides" in capsys.readouterr().err
