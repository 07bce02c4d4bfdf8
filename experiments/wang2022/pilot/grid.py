"""The pilot that chose the measures of `wang2022:overnight`: its pretraining and finetuning, on other seeds."""

import dataclasses

from t5x_like import Grid, load_grid


def get_grid() -> Grid:
    study = load_grid("wang2022:overnight")
    (finetuning,) = (stage for stage in study.stages if stage.name == "mtf")
    fixed = {**finetuning.overrides, "train.learning_rate": 0.03}
    return Grid(
        name="pilot",
        config=study.config,
        overrides={**study.overrides, "train.learning_rate": 0.06},
        axes=study.axes,
        seeds=(100, 101),
        stages=[dataclasses.replace(finetuning, learning_rates=(), overrides=fixed)],
        suites=study.suites,
        limit=study.limit,
        uses=("continuation",),
    )
