"""How the ranking moves with the budget, and how to train each winner with a larger one."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from t5x_like.study.analysis import words
from t5x_like.study.analysis.decision import BudgetRanking, Decision
from t5x_like.study.analysis.runs import Cell, Run, Sweep
from t5x_like.study.analysis.scale_up import TIMES, ScaleUp, scale_up
from t5x_like.study.analysis.statistics import is_tie
from t5x_like.study.report.document import Block, Command, Group, Heading, Paragraph, Section, Table, Value
from t5x_like.study.report.sections import choice
from t5x_like.study.stages import BRANCH_MATCHES

_RANKINGS = (
    "Each run also gave a finished model at other shares of its budget. Where small budgets order the cells as the "
    "largest does, the order is more likely to hold beyond it. Cells that are level change places by chance."
)
_REMATCHED = (
    "A token costs each cell other FLOPs, so equal tokens and equal FLOPs are two comparisons. Each run also gave a "
    "finished model at the first cell's {unit}, with the learning rate that it had."
)
_LARGER = (
    f"Each command trains a winner with about {TIMES} times the FLOPs. Run it from the folder that the sweep was "
    "started in. It keeps the smaller run's learning rate, and the ranking is known only at the budgets tried."
)


def rankings(sweep: Sweep, decisions: Sequence[Decision], where: str) -> Section | None:
    """Writes the section with the ranking at each budget."""
    if not (ranked := [x for x in decisions if sum(bool(at.standings) for at in x.budgets) > 1]):
        return None
    shares = sorted({at.share for decision in ranked for at in decision.budgets})
    columns = [(decision, {at.share: at for at in decision.budgets}) for decision in ranked]

    def ranks(decision: Decision, budgets: dict[float, BudgetRanking], cell: Cell) -> Value:
        found = [_rank(decision, budgets[share], cell) if share in budgets else None for share in shares]
        text = " → ".join(str(rank or "–") for rank in found) if any(found) else "–"
        return Value(text, best=cell is decision.recommended)

    rows: list[list[Value | str]] = [[x.label, *(ranks(*column, x) for column in columns)] for x in sweep.cells]
    for share in shares[:-1]:
        found = (budgets.get(share) for _, budgets in columns)
        pairs = (f"{at.pairs_agreeing} of {at.pairs}" if at and at.pairs else "–" for at in found)
        rows.append([f"Pairs that {_percent(share)} orders as the largest budget does", *pairs])
    noise = [decision.use for decision in ranked if not decision.recommended]
    note = f"On {words.series(noise, most=5)}, no cell beats the baseline, so the order may be noise." if noise else ""
    title = f"Each cell's rank at {' → '.join(map(_percent, shares))} of the budget"
    table = Table(["Cell", *(decision.use for decision in ranked)], rows, title, note)
    scores = Group([_scores(decision) for decision in ranked], "details", "The scores at each budget")
    return Section(f"At each budget{where}", [Paragraph(_RANKINGS), table, scores])


def rematched(sweep: Sweep, decisions: Sequence[Decision], where: str) -> Section | None:
    """Writes the section with the ranking at equal FLOPs, where the grid matches tokens, or the other way round."""
    if not (columns := [(x, x.rematched) for x in decisions if x.rematched and x.rematched.standings]):
        return None
    match = columns[0][1].match
    spent = {x.name: x.budget for x in sweep.models if sweep.stage(x.stage).match and x.record}
    rows: list[list[Value | str]] = []
    for cell in (cell for cell in sweep.cells if cell.name in spent):
        costs = (words.short(spent[cell.name][unit]) for unit in ("tokens", "flops"))
        rows.append([cell.label, *costs, *(_score(decision, at, cell) for decision, at in columns)])
    pairs = (f"{at.pairs_agreeing} of {at.pairs}" for _, at in columns)
    rows.append(["Pairs in the same order as at the grid's own budget", "", "", *pairs])
    header = ["Cell", "Tokens", "FLOPs", *(f"{decision.use}: {choice.metric(decision)}" for decision, _ in columns)]
    text = _REMATCHED.format(unit=BRANCH_MATCHES[match])
    return Section(f"At equal {BRANCH_MATCHES[match]}{where}", [Paragraph(text), Table(header, rows)])


def _score(decision: Decision, at: BudgetRanking, cell: Cell) -> Value:
    if not (found := next((x for x in at.standings if x.cell is cell), None)):
        return Value("–")
    measure, estimate = decision.measure, found.estimate
    return Value(measure.show(estimate.mean), measure.show_interval(estimate), best=found is at.standings[0])


def _percent(share: float) -> str:
    return f"{round(100 * share, 1):g}%"


def _rank(decision: Decision, at: BudgetRanking, cell: Cell) -> int | None:
    """Cells that tie share a rank."""
    means = {x.cell: decision.measure.sign * x.estimate.mean for x in at.standings}
    if cell not in means:
        return None
    return 1 + sum(mean < means[cell] and not is_tie(mean, means[cell]) for mean in means.values())


def _scores(decision: Decision) -> Table:
    cells = dict.fromkeys(x.cell for at in reversed(decision.budgets) for x in at.standings)
    rows: list[list[Value | str]] = [[x.label, *(_score(decision, at, x) for at in decision.budgets)] for x in cells]
    header = ["Cell", *(_percent(at.share) for at in decision.budgets)]
    return Table(header, rows, f"{decision.use}: {choice.metric(decision)}")


def larger(sweep: Sweep, decisions: Sequence[Decision], where: str) -> Section | None:
    """Writes the section with the commands that train each winner at a larger budget."""
    won = defaultdict(list)
    for decision in decisions:
        if decision.recommended:
            won[decision.recommended].append(decision.use)
    blocks = [block for cell, uses in won.items() for block in _commands(sweep, cell, uses)]
    return Section(f"At {TIMES} times the budget{where}", [Paragraph(_LARGER), *blocks]) if blocks else None


def _commands(sweep: Sweep, cell: Cell, uses: Sequence[str]) -> Iterator[Block]:
    if not (run := next(iter(cell.finished), None)) or not run.record:
        return
    plan, out = scale_up(run.record), f"{cell.name}-x{TIMES}"
    yield Heading(f"{cell.label}, for {words.series(uses, most=5)}")
    yield _train(sweep, run, plan.overrides, out)
    yield _corpus(plan)
    for stage in sweep.folder.stages:
        is_own = stage.kind == "downstream" and stage.after == cell.stage and not stage.control_of
        tuned = [run for later in sweep.named(f"{stage.name}/{cell.name}") for run in later.finished]
        if is_own and tuned and (use := stage.title or stage.name) in uses:
            yield Paragraph(f"Then finetune it on {use}:")
            yield _train(sweep, tuned[0], {"init_from": out, "init_step": None}, f"{out}-{stage.name}")


def _train(sweep: Sweep, run: Run, overrides: dict[str, Any], out: str) -> Command:
    inside = sweep.folder.run(run.entry).path.relative_to(sweep.folder.path)
    folder = str((sweep.copy_of or sweep.folder.path) / inside.as_posix())
    folder = f"./{folder}" if folder.startswith("-") else folder  # Or it would be read as a flag.
    flags = [f"--config.{field}={value}" for field, value in overrides.items()]
    return Command(shlex.join(["t5x-like", "train", "--config", folder, *flags, "--out", out]))


def _corpus(plan: ScaleUp) -> Paragraph:
    reads = f"It reads {words.short(plan.tokens)} tokens"
    if plan.epochs is None:
        return Paragraph(f"{reads}. A corpus with fewer would be repeated.", "note")
    if plan.epochs <= 1:
        return Paragraph(f"{reads}, about {words.short(100 * plan.epochs)}% of the prepared text.", "note")
    return Paragraph(
        f"{reads}, so the corpus would be repeated: about {plan.epochs:,.1f} epochs. Repeated text teaches less. To "
        "avoid that, prepare more with the same tokenizer, and add --config.data.path=STORE.",
        "warning",
    )
