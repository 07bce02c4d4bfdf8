"""Equal tuning: extending a list of learning rates, tuning a task's, and the control from random weights."""

import dataclasses
import json
import math
import shutil

import pytest

from t5x_like import Downstream, Finetune, Grid, status, sweep
from t5x_like.errors import UserError
from t5x_like.finetuning.task_kind import TaskKind
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.analysis.runs import collect
from t5x_like.study.report.sections import stages
from t5x_like.study.sweep import claims, lr_search
from t5x_like.study.sweep.agenda import rounds
from t5x_like.study.sweep.folder import SweepFolder
from t5x_like.study.sweep.rate_trials import RateTrials, TrialScore, search
from t5x_like.study.sweep.recipes import recipes_of
from t5x_like.training.recorder import Recorder


@pytest.fixture(scope="module")
def quick(quick):
    return quick | {"train.loggers": ()}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("task"), {}
    for name, count in {"train": 40, "validation": 6, "tuning": 5}.items():
        rows = ({"text": f"{name} {n} {'list' if n % 2 else 'class'}", "label": "ab"[n % 2]} for n in range(count))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files[name] = str(folder / f"{name}.jsonl")
    del files["tuning"]
    options = {"metrics": ["Accuracy"], "learning_rates": [1e-9, 0.03, 1e30], "overrides": {"train.steps": 5}}
    return Downstream("moods", task={"kind": "classification"} | files, **options)


def tuning_file(task):
    return task.task["train"].replace("train.jsonl", "tuning.jsonl")


@pytest.mark.parametrize(
    ("best", "most", "tried"),
    [
        (0.02, 3, [0.01, 0.02, 0.08]),
        (0.32, 3, [0.01, 0.02, 0.08, 0.32, 1.28]),
        (0.01, 3, [0.005, 0.01, 0.02, 0.08]),
        (1e-9, 2, [0.0025, 0.005, 0.01, 0.02, 0.08]),
        (1e-9, 0, [0.01, 0.02, 0.08]),
    ],
)
def test_a_list_grows_by_the_ratio_at_its_edge_until_the_best_is_inside(best, most, tried):
    assert list(search([0.08, 0.01, 0.02], most, lambda rate: TrialScore(abs(math.log(rate / best))))) == tried


def test_lower_rates_are_tried_when_all_diverge():
    assert list(search([1, 10], 3, lambda rate: TrialScore(1 / rate if rate < 1 else None))) == [0.01, 0.1, 1, 10]


def test_a_metric_has_its_direction_and_the_loss_breaks_its_ties():
    scores = {1: (0.5, 0.1), 2: (0.75, 0.6), 3: (0.75, 0.4), 4: (None, 0.01), 5: (None, None)}
    for lower, best in ((False, 3), (True, 1)):
        assert RateTrials.best_of({x: TrialScore(*scores[x], "m", lower) for x in scores}).picked == best
    assert RateTrials.best_of({x: TrialScore(*scores[x], "m") for x in (4, 5)}).picked == 4


def test_an_extension_shows_in_the_plan_the_status_and_the_report(quick, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lr_search, "_text_score", lambda job, *_: 1 / job.config.train.learning_rate)
    grid = Grid({}, seeds=[0], learning_rates=[0.01, 0.02], extend_rates=2)
    plan = sweep(grid, None, quick, dry_run=True)
    assert (plan["runs"], plan["possible_trials"], plan["possible_flops"]) == (2, 2, plan["flops"])

    def interrupt(path):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, claims.claim(tmp_path, "base/rates/0.04/seed-0.training"):
        patch.setattr(claims, "pause", interrupt)  # It is waiting for the worker that holds the first extra rate.
        with pytest.raises(KeyboardInterrupt):
            sweep(grid, tmp_path, quick)
        found = [(run.trial, run.state) for run in status(tmp_path).runs]
    assert found == [(0.01, "finished"), (0.02, "finished"), (0.04, "training")]

    assert sweep(grid, tmp_path, quick)[:3] == (1, 0, {})
    assert "at the edge of those tried, after the 2 more" in caplog.text
    assert sorted(path.name for path in tmp_path.glob("base/rates/*")) == ["0.01", "0.02", "0.04", "0.08"]
    assert stages.rates(collect([tmp_path])).blocks[1].rows[0][1] == "0.08"
    trials = SweepFolder.open(tmp_path).trials_of("base")
    (tmp_path / "base/rates.json").write_text("")
    assert SweepFolder.open(tmp_path).trials_of("base") == trials
    assert sweep(grid, tmp_path, quick)[:3] == (0, 1, {})
    with pytest.raises(UserError, match=r"would now be picked from \[.*0\.16\]"):
        sweep(dataclasses.replace(grid, extend_rates=3), tmp_path, quick)


