"""The numbers behind the report, as CSV."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from t5x_like.study.analysis import words
from t5x_like.study.analysis.evidence import Answer, Evidence, measure_of
from t5x_like.study.analysis.measures import MEASURES, SUITE_MEASURES, Measure
from t5x_like.study.analysis.outlook import PowerAnalysis, outlook
from t5x_like.study.analysis.runs import Cell, Run, Study, Sweep
from t5x_like.study.analysis.statistics import Estimate, Score, crossed_estimate
from t5x_like.study.findings import Question
from t5x_like.study.scaling import FLOPS

_SCORES = [f"{measure.key}{suffix}" for measure in MEASURES for suffix in ("", "_stderr")]
_INTERVALS = [f"{measure.key}{suffix}" for measure in MEASURES for suffix in ("", "_low", "_high")]
_SIZES = ["parameters", "non_embedding_parameters"]
_SPENT = ["step", "tokens", "flops", "seconds"]
_CURVES = ["loss", "heldout_loss", "bits_per_byte", "native_bits_per_byte"]
_VERDICTS = [
    *("sweep", "finding", "judged_on", "finding_verdict", "first", "second", "metric", "within", "verdict", "seeds"),
    *("paper_first", "paper_second", "ours_first", "ours_second", "first_at_chance", "second_at_chance", "lead"),
    *("paper_speedup", "speedup", "speedup_is", "low", "high", "confidence", "reason"),
    *("seeds_needed", "examples_times", "would_be", "gap_may_be_noise", "obstacle", "tokens_times", "tokens_unknown"),
    *("statistics", "scope", "finding_denies"),
]


def results(study: Study) -> str:
    """Writes a row for each run that should exist."""
    return as_csv(*run_rows(study))


def run_rows(study: Study) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the columns, and a row for each run that should exist."""
    rows = [
        _place(cell) | _trained_as(sweep, cell) | _outcome(run)
        for sweep in study.sweeps
        for cell in sweep.models
        for run in cell.runs
    ]
    suites = [key + suffix for key in _suite_columns(study) for suffix in ("", "_stderr")]
    tasks = [measure.key for measure in _task_columns(study)]
    about = ["stage_architecture", "stage_objective", "device", "devices", "probe", "reason"]
    columns = [*_places(study), "seed", "status", *_SCORES, *tasks, *suites, *_SIZES, *_SPENT, *about]
    return list(dict.fromkeys(columns)), rows


def summary(study: Study) -> str:
    """Writes a row for each cell at each stage."""
    rows, suites, tasks = [], _suite_columns(study), _task_columns(study)
    for cell in study.models:
        row = _place(cell) | {"seeds": len(cell.finished), "probe": cell.probe} | (cell.budget if cell.record else {})
        for measure in filter(cell.scores, (*MEASURES, *tasks)):
            row |= _interval(measure.key, measure, cell.estimate(measure))
        for key, (suite, measure) in suites.items():
            if scores := list(cell.suite_scores(suite, measure).values()):
                row |= _interval(key, measure, crossed_estimate(scores))
        rows.append(row)
    scored = [key + suffix for key in (*(x.key for x in tasks), *suites) for suffix in ("", "_low", "_high")]
    return as_csv([*_places(study), "seeds", *_INTERVALS, *scored, "parameters", "tokens", "flops", "probe"], rows)


def sets(study: Study) -> str:
    """Writes a row for each set of each suite of each run."""
    rows = [
        _place(cell)
        | {"seed": run.entry.seed, "suite": suite, "set": name}
        | {"examples": found.examples, "prompts": found.prompts, "chance": found.chance}
        | _with_errors({measure.key: score for measure, score in found.scores.items()})
        for cell in study.models
        for run in cell.runs
        for suite, scores in run.suites.items()
        for name, found in scores.sets.items()
    ]
    scores = [measure.key + suffix for measure in SUITE_MEASURES for suffix in ("", "_stderr")]
    return as_csv([*_places(study), "seed", "suite", "set", "examples", "prompts", "chance", *scores], rows)


def verdicts(study: Study) -> str:
    """Writes a row for each comparison of each finding, on each measure. Numbers are in the units shown."""
    rows = []
    for sweep in study.sweeps:
        evidence = Evidence(sweep)
        for finding, (column, judgment) in itertools.product(sweep.findings, evidence.judgments.items()):
            about: dict[str, Any] = {"sweep": sweep.label, "finding": finding.name, "judged_on": column}
            about["statistics"] = sweep.statistics
            about |= {"finding_verdict": judgment.findings[finding.name].value, "finding_denies": finding.denies}
            rows += [about | {"reason": finding.not_covered}] if finding.not_covered else []
            for comparison, question in zip(finding.comparisons, finding.questions(column), strict=False):
                row = about | dataclasses.asdict(question) | {"verdict": judgment.questions[question].value}
                row["scope"] = str(question.scope)
                if question == comparison.question():
                    names = ["paper_speedup"] if len(comparison.paper) == 1 else ["paper_first", "paper_second"]
                    row |= zip(names, comparison.paper, strict=False)
                row |= _answer(evidence, question, judgment.confidence_of(question))
                rows.append(row | _needed(outlook(evidence, judgment, question)))
    return as_csv(_VERDICTS, rows)


