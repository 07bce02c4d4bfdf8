"""The published findings, ours beside them, and a verdict on each."""

import math
from collections import Counter
from collections.abc import Iterator

from t5x_like.study.analysis import words
from t5x_like.study.analysis.evidence import Answer, Evidence, measure_of
from t5x_like.study.analysis.measures import Measure
from t5x_like.study.analysis.pooling import POOLED_SEEDS, pooled_critical_value
from t5x_like.study.analysis.runs import Study, Sweep
from t5x_like.study.analysis.statistics import critical_value
from t5x_like.study.analysis.verdicts import ERROR_RATE, Judgment, Verdict, for_finding
from t5x_like.study.findings import CHANCE, HOLM, METRIC, PROXY, SPEEDUP, Comparison, Finding, Question
from t5x_like.study.report.document import Block, Heading, Paragraph, Section, Table, Tone, Value

_COLUMNS = {METRIC: "the paper's metric", PROXY: "the small-model measure"}
_TONES: dict[Verdict, Tone] = {
    Verdict.REPRODUCED: "good",
    Verdict.CONTRADICTED: "bad",
    Verdict.NOT_RESOLVED: "open",
    Verdict.NOT_RUN: "absent",
}
_UNRUN = {Verdict.NOT_RUN, Verdict.NOT_COVERED}
_RULE = (
    "A finding is reproduced when all of its comparisons are, and contradicted when any is. Not resolved means that "
    "these runs cannot tell, not that there is no difference."
)
_DENIES = "The finding denies that all of these hold, so one that is contradicted reproduces it."
_PROXIES = (
    " Accuracy stays at chance in small models, so each finding is judged again on a measure that still moves, which "
    "the grid fixed beforehand. That verdict is about that measure, and does not show that the paper's metric would "
    "agree."
)
_PRIMARY = (
    " The grid declares its primary measures, because accuracy can stay at chance in small models. A verdict on one "
    "is about that measure, and does not show that the paper's metric would agree. Bits per byte on a suite, for one, "
    "also falls when a model learns only what an answer looks like."
)
_READING = (
    "A lead is how much better the first model is, so positive agrees with “over” whatever the measure. Its interval "
    "is paired by seed and by example, and is the one that gave the verdict. A speed-up's is over seeds only. "
    "† marks a score that these runs cannot tell from chance; two such models are never called level, and nor "
    "are two with identical scores, where what differs between them has no effect."
)
_HOLM = (
    "Each interval is corrected for the number of findings, by Holm's method. One that goes against its claim is also "
    "corrected for the number of its finding's comparisons, since any one of them can contradict it. The error rate "
    f"holds for findings, and not for single comparisons. With {' or '.join(map(str, POOLED_SEEDS))} seeds, the two "
    "models' variances over seeds are pooled."
)
_BONFERRONI = "Each interval is corrected for the number of comparisons, by Bonferroni's method."


def overview(study: Study) -> Section | None:
    """Writes the section that lists the findings with their verdicts."""
    blocks: list[Block] = []
    for sweep in (sweep for sweep in study.sweeps if sweep.findings):
        evidence = Evidence(sweep)
        blocks += [Heading(sweep.label)] if len(study.sweeps) > 1 else []
        if covered := [finding for finding in sweep.findings if finding.comparisons]:
            header = ["", "Claim", *(f"On {title(column)}" for column in evidence.judgments)]
            rows: list[list[Value | str]] = [
                [finding.name, finding.claim, *(_overall(evidence, finding, x) for x in evidence.judgments)]
                for finding in covered
            ]
            table = Table(header, rows, note=_correction(evidence), text_columns=len(header), stacked=True)
            caveat = _PRIMARY if any(x.primary for x in covered) else _PROXIES * (PROXY in evidence.judgments)
            blocks += [Paragraph(_RULE + caveat), table]
        if others := [[each.name, each.claim, each.not_covered] for each in sweep.findings if each.not_covered]:
            blocks.append(Table(["", "Claim", "Why not"], others, "Not covered by this grid", text_columns=3))
    return Section("Findings", blocks) if blocks else None


def title(column: str) -> str:
    """Titles a column of verdicts."""
    return _COLUMNS.get(column, f"{column} (primary)")


def coverage(sweep: Sweep, where: str) -> str:
    """Says how many of the findings the sweep can test."""
    covered = sum(bool(finding.comparisons) for finding in sweep.findings)
    return f"The grid{where} covers {covered} of its {words.count(len(sweep.findings), 'finding')}."


