"""A model's size, and the arithmetic that it costs."""

import jax

from t5x_like.batch import RowShape
from t5x_like.models.transformer import Transformer, abstract_params


def count_parameters(model: Transformer) -> tuple[int, int]:
    """All of them, and those outside the token embedding and the output layer."""
    params = abstract_params(model)
    total = sum(leaf.size for leaf in jax.tree.leaves(params))
    return total, total - params["embedding"].size * (1 if model.config.tie_embeddings else 2)


def training_flops(model: Transformer, row: RowShape) -> int:
    """Matrix-product FLOPs for one row, forward and backward.

    As in PaLM's model FLOP utilisation, attention counts in full whatever the mask, and recomputation does not count.
    """
    c = model.config
    inner = c.heads * c.head_dim

    def attention(queries: int, keys: int) -> int:
        return 2 * (queries * c.width * inner + keys * c.width * c.key_heads * c.head_dim + queries * keys * inner)

    def layer(length: int) -> int:
        return attention(length, length) + (3 if c.gated else 2) * length * c.width * c.mlp_size

    products = c.layers * layer(row.stream) + row.outputs * c.width * (
        (c.vocab_size or 0) + c.output_transform * c.width
    )
    if row.source:
        products += (c.encoder_layers or c.layers) * layer(row.source) + c.layers * attention(row.stream, row.source)
    return 6 * products  # A multiply and an add, once forward and twice backward.