def _answer(evidence: Evidence, question: Question, confidence: float) -> dict[str, Any]:
    answer = evidence.answer(question, confidence)
    if not isinstance(answer, Answer):
        return {"reason": answer}
    row: dict[str, Any] = {"seeds": answer.seeds, "confidence": confidence}
    if found := answer.speedup:
        return row | {"speedup": found.value, "speedup_is": found.kind, "low": found.low, "high": found.high}
    for side, score, at_chance in zip(("first", "second"), answer.scores, answer.at_chance, strict=True):
        row |= {f"ours_{side}": measure_of(question).scale * score, f"{side}_at_chance": at_chance}
    low, high = answer.ends(measure_of(question))
    return row | {"lead": answer.lead.value, "low": low, "high": high}


def _needed(found: PowerAnalysis | None) -> dict[str, Any]:
    if found is None:
        return {}
    row = {
        "obstacle": found.obstacle,
        "tokens_unknown" if isinstance(found.tokens, str) else "tokens_times": found.tokens,
    }
    if found.need.seeds is None:
        return row
    numbers = {"seeds_needed": found.need.seeds, "examples_times": found.need.examples}
    return row | numbers | {"would_be": found.need.verdict.value, "gap_may_be_noise": not found.grounded}


def curves(study: Study) -> str:
    """Writes a row for each logged step of each run."""
    rows = [
        logged | place | {"seed": run.entry.seed}
        for cell in study.models
        for place in [_place(cell)]
        for run in cell.runs
        for logged in run.metrics
    ]
    others = dict.fromkeys(name for run in study.runs for logged in run.metrics for name in logged)
    return as_csv([*_places(study), "seed", *_SPENT, *_CURVES, *others], rows)


def _place(cell: Cell) -> dict[str, Any]:
    """The architecture and the objective are those of pretraining, at every stage."""
    return {"sweep": cell.sweep, "cell": cell.name, "stage": cell.stage} | cell.pretrained_as | _axes(cell.values)


def _axes(values: Mapping[str, Any]) -> dict[str, Any]:
    """The column `flops` is for those spent."""
    return {"budget" if axis == FLOPS else axis: value for axis, value in values.items()}


def _trained_as(sweep: Sweep, cell: Cell) -> dict[str, Any]:
    config = cell.record and cell.record.config
    objective = "finetuning" if sweep.stage(cell.stage).finetunes else config and config.objective
    return {"stage_architecture": config and config.architecture, "stage_objective": objective}


def _task_columns(study: Study) -> list[Measure]:
    return list(dict.fromkeys(measure for run in study.runs for measure in run.scores if measure not in MEASURES))


def _suite_columns(study: Study) -> dict[str, tuple[str, Measure]]:
    found = [(name, suite) for sweep in study.sweeps for name in sweep.folder.suites if (suite := sweep.suite(name))]
    return {f"{name}_{x.key}": (name, x) for name, suite in found for x in SUITE_MEASURES if suite.having(x)}


def _interval(key: str, measure: Measure, estimate: Estimate) -> dict[str, float]:
    if estimate.margin is None:
        return {key: estimate.mean}
    low, high = measure.interval(estimate)
    return {key: estimate.mean, f"{key}_low": low, f"{key}_high": high}


def _with_errors(scores: Mapping[str, Score | None]) -> dict[str, float]:
    present = {key: score for key, score in scores.items() if score}
    errors = {f"{key}_stderr": score.stderr for key, score in present.items() if score.examples > 1}
    return {key: score.value for key, score in present.items()} | errors


def _outcome(run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"seed": run.entry.seed, "status": run.state.value, "probe": run.probe, "reason": run.reason}
    row |= _with_errors({measure.key: score for measure, score in run.scores.items()})
    for name, suite in run.suites.items():
        row |= _with_errors({f"{name}_{measure.key}": suite.score(measure) for measure in SUITE_MEASURES})
    if run.record:
        row |= {name: getattr(run.record.cost, name) for name in _SIZES}
        row |= {"device": run.record.device, "devices": run.record.devices}
    if run.metrics:
        row |= {name: run.metrics[-1].get(name) for name in _SPENT}
    return row


def _places(study: Study) -> list[str]:
    axes = _axes(dict.fromkeys(axis for sweep in study.sweeps for axis in sweep.axes))
    return ["sweep", "cell", "architecture", "objective", *axes, "stage"]


def as_csv(fields: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    """Writes rows as CSV in which no text can act as a formula."""
    columns = dict.fromkeys(fields)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = words.visible(words.plain(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
