"""The one Transformer stack, in Flax Linen."""
