"""A finding is a claim that a grid can test: comparisons between its models, with the numbers that were published."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from t5x_like.config import schema
from t5x_like.errors import UserError, unknown

CHANCE = "chance"
HELDOUT, SPEEDUP = "heldout", "speedup"
# The columns of verdicts, beside one for each primary measure.
METRIC, PROXY = "metric", "proxy"
HOLM, BONFERRONI = "holm", "bonferroni"  # The ways to keep the verdicts to their error rate.
# A metric is SOURCE/MEASURE. Any other source is the name of a suite.
_MEASURES = {
    HELDOUT: ("bits_per_byte", "accuracy", "native_bits_per_byte", "native_accuracy"),
    SPEEDUP: ("final", "reached"),
}
_SUITE_MEASURES = ("acc", "native_acc", "exact_match", "probability", "logprob", "bits_per_byte")
_WITH_CHANCE = ("acc", "probability", "accuracy", "native_accuracy")


@dataclasses.dataclass(frozen=True)
class Scope:
    """Says which of a suite's sets and prompts a comparison is on. By default it is the suite's own score."""

    sets: tuple[str, ...] = ()  # Only these.
    minus: tuple[str, ...] = ()  # The score on these sets is taken away, so the claim is of a larger lead than there.
    against: str = ""  # The suite that the second model is scored on, if it is another. Only shared sets count.
    prompts: Literal["median", "mean", "best"] = "median"  # Of each set's prompts.

    def __str__(self) -> str:
        parts = [f"on {', '.join(self.sets)}"] * bool(self.sets) + [f"minus {', '.join(self.minus)}"] * bool(self.minus)
        parts += [f"against {self.against}"] * bool(self.against)
        return "; ".join(parts + [f"{self.prompts} prompt"] * (self.prompts != "median"))


@dataclasses.dataclass(frozen=True)
class Question:
    """Is `first` better than `second`? Or, given `within`, is it level with it?"""

    first: str  # STAGE/CELL
    second: str  # STAGE/CELL, or "chance".
    metric: str
    within: float | None = None  # In the units shown: points, for a metric in percent.
    scope: Scope = Scope()

    @property
    def source(self) -> str:
        return self.metric.rpartition("/")[0]

    @property
    def measure(self) -> str:
        return self.metric.rpartition("/")[2]


@dataclasses.dataclass(frozen=True)
class Primary:
    """A measure declared beforehand to be what the study is judged on. Those of one name share a column."""

    name: str = ""
    metric: str = ""
    within: float | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Claims that one model beats another on a metric, or is within a margin of it."""

    first: str = ""
    second: str = ""
    metric: str = ""
    within: float | None = None
    paper: tuple[float, ...] = ()  # The two published scores, or the speed-up.
    proxy: str = ""  # A metric that still moves in small models. It gets a verdict of its own.
    proxy_within: float | None = None
    primary: tuple[Primary, ...] = ()
    scope: Scope = Scope()  # For all of its measures.

    def question(self, column: str = METRIC) -> Question:
        """A comparison without a proxy is asked on its own metric both times."""
        measures = {METRIC: (self.metric, self.within)} | {x.name: (x.metric, x.within) for x in self.primary}
        measures[PROXY] = (self.proxy, self.proxy_within) if self.proxy else measures[METRIC]
        return Question(self.first, self.second, *measures[column], self.scope)


@dataclasses.dataclass(frozen=True)
class Finding:
    """Holds a published claim, and the comparisons that test it."""

    name: str = ""
    claim: str = ""
    comparisons: tuple[Comparison, ...] = ()  # The claim is that all of them hold.
    note: str = ""
    not_covered: str = ""  # Why the grid cannot test it.
    denies: bool = False  # Makes the claim that not all of the comparisons hold.

    @property
    def primary(self) -> list[str]:
        return [each.name for comparison in self.comparisons[:1] for each in comparison.primary]

    def questions(self, column: str) -> list[Question]:
        """There are none on a primary measure that only other findings name."""
        return [each.question(column) for each in self.comparisons if column in (METRIC, PROXY, *self.primary)]


def columns(findings: Sequence[Finding]) -> list[str]:
    """Returns what the findings are judged on, with the primary measures first."""
    has_proxy = any(comparison.proxy for finding in findings for comparison in finding.comparisons)
    return [*dict.fromkeys(name for finding in findings for name in finding.primary), METRIC, *[PROXY] * has_proxy]