@pytest.fixture(scope="module")
def tuned(quick, task, tmp_path_factory):
    """A sweep, the rows of each measurement in it, and the run of each step."""
    path, measured, stepped = tmp_path_factory.mktemp("tuned") / "study", [], []
    evaluate, after_step = TaskKind.evaluate, Recorder.after_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskKind, "evaluate", lambda *given: measured.append(given[2]) or evaluate(*given))
        patch.setattr(Recorder, "after_step", lambda *given: stepped.append(given[0]._run.path) or after_step(*given))
        assert sweep(Grid({}, seeds=[0, 1], stages=[task]), path, quick)[:3] == (4, 0, {})
    return path, measured, stepped


def test_only_the_winning_trial_meets_the_validation_file_and_it_is_not_trained_again(tuned):
    path, measured, stepped = tuned
    assert [(len(rows), rows[0]["text"].split()[0]) for rows in measured] == [(4, "train")] * 2 + [
        (6, "validation")
    ] * 2
    assert (stepped.count(path / "base/moods/seed-0"), stepped.count(path / "base/moods/seed-1")) == (0, 5)
    folder = SweepFolder.open(path)
    trials = folder.trials_of("base", "moods")
    assert (trials.metric, trials.lower_is_better, trials.scores[2]) == ("accuracy", False, None)
    runs = [folder.run(entry) for entry in folder.entries if entry.stage == "moods"]
    assert [run.record().config.train.learning_rate for run in runs] == [trials.picked] * 2
    assert [len(cell.finished) for cell in collect([path]).models] == [2, 2]


def test_rows_are_set_aside_only_without_a_tuning_file(quick, task):
    own = dataclasses.replace(task, name="own", tuning=tuning_file(task))
    _, aside, given = recipes_of(Grid({}, stages=[task, own]), quick)
    learned = {example.texts[0].tokens.tobytes() for example in aside.job.task.examples}
    judged = {aside.job.task.task.examples(row)[0].texts[0].tokens.tobytes() for row in aside.tuning.rows}
    assert (len(learned), len(judged), len(learned | judged)) == (36, 4, 40)
    assert (len(given.job.task.examples), len(given.tuning.rows)) == (40, 5)


def test_a_control_added_later_is_tuned_alike_and_owes_nothing_to_pretraining(tuned, quick, task, tmp_path):
    path = shutil.copytree(tuned[0], tmp_path / "study")
    grid = Grid({}, seeds=[0], stages=[dataclasses.replace(task, scratch=["b*"])])
    assert sweep(grid, path, quick, stages=["moods"])[:3] == (1, 2, {})
    folder = SweepFolder.open(path)
    assert folder.stage("moods_scratch").control_of == "moods"
    control, pretrained = (folder.trials_of("base", stage) for stage in ("moods_scratch", "moods"))
    assert (control.rates, control.steps, control.examples) == (pretrained.rates, 5, pretrained.examples)
    assert control.losses[0] != pretrained.losses[0]
    (entry,) = (entry for entry in folder.entries if entry.stage == "moods_scratch")
    assert folder.run(entry).record().config.init_from == ""
    assert {run.state for run in status(path).runs} == {"finished"}
    titles = [block.title for block in stages.rates(collect([path])).blocks if hasattr(block, "rows")]
    assert titles == ["moods: accuracy", "moods from random weights: accuracy"]


@pytest.mark.parametrize(
    ("changes", "message"), [({"metrics": ["f1"]}, "picked by accuracy"), ({"learning_rates": ()}, "now be fixed")]
)
def test_a_pick_that_was_made_in_another_way_is_refused(tuned, quick, task, changes, message):
    with pytest.raises(UserError, match=message):
        sweep(Grid({}, stages=[dataclasses.replace(task, **changes)]), tuned[0], quick, dry_run=True)


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({"learning_rates": 0.1}, {}, "Give a list"),
        ({"learning_rates": [0.1, math.nan]}, {}, "above 0"),
        ({"overrides": {"train.learning_rate": 0.1}}, {}, "Keep one"),
        ({"learning_rates": (), "tuning": "a.jsonl"}, {}, "nothing to tune"),
        ({"tuning": "missing.jsonl"}, {}, "missing.jsonl"),
        ({"scratch": "base"}, {}, "list of cells"),
        ({"scratch": ["bass"]}, {}, "Did you mean 'base'"),
        ({}, {"extend_rates": -1}, "from 0 to 10"),
        ({"learning_rates": [0.1]}, {"extend_rates": 1}, "at least two rates"),
        ({"learning_rates": ()}, {"extend_rates": 1}, "at least two rates"),
    ],
)
def test_a_mistake_in_tuning_stops_the_plan(quick, task, changes, fields, message):
    with pytest.raises(UserError, match=message):
        recipes_of(Grid({}, stages=[dataclasses.replace(task, **changes)], **fields), quick)


