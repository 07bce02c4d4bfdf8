"""The first screen of a report on uses: for each, the cell to choose, how sure that is, and what it costs."""

from collections.abc import Sequence

from t5x_like.study.analysis import words
from t5x_like.study.analysis.decision import Decision, Standing
from t5x_like.study.analysis.runs import Cell
from t5x_like.study.report.document import Paragraph, Section, Table, Value
from t5x_like.study.uses.record import Serving

_HEADER = ["Use", "Choose", "Score", "Baseline", "Lead", "To train", "To serve"]
_NOTE = (
    "A cell is one of the configs that were compared. Parentheses hold the 95% confidence interval, over seeds and "
    "examples. A chosen cell beat the baseline on the same examples, so its own interval may still include the "
    "baseline. A lead is significant when the cell beats every other. Training is one run's pretraining, and serving "
    "is one request{device}."
)


def section(decisions: Sequence[Decision], where: str) -> Section:
    """Writes the section with a recommendation for each use."""
    devices = dict.fromkeys(x.best.serving.device for x in decisions if x.best and x.best.serving)
    note = _NOTE.format(device=f", timed on {' and '.join(devices)}" if devices else "")
    rows = [[title(decision), *_entries(decision)] for decision in decisions]
    table = Table(_HEADER, rows, note=note, text_columns=len(_HEADER), stacked=True, cards=True)
    return Section(f"What to choose{where}", [Paragraph(summary(decisions), "lead"), table])


def summary(decisions: Sequence[Decision]) -> str:
    """Sums up the recommendations in a sentence or two."""
    if not (scored := [decision for decision in decisions if decision.best]):
        return "No cell has a score yet, so nothing is recommended."
    chosen = [decision for decision in scored if decision.recommended]
    if not chosen:
        return "No cell beats the baseline on any use, so nothing is recommended."
    cells = list(dict.fromkeys(x.best.cell.label for x in chosen if x.best))
    # A cell that is best or level on every use would do for all, and then the runs do not show that the use matters.
    enough = [x.cell for x in chosen[0].standings if all(x.cell in good_enough(y) for y in chosen)]
    if any(x.best and x.best.seeds == 1 for x in chosen):
        text = "These choices are provisional, since one seed cannot test a lead."
    elif len(cells) > 1 and enough:
        text = f"{enough[0].label} is best, or level with the best, on {words.series([x.use for x in chosen], most=5)}."
    elif len(cells) > 1 and not set.intersection(*(x.best_or_level for x in chosen)):
        text = "The best cell depends on the use."
    elif len(cells) > 1:
        text = "Different cells score best on different uses, but these runs cannot show that the use matters."
    else:
        text = f"{cells[0]} scores best on {words.series([decision.use for decision in chosen], most=5)}."
    if hopeless := [decision.use for decision in scored if not decision.recommended]:
        text += f" On {words.series(hopeless, most=5)}, no cell beats the baseline, so nothing is recommended."
    if unaided := [decision.use for decision in chosen if decision.pretraining_helped is False]:
        text += f" {no_gain_from_pretraining(unaided)}"
    return text


def no_gain_from_pretraining(uses: Sequence[str]) -> str:
    """Warns that a choice for these uses may rest on finetuning alone."""
    return (
        f"On {words.series(uses, most=5)}, the chosen cell does not significantly beat the same model from random "
        "weights, so the budget may be too small to show what pretraining adds."
    )


def good_enough(decision: Decision) -> list[Cell]:
    """With few seeds, even a cell that is no better than the baseline may not be told from the best."""
    level = decision.best_or_level
    return [x.cell for x in decision.standings if x.beats_baseline and x.cell in level]


def in_a_line(decision: Decision) -> str:
    """Writes one use's recommendation for a terminal."""
    if not (best := decision.best):
        return "no cell has a score."
    score, baseline = (decision.measure.show(value) for value in (best.estimate.mean, decision.baseline))
    figures = f"{decision.measure.quantity.replace('_', ' ')} {score}, baseline {baseline}"
    if not decision.recommended:
        return f"nothing is recommended, since no cell beats the baseline ({figures})."
    return words.visible(f"{best.cell.name} ({figures}). Lead: {_lead(decision, best).text}.")


def title(decision: Decision) -> Value:
    """Names a use, with its metric below."""
    return Value(decision.use, metric(decision))


def metric(decision: Decision) -> str:
    """Names a use's metric, and says so if lower is better."""
    return decision.measure.quantity.replace("_", " ") + (", lower is better" * decision.measure.lower_is_better)


def _entries(decision: Decision) -> list[Value]:
    if not (best := decision.best):
        reasons = [*decision.unscored.values(), *decision.cannot.values()]
        return [Value("No score", reasons[0] if reasons else ""), *[Value("–")] * 5]
    scores = [_score(decision, best), Value(decision.measure.show(decision.baseline), decision.baseline_name)]
    if not decision.recommended:
        nothing = Value("Nothing", "No cell beats the baseline. The score is that of the best.", best=True)
        return [nothing, *scores, Value("none", tone="bad"), Value("–"), Value("–")]
    training = Value(f"{words.scientific(best.train_flops)} FLOPs", f"{words.short(best.cell.budget['tokens'])} tokens")
    return [Value(best.cell.label, best=True), *scores, _lead(decision, best), training, serving(best.serving)]


def _score(decision: Decision, best: Standing) -> Value:
    show = decision.measure.show
    if best.estimate.margin is None:
        return Value(show(best.estimate.mean), "(1 seed)")
    low, high = decision.measure.interval(best.estimate)
    return Value(show(best.estimate.mean), f"({show(low)} to {show(high)})")


def _lead(decision: Decision, best: Standing) -> Value:
    rivals, waiting = decision.standings[1:], len(decision.unscored)
    absent = f" {words.count(waiting, 'cell')} without a score." if waiting else ""
    if not rivals:
        return Value("no rival", "No other cell has a score.", tone="absent")
    if decision.significant:
        gap = min(rival.behind.mean for rival in rivals if rival.behind)
        size = f"{100 * gap:.1f} points" if decision.measure.percent else decision.measure.show(gap)
        return Value("significant", f"Ahead of the next by {size}.{absent}", tone="good")
    if best.seeds == 1:
        return Value("not tested", f"One seed cannot test a lead.{absent}", tone="open")
    level = words.series([cell.label for cell in decision.contenders], most=3)
    return Value("not significant", f"{best.seeds} seeds cannot tell it from {level}.{absent}", tone="open")


def serving(cost: Serving | None) -> Value:
    """Gives the latency of a request, with its FLOPs and its cache below."""
    if cost is None:
        return Value("–", "not measured")
    cache = f"{words.size(cost.cache_bytes)} cache" if cost.cache_bytes else "no cache"
    return Value(words.latency(cost.seconds), f"{words.scientific(cost.flops)} FLOPs, {cache}")