def summary(sweep: Sweep, where: str) -> list[Block]:
    """Returns the verdicts on the primary measures, and a table that has the other measures' beside them."""
    judgments = Evidence(sweep).judgments
    rows: list[list[Value | str]] = []
    for verdict, tone in _TONES.items():
        names = [[name for name, found in each.findings.items() if found is verdict] for each in judgments.values()]
        if any(names):
            rows.append([Value(verdict, tone=tone), *(", ".join(alike) or "–" for alike in names)])
    header = ["Findings", *(f"On {title(column)}" for column in judgments)]
    primary = list(tally(sweep))[: sum(column not in _COLUMNS for column in judgments)]
    return [Paragraph(" ".join(primary), "lead"), Table(header, rows, "", coverage(sweep, where), len(header))]


def tally(sweep: Sweep) -> Iterator[str]:
    """Returns a sentence for each column of verdicts."""
    for column, judgment in Evidence(sweep).judgments.items():
        counts = Counter(judgment.findings.values())
        if parts := [f"{counts[verdict]} {verdict}" for verdict in _TONES if counts[verdict]]:
            yield f"On {title(column)}: {words.series(parts, most=4)}."


def _overall(evidence: Evidence, finding: Finding, column: str) -> Value:
    judgment = evidence.judgments[column]
    verdict, questions = judgment.findings[finding.name], finding.questions(column)
    if not questions:
        return Value("–", "does not apply")
    found = [evidence.answer(question, judgment.confidence_of(question)) for question in questions]
    answers = [answer for answer in found if isinstance(answer, Answer)]
    if not answers:
        return Value(verdict, str(found[0]), tone=_TONES[verdict])
    counts = Counter(judgment.questions[question] for question in questions)
    shown = [each for each in _TONES if counts[each] and each is not Verdict.NOT_RESOLVED]
    parts = [f"{counts[each]} of {len(questions)} {for_finding(finding, each)}" for each in shown if len(counts) > 1]
    parts += ["on " + words.series(list(dict.fromkeys(x.metric for x in questions)))] * (column in finding.primary)
    if all(answer.seeds == 1 for answer in answers):
        parts.append("one seed")
    if all(answer.lead.identical for answer in answers):
        parts.append("identical scores")
    at_chance = [
        flag
        for question, answer in zip(questions, found, strict=True)
        if isinstance(answer, Answer)
        for flag in (answer.at_chance[:1] if question.second == CHANCE else answer.at_chance)
    ]
    if any(at_chance):
        parts.append("scores at chance" if all(at_chance) else "some scores at chance")
    return Value(verdict, "; ".join(parts), tone=_TONES[verdict])


def _correction(evidence: Evidence) -> str:
    strictest = max(evidence.judgments.values(), key=lambda judgment: judgment.tested)
    if not strictest.tested:
        return ""
    seeds = max(len(cell.finished) for cell in evidence.sweep.models)
    if seeds < 2:
        return "One seed never gives a verdict. Let the sweep finish, or add seeds with its --seeds."
    if evidence.sweep.statistics == HOLM:
        return _holm(evidence, seeds)
    counts = words.series([str(judgment.tested) for judgment in evidence.judgments.values()], most=9)
    now, later = (critical_value(count - 1, strictest.confidence) for count in (seeds, seeds + 2))
    return (
        f"In each column, the chance that any verdict is wrong is at most {ERROR_RATE:.0%} (Bonferroni; comparisons "
        f"tested: {counts}), if scores vary about normally over seeds. With {seeds} seeds, a lead must exceed "
        f"{now:.1f} of its standard errors over seeds; with {seeds + 2} it would be {later:.1f}."
    )


def _holm(evidence: Evidence, seeds: int) -> str:
    judgments = evidence.judgments.values()
    counts = [sum(verdict not in _UNRUN for verdict in judgment.findings.values()) for judgment in judgments]
    confidence = max(judgment.confidence for judgment in judgments)
    now, later = (pooled_critical_value(count, confidence) for count in (seeds, seeds + 2))
    return (
        f"In each column, the chance that any finding's verdict is wrong is at most {ERROR_RATE:.0%} (Holm; findings "
        f"tested: {words.series(list(map(str, counts)), most=9)}), if scores vary about normally over seeds. With "
        f"{seeds} seeds, a lead must exceed at least {now:.1f} of its standard errors over seeds; with {seeds + 2} it "
        f"would be {later:.1f}. It takes more to contradict a finding that has several comparisons."
    )