def check_statistics(name: object) -> None:
    """Refuses a way of reaching verdicts that there is not."""
    if name not in (HOLM, BONFERRONI):
        raise unknown("method of statistics", str(name), (HOLM, BONFERRONI))


def read_findings(findings: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """Refuses a malformed finding. Whether its models ran is for the report to say."""
    if not isinstance(findings, list | tuple):
        raise UserError(f"findings is a {type(findings).__name__}. Give a tuple of dicts, one for each finding.")
    found = []
    for number, given in enumerate(findings):
        try:
            found.append(_finding(given))
        except UserError as error:
            raise UserError(f"findings[{number}]: {str(error).replace('config field', 'field')}") from error
    if repeated := [name for name, count in Counter(finding.name for finding in found).items() if count > 1]:
        raise UserError(f"Two findings are named '{repeated[0]}'. Give each its own name.")
    return found


def _finding(given: Any) -> Finding:
    if not isinstance(given, Mapping):
        raise UserError(f"It is a {type(given).__name__}. Give a dict with a name, a claim and comparisons.")
    finding = schema.build(Finding, given)
    if not (finding.name and finding.claim):
        raise UserError("It lacks a name or a claim. Give both.")
    if bool(finding.comparisons) == bool(finding.not_covered):
        raise UserError("Give either comparisons, or not_covered with the reason why the grid cannot test it.")
    for comparison in finding.comparisons:
        _check(comparison.question())
        _check(comparison.question(PROXY))
        _check_primary(comparison, finding.primary)
        if comparison.proxy and (comparison.within is None) != (comparison.proxy_within is None):
            raise UserError("A comparison with a proxy has only one of within and proxy_within. Give both or neither.")
        wanted = "the speed-up" if comparison.question().source == SPEEDUP else "the scores of first and second"
        if len(comparison.paper) not in (0, 1 if comparison.question().source == SPEEDUP else 2):
            raise UserError(f"paper is {list(comparison.paper)}. Give a list with {wanted}, or leave it out.")
    return finding


def _check_primary(comparison: Comparison, wanted: list[str]) -> None:
    names = [each.name for each in comparison.primary]
    if len(set(names) - {"", METRIC, PROXY}) < len(names):
        raise UserError(f"The primary measures are named {names}. Give each its own name, other than metric or proxy.")
    if set(names) != set(wanted):
        raise UserError(f"One comparison has the primary measures {wanted} and another {names}. Give all the same.")
    for each in comparison.primary:
        _check(comparison.question(each.name))
        if (comparison.within is None) != (each.within is None):
            raise UserError(f"Only one of a comparison and its primary '{each.name}' has within. Give both or neither.")


def _check(question: Question) -> None:
    for model in [question.first] + ([question.second] if question.second != CHANCE else []):
        if model.count("/") != 1 or not all(model.split("/")):
            raise UserError(f"A comparison names the model '{model}'. Write STAGE/CELL: 'pretrain/causal_decoder-lm'.")
    if question.first == question.second and not question.scope.against:
        raise UserError(f"'{question.first}' is compared with itself. Name another model as second.")
    if not question.source:
        raise UserError(f"A metric is '{question.metric}'. Write SOURCE/MEASURE: 't0/acc' or 'heldout/bits_per_byte'.")
    if question.measure not in (measures := _MEASURES.get(question.source, _SUITE_MEASURES)):
        raise unknown(f"measure of {question.source}", question.measure, measures)
    if question.second == CHANCE and question.measure not in _WITH_CHANCE:
        raise UserError(f"{question.metric} has no chance level. Compare with chance on an accuracy or a probability.")
    _check_scope(question)
    if question.within is not None and question.source == SPEEDUP:
        raise UserError("A speed-up is tested for being above 1. Leave out within.")
    if question.within is not None and question.within <= 0:
        raise UserError(f"A comparison's margin is {question.within:g}. It must be above 0.")


def _check_scope(question: Question) -> None:
    scope = question.scope
    if scope != Scope() and question.source in _MEASURES:
        raise UserError(f"{question.metric} has no sets or prompts. Leave out scope, or compare on a suite.")
    if question.second == CHANCE and (scope.minus or scope.against):
        raise UserError("A scope's minus and against are for two models. Name one as second.")
    if (scope.against or scope.prompts != "median") and question.measure not in _WITH_CHANCE:
        raise UserError(f"Each prompt has answers of its own, so {question.measure} cannot compare prompts. Use acc.")
