"""A section is a function from the study to a `Section`, or to None when it has nothing to say."""

from collections.abc import Callable

from t5x_like.study.report.document import Section
from t5x_like.study.report.results import Study
from t5x_like.study.report.sections import (
    adaptation,
    batches,
    cost,
    curves,
    findings,
    grid,
    headline,
    ranking,
    runs,
    stages,
    suites,
)

SECTIONS: tuple[Callable[[Study], Section | None], ...] = (
    headline.section,
    runs.without_result,
    grid.section,
    ranking.section,
    curves.heldout,
    findings.overview,
    stages.section,
    suites.section,
    suites.overlap,
    adaptation.section,
    findings.details,
    stages.rates,
    curves.training,
    batches.section,
    cost.section,
    runs.setup,
)
