"""The sampler's device side: computing prompts, and decoding several steps in one call."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from whiffletree.engine.model.decoder import Decoder, times_transposed
from whiffletree.engine.model.moe import mix_shared, route
from whiffletree.engine.parallel.mesh import on_cpu, sharding
from whiffletree.engine.sampler.attention import attend
from whiffletree.engine.sampler.attention_plan import AttentionPlan

_GROUP, _WORTH_A_LOOP = 32, 2**16


class KVCache(NamedTuple):
    keys: Array
    """[attention layers, kv_heads, slots, head_dim]"""
    values: Array
    hidden: Array
    """[slots, width], so that a late arrival can sample after any stored token."""
    convolved: Array
    """[convolution layers, slots, width]: their inputs, so that any token can be extended."""


def abstract_kv_cache(model: Decoder, slots: int, mesh: Mesh) -> KVCache:
    a, dtype = model.architecture, model.head.dtype
    shape = len(a.attention_layers), a.kv_heads, slots, a.head_dim
    by_head, by_channel = sharding(mesh, None, "tensor"), sharding(mesh, None, None, "tensor")
    channels = a.hidden_size if a.convolution_layers else 0
    array: Any = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    return KVCache(
        array(shape, sharding=by_head),
        array(shape, sharding=by_head),
        array((slots, a.hidden_size), sharding=sharding(mesh)),
        array((len(a.convolution_layers), slots, channels), sharding=by_channel),
    )


def empty_kv_cache(model: Decoder, slots: int, mesh: Mesh) -> KVCache:
    shapes = abstract_kv_cache(model, slots, mesh)
    return KVCache(*(jnp.zeros(x.shape, x.dtype, device=x.sharding) for x in shapes))


def looks_back(model: Decoder) -> int:
    """How many tokens before its own a convolution reads."""
    return model.architecture.taps - 1 if model.architecture.convolution_layers else 0


type _State = tuple[KVCache, Array]
"""The pool, and the routes of the call's tokens."""


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="pool")
def extend(
    model: Decoder,
    pool: KVCache,
    tokens: Array,
    positions: Array,
    window: Array,
    plan: AttentionPlan,
    mesh: Mesh,
) -> _State:
    """Computes [rows, tokens] into the pool.

    `window` has their slots, after those of the `looks_back` tokens before them. Padding has a
    slot past the end. A row may read slots that another row of this call fills.
    """
    a, back, width = model.architecture, looks_back(model), tokens.shape[1]
    slots = window[:, back:]

    def store_and_attend(
        q: Array, k: Array, v: Array, layer: Array, state: _State
    ) -> tuple[Array, _State]:
        pool, at = state[0], (layer, jnp.arange(k.shape[2]), slots[..., None])
        keys, values = pool.keys.at[at].set(k, mode="drop"), pool.values.at[at].set(v, mode="drop")
        mixed = attend(q, keys, values, layer, positions, plan)
        return mixed, (pool._replace(keys=keys, values=values), state[1])

    def recall(x: Array, layer: Array, state: _State) -> tuple[list[Array], _State]:
        stored = state[0].convolved.at[layer, slots].set(x, mode="drop")
        seen = stored.at[layer, window].get(mode="fill", fill_value=0)
        earlier = [seen[:, start : start + width] for start in reversed(range(back))]
        return earlier, (state[0]._replace(convolved=stored), state[1])

    def mix(x: Array, w: Mapping[str, Array], layer: Array, state: _State) -> tuple[Array, _State]:
        (pool, routes), (choice, gates) = state, route(x, w["router"], a)
        wanted = jnp.where((slots < len(pool.hidden))[..., None], choice, a.experts)
        routes = routes.at[:, :, layer].set(choice.astype(routes.dtype))
        return mix_shared(x, wanted, gates, w, mesh), (pool, routes)

    routes = jnp.zeros((*tokens.shape, len(a.expert_layers), a.experts_per_token), jnp.uint16)
    hidden, (pool, routes) = model(
        tokens,
        positions,
        store_and_attend,
        (pool, routes),
        recall=recall,
        mix=mix,
        forward_only=True,
        multiply=_on_cpu_for(slots < len(pool.hidden)) if on_cpu(mesh) else times_transposed,
    )
    pool = pool._replace(hidden=pool.hidden.at[slots].set(hidden, mode="drop"))
    return pool, routes.reshape(*tokens.shape, a.route_width)


