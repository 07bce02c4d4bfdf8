"""Every cell on every use: its score, what pretraining added, and quality against cost."""

from collections import defaultdict
from collections.abc import Sequence

from t5x_like.study.analysis import words
from t5x_like.study.analysis.decision import Decision
from t5x_like.study.analysis.runs import Cell, Sweep
from t5x_like.study.report.cost_chart import cost_chart
from t5x_like.study.report.document import Block, Figure, Group, Paragraph, Section, Table, Value
from t5x_like.study.report.sections import choice
from t5x_like.study.uses.record import UseScore

_SCORES = (
    "Means over seeds, ± the 95% confidence interval. Bold is the cell to choose, and † marks the others that beat "
    "the baseline and are level with it. Where there is shading, it marks all that beat the baseline."
)
_PUBLIC = " Public models had other data and budgets, so they are not ranked, and may have seen this text."
_SCRATCH = (
    "The control is the same model, finetuned from random weights. The gain is paired by seed and example, ± its 95% "
    "confidence interval."
)
_COSTS = "A bar is the 95% confidence interval of a score, and the dotted line is the baseline."


def scores(sweep: Sweep, decisions: Sequence[Decision], where: str) -> Section:
    """Writes the section with every cell's score on every use."""
    rows: list[list[Value | str]] = [[cell.label, *(_entry(x, cell) for x in decisions)] for cell in sweep.cells]
    baselines = (Value(x.measure.show(x.baseline), x.baseline_name) if x.best else Value("–") for x in decisions)
    rows.append(["Baseline", *baselines])
    for name in sweep.folder.checkpoints:
        label = Value(words.without_root(name), "public model")
        rows.append([label, *(_public(decision, decision.public.get(name)) for decision in decisions)])
    header = ["Cell", *(f"{x.use} ({x.measure.quantity.replace('_', ' ')})" if x.best else x.use for x in decisions)]
    table = Table(header, rows, note=_SCORES + _PUBLIC * bool(sweep.folder.checkpoints), stacked=True)
    return Section(f"Every cell on every use{where}", [table, *_methods(decisions)])


def _entry(decision: Decision, cell: Cell) -> Value:
    if cell in decision.cannot:
        return Value("cannot serve", decision.cannot[cell], tone="absent")
    if not (own := next((x for x in decision.standings if x.cell is cell), None)):
        return Value("no score", decision.unscored.get(cell, ""), tone="absent")
    measure, shade = decision.measure, None
    if own.beats_baseline:  # From the baseline to the best, so that a small gap looks small.
        gain, most = (x.estimate.mean - x.baseline for x in (own, decision.standings[0]))
        shade = min(gain / most, 1)
    details = [measure.show_interval(own.estimate)]
    details += [words.count(own.seeds, "seed")] if own.seeds == 1 or own.seeds < len(cell.runs) else []
    mark = "†" if decision.recommended and cell in decision.contenders and cell in choice.good_enough(decision) else ""
    text = measure.show(own.estimate.mean) + mark
    return Value(text, ", ".join(filter(None, details)), best=cell is decision.recommended, shade=shade)


def _public(decision: Decision, record: UseScore | None) -> Value:
    if record is None:
        return Value("–", "not scored")
    if record.cannot:
        return Value("cannot serve", record.cannot, tone="absent")
    return Value(decision.measure.show(sum(record.values) / sum(record.weights)))


def _methods(decisions: Sequence[Decision]) -> list[Block]:
    rows = []
    for decision in decisions:
        methods = {x.cell.label: x.method for x in decision.standings}
        methods |= {words.without_root(name): x.method for name, x in decision.public.items() if not x.cannot}
        asked = defaultdict(list)
        for model, method in methods.items():
            asked[method].append(model)
        rows += [
            [decision.use, how, "; ".join(who) if len(asked) > 1 else "All with a score"] for how, who in asked.items()
        ]
    return [Table(["Use", "Method", "Models"], rows, "How each was scored", text_columns=3)] if rows else []


def pretraining(decisions: Sequence[Decision], where: str) -> Section | None:
    """Writes the section on what pretraining added over a model finetuned from scratch."""
    rows: list[list[Value | str]] = []
    for decision in decisions:
        measure = decision.measure
        for own in (standing for standing in decision.standings if standing.cell in decision.scratch):
            control, added = decision.scratch[own.cell]
            if added.margin is None:
                verdict = Value("not tested", tone="open")
            elif abs(added.mean) <= added.margin:
                verdict = Value("not significant", tone="open")
            else:
                verdict = Value("helped", tone="good") if added.mean > 0 else Value("hurt", tone="bad")
            both = (Value(measure.show(x.mean), measure.show_interval(x)) for x in (control, own.estimate))
            gain = Value(measure.show(added.mean), measure.show_interval(added, is_gap=True))
            rows.append([decision.use, own.cell.label, verdict, *both, gain])
    header = ["Use", "Cell", "Pretraining", "From scratch", "Pretrained", "Gain"]
    table = Table(header, rows, note=_SCRATCH, text_columns=3)
    return Section(f"What pretraining added{where}", [table]) if rows else None


def costs(sweep: Sweep, decisions: Sequence[Decision], where: str, number: int) -> Section | None:
    """Writes the section on quality against cost. `number` is the sweep's within the report."""
    if not (scored := [decision for decision in decisions if decision.best]):
        return None
    figures: list[Block] = []
    for place, decision in enumerate(scored, 1):
        requests = list(dict.fromkeys(x.serving.request for x in decision.standings if x.serving))
        caption = f"{decision.use}: {choice.metric(decision)}."
        if requests:
            caption += f" A request is {requests[0]}" + (", for the best cell." if len(requests) > 1 else ".")
        name = f"cost-{number}-{place}-{words.slug(decision.use)}".rstrip("-")
        figures.append(Figure(name, cost_chart(sweep.cells, decision), caption))
    rows: list[list[Value | str]] = []
    for cell in (cell for cell in sweep.cells if cell.record):
        served = ({x.cell: choice.serving(x.serving) for x in decision.standings} for decision in scored)
        rows.append([cell.label, words.scientific(cell.budget["flops"]), *(x.get(cell, "–") for x in served)])
    table = Table(["Cell", "Training FLOPs", *(f"Serving {x.use}" for x in scored)], rows, stacked=True)
    blocks: list[Block] = [Paragraph(_COSTS), Group(figures), Group([table], "details", "Each cell's costs")]
    return Section(f"Quality against cost{where}", blocks)
