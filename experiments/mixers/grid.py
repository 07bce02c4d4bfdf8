"""Does the ranking of Wang et al. 2022 hold when the layer changes? `mixers`, or `mixers:SIZE` as for wang2022."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from t5x_like import Grid, load_config, load_grid
from t5x_like.study.grid import cell_name

CELL, LAYER = ("architecture", "objective"), ("model.mixer", "model.experts")
# By the name in the findings. The first sets the budget.
LAYERS = {
    "full": ("full", 0),
    "window": ("window", 0),
    "strided": ("strided", 0),
    "linear": ("linear", 0),
    "performer": ("performer", 0),
    "mamba": ("mamba", 0),
    "hybrid": ("mamba,full", 0),
    "experts": ("full", 8),
}
RANKINGS = ("1", "3", "4a", "4b", "5a")  # The findings of wang2022 that put its cells in order.


def findings(paper: Grid, cells: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each ranking once for each layer, among the cells that the layer has."""
    for finding in (each for each in paper.findings if each["name"] in RANKINGS):
        for layer, values in LAYERS.items():
            own = [cell for cell in cells if tuple(cell[field] for field in LAYER) == values]
            names = {
                f"{stage}/{cell_name({field: cell[field] for field in CELL})}": f"{stage}/{cell_name(cell)}"
                for cell in own
                for stage in ("pretrain", "mtf")
            }
            comparisons = [
                each | {"first": names[each["first"]], "second": names[each["second"]]}
                for each in finding["comparisons"]
                if {each["first"], each["second"]} <= names.keys()
            ]
            if comparisons:
                notes = [finding.get("note", ""), "Published scores are those of full attention at equal tokens."]
                notes += ["Only the causal decoder can have this layer."] * (len(own) < len(paper.axes[CELL]))
                name, note = f"{finding['name']} {layer}", " ".join(filter(None, notes))
                yield finding | {"name": name, "note": note, "comparisons": comparisons}


def get_grid(size: str = "") -> Grid:
    paper = load_grid(f"wang2022:{size}" if size else "wang2022")
    length = load_config(paper.config, paper.overrides).data.length
    sparse = {"model.window": length // 8, "model.global_tokens": 2, "model.stride": math.isqrt(length)}
    grid = dataclasses.replace(
        paper,
        name="mixers",
        description=f"{paper.description} Each has up to eight kinds of layer, at equal FLOPs.",
        # Every mixer can take RoPE, so that cells differ in their layers alone.
        overrides={**paper.overrides, **sparse, "model.positions": "rope"},
        axes={CELL: paper.axes[CELL], LAYER: list(LAYERS.values())},
        exclude=[
            {"architecture": architecture, "model.mixer": mixer}
            for architecture in ("noncausal_decoder", "encoder_decoder")
            for mixer, _ in LAYERS.values()
            if "mamba" in mixer
        ],
        match="flops",
        stages=[stage for stage in paper.stages if stage.name == "mtf"],
        budgets=(),
        also_match=None,
        uses=(),
    )
    return dataclasses.replace(grid, findings=list(findings(paper, grid.cell_values())))
