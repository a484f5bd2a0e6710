"""Tree attention for Hopper GPUs, in Pallas Mosaic GPU: bf16, head size 64 or 128.

A query tile visits only the key tiles that hold one of its ancestors; a key tile's queries are one
contiguous range. Each of the three kernels (output, dq, and dk with dv) holds one tile in shared
memory and streams the others past it: `context` loads the held tile and stores the result, and
`step` takes one streamed tile. Exponentials and the log-sum-exp use the hardware's base, 2.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from whiffletree.engine.kernels.attention_types import Keys, Queries, SubtreeEnd

ROWS = 64  # rows held by one warpgroup
GROUPS = 2  # compute warpgroups in a block; one more feeds them
TILE = ROWS * GROUPS
LOG2E = math.log2(math.e)
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]

# Pallas exports no static type that covers references and their views, nor one for layouts.
Ref = Any
RegisterLayout = Any
type _PerQuery = Float[Array, "heads tokens"]
_Carry = tuple[Array, ...]
_Pipeline = Callable[[_Carry], _Carry]
_Saved = tuple[Array, Array, Array, Array, Array, Array]


def _visits(
    subtree_end: SubtreeEnd,
) -> tuple[Int[Array, "tiles tiles"], Int[Array, " tiles"], Int[Array, " tiles"]]:
    """For each query tile: the key tiles to visit, how many they are, and how many of them need
    no mask. Those come first."""
    ends = subtree_end.reshape(-1, TILE)
    tile = jnp.arange(len(ends), dtype=jnp.int32)
    query, key = tile[:, None], tile[None, :]
    needed = (key <= query) & (ends.max(1) > query * TILE)
    whole = (key < query) & (ends.min(1) >= (query + 1) * TILE)
    order = jnp.argsort(2 - needed.astype(jnp.int32) - whole, axis=1, stable=True)
    return order.astype(jnp.int32), needed.sum(1, dtype=jnp.int32), whole.sum(1, dtype=jnp.int32)


def _full(shape: tuple[int, ...], value: float, layout: RegisterLayout) -> Array:
    filled: Array = plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
    return filled


def _spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, shape, [axis])


def _times_transposed(a: Ref, b: Ref) -> Array:
    def multiply(acc: Ref) -> Any:
        plgpu.wgmma(acc, a, b.transpose((1, 0)))
        return acc[...]

    product: Array = pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))
    return product


def _add_product(total: Array, a: Array, b: Ref) -> Array:
    def accumulate(acc: Ref) -> None:
        plgpu.wgmma(acc, a, b)

    total = pl.run_state(accumulate)(plgpu.ACC.init(total))
    return total


def _hide(scores: Array, first_query: Array, first_key: Array, end: Array, key_axis: int) -> Array:
    index = functools.partial(plgpu.broadcasted_iota, jnp.int32, scores.shape, layout=MATRIX)
    query, key = index(1 - key_axis) + first_query, index(key_axis) + first_key
    scores = jnp.where(key <= query, scores, -jnp.inf)
    return jnp.where(query < _spread(end, scores.shape, key_axis), scores, -jnp.inf)


def _load(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    for source, staging in copies:
        plgpu.copy_gmem_to_smem(source, staging, barrier)
    plgpu.barrier_wait(barrier)


def _store(*copies: tuple[Array, Ref, Ref]) -> None:
    for value, staging, _ in copies:
        staging[...] = value.astype(staging.dtype)
    plgpu.commit_smem()
    for _, staging, target in copies:
        plgpu.copy_smem_to_gmem(staging, target)
    plgpu.wait_smem_to_gmem(0)


def _stream(
    step: Callable[..., Any],
    steps: Array,
    specs: Sequence[plgpu.BlockSpec],
    context: Callable[..., None],
    *,
    stages: int,
) -> Callable[..., None]:
    return plgpu.emit_pipeline_warp_specialized(
        step,
        grid=(steps,),
        in_specs=specs,
        compute_context=context,
        max_concurrent_steps=stages,
        num_compute_wgs=GROUPS,
        memory_registers=40,
        wg_axis="group",
    )


def _launch(
    kernel: Callable[..., None], out_type: object, scratch: Sequence[Any], heads: int, tokens: int
) -> Any:
    return plgpu.kernel(
        kernel,
        out_type=out_type,
        scratch_types=scratch,
        grid=(heads, tokens // TILE),
        grid_names=("head", "tile"),
        num_threads=GROUPS + 1,
        thread_name="group",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )


def _key_specs(order_ref: Ref, tile: Array, dim: int) -> list[plgpu.BlockSpec]:
    """Where step i of a query tile finds its keys, values and subtree ends."""
    rows = plgpu.BlockSpec((TILE, dim), lambda i: (order_ref[tile, i], 0), transforms=SWIZZLED)
    return [rows, rows, plgpu.BlockSpec((TILE,), lambda i: (order_ref[tile, i],))]


def _forward(q: Queries, k: Keys, v: Keys, subtree_end: SubtreeEnd) -> tuple[Queries, _PerQuery]:
    tokens, heads, dim = q.shape
    share, scale = heads // k.shape[1], LOG2E / math.sqrt(dim)

    def kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, end_ref, order_ref, count_ref, whole_ref = refs[:7]
        out_ref, lse_ref, q_smem, lse_smem, barriers = refs[7:]
        head, group = lax.axis_index("head"), lax.axis_index("group")
        tile = tokens // TILE - 1 - lax.axis_index("tile")  # the longest rows start first
        first, whole = tile * TILE + group * ROWS, whole_ref[tile]
        rows = pl.ds(first, ROWS)

        def context(run: _Pipeline) -> None:
            _load(barriers.at[group], (q_ref.at[rows, head], q_smem.at[group]))
            out = _full((ROWS, dim), 0, MATRIX)
            peak = _full((ROWS,), -1e30, PER_ROW)  # finite, as a row may see no key of a tile
            out, peak, mass = run((out, peak, _full((ROWS,), 0, PER_ROW)))
            _store(
                (out * _spread(1 / mass, out.shape, 0), q_smem.at[group], out_ref.at[rows, head]),
                (peak + jnp.log(mass) * LOG2E, lse_smem.at[group], lse_ref.at[head, rows]),
            )

        def step(index: tuple[Array], keys: Ref, values: Ref, ends: Ref, carry: _Carry) -> _Carry:
            (i,), (out, peak, mass) = index, carry

            def hide(scores: Array) -> Array:
                first_key = order_ref[tile, i] * TILE
                return _hide(scores, first, first_key, plgpu.load(ends, layout=PER_COLUMN), 1)

            scores = _times_transposed(q_smem.at[group], keys)
            scores = lax.cond(i < whole, lambda scores: scores, hide, scores)
            new_peak = jnp.maximum(peak, scores.max(1) * scale)
            decay = jnp.exp2(peak - new_peak)
            p = jnp.exp2(scores * scale - _spread(new_peak, scores.shape, 0))
            mass = mass * decay + p.sum(1)
            out = _add_product(out * _spread(decay, out.shape, 0), p.astype(q.dtype), values)
            return out, new_peak, mass

        kv_head = lax.div(head, share)
        stream = _stream(step, count_ref[tile], _key_specs(order_ref, tile, dim), context, stages=2)
        stream(k_ref.at[:, kv_head], v_ref.at[:, kv_head], end_ref)

    scratch = [
        plgpu.SMEM((GROUPS, ROWS, dim), q.dtype, transforms=SWIZZLED),
        plgpu.SMEM((GROUPS, ROWS), jnp.float32),
        plgpu.Barrier(num_barriers=GROUPS),
    ]
    out_type = (q, jax.ShapeDtypeStruct((heads, tokens), jnp.float32))
    launch = _launch(kernel, out_type, scratch, heads, tokens)
    out, lse = launch(q, k, v, subtree_end, *_visits(subtree_end))
    return out, lse


def _query_gradient(
    q: Queries,
    k: Keys,
    v: Keys,
    subtree_end: SubtreeEnd,
    d_out: Queries,
    lse: _PerQuery,
    delta: _PerQuery,
) -> Queries:
    tokens, heads, dim = q.shape
    share, scale = heads // k.shape[1], 1 / math.sqrt(dim)

    def kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, end_ref, d_out_ref, lse_ref, delta_ref = refs[:7]
        order_ref, count_ref, whole_ref, dq_ref = refs[7:11]
        q_smem, d_out_smem, lse_smem, delta_smem, barriers = refs[11:]
        head, group = lax.axis_index("head"), lax.axis_index("group")
        tile = tokens // TILE - 1 - lax.axis_index("tile")
        first, whole = tile * TILE + group * ROWS, whole_ref[tile]
        rows = pl.ds(first, ROWS)

        def context(run: _Pipeline) -> None:
            _load(
                barriers.at[group],
                (q_ref.at[rows, head], q_smem.at[group]),
                (d_out_ref.at[rows, head], d_out_smem.at[group]),
                (lse_ref.at[head, rows], lse_smem.at[group]),
                (delta_ref.at[head, rows], delta_smem.at[group]),
            )
            dq = _full((ROWS, dim), 0, MATRIX)
            lse = plgpu.load(lse_smem.at[group], layout=PER_ROW)
            delta = plgpu.load(delta_smem.at[group], layout=PER_ROW)
            dq, _, _ = run((dq, lse, delta))
            _store((dq * scale, q_smem.at[group], dq_ref.at[rows, head]))

        def step(index: tuple[Array], keys: Ref, values: Ref, ends: Ref, carry: _Carry) -> _Carry:
            (i,), (dq, lse, delta) = index, carry

            def hide(scores: Array) -> Array:
                first_key = order_ref[tile, i] * TILE
                return _hide(scores, first, first_key, plgpu.load(ends, layout=PER_COLUMN), 1)

            scores = _times_transposed(q_smem.at[group], keys)
            scores = lax.cond(i < whole, lambda scores: scores, hide, scores)
            p = jnp.exp2(scores * (scale * LOG2E) - _spread(lse, scores.shape, 0))
            dp = _times_transposed(d_out_smem.at[group], values)
            ds = p * (dp - _spread(delta, p.shape, 0))
            return _add_product(dq, ds.astype(q.dtype), keys), lse, delta

        kv_head = lax.div(head, share)
        stream = _stream(step, count_ref[tile], _key_specs(order_ref, tile, dim), context, stages=2)
        stream(k_ref.at[:, kv_head], v_ref.at[:, kv_head], end_ref)

    matrix = plgpu.SMEM((GROUPS, ROWS, dim), q.dtype, transforms=SWIZZLED)
    vector = plgpu.SMEM((GROUPS, ROWS), jnp.float32)
    scratch = [matrix, matrix, vector, vector, plgpu.Barrier(num_arrivals=4, num_barriers=GROUPS)]
    launch = _launch(kernel, q, scratch, heads, tokens)
    dq: Array = launch(q, k, v, subtree_end, d_out, lse, delta, *_visits(subtree_end))
    return dq


def _key_value_gradient(
    q: Queries,
    k: Keys,
    v: Keys,
    subtree_end: SubtreeEnd,
    d_out: Queries,
    lse: _PerQuery,
    delta: _PerQuery,
) -> tuple[Keys, Keys]:
    tokens, heads, dim = q.shape
    kv_heads = k.shape[1]
    share, scale = heads // kv_heads, 1 / math.sqrt(dim)
    ends = subtree_end.reshape(-1, TILE)

    def kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, end_ref, d_out_ref, lse_ref, delta_ref = refs[:7]
        nearest_end_ref, farthest_end_ref, dk_ref, dv_ref = refs[7:11]
        k_smem, v_smem, end_smem, barriers = refs[11:]
        kv_head, tile, group = map(lax.axis_index, ("head", "tile", "group"))
        first, nearest_end = tile * TILE + group * ROWS, nearest_end_ref[tile]
        rows = pl.ds(first, ROWS)

        # The steps run through blocks of ROWS queries, and in each through the heads that share
        # this key head.
        def block(i: Array) -> Array:
            return tile * GROUPS + lax.div(i, share)

        def head(i: Array) -> Array:
            return kv_head * share + lax.rem(i, share)

        def context(run: _Pipeline) -> None:
            _load(
                barriers.at[group],
                (k_ref.at[rows, kv_head], k_smem.at[group]),
                (v_ref.at[rows, kv_head], v_smem.at[group]),
                (end_ref.at[rows], end_smem.at[group]),
            )
            dk, dv = run((_full((ROWS, dim), 0, MATRIX), _full((ROWS, dim), 0, MATRIX)))
            _store(
                (dk * scale, k_smem.at[group], dk_ref.at[rows, kv_head]),
                (dv, v_smem.at[group], dv_ref.at[rows, kv_head]),
            )

        def step(
            index: tuple[Array], queries: Ref, d_outs: Ref, lses: Ref, deltas: Ref, carry: _Carry
        ) -> _Carry:
            (i,), (dk, dv) = index, carry
            first_query = block(i) * ROWS

            def hide(scores: Array) -> Array:
                end = plgpu.load(end_smem.at[group], layout=PER_ROW)
                return _hide(scores, first_query, first, end, 0)

            scores = _times_transposed(k_smem.at[group], queries)
            unmasked = (first_query >= (tile + 1) * TILE) & (first_query + ROWS <= nearest_end)
            scores = lax.cond(unmasked, lambda scores: scores, hide, scores)
            scores *= scale * LOG2E
            p = jnp.exp2(scores - _spread(plgpu.load(lses, layout=PER_COLUMN), scores.shape, 1))
            dv = _add_product(dv, p.astype(q.dtype), d_outs)
            dp = _times_transposed(v_smem.at[group], d_outs)
            ds = p * (dp - _spread(plgpu.load(deltas, layout=PER_COLUMN), p.shape, 1))
            return _add_product(dk, ds.astype(q.dtype), queries), dv

        matrix = plgpu.BlockSpec((ROWS, dim), lambda i: (block(i), head(i)), transforms=SWIZZLED)
        vector = plgpu.BlockSpec((ROWS,), lambda i: (head(i) * (tokens // ROWS) + block(i),))
        steps = (lax.div(farthest_end_ref[tile] + ROWS - 1, ROWS) - tile * GROUPS) * share
        stream = _stream(step, steps, [matrix, matrix, vector, vector], context, stages=4)
        stream(q_ref, d_out_ref, lse_ref, delta_ref)

    matrix = plgpu.SMEM((GROUPS, ROWS, dim), q.dtype, transforms=SWIZZLED)
    vector = plgpu.SMEM((GROUPS, ROWS), jnp.int32)
    scratch = [matrix, matrix, vector, plgpu.Barrier(num_arrivals=3, num_barriers=GROUPS)]
    dk, dv = _launch(kernel, (k, v), scratch, kv_heads, tokens)(
        q.reshape(tokens, -1),
        k,
        v,
        subtree_end,
        d_out.reshape(tokens, -1),
        lse.ravel(),
        delta.ravel(),
        ends.min(1),
        ends.max(1),
    )
    return dk, dv


@jax.custom_vjp
def attend(q: Queries, k: Keys, v: Keys, subtree_end: SubtreeEnd) -> Queries:
    """`TILE` must divide the number of tokens."""
    return _forward(q, k, v, subtree_end)[0]


def _save(q: Queries, k: Keys, v: Keys, subtree_end: SubtreeEnd) -> tuple[Queries, _Saved]:
    out, lse = checkpoint_name(_forward(q, k, v, subtree_end), "attention")
    return out, (q, k, v, subtree_end, out, lse)


def _backward(saved: _Saved, d_out: Queries) -> tuple[Queries, Keys, Keys, None]:
    q, k, v, subtree_end, out, lse = saved
    delta = (out.astype(jnp.float32) * d_out).sum(-1).T
    arguments = (q, k, v, subtree_end, d_out, lse, delta)
    return _query_gradient(*arguments), *_key_value_gradient(*arguments), None


attend.defvjp(_save, _backward)