def details(study: Study) -> Section | None:
    """Writes the section that shows each finding's comparisons."""
    blocks: list[Block] = []
    for sweep in study.sweeps:
        evidence = Evidence(sweep)
        ran = [x for x in sweep.findings if {j.findings[x.name] for j in evidence.judgments.values()} - _UNRUN]
        if ran:
            blocks += ([Heading(sweep.label)] if len(study.sweeps) > 1 else []) + list(_other_sets(sweep))
            blocks.append(Paragraph(_HOLM if sweep.statistics == HOLM else _BONFERRONI))
            blocks += [_table(evidence, finding) for finding in ran]
    return Section("Evidence for the findings", [Paragraph(_READING), *blocks]) if blocks else None


def _other_sets(sweep: Sweep) -> Iterator[Paragraph]:
    if partial := [name for name in sweep.folder.suites if (suite := sweep.suite(name)) and suite.missing]:
        text = f"Sets are missing from {words.series(partial)}, so our scores average other sets than the paper's."
        yield Paragraph(text, "warning")


def _table(evidence: Evidence, finding: Finding) -> Table:
    """A row for each measure of each comparison."""
    header, rows = ["Comparison", "Measure", "Paper", "Ours", "Lead", "Verdict"], []
    for comparison in finding.comparisons:
        models = pair(evidence.sweep, comparison.question())
        for column, judgment in evidence.judgments.items():
            if finding.questions(column):
                question = comparison.question(column)
                measure = Value(question.metric, "primary" if column in finding.primary else "")
                paper = _published(comparison) if column == METRIC else Value("")
                rows.append([models, measure, paper, *_ours(evidence, judgment, question)])
                models = Value("")
    note = f"{_DENIES * finding.denies} {finding.note}".strip()
    return Table(header, rows, f"{finding.name}. {finding.claim}", note, len(header), stacked=True)


def pair(sweep: Sweep, question: Question) -> Value:
    """Names the two models that a question compares."""

    def label(name: str) -> str:
        return next((cell.label for cell in sweep.named(name)), name)

    relation = "sooner than" if question.source == SPEEDUP else "over" if question.within is None else "level with"
    second = CHANCE if question.second == CHANCE else "itself" if question.second == question.first else ""
    scope = f" ({scope})" if (scope := str(question.scope)) else ""
    return Value(label(question.first), f"{relation} {second or label(question.second)}{scope}")


def _published(comparison: Comparison) -> Value:
    if comparison.question().source == SPEEDUP:
        return Value("".join(f"{speedup:g}×" for speedup in comparison.paper) or "–")
    digits = 1 if measure_of(comparison.question()).percent else 3
    return Value(" vs ".join(f"{score:.{digits}f}" for score in comparison.paper) or "–")


def _ours(evidence: Evidence, judgment: Judgment, question: Question) -> list[Value]:
    answer, verdict = evidence.answer(question, judgment.confidence_of(question)), judgment.questions[question]
    if isinstance(answer, str):
        return [Value("–"), Value("–"), Value(verdict, answer, tone=_TONES[verdict])]
    seeds = words.count(answer.seeds, "seed")
    if found := answer.speedup:
        interval = words.speedup_interval(found) if answer.seeds > 1 else ""
        return [
            Value(words.speedup(found)),
            Value("", interval),
            Value(verdict, seeds, tone=_TONES[verdict]),
        ]

    measure, lead = measure_of(question), answer.lead
    digits = 1 if measure.percent else 3
    pairs = zip(answer.scores, answer.at_chance, strict=True)
    scores = " vs ".join(f"{measure.scale * score:.{digits}f}{'†' if flagged else ''}" for score, flagged in pairs)
    margin = "identical" if lead.identical else _margin(answer, measure, digits + measure.percent)
    if question.within is not None:
        seeds += f"; within\N{NO-BREAK SPACE}{question.within:g}"
    gap = Value(f"{lead.value:+z.{digits + measure.percent}f}", margin)
    return [Value(scores), gap, Value(verdict, seeds, tone=_TONES[verdict])]


def _margin(answer: Answer, measure: Measure, digits: int) -> str:
    """Few seeds give margins far wider than any score."""
    if math.isinf(size := answer.lead.high - answer.lead.value):
        return ""
    if (ends := answer.ends(measure)) != (answer.lead.low, answer.lead.high):
        return " to ".join(f"{end:+z.{digits}f}" for end in ends)
    return "±\N{NO-BREAK SPACE}" + (">100" if size > 100 else f"{size:.{digits}f}")
