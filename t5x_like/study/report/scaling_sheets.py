"""The numbers behind the scaling section, as CSV."""

from typing import Any

from t5x_like.study.analysis.frontiers import families, races
from t5x_like.study.analysis.runs import Study
from t5x_like.study.report.spreadsheets import as_csv

_POINTS = ["size", "budget", "unseen", "parameters", "tokens", "flops"]


def points(study: Study) -> str:
    """Writes a row for each size of each cell at each budget."""
    rows = []
    for family in families(study):
        for point in family.points:
            row = point._asdict() | {
                "cell": family.title,
                "seeds": len(point.cell.finished),
                "bits_per_byte": point.loss,
            }
            if family.law:
                row |= zip(
                    ("predicted", "low", "high"), family.law.predict(point.parameters, point.tokens), strict=True
                )
            rows.append(row)
    return as_csv(["cell", *_POINTS, "seeds", "bits_per_byte", "predicted", "low", "high"], rows)


def laws(study: Study) -> str:
    """Writes a row for each constant, each quantity of each budget's optimum, and each crossing."""
    rows: list[dict[str, Any]] = []
    for family in families(study):
        about = {"cell": family.title}
        if (law := family.law) is None:
            rows.append(about | {"caution": family.fit})
            continue
        follows = {"A": "alpha", "B": "beta"}
        for name, found in (law.constants | {"gamma": law.gamma, "size_exponent": law.size_exponent}).items():
            caution = "not identified" if follows.get(name, name) in law.unidentified else ""
            rows.append(about | found._asdict() | {"quantity": name, "caution": caution})
        for budget in family.budgets(study.budgets):
            best = law.optimum(budget)
            place = about | {"flops": budget, "caution": best.caution}
            quantities = {
                "best_parameters": best.parameters,
                "best_tokens": best.tokens,
                "best_bits_per_byte": best.loss,
            }
            rows += [place | found._asdict() | {"quantity": name} for name, found in quantities.items()]
    for race in races(families(study)):
        for crossing in race.crossings:
            winner, loser = (race.first, race.second)[:: 1 if crossing.first_ahead_after else -1]
            row = {"cell": winner.title, "quantity": "overtakes_at_flops", "rival": loser.title}
            doubt = {"support": crossing.support, "caution": "" if race.resolves(crossing) else "not resolved"}
            rows.append(row | crossing.flops._asdict() | doubt)
    return as_csv(["cell", "quantity", "flops", "value", "low", "high", "rival", "support", "caution"], rows)
