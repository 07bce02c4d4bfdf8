"""The six cells of Wang et al. 2022, at a size that suits the device: `wang2022`, or `wang2022:SIZE`."""

import jax

from t5x_like import Grid
from t5x_like.errors import unknown

CELLS = [
    ("causal_decoder", "lm"),
    ("noncausal_decoder", "prefix_lm"),
    ("encoder_decoder", "prefix_lm"),
    ("causal_decoder", "span_corruption"),
    ("noncausal_decoder", "span_corruption"),
    ("encoder_decoder", "span_corruption"),
]

# Smaller sizes keep the paper's recipe, and shrink the model, the rows and the budget.
_SHRUNK = {"model.vocab_size": None, "model.remat": "none", "model.scan": False, "checkpoint.milestones": ()}
SIZES = {
    "demo": _SHRUNK
    | {"model.layers": 1, "model.width": 64, "model.heads": 2, "model.mlp_size": 128, "data.length": 64}
    | {"train.steps": 300, "train.batch_size": 16, "train.learning_rate": 0.05, "train.warmup_steps": 100}
    | {"train.log_every": 10, "heldout.every": 50, "heldout.examples": 128, "heldout.batches": 2}
    | {"heldout.prefix_bytes": 96, "heldout.continuation_bytes": 24},
    "cpu": _SHRUNK
    | {"model.layers": 2, "model.width": 128, "model.heads": 4, "model.mlp_size": 320, "data.length": 128}
    | {"train.steps": 400, "train.batch_size": 16, "train.learning_rate": 0.03, "train.warmup_steps": 100}
    | {"train.log_every": 10, "heldout.every": 80, "heldout.examples": 512, "heldout.prefix_bytes": 256}
    | {"checkpoint.every": 200},
    "gpu": _SHRUNK
    | {"model.layers": 4, "model.width": 256, "model.heads": 4, "model.mlp_size": 640}
    | {"train.steps": 1000, "train.batch_size": 64, "train.learning_rate": 0.03, "train.warmup_steps": 200}
    | {"train.log_every": 20, "heldout.examples": 2048, "heldout.prefix_bytes": 1024},
    "paper": {},
}


def get_grid(size: str = "") -> Grid:
    size = size or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    if size not in SIZES:
        raise unknown("size of wang2022", size, SIZES)
    return Grid(
        name="wang2022",
        description=f"The six cells of Wang et al. 2022 at size '{size}'. Each sees the same number of tokens.",
        config="wang2022",
        overrides=SIZES[size],
        axes={("architecture", "objective"): CELLS},
        seeds=(0, 1) if size == "demo" else (0, 1, 2),
    )
