"""How many more seeds, examples or tokens the unresolved findings would need."""

from collections import Counter

from t5x_like.study.analysis import words
from t5x_like.study.analysis.evidence import Evidence
from t5x_like.study.analysis.outlook import PowerAnalysis, outlook
from t5x_like.study.analysis.runs import Study
from t5x_like.study.analysis.verdicts import Verdict, for_finding
from t5x_like.study.findings import HOLM, Finding, Question
from t5x_like.study.report.document import Block, Group, Heading, Paragraph, Section, Table, Value
from t5x_like.study.report.sections import findings

_METHOD = (
    "These are the seeds, in all, at which each interval would give a verdict under the same correction, if the gap "
    "and the noise seen here are the true ones. A study of that size has about even odds of a verdict. Where the "
    "examples' margin alone is too wide, no number of seeds would do, and the multiple of each set's examples that "
    "would is given too; a set may not have that many. ‡ marks a comparison that even an uncorrected 95% interval "
    "leaves open: its gap may be noise, and then the true need is unknown and may be endless."
)
_HOLM = " Holm's correction is taken as it stands here. It eases as other findings get verdicts, so fewer seeds may do."
_NOTE = (
    "A finding is contradicted as soon as one comparison is, and reproduced only when all are. Plan a new study with "
    "these numbers: adding seeds until a verdict appears makes wrong verdicts likelier."
)
_TOKENS = (
    "Tokens can be estimated only from a gap that was measured during training and has a trend that the seeds agree "
    "on. The estimate carries that trend on, so it is a guess."
)


def section(study: Study) -> Section | None:
    """Writes the section on what the findings without a verdict would need."""
    blocks: list[Block] = []
    for sweep in study.sweeps:
        evidence = Evidence(sweep)
        outlooks = {
            column: {x: found for x in judgment.questions if (found := outlook(evidence, judgment, x))}
            for column, judgment in evidence.judgments.items()
        }
        if not any(outlooks.values()):
            continue
        blocks += [Heading(sweep.label)] if len(study.sweeps) > 1 else []
        if max(len(cell.finished) for cell in sweep.models) < 2:
            blocks.append(Paragraph("One seed says nothing of the noise. Run at least three, and report again."))
            continue
        rows: list[list[Value | str]] = [
            [finding.name, *(_overall(evidence, finding, column, outlooks[column]) for column in outlooks)]
            for finding in sweep.findings
            if any(judgment.findings[finding.name] is Verdict.NOT_RESOLVED for judgment in evidence.judgments.values())
        ]
        header = ["Finding", *(f"On {findings.title(column)}" for column in outlooks)]
        overview = [Table(header, rows, note=_NOTE, text_columns=len(header), stacked=True)] if rows else []
        tables = [_comparisons(evidence, column, found) for column, found in outlooks.items() if found]
        blocks += [Paragraph(_METHOD + _HOLM * (sweep.statistics == HOLM)), *overview, Paragraph(_tokens(outlooks))]
        blocks.append(Group(tables, "details", "Each unresolved comparison"))
    return Section("What the unresolved findings need", blocks) if blocks else None


def _overall(evidence: Evidence, finding: Finding, column: str, outlooks: dict[Question, PowerAnalysis]) -> Value:
    judgment, questions = evidence.judgments[column], finding.questions(column)
    if (verdict := judgment.findings[finding.name]) is not Verdict.NOT_RESOLVED:
        return Value(verdict if questions else "–")
    found = [outlooks[question] for question in questions if question in outlooks]

    def entry(needed: PowerAnalysis) -> Value:
        return _entry(needed._replace(need=needed.need._replace(verdict=for_finding(finding, needed.need.verdict))))

    if against := [each for each in found if each.need.verdict is Verdict.CONTRADICTED]:
        return entry(min(against, key=lambda each: (not each.grounded, each.need.examples, each.need.seeds)))
    if any(judgment.questions[question] is Verdict.NOT_RUN for question in questions):
        return Value("its other runs", "some comparisons did not run")
    if stuck := [each for each in found if each.need.seeds is None]:
        return _entry(stuck[0])
    most = found[0].need._replace(
        seeds=max(each.need.seeds or 0 for each in found),
        examples=max(each.need.examples for each in found),
        examples_bind=any(each.need.examples_bind for each in found),
    )
    return entry(found[0]._replace(need=most, grounded=all(each.grounded for each in found)))


def _entry(found: PowerAnalysis) -> Value:
    if (seeds := found.need.seeds) is None:
        return Value("out of reach", found.obstacle)
    examples = f" and {found.need.examples:g}× the examples" if found.need.examples > 1 else ""
    # The sign of a gap that may be noise foretells nothing.
    details = [f"to be {found.need.verdict}"] * found.grounded + ["seeds alone cannot"] * found.need.examples_bind
    return Value(words.count(seeds, "seed") + examples + ("‡" if not found.grounded else ""), "; ".join(details))


def _tokens(outlooks: dict[str, dict[Question, PowerAnalysis]]) -> str:
    found = [each.tokens for column in outlooks.values() for each in column.values()]
    reasons = Counter(each for each in found if isinstance(each, str))
    text = (
        f"{_TOKENS} These runs give one for {len(found) - reasons.total()} of {words.count(len(found), 'comparison')}"
    )
    others = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common())
    return f"{text}. Why not for the others: {others}." if others else f"{text}."


def _comparisons(evidence: Evidence, column: str, outlooks: dict[Question, PowerAnalysis]) -> Table:
    rows: list[list[Value | str]] = []
    for question, found in outlooks.items():
        names = [finding.name for finding in evidence.sweep.findings if question in finding.questions(column)]
        tokens = "unknown" if isinstance(found.tokens, str) else f"about {found.tokens:g}×"
        rows.append([", ".join(names), findings.pair(evidence.sweep, question), question.metric, _entry(found), tokens])
    header = ["Finding", "Comparison", "Measure", "Needs", "Or tokens"]
    return Table(header, rows, f"On {findings.title(column)}", text_columns=len(header), stacked=True)
