"""Cross-entropy over a vocabulary."""

import jax
import jax.numpy as jnp


def cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float = 0.0) -> tuple[jax.Array, jax.Array]:
    """Returns each position's loss and its log Z, in float32.

    Smoothing spreads its share over all classes, the right one included, as PyTorch and optax do. (T5X spreads it
    over the wrong ones only, and subtracts the entropy of the result.)
    """
    logits = logits.astype(jnp.float32)
    log_z = jax.nn.logsumexp(logits, axis=-1)
    # A comparison, not a gather: it fuses with the softmax's gradient and splits over a sharded vocabulary.
    target = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
    if smoothing:
        target = (1 - smoothing) * target + smoothing * logits.mean(axis=-1)
    return log_z - target, log_z
