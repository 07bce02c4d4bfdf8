"""The order of a report. With uses it opens on the decision, and all else is folded away below."""

from collections.abc import Iterator, Sequence

from t5x_like.study.analysis.runs import Study
from t5x_like.study.report.document import Block, Document, Group, Paragraph, Section
from t5x_like.study.report.sections import SECTIONS, budgets, choice, curves, findings, headline, runs, uses
from t5x_like.study.report.sections.batches import section as batch_section
from t5x_like.study.report.use_sheets import Decided


def document(study: Study, decided: Decided, show_batches: bool) -> Document:
    """Writes a study's sections. `decided` holds the decisions of those sweeps that have uses."""
    title = " and ".join(sweep.label for sweep in study.sweeps)
    wanted = [describe for describe in SECTIONS if show_batches or describe is not batch_section]
    written = {describe: section for describe in wanted if (section := describe(study))}
    if not decided:
        return Document(title, list(written.values()))

    failures, verdicts = (written.pop(describe, None) for describe in (runs.without_result, findings.overview))
    written[headline.section] = Section("Held-out text in brief", written[headline.section].blocks)
    details = list(written.values())
    choices, evidence = [], []
    for number, (sweep, decisions) in enumerate(decided, 1):
        where = f" ({sweep.label})" if len(study.sweeps) > 1 else ""
        choices.append(choice.section(decisions, where))
        evidence += [
            uses.scores(sweep, decisions, where),
            uses.pretraining(decisions, where),
            uses.costs(sweep, decisions, where, number),
            budgets.rankings(sweep, decisions, where),
            budgets.rematched(sweep, decisions, where),
            budgets.larger(sweep, decisions, where),
        ]
    shown = [*choices, failures, verdicts, _warnings(details), *evidence]
    return Document(title, [section for section in shown if section], details)


def _warnings(folded: Sequence[Section]) -> Section | None:
    """Repeats the warnings of the sections that are folded away."""
    found = dict.fromkeys(block for section in folded for block in _warnings_in(section.blocks))
    found.pop(curves.NOT_COMPARABLE, None)  # It says how to read a chart, and nothing of these runs.
    return Section("Warnings", list(found)) if found else None


def _warnings_in(blocks: Sequence[Block]) -> Iterator[Paragraph]:
    for block in blocks:
        if isinstance(block, Group):
            yield from _warnings_in(block.blocks)
        elif isinstance(block, Paragraph) and block.tone == "warning":
            yield block
