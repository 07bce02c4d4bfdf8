"""How each cell's loss falls with size and tokens, the best size for a budget, and whether the fit predicts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from t5x_like.study.analysis import words
from t5x_like.study.analysis.frontiers import REACH, FrontierComparison, Point, ScalingSeries, families, races
from t5x_like.study.analysis.measures import NATIVE_BITS
from t5x_like.study.analysis.runs import Study
from t5x_like.study.analysis.scaling_law import RATIO_REACH, Crossing, Interval
from t5x_like.study.analysis.statistics import is_tie
from t5x_like.study.report import plotting, scaling_charts
from t5x_like.study.report.document import Block, Figure, Group, Heading, Paragraph, Section, Table, Value

_METHOD = (
    "Each run spends a fixed number of training FLOPs, so a larger model sees fewer tokens. Its loss is the bits per "
    "byte of held-out continuations, in the model's own format. Each cell's losses are fitted with "
    "E + ((A / N^α)^(1/γ) + (B / D^β)^(1/γ))^γ, where N is all of the parameters and D the tokens. γ is 1, which "
    "gives the additive law of Hoffmann et al. (2022), unless the runs show that more tokens are worth more to a "
    "larger model. Brackets hold 95% bootstrap intervals, which allow for a lower γ either way. They assume that "
    "the law has this form, and hold for this held-out text and this recipe."
)
_FRONTIER = (
    f"The best loss for a budget, with its 95% band, dashed up to {REACH}× beyond the fitted budgets. A dot is a "
    "fitted run. A diamond is a run that the fit did not see, and its bar the prediction for its size, which need "
    "not be the best. A ring marks a crossing, and is filled if that is significant."
)
_SIZES = "The best size for a budget, by the fit. A dot is the best size tried, hollow if it lies at the edge."
_ISOFLOP = "A dot is a run, a line is the fit at that budget, and a tick is the fit's best size."
_SURE = 0.975  # Of resamples: one end of a 95% interval.
_NAMES = {"E": "E", "alpha": "α", "beta": "β"}
_PLACE = ["FLOPs", "Size", "Parameters", "Tokens"]
_bits, _two = NATIVE_BITS.show, "{:.2f}".format


def section(study: Study) -> Section | None:
    """Writes the section on scaling."""
    if not (found := [family for family in families(study) if family.fitted]):  # The unseen runs go first.
        return None
    about = dict.fromkeys(sweep.folder.description for sweep in study.sweeps if sweep.scales)
    blocks: list[Block] = [Paragraph(" ".join([*about, _METHOD]))]
    by_text = defaultdict(list)
    for family in found:
        by_text[family.probe].append(family)
    for number, alike in enumerate(by_text.values(), 1):
        drawn, suffix = alike[: len(plotting.COLORS)], (f"-{number}" if len(by_text) > 1 else "")
        left_out = f" Only the first {len(drawn)} cells are drawn." if len(drawn) < len(alike) else ""
        frontier = scaling_charts.frontier_chart(drawn, list(races(drawn)))
        sizes = Figure(f"best-size{suffix}", scaling_charts.size_chart(drawn), _SIZES + left_out)
        blocks.append(Group([Figure(f"frontier{suffix}", frontier, _FRONTIER + left_out), sizes]))
    blocks += [Paragraph(text, "warning") for family in found for text in _cautions(family)]
    tables = _laws(found), _checks(found), _optima(found, study.budgets), _leads(found)
    isoflops = [Figure(f"isoflop-{n}", scaling_charts.isoflop_chart(x), _ISOFLOP) for n, x in enumerate(found, 1)]
    caption = "Training loss of each run, by size. It is not comparable across objectives."
    losses = [Figure(f"scaling-loss-{n}", scaling_charts.loss_chart(x), caption) for n, x in enumerate(found, 1)]
    blocks += [table for table in tables if table.rows]
    blocks += [
        Heading("Sizes at equal FLOPs"),
        Group(isoflops),
        Group([_runs(found), Group(losses)], "details", "Every run"),
    ]
    return Section("Scaling", blocks)


def summary(study: Study) -> Iterator[Paragraph]:
    """Sums up the scaling laws for the top of the report."""
    found = families(study)
    if (contests := list(races(found))) and len(found) == 2:
        yield Paragraph(_contest(contests[0]), "lead")
    elif contests:
        crossed = [race for race in contests if race.crossings]
        sure = sum(any(map(race.resolves, race.crossings)) for race in crossed)
        text = f"Of {words.count(len(contests), 'pair')} of cells, {len(crossed)} have fitted curves that cross"
        yield Paragraph(f"{text}, and {sure} of those crossings are significant.", "lead")
    for family in found:
        if (law := family.law) is None:
            yield Paragraph(f"{family.title} has no scaling law. {family.fit}", "warning")
            continue
        parts = [f"{family.title}: the best size grows as FLOPs to the power {_text(law.size_exponent, _two)}."]
        for point, predicted in family.checks:
            parts.append(
                f"An unseen run with {point.budget / max(family.slices):.3g}× the largest fitted budget scored "
                f"{_bits(point.loss)} bits per byte, {_where(point, predicted)} the prediction of "
                f"{_text(predicted, _bits)}."
            )
        yield Paragraph(" ".join([*parts, *(text.removeprefix(f"{family.title}: ") for text in _cautions(family))]))


def _ties(race: FrontierComparison, flops: float) -> bool:
    assert race.first.law and race.second.law
    return is_tie(*(law.optimum(flops).loss.value for law in (race.first.law, race.second.law)))


def _contest(race: FrontierComparison) -> str:
    if _ties(race, race.fitted):
        return f"At {words.scientific(race.fitted)} FLOPs, {race.first.title} and {race.second.title} tie."
    ahead, behind, share = _leader(race, race.fitted)
    firmly = "has" if share >= _SURE else "may have"
    text = f"At {words.scientific(race.fitted)} FLOPs, {ahead.title} {firmly} a lower loss than {behind.title}."
    if not race.crossings:
        held = race.trusted and min(_leader(race, flops)[2] for flops in (race.low, race.high)) >= _SURE
        span = f"from {words.scientific(race.low)} to {words.scientific(race.high)} FLOPs"
        return f"{text} Their fitted curves do not cross {span}{'' if held else ', but the runs cannot rule it out'}."
    return " ".join([text, *(_crossing(race, crossing) for crossing in race.crossings)])


def _crossing(race: FrontierComparison, crossing: Crossing) -> str:
    winner = race.first if crossing.first_ahead_after else race.second
    beyond = ", beyond the fitted budgets" if crossing.flops.value > race.fitted else ""
    doubt = ", but a law failed its check" if crossing.resolved and not race.resolves(crossing) else ""
    return (
        f"By the fit, {winner.title} takes the lead at {_text(crossing.flops, _rough)} FLOPs{beyond}. That crossing is "
        f"{'' if race.resolves(crossing) else 'not '}significant: "
        f"{_share(crossing.support)} of resamples have it{doubt}."
    )


def _leader(race: FrontierComparison, flops: float) -> tuple[ScalingSeries, ScalingSeries, float]:
    assert race.first.law and race.second.law
    first, share = race.first.law.leads(race.second.law, flops)
    return (race.first, race.second, share) if first else (race.second, race.first, 1 - share)


def _cautions(family: ScalingSeries) -> Iterator[str]:
    if (law := family.law) and law.unidentified:
        yield (
            f"{family.title}: The runs do not identify {words.series([_NAMES[name] for name in law.unidentified])}, so "
            "do not quote the constants, or rely on the fit far from the runs. More sizes and budgets would help."
        )
    if law and any(law.optimum(budget).at_limit for budget in family.slices):
        yield f"{family.title}: The law finds no best size near these runs, so its frontier is only a guess."
    if family.failed_check:
        yield f"{family.title}: The law failed its check, so its intervals beyond the fitted runs are too narrow."
    for end in ("smallest", "largest", "only"):
        if budgets := [words.scientific(budget) for budget in family.slices if family.edge(budget) == end]:
            yield (
                f"{family.title}: At {words.series(budgets, most=9)} FLOPs the best size is the {end} one tried, so "
                "the optimum there may lie outside the grid."
            )


def _where(point: Point, predicted: Interval) -> str:
    return "below" if point.loss < predicted.low else "above" if point.loss > predicted.high else "within"


def _laws(found: Sequence[ScalingSeries]) -> Table:
    rows: list[list[Value | str]] = []
    for family in found:
        if law := family.law:
            shown = {"A": _rough, "B": _rough}
            constants = [_value(interval, shown.get(name, _two)) for name, interval in law.constants.items()]
            constants += [_value(law.gamma, _two), _value(law.size_exponent, _two)]
            rows.append([family.title, str(len(law.runs)), *constants, f"{law.scatter:.2%}"])
    note = "The best size grows as FLOPs to the power a. Scatter is the runs' root-mean-square distance from the law."
    header = ["Cell", "Runs", "E", "A", "B", "α", "β", "γ", "a", "Scatter"]
    return Table(header, rows, "The laws", note, stacked=True)


def _checks(found: Sequence[ScalingSeries]) -> Table:
    rows: list[list[Value | str]] = []
    for family in found:
        for point, predicted in family.checks:
            where = _where(point, predicted)
            outcome = Value(f"{where} the interval", tone="good" if where == "within" else "bad")
            scores = _value(predicted, _bits), _bits(point.loss), f"{point.loss / predicted.value - 1:+z.1%}"
            rows.append([family.title, outcome, *_place(point), *scores])
    header = ["Cell", "Outcome", *_PLACE, "Predicted", "Measured", "Error"]
    note = "The interval allows for the fit's error and for one run's own scatter. A wide one is easy to land in."
    return Table(header, rows, "Runs that the fit did not see", note, text_columns=2, stacked=True)


def _optima(found: Sequence[ScalingSeries], asked: tuple[float, ...]) -> Table:
    rows: list[list[Value | str]] = []
    for family in found:
        for number, budget in enumerate(family.budgets(asked) if family.law else ()):
            assert family.law
            best, tried = family.law.optimum(budget), Value("–")
            if budget in family.slices:
                edge = f", the {family.edge(budget)} tried" if family.edge(budget) else ""
                tried = Value(_bits(family.best(budget).loss), family.best(budget).size + edge)
            flops = Value(words.scientific(budget), best.caution)
            sizes = _value(best.parameters, words.short), _value(best.tokens, words.short)
            ratio = f"{best.tokens.value / best.parameters.value:,.0f}"
            rows.append(["" if number else family.title, flops, *sizes, ratio, _value(best.loss, _bits), tried])
    header = ["Cell", "FLOPs", "Parameters", "Tokens", "Tokens a parameter", "Bits per byte", "Best run"]
    note = (
        "Extrapolated: the budget, size or tokens lie outside those fitted. The law knows nothing of a corpus running "
        f"out. No optimum: the loss still falls at {RATIO_REACH}× beyond the runs' tokens a parameter, where the "
        "search ends. For other budgets, give the report command --budget FLOPS."
    )
    return Table(header, rows, "The best size for a budget", note, stacked=True)


def _leads(found: Sequence[ScalingSeries]) -> Table:
    def lead(race: FrontierComparison, flops: float) -> Value:
        if _ties(race, flops):
            return Value("tie", f"at {words.scientific(flops)}")
        ahead, _, share = _leader(race, flops)
        return Value(ahead.title, f"at {words.scientific(flops)}, in {_share(share)} of resamples")

    rows: list[list[Value | str]] = [
        [
            Value(race.first.title, f"and {race.second.title}"),
            *(lead(race, flops) for flops in (race.low, race.fitted, race.high)),
            " ".join(_crossing(race, crossing) for crossing in race.crossings) or "None in this range.",
        ]
        for race in races(list(found))
    ]
    header = ["Cells", "Ahead at the smallest budget", "At the largest fitted", f"At {REACH}× that", "Crossings"]
    note = "Each cell is at its own best size. A crossing is significant when 97.5% of resamples have it in this range."
    return Table(header, rows, "Where the curves cross", note, text_columns=len(header), stacked=True)


def _runs(found: Sequence[ScalingSeries]) -> Table:
    rows: list[list[Value | str]] = []
    for family in found:
        for number, point in enumerate(family.points):
            train, margin = point.cell.config.train, point.cell.estimate(NATIVE_BITS).margin
            recipe = f"{train.steps:,}", f"{train.learning_rate:g}", str(len(point.cell.finished))
            loss = Value(_bits(point.loss), "" if margin is None else f"± {_bits(margin)}")
            fitted = _bits(family.law.predict(point.parameters, point.tokens).value) if family.law else "–"
            fit = Value(fitted, ("unseen" if point.unseen else ""))
            rows.append(["" if number else family.title, *_place(point), *recipe, loss, fit])
    return Table(["Cell", *_PLACE, "Steps", "Rate", "Seeds", "Bits per byte", "Fit"], rows)


def _place(point: Point) -> list[str]:
    return [words.scientific(point.budget), point.size, words.short(point.parameters), words.short(point.tokens)]


def _value(interval: Interval, show: Callable[[float], str]) -> Value:
    return Value(show(interval.value), f"{show(interval.low)} to {show(interval.high)}")


def _text(interval: Interval, show: Callable[[float], str]) -> str:
    return "{0.text} ({0.detail})".format(_value(interval, show))


def _rough(value: float) -> str:
    return words.scientific(float(f"{value:.2g}"))


def _share(share: float) -> str:
    return "over 99%" if share > 0.99 else f"{share:.0%}" if share < 0.95 else f"{share:.1%}"
