"""Tree attention for Hopper GPUs, in Pallas Mosaic GPU: bf16, head size 64, 128 or 256.

A query tile visits only the key tiles that it sees; with no window, a key tile's queries are one
contiguous range. Each of the three kernels (output, dq, and dk with dv) holds one tile in shared
memory and streams the others past it: `context` loads the held tile and stores the result, and
`step` takes one streamed tile. Exponentials and the log-sum-exp use the hardware's base, 2.

Heads of 256 fill the registers and shared memory. They stream half tiles in fewer stages, and take
one launch for dk and another for dv.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from whiffletree.engine.kernels.attention_types import Attended, Keys, Queries, Scoring, SubtreeEnd
from whiffletree.engine.kernels.block_sparsity import depths, live_pairs

ROWS = 64  # rows held by one warpgroup
GROUPS = 2  # compute warpgroups in a block; one more feeds them
TILE = ROWS * GROUPS
WIDE = 256  # the head size that needs smaller steps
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
_Saved = tuple[Array, Array, Array, "Tiles", Array, Array]


class Visits(NamedTuple):
    """For each held tile, the tiles to stream past it."""

    order: Int[Array, "tiles tiles"]
    live: Int[Array, " tiles"]
    """How many of them to visit."""
    whole: Int[Array, " tiles"]
    """How many of them need no mask. Those come first."""


class Tiles(NamedTuple):
    """A tree as the kernels read it. All equal layers share it."""

    subtree_end: SubtreeEnd
    depth: tuple[Int[Array, " tokens"], ...]
    """One array with a window, and none without, so that it can be spread into the operands."""
    by_query: Visits
    by_key: Visits | None
    """Only a window needs it."""


def tiles_of(window: int | None, subtree_end: SubtreeEnd) -> Tiles:
    """`TILE` must divide the number of tokens."""
    ends = subtree_end.reshape(-1, TILE)
    tile = jnp.arange(len(ends), dtype=jnp.int32)
    query, key, live = tile[:, None], tile[None, :], live_pairs(ends, window)
    whole = (key < query) & (ends.min(1) >= (query + 1) * TILE)
    if window is None:
        return Tiles(subtree_end, (), _visits(live, whole), None)
    depth = depths(ends)
    whole &= depth.max(1)[:, None] - depth.min(1) < window
    return Tiles(subtree_end, (depth.ravel(),), _visits(live, whole), _visits(live.T, whole.T))


def _visits(live: Bool[Array, "tiles tiles"], whole: Bool[Array, "tiles tiles"]) -> Visits:
    order = jnp.argsort(2 - live.astype(jnp.int32) - whole, axis=1, stable=True).astype(jnp.int32)
    return Visits(order, live.sum(1, dtype=jnp.int32), whole.sum(1, dtype=jnp.int32))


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


def _logits(scoring: Scoring, dim: int, held: Ref, streamed: Ref) -> tuple[Array, float]:
    """Scores, and the factor that makes them base-2 logits, which is cheaper to apply later."""
    scores, scale = _times_transposed(held, streamed), scoring.scale_for(dim)
    return (scoring.capped(scores * scale), LOG2E) if scoring.cap else (scores, scale * LOG2E)


def _hide(
    scoring: Scoring,
    scores: Array,
    first_query: Array,
    first_key: Array,
    tree: Sequence[Ref],
    key_axis: int,
) -> Array:
    """`tree` has the keys' subtree ends and, with a window, the depths of keys and of queries."""

    def along(axis: int, vector: Ref) -> Array:
        return _spread(plgpu.load(vector, layout=(PER_ROW, PER_COLUMN)[axis]), scores.shape, axis)

    index = functools.partial(plgpu.broadcasted_iota, jnp.int32, scores.shape, layout=MATRIX)
    query, key = index(1 - key_axis) + first_query, index(key_axis) + first_key
    scores = jnp.where(key <= query, scores, -jnp.inf)
    if scoring.window:
        gap = along(1 - key_axis, tree[2]) - along(key_axis, tree[1])
        scores = jnp.where(gap < scoring.window, scores, -jnp.inf)
    return jnp.where(query < along(key_axis, tree[0]), scores, -jnp.inf)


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


def _part(order: Ref, tile: Array, step: Array, parts: int) -> Array:
    """Where a step is when each listed tile takes `parts` steps, counted in such parts."""
    if parts == 1:
        whole: Array = order[tile, step]
        return whole
    part: Array = order[tile, lax.div(step, parts)] * parts + lax.rem(step, parts)
    return part