def test_the_validation_file_is_refused_for_tuning(quick, task):
    with pytest.raises(UserError, match="validation file too"):
        recipes_of(Grid({}, stages=[dataclasses.replace(task, tuning=task.task["validation"])]), quick)


def test_multitask_finetuning_picks_its_rate_on_the_mixtures_loss_and_another_stage_takes_it(
    quick, task_data, tmp_path
):
    shutil.copy(task_data / "moods/train.jsonl", task_data / "moods/validation.jsonl")
    rows = {"train.steps": 5, "data.input_length": 24, "data.target_length": 8}
    tuned = Finetune("mtf", sets=["moods"], learning_rates=[1e-9, 0.03], overrides=rows)
    again = dataclasses.replace(tuned, name="again", learning_rates=(), rate_from="mtf")
    grid = Grid({}, seeds=[0], stages=[tuned, again], suites=["quiz"], limit={"qu*": 3})
    assert [x.stages[-2] for x in rounds(grid, quick, data=task_data)] == ["pretrain", "mtf", "again"]
    path = tmp_path / "study"
    assert sweep(grid, path, quick, data=task_data, stages=["again", "evaluate"])[:3] == (3, 0, {})

    trials, runs = (
        SweepFolder.open(path).trials_of("base", "mtf"),
        [path / f"base/{x}/seed-0" for x in ("mtf", "again")],
    )
    assert (trials.picked, trials.metric) == (0.03, "heldout_loss") and trials.scores[1] < trials.scores[0]
    assert [RunFolder(run).last_metrics()["heldout_loss"] for run in runs] == [trials.scores[1]] * 2
    assert {cell.finished[0].suites["quiz"].limit for cell in collect([path]).models} == {3}
    with pytest.raises(UserError, match="would now be picked from"):
        other = dataclasses.replace(tuned, learning_rates=[0.03, 0.1])
        sweep(dataclasses.replace(grid, stages=[other]), path, quick, data=task_data)


def test_tuning_on_a_mixture_without_validation_rows_is_refused_before_any_training(quick, task_data, tmp_path):
    grid = Grid({}, seeds=[0], stages=[Finetune("mtf", sets=["moods"], learning_rates=[0.01, 0.03])])
    with pytest.raises(UserError, match="stage mtf has no validation split"):
        sweep(grid, tmp_path / "study", quick, data=task_data)
    assert not list((tmp_path / "study").rglob("run.json"))


def test_no_stage_takes_the_rate_of_one_whose_trials_failed(quick, task_data, tmp_path, monkeypatch):
    def fail(*_):
        raise UserError("The disk is full.")

    monkeypatch.setattr(lr_search, "try_rate", fail)
    shutil.copy(task_data / "moods/train.jsonl", task_data / "moods/validation.jsonl")
    tuned = Finetune("mtf", sets=["moods"], learning_rates=[0.01, 0.03])
    grid = Grid({}, seeds=[0], stages=[tuned, Finetune("again", sets=["moods"], rate_from="mtf")])
    own, other = sweep(grid, tmp_path / "study", quick, data=task_data).failed.values()
    assert "The disk is full." in own and "has picked none" in other


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"rate_from": "pretrain"}, "earlier stage with learning_rates"),
        ({"rate_from": "mtf", "learning_rates": [0.1]}, "both learning_rates and rate_from"),
        ({"rate_from": "mtf", "overrides": {"train.learning_rate": 0.1}}, "both rate_from and train.learning_rate"),
        ({"rate_from": "mtf"}, "which has no prefix_lm"),
        ({"limit": {"moods": 0}}, "at least 1"),
    ],
)
def test_a_rate_that_no_stage_would_pick_is_refused(quick, later, message):
    with pytest.raises(UserError, match=message):
        chain = [Finetune("mtf", cells=["lm"], learning_rates=[0.01, 0.03]), Finetune("again", **later)]
        recipes_of(Grid({"objective": ["lm", "prefix_lm"]}, stages=chain), quick)