def _on_cpu_for(used: Array) -> Callable[[Array, Array], Array]:
    """`times_transposed` in groups of rows, up to the last row that is used.

    So padding costs little, and every row meets the same shape. The matrix comes first, since a
    CPU repacks a product's second operand, which for so few rows costs more than the rest.
    """
    groups = jnp.where(used.ravel(), jnp.arange(used.size) // _GROUP + 1, 0).max()

    def multiply(x: Array, matrix: Array) -> Array:
        if matrix.size < _WORTH_A_LOOP:
            return times_transposed(x, matrix)
        columns = x.reshape(-1, _GROUP, x.shape[-1]).mT
        empty = jnp.zeros((len(columns), len(matrix), _GROUP), x.dtype)
        products: Array = jax.lax.fori_loop(
            0, groups, lambda at, done: done.at[at].set(matrix @ columns[at]), empty
        )
        return products.mT.reshape(*x.shape[:-1], -1)

    return multiply


class Tips(NamedTuple):
    """The last token of each distinct path, by row."""

    token: ArrayLike
    position: ArrayLike
    window: ArrayLike
    """[rows, looks_back + steps]: slots before the tip's, the tip's, and spare ones after it."""
    computed: ArrayLike
    temperature: ArrayLike


class Draws(NamedTuple):
    """By request. Those on one row share its computation for as long as they draw alike."""

    row: ArrayLike
    seed: ArrayLike
    drawn: ArrayLike
    """How many tokens the request has already."""
    most: ArrayLike
    """How many it may draw in this call."""
    stops: ArrayLike


class Decoded(NamedTuple):
    pool: KVCache
    tokens: Array
    """[steps, requests]; -1 once a request has stopped or parted from its row."""
    logprobs: Array
    routes: Array
    """[steps, rows, route width]"""


@functools.partial(jax.jit, static_argnames=("steps", "mesh"), donate_argnames="pool")
def decode(
    model: Decoder,
    pool: KVCache,
    tips: Tips,
    draws: Draws,
    plan: AttentionPlan,
    least_steps: int,
    steps: int,
    mesh: Mesh,
) -> Decoded:
    """After `least_steps`, it returns as soon as any request has left."""
    first_token, position, window, computed, temperature = map(jnp.asarray, tips)
    row, seed, drawn, most, stops = map(jnp.asarray, draws)
    rows, requests, back = len(first_token), len(row), looks_back(model)
    type Carry = tuple[Array, Array, Array, Decoded]

    def goes_on(carry: Carry) -> Array:
        step, _, active, _ = carry
        return active.any() & ((step < least_steps) | (active == (most > 0)).all())

    def one_step(carry: Carry) -> Carry:
        step, token, active, out = carry
        near = jax.lax.dynamic_slice_in_dim(window, step, back + 1, axis=1)
        used = jnp.zeros(rows, bool).at[row].max(active)
        wanted = used & ((step > 0) | ~computed)
        filled = jnp.where(wanted[:, None], near, len(out.pool.hidden))
        at = (position + step)[:, None]
        # As a loop of one turn or none, since `cond` would copy the pool.
        pool, routes = jax.lax.fori_loop(
            0,
            wanted.any().astype(jnp.int32),
            lambda _, state: extend(model, state[0], token[:, None], at, filled, plan, mesh),
            (out.pool, out.routes[0, :, None]),
        )
        hidden = pool.hidden.at[near[:, back]].get(mode="clip")
        if on_cpu(mesh) and hidden.dtype == jnp.float32:
            logits = _on_cpu_for(used)(hidden, model.head)
        else:
            logits = jnp.einsum("rd,vd->rv", hidden, model.head, preferred_element_type=jnp.float32)
        ids, logprobs = _draw(logits / temperature[:, None], row, seed, drawn + step)
        out = Decoded(
            pool,
            out.tokens.at[step].set(jnp.where(active, ids, -1)),
            out.logprobs.at[step].set(logprobs),
            out.routes.at[step].set(routes[:, 0]),
        )
        active &= (step + 1 < most) & (ids[:, None] != stops).all(1)
        # A row follows the token that most of its requests drew.
        alike = ((row[:, None] == row) & (ids[:, None] == ids) & active).sum(1)
        leader = jnp.where((row == jnp.arange(rows)[:, None]) & active, alike, 0).argmax(1)
        return step + 1, ids[leader], active & (ids == ids[leader][row]), out

    out = Decoded(
        pool,
        jnp.full((steps, requests), -1, jnp.int32),
        jnp.zeros((steps, requests), jnp.float32),
        jnp.zeros((steps, rows, model.architecture.route_width), jnp.uint16),
    )
    start = jnp.zeros((), jnp.int32), first_token, most > 0, out
    return jax.lax.while_loop(goes_on, one_step, start)[3]


def _draw(logits: Array, rows: Array, seeds: Array, counters: Array) -> tuple[Array, Array]:
    """A token and its log-prob for each request, from the logits of its row.

    Drawing a block of the vocabulary and then a token within it is exact, and needs random
    numbers for about twice the square root of the vocabulary, not for all of it.
    """
    count, vocabulary = logits.shape
    width = 2 ** round(math.log2(vocabulary) / 2)
    logits = jnp.pad(logits, ((0, 0), (0, -vocabulary % width)), constant_values=-jnp.inf)
    logits = logits.reshape(count, -1, width)
    block_logits = jax.nn.logsumexp(logits, -1)
    totals = jax.nn.logsumexp(block_logits, -1)

    def one(row: Array, seed: Array, counter: Array) -> tuple[Array, Array]:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), counter)
        for_block, for_token = jax.random.split(key)
        block = jax.random.categorical(for_block, block_logits[row])
        within = logits[row, block]
        offset = jax.random.categorical(for_token, within)
        return block * width + offset, within[offset] - totals[row]

    return jax.vmap(one)(rows, seeds, counters)
