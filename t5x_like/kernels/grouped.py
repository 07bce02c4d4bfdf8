"""Grouped matrix products: rows sorted by group, each taken through its own group's weights a tile at a time.

The reference, `jax.lax.ragged_dot`, multiplies every row by every group's matrix on a CPU. Here the work follows the
rows: a group wastes less than one tile. Except on a GPU, an empty group or a row past the last group costs nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from t5x_like.kernels.shards import platform

# A tile's fixed cost, as the rows that take as long, and what its size is a multiple of. Only the CPU's are measured.
_TILES = {"cpu": (48, 16)}
_UNEVEN = 1.5  # A device seldom gets more than this many times its share of the rows.


def tile_size(rows: int, groups: int, platform: str) -> int:
    """Balances the half tile that a group wastes against the cost of fetching its weights for each tile."""
    overhead, multiple = _TILES.get(platform, (512, 128))
    return min(math.ceil(math.sqrt(2 * overhead * rows / groups) / multiple) * multiple, rows)


def grouped(
    function: Callable[..., Any], size: int, weights: Any, rows: Any, fixed: Any, counts: jax.Array, share: float = 1.0
) -> Any:
    """`function(one group's weights, rows, fixed)`, in tiles of `size` rows. It must treat each row alone.

    `weights` are [groups, ...]. The first `counts[0]` rows are group 0's, and so on; any left over give zeros. `share`
    of the rows are expected to be in a group. `fixed` has rows too, and no gradient. The backward pass keeps only
    these arguments, and redoes what else it needs.
    """
    return _grouped(function, size, share, weights, rows, fixed, counts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _grouped(
    function: Callable[..., Any], size: int, share: float, weights: Any, rows: Any, fixed: Any, counts: jax.Array
) -> Any:
    def forward(index: jax.Array, outputs: Any) -> Any:
        tile = _tile(index, size, counts, rows)
        return tile.write(outputs, function(tile.weights(weights), *tile.read((rows, fixed))))

    whole = jax.eval_shape(lambda: function(jax.tree.map(lambda x: x[0], weights), rows, fixed))
    return _over_tiles(forward, jax.tree.map(jnp.zeros_like, whole), size, share, rows, counts)


def _backward(function: Callable[..., Any], size: int, share: float, kept: Any, for_outputs: Any) -> tuple[Any, ...]:
    weights, rows, fixed, counts = kept

    def backward(index: jax.Array, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        tile = _tile(index, size, counts, rows)
        _, pull = jax.vjp(lambda *both: function(*both, tile.read(fixed)), tile.weights(weights), tile.read(rows))
        for_weights, for_rows = pull(jax.tree.map(lambda x: jnp.where(tile.own, x, 0), tile.read(for_outputs)))
        return tile.add(sums[0], for_weights), tile.write(sums[1], for_rows)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), weights), jax.tree.map(jnp.zeros_like, rows)
    for_weights, for_rows = _over_tiles(backward, zeros, size, share, rows, counts)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), for_weights, weights), for_rows, None, None


_grouped.defvjp(lambda function, size, share, *kept: (_grouped(function, size, share, *kept), kept), _backward)


def _over_tiles(body: Callable[..., Any], carry: Any, size: int, share: float, rows: Any, counts: jax.Array) -> Any:
    """A GPU would wait for its host at each turn of a loop whose count is data, so there the count is the worst case.

    A tile past the last has no rows of its own, and changes nothing.
    """
    needed = _tiles(counts, size).sum()
    if platform() != "gpu":
        return jax.lax.fori_loop(0, needed, body, carry)
    total = len(jax.tree.leaves(rows)[0])
    most, usual = ((n + len(counts) * (size - 1)) // size for n in (total, math.ceil(_UNEVEN * share * total)))
    carry = jax.lax.fori_loop(0, min(usual, most), body, carry)
    if usual >= most:
        return carry
    # Most rows are other devices'. One wait for the host costs less than computing them all.
    return jax.lax.cond(needed > usual, lambda carry: jax.lax.fori_loop(usual, most, body, carry), lambda x: x, carry)


class _Tile(NamedTuple):
    group: jax.Array
    start: jax.Array
    own: jax.Array  # bool[size, 1]. The other rows are a neighbour's, and their results are thrown away.

    def weights(self, stacked: Any) -> Any:
        return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, self.group, keepdims=False), stacked)

    def add(self, stacked: Any, parts: Any) -> Any:
        return jax.tree.map(
            lambda x, part: jax.lax.dynamic_update_index_in_dim(x, x[self.group] + part, self.group, 0), stacked, parts
        )

    def read(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, self.start, len(self.own)), arrays)

    def write(self, arrays: Any, parts: Any) -> Any:
        def update(x: jax.Array, part: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(x, jnp.where(self.own, part, self.read(x)), self.start, 0)

        return jax.tree.map(update, arrays, parts)


def _tiles(counts: jax.Array, size: int) -> jax.Array:
    return -(-counts // size)


def _tile(index: jax.Array, size: int, counts: jax.Array, rows: Any) -> _Tile:
    tiles = _tiles(counts, size)
    group = (tiles.cumsum() <= index).sum()
    end = counts.cumsum()[group]
    first = end - counts[group] + (index - (tiles.cumsum() - tiles)[group]) * size
    start = jnp.minimum(first, len(jax.tree.leaves(rows)[0]) - size)  # The last tile steps back to stay inside.
    row = start + jnp.arange(size)[:, None]
    return _Tile(group, start, (first <= row) & (row < end))
