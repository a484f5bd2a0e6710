"""Products of rows that are sorted by expert, each with its expert's matrix.

`lax.ragged_dot` is not used: on a CPU, a GPU and the newest TPU lowering it costs about as much as
sending every row through every expert.
"""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

type GroupedPath = Literal["megablox", "mosaic", "tiles"]
"""`mosaic` is for Hopper in bfloat16, with widths that are multiples of 128."""

_MEGABLOX_ROWS, _MOSAIC_BLOCK = 512, 128


class GroupLayout(NamedTuple):
    """How rows are sorted by expert, into places that include padding."""

    place: Int[Array, " rows"]
    """Each row's place, or -1 if it is left out."""
    source: Int[Array, " places"]
    """Each place's row, or -1 for padding."""
    sizes: Int[Array, " experts"]
    """How many places each expert has."""
    tile: int


def lay_out(expert: Int[Array, " rows"], experts: int, path: GroupedPath) -> GroupLayout:
    """Rows whose expert is `experts` or more are left out."""
    rows = len(expert)
    if path != "tiles":
        tile = min(_MEGABLOX_ROWS, rows + -rows % 128) if path == "megablox" else _MOSAIC_BLOCK
        step, room = 1, rows + -rows % tile
    else:  # padding adds at most a quarter to the rows, once there are 32 for each expert
        step = tile = max(8, 1 << max(0, (rows // (4 * experts)).bit_length() - 1))
        room = min(rows, (rows + experts * (tile - 1)) // tile) * tile
    order, rank, counts = sort_by(expert, experts)
    sizes = counts + -counts % step
    starts, first = jnp.cumsum(sizes) - sizes, jnp.cumsum(counts) - counts
    place = jnp.where(expert < experts, rank + (starts - first)[expert], -1)
    owner = _owner(sizes, jnp.arange(room))
    within = jnp.arange(room) - starts[owner]
    source = jnp.where(within < counts[owner], order[first[owner] + within], -1)
    return GroupLayout(place, source, sizes, tile)


def sort_by(
    key: Int[Array, " rows"], keys: int
) -> tuple[Int[Array, " rows"], Int[Array, " rows"], Int[Array, " keys"]]:
    """The sorting order, its inverse, and how often each key below `keys` occurs."""
    order = jnp.argsort(key)
    return order, jnp.argsort(order), (key[:, None] == jnp.arange(keys)).sum(0)


def _owner(sizes: Int[Array, " experts"], places: Int[Array, " n"]) -> Int[Array, " n"]:
    return (places[:, None] >= jnp.cumsum(sizes)[:-1]).sum(-1)


def grouped_matmul(
    rows: Float[Array, "places in"],
    matrices: Float[Array, "experts out in"],
    layout: GroupLayout,
    path: GroupedPath,
) -> Float[Array, "places out"]:
    """Multiplies each place by its expert's matrix. The result for padding is undefined."""
    if path == "megablox":
        # Imported here so that other devices never load Mosaic TPU.
        from jax.experimental.pallas.ops.tpu.megablox import gmm

        def tiling(_: int, inner: int, outer: int) -> tuple[int, int, int]:
            most = 2048 // rows.dtype.itemsize  # three such blocks fit every TPU's fast memory
            return layout.tile, _block(inner, most), _block(outer, most)

        product: Array = gmm(rows, matrices, layout.sizes, rows.dtype, tiling, transpose_rhs=True)
        return product
    if path == "mosaic":
        # The kernel's gradient masks by multiplying, which lets a NaN in unwritten memory through.
        # Giving the padding to the last expert makes the kernel write zeros there.
        return _mosaic(rows, matrices, layout.sizes.at[-1].add(len(rows) - layout.sizes.sum()))
    tiles = rows.reshape(-1, layout.tile, rows.shape[-1])
    owner = _owner(layout.sizes, jnp.arange(len(tiles)) * layout.tile)
    # Through float32, so that the gradients of an expert's tiles are not summed in bfloat16.
    own = matrices.astype(jnp.float32)[owner].astype(rows.dtype)
    return jnp.einsum("gti,goi->gto", tiles, own).reshape(len(rows), -1)


def _block(size: int, most: int) -> int:
    return next((n for n in range(most, 0, -128) if size % n == 0), min(size, most))


def _mosaic_blocks(sizes: Array, columns: int) -> dict[str, Any]:
    return {
        "group_sizes": sizes,
        "block_m": _MOSAIC_BLOCK,
        "block_n": _MOSAIC_BLOCK,
        "block_k": 64,
        "max_concurrent_steps": 4,
        "grid_block_n": math.gcd(columns // _MOSAIC_BLOCK, 8),
    }


@jax.custom_vjp
def _mosaic(rows: Array, matrices: Array, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    blocks = _mosaic_blocks(sizes, matrices.shape[1])
    return ragged_dot(rows, matrices, transpose_rhs=True, **blocks)


def _mosaic_forward(*operands: Array) -> tuple[Array, tuple[Array, ...]]:
    return _mosaic(*operands), operands


def _mosaic_backward(operands: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    rows, matrices, sizes = operands
    blocks = _mosaic_blocks(sizes, rows.shape[1])
    return ragged_dot(d_out, matrices, **blocks), transposed_ragged_dot(d_out, rows, **blocks), None


_mosaic.defvjp(_mosaic_forward, _mosaic_backward)


@jax.custom_vjp
def moved(
    rows: Float[Array, "rows size"],
    source: Int[Array, " places"],
    destinations: Int[Array, "rows copies"],
) -> Float[Array, "places size"]:
    """`rows[source]`, with zeros for -1. `destinations[i]` lists where row i goes.

    Knowing both directions makes the gradient a gather too; a scatter is slow on a TPU.
    """
    return rows.at[source].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _moved_forward(rows: Array, source: Array, destinations: Array) -> tuple[Array, Array]:
    return moved(rows, source, destinations), destinations


def _moved_backward(destinations: Array, d_out: Array) -> tuple[Array, None, None]:
    parts = d_out.at[destinations].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return parts.sum(1), None, None


moved.defvjp(_moved_forward, _moved_backward)