class _QueryTile:
    """What the two kernels that hold queries share: their place, and the keys that they stream."""

    def __init__(self, scoring: Scoring, dim: int, tree: Tiles, depth_smem: Sequence[Ref]) -> None:
        self.head, self.group = lax.axis_index("head"), lax.axis_index("group")
        self._scoring, self._dim, self._tree = scoring, dim, tree
        self._tile = tree.subtree_end.shape[0] // TILE - 1 - lax.axis_index("tile")  # longest first
        self._first = self._tile * TILE + self.group * ROWS
        self._parts = 2 if dim == WIDE else 1
        self._whole = tree.by_query.whole[self._tile] * self._parts
        self._depth = [each.at[self.group] for each in depth_smem]
        self.rows = pl.ds(self._first, ROWS)

    def depth_copies(self) -> list[tuple[Ref, Ref]]:
        return list(zip((x.at[self.rows] for x in self._tree.depth), self._depth, strict=True))

    def logits(self, step: Array, q: Ref, keys: Ref, of_keys: Sequence[Ref]) -> tuple[Array, float]:
        def hide(scores: Array) -> Array:
            first_key, tree = self._block(step) * keys.shape[0], (*of_keys, *self._depth)
            return _hide(self._scoring, scores, self._first, first_key, tree, 1)

        scores, factor = _logits(self._scoring, self._dim, q, keys)
        return lax.cond(step < self._whole, lambda scores: scores, hide, scores), factor

    def stream(
        self, step: Callable[..., Any], context: Callable[..., None], k: Ref, v: Ref, stages: int
    ) -> None:
        """`step` gets its index, keys, values, the keys' ends and any depths, and the carry."""
        size, tree = TILE // self._parts, self._tree
        rows = plgpu.BlockSpec(
            (size, self._dim), lambda i: (self._block(i), 0), transforms=SWIZZLED
        )
        vector = plgpu.BlockSpec((size,), lambda i: (self._block(i),))
        specs = [rows, rows, *[vector] * (1 + len(tree.depth))]
        steps = tree.by_query.live[self._tile] * self._parts
        _stream(step, steps, specs, context, stages=stages)(k, v, tree.subtree_end, *tree.depth)

    def _block(self, step: Array) -> Array:
        return _part(self._tree.by_query.order, self._tile, step, self._parts)


