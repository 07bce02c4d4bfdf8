"""From intervals to verdicts, with the chance of any wrong one held to a stated rate."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from t5x_like.study.findings import BONFERRONI, HOLM, METRIC, Finding, Question, check_statistics

ERROR_RATE = 0.05


class Verdict(enum.StrEnum):
    """Says what the runs make of a claim."""

    REPRODUCED = "reproduced"
    CONTRADICTED = "contradicted"
    NOT_RESOLVED = "not resolved"
    NOT_RUN = "not run"
    NOT_COVERED = "not covered"


_OPPOSITE = {Verdict.REPRODUCED: Verdict.CONTRADICTED, Verdict.CONTRADICTED: Verdict.REPRODUCED}


class PairedDifference(NamedTuple):
    """How much better the first of two models is. One seed leaves both ends of the interval infinite."""

    value: float
    low: float = -math.inf
    high: float = math.inf
    guessing: bool = False  # No model in the comparison is known to differ from chance.
    identical: bool = False  # They score the same on every example, so what differs between them has no effect.


class Judgment(NamedTuple):
    """Holds the verdicts on a sweep's findings, and the confidence at which each was tested."""

    confidence: float  # Of each interval that is not in `stricter`.
    tested: int  # How many distinct questions the runs can answer.
    questions: dict[Question, Verdict]
    findings: dict[str, Verdict]  # By name.
    stricter: Mapping[Question, float] = MappingProxyType({})  # Of questions whose lead goes against the claim.

    def confidence_of(self, question: Question) -> float:
        """The confidence of the interval that gave the question its verdict."""
        return self.stricter.get(question, self.confidence)


_Lead: TypeAlias = Callable[[Question, float], PairedDifference | None]
_Asked: TypeAlias = Mapping[str, Sequence[Question]]  # By the finding's name.


def judge(findings: Sequence[Finding], lead: _Lead, column: str = METRIC, statistics: str = BONFERRONI) -> Judgment:
    """Gives each finding a verdict, so that the chance that any is wrong is at most ERROR_RATE.

    `lead` answers a question at a confidence, or gives None if the runs cannot.
    """
    check_statistics(statistics)
    asked = {finding.name: finding.questions(column) for finding in findings}
    questions = dict.fromkeys(question for group in asked.values() for question in group)
    answered = {question: found for question in questions if (found := lead(question, 1 - ERROR_RATE)) is not None}
    judgment = (_holm if statistics == HOLM else _bonferroni)(asked, answered, lead)
    return judgment._replace(findings={x.name: for_finding(x, judgment.findings[x.name]) for x in findings})


def for_finding(finding: Finding, verdict: Verdict) -> Verdict:
    """Turns a verdict on comparisons into one on their finding, which may deny them."""
    return _OPPOSITE.get(verdict, verdict) if finding.denies else verdict


def _bonferroni(asked: _Asked, answered: Mapping[Question, PairedDifference], lead: _Lead) -> Judgment:
    """Makes the intervals of all distinct questions hold together. A verdict is wrong only if one of them misses."""
    return _verdicts(asked, lead, len(answered), 1 - ERROR_RATE / max(len(answered), 1), {})


def _holm(asked: _Asked, answered: Mapping[Question, PairedDifference], lead: _Lead) -> Judgment:
    """Shares the error rate among the findings that are still open, again and again until no more get a verdict.

    To be reproduced wrongly, a finding must pass on a comparison that is false, however many others it has. So those
    need no correction (an intersection-union test). Any one of them can contradict it, so for that they share its rate.
    """
    ran = {name: own for name, group in asked.items() if (own := answered.keys() & group)}
    # A question has one interval throughout a report: that of the largest finding that asks it.
    sharing = {
        question: max(len(own) for own in ran.values() if question in own)
        for question, found in answered.items()
        if _goes_against(found, question.within)
    }
    still_open = len(ran)
    while True:
        rate = ERROR_RATE / max(still_open, 1)
        stricter = {question: 1 - rate / count for question, count in sharing.items()}
        judgment = _verdicts(asked, lead, len(answered), 1 - rate, stricter)
        left = sum(judgment.findings[name] is Verdict.NOT_RESOLVED for name in ran)
        if not 0 < left < still_open:
            return judgment
        still_open = left


def _goes_against(lead: PairedDifference, within: float | None) -> bool:
    return lead.value <= 0 if within is None else abs(lead.value) >= within


def _verdicts(asked: _Asked, lead: _Lead, tested: int, confidence: float, stricter: dict[Question, float]) -> Judgment:
    questions = dict.fromkeys(question for group in asked.values() for question in group)
    verdicts = {each: decide(lead(each, stricter.get(each, confidence)), each.within) for each in questions}
    overall = {name: combine(verdicts[question] for question in group) for name, group in asked.items()}
    return Judgment(confidence, tested, verdicts, overall, stricter)


def decide(lead: PairedDifference | None, within: float | None) -> Verdict:
    """Gives one comparison its verdict.

    The claim is a range of leads. It is reproduced if the interval lies inside it, and contradicted if outside.

    An interval leaves out its ends. That matters for curves of equal length, which bound a speed-up by exactly 1.
    """
    if lead is None:
        return Verdict.NOT_RUN
    least, most = (0, math.inf) if within is None else (-within, within)
    if (lead.low < least and lead.high <= least) or lead.low > most:
        return Verdict.CONTRADICTED
    vacuous = within is not None and (lead.guessing or lead.identical)  # Level, whatever the claim is worth.
    inside = least <= lead.low and least < lead.high <= most
    return Verdict.REPRODUCED if inside and not vacuous else Verdict.NOT_RESOLVED


def combine(verdicts: Iterable[Verdict]) -> Verdict:
    """Gives a finding its verdict, from those on all the comparisons that it claims."""
    found = set(verdicts)
    if not found:
        return Verdict.NOT_COVERED
    if Verdict.CONTRADICTED in found:
        return Verdict.CONTRADICTED
    return found.pop() if len(found) == 1 else Verdict.NOT_RESOLVED
