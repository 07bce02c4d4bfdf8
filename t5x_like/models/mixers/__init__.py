"""The layers that carry information between tokens.

Each is a module of a `ModelConfig`, and is called with `(x, visibility, slots, bias)`. It returns an array like `x`, in
which no token depends on one that the mask hides from it. With `slots` it is decoding: see `Slots`. Its class states:

    honours                       the widest `masks.Order` of mask that it can follow
    takes_bias                    whether it uses `bias`, the table of relative or ALiBi positions
    float32_residual              whether a pre-norm stack adds up its layers in float32, under mixed precision too
    products(config, length)      the multiply-adds of one row's forward pass
    activations(config, length)   the floats that one row keeps for the backward pass, without the norm before it and
                                  without the fused kernel. The tensor axis splits them.

tests/models/test_mixers.py holds each of them to this.
"""

from typing import Any

from t5x_like.batch import Architecture
from t5x_like.errors import UserError
from t5x_like.masks import Order
from t5x_like.models.attention import Attention
from t5x_like.models.config import ModelConfig
from t5x_like.models.mixers.linear import LinearAttention
from t5x_like.models.mixers.mamba import Mamba
from t5x_like.models.mixers.performer import Performer
from t5x_like.models.mixers.strided import StridedAttention
from t5x_like.models.mixers.window import WindowAttention

MIXERS: dict[str, Any] = {
    "full": Attention,
    "window": WindowAttention,
    "strided": StridedAttention,
    "linear": LinearAttention,
    "performer": Performer,
    "mamba": Mamba,
}
_LIMITS = {
    Order.CAUSAL: "reads only from left to right",
    Order.PREFIX: "takes only causal, prefix and bidirectional masks",
}


def mixers_of(c: ModelConfig, layers: int | None = None) -> list[str]:
    """Those of a stack of `layers`, or of the whole model, each once."""
    return list(dict.fromkeys(name for name, _ in c.layer_kinds(layers or max(c.layers, c.encoder_layers or 0))))


def check_architecture(c: ModelConfig, architecture: Architecture) -> None:
    """Refuses a model whose own masks are beyond its mixers."""
    if architecture == "noncausal_decoder":
        check_order(c, c.layers, Order.PREFIX, "the noncausal_decoder reads its inputs both ways")
    elif c.two_stream:
        check_order(c, c.layers, Order.ANY, "two-stream attention has queries that stand apart from their places")
    elif architecture != "causal_decoder":
        layers = c.encoder_layers if architecture == "encoder_decoder" else None
        check_order(c, max(layers or c.layers, c.source_layers), Order.PREFIX, "an encoder reads its text both ways")


def check_order(c: ModelConfig, layers: int, order: Order, cause: str) -> None:
    for name in mixers_of(c, layers):
        if (honoured := MIXERS[name].honours) < order:
            able = ", ".join(other for other, mixer in MIXERS.items() if mixer.honours >= order)
            other = "architecture=causal_decoder" if honoured == Order.CAUSAL else "another objective"
            raise UserError(
                f"The {name} mixer {_LIMITS[honoured]}, and {cause}. Use {other}, or make model.mixer of: {able}."
            )