def _forward(
    scoring: Scoring, q: Queries, k: Keys, v: Keys, tree: Tiles
) -> tuple[Queries, _PerQuery]:
    tokens, heads, dim = q.shape

    def kernel(q_ref: Ref, k_ref: Ref, v_ref: Ref, tree_ref: Tiles, *refs: Ref) -> None:
        out_ref, lse_ref, q_smem, lse_smem, barriers, *depth_smem = refs
        tile = _QueryTile(scoring, dim, tree_ref, depth_smem)
        head, group, rows = tile.head, tile.group, tile.rows

        def context(run: _Pipeline) -> None:
            _load(
                barriers.at[group], (q_ref.at[rows, head], q_smem.at[group]), *tile.depth_copies()
            )
            out = _full((ROWS, dim), 0, MATRIX)
            peak = _full((ROWS,), -1e30, PER_ROW)  # finite, as a row may see no key of a tile
            out, peak, mass = run((out, peak, _full((ROWS,), 0, PER_ROW)))
            _store(
                (out * _spread(1 / mass, out.shape, 0), q_smem.at[group], out_ref.at[rows, head]),
                (peak + jnp.log(mass) * LOG2E, lse_smem.at[group], lse_ref.at[head, rows]),
            )

        def step(index: tuple[Array], keys: Ref, values: Ref, *rest: Any) -> _Carry:
            *of_keys, (out, peak, mass) = rest
            scores, factor = tile.logits(*index, q_smem.at[group], keys, of_keys)
            new_peak = jnp.maximum(peak, scores.max(1) * factor)
            decay = jnp.exp2(peak - new_peak)
            p = jnp.exp2(scores * factor - _spread(new_peak, scores.shape, 0))
            mass = mass * decay + p.sum(1)
            out = _add_product(out * _spread(decay, out.shape, 0), p.astype(q.dtype), values)
            return out, new_peak, mass

        kv_head = lax.div(head, heads // k.shape[1])
        tile.stream(step, context, k_ref.at[:, kv_head], v_ref.at[:, kv_head], stages=2)

    scratch = [
        plgpu.SMEM((GROUPS, ROWS, dim), q.dtype, transforms=SWIZZLED),
        plgpu.SMEM((GROUPS, ROWS), jnp.float32),
        plgpu.Barrier(num_arrivals=1 + len(tree.depth), num_barriers=GROUPS),
        *[plgpu.SMEM((GROUPS, ROWS), jnp.int32)] * len(tree.depth),
    ]
    out_type = (q, jax.ShapeDtypeStruct((heads, tokens), jnp.float32))
    out, lse = _launch(kernel, out_type, scratch, heads, tokens)(q, k, v, tree)
    return out, lse


def _query_gradient(
    scoring: Scoring,
    q: Queries,
    k: Keys,
    v: Keys,
    tree: Tiles,
    d_out: Queries,
    lse: _PerQuery,
    delta: _PerQuery,
) -> Queries:
    tokens, heads, dim = q.shape

    def kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, tree_ref, d_out_ref, lse_ref, delta_ref, dq_ref = refs[:8]
        q_smem, d_out_smem, lse_smem, delta_smem, barriers, *depth_smem = refs[8:]
        tile = _QueryTile(scoring, dim, tree_ref, depth_smem)
        head, group, rows = tile.head, tile.group, tile.rows

        def context(run: _Pipeline) -> None:
            _load(
                barriers.at[group],
                (q_ref.at[rows, head], q_smem.at[group]),
                (d_out_ref.at[rows, head], d_out_smem.at[group]),
                (lse_ref.at[head, rows], lse_smem.at[group]),
                (delta_ref.at[head, rows], delta_smem.at[group]),
                *tile.depth_copies(),
            )
            dq = _full((ROWS, dim), 0, MATRIX)
            lse = plgpu.load(lse_smem.at[group], layout=PER_ROW)
            delta = plgpu.load(delta_smem.at[group], layout=PER_ROW)
            dq, _, _ = run((dq, lse, delta))
            _store((dq * scoring.scale_for(dim), q_smem.at[group], dq_ref.at[rows, head]))

        def step(index: tuple[Array], keys: Ref, values: Ref, *rest: Any) -> _Carry:
            *of_keys, (dq, lse, delta) = rest
            scores, factor = tile.logits(*index, q_smem.at[group], keys, of_keys)
            p = jnp.exp2(scores * factor - _spread(lse, scores.shape, 0))
            dp = _times_transposed(d_out_smem.at[group], values)
            ds = scoring.through_cap(p * (dp - _spread(delta, p.shape, 0)), scores)
            return _add_product(dq, ds.astype(q.dtype), keys), lse, delta

        kv_head, stages = lax.div(head, heads // k.shape[1]), 1 if dim == WIDE else 2
        tile.stream(step, context, k_ref.at[:, kv_head], v_ref.at[:, kv_head], stages)

    matrix = plgpu.SMEM((GROUPS, ROWS, dim), q.dtype, transforms=SWIZZLED)
    vector = plgpu.SMEM((GROUPS, ROWS), jnp.float32)
    barrier = plgpu.Barrier(num_arrivals=4 + len(tree.depth), num_barriers=GROUPS)
    depth = [plgpu.SMEM((GROUPS, ROWS), jnp.int32)] * len(tree.depth)
    launch = _launch(kernel, q, [matrix, matrix, vector, vector, barrier, *depth], heads, tokens)
    dq: Array = launch(q, k, v, tree, d_out, lse, delta)
    return dq


def _key_value_gradient(
    wanted: str,
    scoring: Scoring,
    q: Queries,
    k: Keys,
    v: Keys,
    tree: Tiles,
    d_out: Queries,
    lse: _PerQuery,
    delta: _PerQuery,
) -> tuple[Keys, ...]:
    """`wanted` is "k", "v" or "kv"."""
    tokens, heads, dim = q.shape
    kv_heads, ends = k.shape[1], tree.subtree_end.reshape(-1, TILE)
    share = heads // kv_heads

    def kernel(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, tree_ref, d_out_ref, lse_ref, delta_ref = refs[:7]
        nearest_end_ref, farthest_end_ref, *targets = refs[7 : 9 + len(wanted)]
        k_smem, v_smem, barriers, *tree_smem = refs[9 + len(wanted) :]
        kv_head, tile, group = map(lax.axis_index, ("head", "tile", "group"))
        first, visits = tile * TILE + group * ROWS, tree_ref.by_key
        rows, of_keys = pl.ds(first, ROWS), [each.at[group] for each in tree_smem]
        # The steps run through blocks of ROWS queries, and in each through the heads that share
        # this key head. The blocks from `plain[0]` to before `plain[1]` need no mask.
        if visits is None:
            blocks = lax.div(farthest_end_ref[tile] + ROWS - 1, ROWS) - tile * GROUPS
            plain = GROUPS, lax.div(nearest_end_ref[tile], ROWS) - tile * GROUPS
        else:
            blocks, plain = visits.live[tile] * GROUPS, (0, visits.whole[tile] * GROUPS)

        def block(i: Array) -> Array:
            if visits is None:
                return tile * GROUPS + lax.div(i, share)
            return _part(visits.order, tile, lax.div(i, share), GROUPS)

        def head(i: Array) -> Array:
            return kv_head * share + lax.rem(i, share)

        def context(run: _Pipeline) -> None:
            sources = (each.at[rows] for each in (tree_ref.subtree_end, *tree_ref.depth))
            _load(
                barriers.at[group],
                (k_ref.at[rows, kv_head], k_smem.at[group]),
                (v_ref.at[rows, kv_head], v_smem.at[group]),
                *zip(sources, of_keys, strict=True),
            )
            totals = list(run(tuple(_full((ROWS, dim), 0, MATRIX) for _ in wanted)))
            if "k" in wanted:
                totals[0] *= scoring.scale_for(dim)
            staging = k_smem.at[group], v_smem.at[group]
            _store(*zip(totals, staging, (x.at[rows, kv_head] for x in targets), strict=False))

        def step(
            index: tuple[Array], queries: Ref, d_outs: Ref, lses: Ref, deltas: Ref, *rest: Any
        ) -> _Carry:
            (i,), (*of_queries, carry) = index, rest
            totals = list(carry)

            def hide(scores: Array) -> Array:
                return _hide(scoring, scores, block(i) * ROWS, first, (*of_keys, *of_queries), 0)

            scores, factor = _logits(scoring, dim, k_smem.at[group], queries)
            unmasked = (i >= plain[0] * share) & (i < plain[1] * share)
            scores = lax.cond(unmasked, lambda scores: scores, hide, scores)
            lse = _spread(plgpu.load(lses, layout=PER_COLUMN), scores.shape, 1)
            p = jnp.exp2(scores * factor - lse)
            if "v" in wanted:
                totals[-1] = _add_product(totals[-1], p.astype(q.dtype), d_outs)
            if "k" in wanted:
                dp = _times_transposed(v_smem.at[group], d_outs)
                ds = p * (dp - _spread(plgpu.load(deltas, layout=PER_COLUMN), p.shape, 1))
                ds = scoring.through_cap(ds, scores)
                totals[0] = _add_product(totals[0], ds.astype(q.dtype), queries)
            return tuple(totals)

        matrix = plgpu.BlockSpec((ROWS, dim), lambda i: (block(i), head(i)), transforms=SWIZZLED)
        vector = plgpu.BlockSpec((ROWS,), lambda i: (head(i) * (tokens // ROWS) + block(i),))
        depth = [plgpu.BlockSpec((ROWS,), lambda i: (block(i),))] * len(tree.depth)
        specs = [matrix, matrix, vector, vector, *depth]
        stream = _stream(step, blocks * share, specs, context, stages=1 if dim == WIDE else 4)
        stream(q_ref, d_out_ref, lse_ref, delta_ref, *tree_ref.depth)

    matrix = plgpu.SMEM((GROUPS, ROWS, dim), q.dtype, transforms=SWIZZLED)
    vectors = [plgpu.SMEM((GROUPS, ROWS), jnp.int32)] * (1 + len(tree.depth))
    barrier = plgpu.Barrier(num_arrivals=2 + len(vectors), num_barriers=GROUPS)
    scratch = [matrix, matrix, barrier, *vectors]
    found = _launch(kernel, (k,) * len(wanted), scratch, kv_heads, tokens)(
        q.reshape(tokens, -1),
        k,
        v,
        tree,
        d_out.reshape(tokens, -1),
        lse.ravel(),
        delta.ravel(),
        ends.min(1),
        ends.max(1),
    )
    return tuple(found)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(scoring: Scoring, q: Queries, k: Keys, v: Keys, tree: Tiles) -> Attended:
    return _save(scoring, q, k, v, tree)[0]


def _save(scoring: Scoring, q: Queries, k: Keys, v: Keys, tree: Tiles) -> tuple[Attended, _Saved]:
    out, lse = checkpoint_name(_forward(scoring, q, k, v, tree), "attention")
    return (out, lse.T / LOG2E), (q, k, v, tree, out, lse)


def _backward(scoring: Scoring, saved: _Saved, cotangents: Attended) -> tuple[Array | None, ...]:
    (q, k, v, tree, out, lse), (d_out, d_lse) = saved, cotangents
    delta = ((out.astype(jnp.float32) * d_out).sum(-1) - d_lse).T
    arguments = scoring, q, k, v, tree, d_out, lse, delta
    launches = ("k", "v") if q.shape[-1] == WIDE else ("kv",)
    dk, dv = (each for wanted in launches for each in _key_value_gradient(wanted, *arguments))
    return _query_gradient(*arguments), dk, dv, None


attend.defvjp(_save, _backward)
