"""Results of prompted evaluation: a value for each example, the scores made of them, and their stored form.

A score is the mean over a prompt's examples, then the median over a set's prompts, then the mean over a suite's sets.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from t5x_like.errors import UserError
from t5x_like.evaluation.bootstrap import draws
from t5x_like.evaluation.parts import PARTED
from t5x_like.evaluation.suites import SUITES
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.storage import paths

# One prompt's examples, as arrays of one length. `id` is the row's number in its split, so it pairs examples across
# prompts and runs. Tasks with choices have `acc`, `acc_norm`, `logprob` (of the right choice, in nats), `probability`
# (its share among the choices), `bytes` (its size), `chance`, `prediction`, `label` and `choice_logprobs`.
# Minimal pairs also have `native_acc` and `native_logprobs`.
Examples = dict[str, np.ndarray]

MEANS = ("acc", "native_acc", "acc_norm", "exact_match", "f1", "probability", "logprob")
_PERPLEXITIES = {"token_perplexity": "tokens", "word_perplexity": "words", "byte_perplexity": "bytes"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that makes one evaluation of a task differ from another. None leaves the choice to the task or the model."""

    limit: int | None = None
    shots: int = 0
    seed: int = 0
    split: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    stride: int | None = None
    dtype: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class SetResult:
    """Holds one set's values for each prompt and example, and the scores made of them."""

    prompts: dict[str, Examples]
    fingerprint: str = ""  # Of the rendered examples. Two results pair only if theirs agree.
    split: str = ""
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # Such as examples that were cut to fit.
    dtype: str = ""  # What the model computed in. It is empty where a stored result does not say.
    name: str = ""  # It seeds the bootstrap, so that the sets of a suite are resampled independently.
    native_scorer: str = ""  # Of minimal pairs: the one behind `native_acc`.

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.unique(np.concatenate([examples["id"] for examples in self.prompts.values()]))

    def has(self, field: str) -> bool:
        return all(field in examples for examples in self.prompts.values())

    def table(self, field: str) -> np.ndarray:
        """float[prompt, example], in the order of `ids`. NaN marks a row that a prompt does not apply to."""
        table = np.full((len(self.prompts), len(self.ids)), np.nan)
        for row, examples in zip(table, self.prompts.values(), strict=True):
            row[np.searchsorted(self.ids, examples["id"])] = examples[field]
        return table

    @property
    def chance(self) -> float | None:
        return float(aggregate({"": self.table("chance")})) if self.has("chance") else None

    @functools.cached_property
    def metrics(self) -> dict[str, float | None]:
        """Each score, and its standard error over examples as NAME_stderr. One example has none."""
        found = {name: _estimate(self.name, self.table(name)) for name in MEANS if self.has(name)}
        if self.has("logprob"):
            nats = -self.table("logprob")
            found["bits_per_byte"] = _estimate(self.name, nats / math.log(2), self.table("bytes"))
            if self.has("words"):  # Whole documents.
                found |= {
                    name: _exp(*_estimate(self.name, nats, self.table(unit))) for name, unit in _PERPLEXITIES.items()
                }
            elif self.has("greedy"):  # Open answers, as in LAMBADA.
                found["perplexity"] = _exp(*_estimate(self.name, nats))
        return {name + end: x for name, pair in found.items() for end, x in zip(("", "_stderr"), pair, strict=True)}

    def to_record(self) -> dict[str, Any]:
        prompts = {name: {key: x.tolist() for key, x in examples.items()} for name, examples in self.prompts.items()}
        about = {"fingerprint": self.fingerprint, "split": self.split, "counts": self.counts, "dtype": self.dtype}
        about |= {"native_scorer": self.native_scorer} if self.native_scorer else {}
        return about | {"chance": self.chance, "metrics": self.metrics, "prompts": prompts}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "SetResult":
        prompts = {name: {key: column(x) for key, x in found.items()} for name, found in record["prompts"].items()}
        about = record["fingerprint"], record["split"], record["counts"], record.get("dtype", "")
        return cls(prompts, *about, native_scorer=record.get("native_scorer", ""))


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A suite, or a task, which is a suite of one set."""

    name: str
    sets: dict[str, SetResult]
    settings: Settings = dataclasses.field(default_factory=Settings)
    step: int | None = None
    missing: tuple[str, ...] = ()
    weights: str = ""  # A fingerprint of the model.

    def __post_init__(self) -> None:
        named = {name: x if x.name == name else dataclasses.replace(x, name=name) for name, x in self.sets.items()}
        object.__setattr__(self, "sets", named)

    def tables(self, field: str) -> dict[str, np.ndarray]:
        """What `aggregate` takes."""
        return {name: found.table(field) for name, found in self.sets.items()}

    @property
    def native_scorer(self) -> str:
        return next(iter(self.sets.values())).native_scorer

    @property
    def chance(self) -> float | None:
        """The `acc` of guessing, over the sets that are present."""
        known = all(found.has("chance") for found in self.sets.values())
        return float(aggregate(self.tables("chance"))) if known else None

    @functools.cached_property
    def metrics(self) -> dict[str, float | None]:
        """The mean of each score that every set has. Sets are independent, so their errors add in quadrature."""
        each: list[dict[str, Any]] = [found.metrics for found in self.sets.values()]
        metrics: dict[str, float | None] = {}
        for name in (name for name in each[0] if all(name in other for other in each)):
            values = [other[name] for other in each]
            total = None if None in values else math.hypot(*values) if name.endswith("_stderr") else sum(values)
            metrics[name] = None if total is None else total / len(values)
        return metrics

    def to_record(self) -> dict[str, Any]:
        about = {"task": self.name, "step": self.step, "weights": self.weights, **dataclasses.asdict(self.settings)}
        sets = {name: found.to_record() for name, found in self.sets.items()}
        return about | {"missing": list(self.missing), "chance": self.chance, "metrics": self.metrics, "sets": sets}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Result":
        settings = Settings(**{field.name: record[field.name] for field in dataclasses.fields(Settings)})
        sets = {name: SetResult.from_record(found) for name, found in record["sets"].items()}
        return cls(record["task"], sets, settings, record["step"], tuple(record["missing"]), record["weights"])


def column(values: Sequence[Any]) -> np.ndarray:
    """Makes a field of `Examples`. Lists and texts vary in length, so they stay Python objects."""
    return np.fromiter(values, object) if values and isinstance(values[0], list | str) else np.array(values)


def summary(results: Mapping[str, Result]) -> dict[str, dict[str, Any]]:
    """Returns {task: {metric: value}}. A suite is followed by its sets, as SUITE:SET, and lists any `missing` ones."""
    found: dict[str, dict[str, Any]] = {}
    for name, result in results.items():
        members = {f"{name}:{member}": Result(member, {member: one}) for member, one in result.sets.items()}
        is_suite = name in SUITES or (name in PARTED and name not in result.sets)
        for key, one in ({name: result} | (members if is_suite else {})).items():
            counts = sum((collections.Counter(each.counts) for each in one.sets.values()), collections.Counter())
            about = {"chance": one.chance, "examples": sum(len(each.ids) for each in one.sets.values()), **counts}
            found[key] = {**one.metrics, **{field: value for field, value in about.items() if value is not None}}
            if one.native_scorer:
                found[key]["native_scorer"] = one.native_scorer
            if one.missing:
                found[key]["missing"] = list(one.missing)
    return found


def aggregate(
    values: Mapping[str, np.ndarray],
    weights: Mapping[str, np.ndarray] | None = None,
    per: Mapping[str, np.ndarray] | None = None,
) -> np.ndarray:
    """Computes a suite's score from each set's values[..., prompt, example]. NaN means that a prompt does not apply.

    weights[..., example] count how often a bootstrap drew each example. With per[..., prompt, example], such as bytes,
    a prompt's score is a ratio of sums. Leading axes broadcast: values[seed, prompt, example] with
    weights[resample, 1, example] give [resample, seed].
    """
    scores = []
    for name, table in values.items():
        own = prompt_scores(table, None if weights is None else weights[name], None if per is None else per[name])
        means = np.sort(own, axis=-1)  # A prompt without a score sorts last, and the median leaves it out.
        count = (~np.isnan(means)).sum(axis=-1, keepdims=True)
        middle = np.take_along_axis(means, np.concatenate([(count - 1) // 2, count // 2], axis=-1), axis=-1)
        scores.append(middle.mean(axis=-1))
    return np.mean(scores, axis=0)


def prompt_scores(table: np.ndarray, weights: np.ndarray | None = None, per: np.ndarray | None = None) -> np.ndarray:
    """Computes each prompt's score on one set. It is NaN where a resample has none of that prompt's examples."""
    applies, weight = ~np.isnan(table), np.ones(table.shape[-1]) if weights is None else np.asarray(weights, float)
    above, below = (
        np.einsum("...pe,...e->...p", np.where(applies, x, 0.0), weight, optimize=True)
        for x in (table, 1.0 if per is None else per)
    )
    return above / np.where(below > 0, below, np.nan)


def _estimate(name: str, table: np.ndarray, per: np.ndarray | None = None) -> tuple[float, float | None]:
    """A set's score and standard error. A median has no formula for it, so it is bootstrapped."""
    (prompts, count), below = table.shape, None if per is None else {"": per}
    score = float(aggregate({"": table}, per=below))
    if count < 2:
        return score, None
    if prompts == 1:
        sizes = np.ones(count) if per is None else per[0]
        return score, float(np.std(table[0] - score * sizes, ddof=1) / sizes.mean() / math.sqrt(count))
    return score, float(np.std(aggregate({"": table}, {"": draws(name, count)}, below), ddof=1))


