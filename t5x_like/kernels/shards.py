"""Lets a kernel ask how the mesh in use splits an array."""

import math
from typing import Any

import flax.linen as nn
import jax


def split(logical_axis: str, size: int) -> tuple[Any, int]:
    """The mesh axes that split this one, and into how many parts. An axis that they do not divide stays whole."""
    (axes,), mesh = nn.logical_to_mesh_axes((logical_axis,)) or (None,), jax.sharding.get_abstract_mesh()
    ways = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))
    return (None, 1) if size % ways else (axes, ways)