def _exp(value: float, error: float | None) -> tuple[float, float | None]:
    grown = math.exp(min(value, 600))  # JSON has no infinity.
    return grown, None if error is None else grown * error


def record_name(task: str, settings: Settings, step: int | None = None) -> str:
    """Names a result's place in a run: evaluation/t0, evaluation/t0.limit-200.shots-4, evaluation/t0.step-500.

    Only what differs from the default is named, and `step` is None for the last step of training.
    """
    changed = {name: x for name, x in dataclasses.asdict(settings).items() if x != getattr(Settings, name)}
    parts = [task, *(f"{name}-{x}" for name, x in (changed | {"step": step}).items() if x is not None)]
    return "evaluation/" + re.sub(r"[^\w.-]+", "_", ".".join(parts))


def forget_results_after(run: RunFolder, step: int) -> None:
    """Deletes the results that training on from `step` outdates. One that names no step was of the earlier last one."""
    for path in list(run.path.glob("evaluation/*")):
        named = re.search(r"\.step-(\d+)\.(json|unfinished)$", path.name)
        if named and int(named[1]) <= step:
            continue
        if path.is_dir():
            paths.remove(path)
        else:
            path.unlink(missing_ok=True)


def read_result(run: RunFolder, name: str) -> Result | None:
    """Returns the result stored under a name from `record_name`, if there is one."""
    return _parse(run, name, run.read(name)) if run.has(name) else None


def read_results(run: RunFolder, task: str | None = None) -> list[Result]:
    """Reads a run's finished results, or those of one task. Their `step` and `settings` tell them apart."""
    names = sorted(f"evaluation/{path.stem}" for path in run.path.glob("evaluation/*.json"))
    records = ((name, run.read(name)) for name in names)
    return [_parse(run, name, x) for name, x in records if "sets" in x and "task" in x and task in (None, x["task"])]


def _parse(run: RunFolder, name: str, record: dict[str, Any]) -> Result:
    try:
        return Result.from_record(record)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{run.path / name}.json is damaged ({error!r}). Delete it, and evaluate again.") from error
