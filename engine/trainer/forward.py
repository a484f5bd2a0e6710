"""Log-probs of a pack's targets. Logits exist one chunk at a time, and only for targets in use."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from whiffletree.engine.kernels.tree_attention import attention_over, attention_path
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.model.moe import mix_spread, route
from whiffletree.engine.parallel.mesh import PACKS, on_cpu, sharding
from whiffletree.engine.trainer.packing import TreeBatch
from whiffletree.proxy.errors import InputError

_Saved = tuple[Array, Array, Array, Array, Array, Array]

_SLAB_ROWS = 1024


def tree_hidden(model: Decoder, batch: TreeBatch, mesh: Mesh, remat: bool) -> Array:
    path = attention_path(mesh, model.architecture.head_dim, model.head.dtype)
    attention = attention_over(batch.subtree_end, mesh, path)

    def attend(q: Array, k: Array, v: Array, layer: Array, state: None) -> tuple[Array, None]:
        return attention(q, k, v), None

    def recall(x: Array, layer: Array, state: None) -> tuple[list[Array], None]:
        earlier = [x]
        for _ in range(model.architecture.taps - 1):
            earlier.append(at_places(earlier[-1], batch.parent, mesh))
        return earlier[1:], None

    def mix(x: Array, w: Mapping[str, Array], layer: Array, state: None) -> tuple[Array, None]:
        a, recorded = model.architecture, batch.routes
        if recorded is not None:
            if recorded.shape[-1] != a.route_width:
                raise InputError(
                    f"the sampler recorded {recorded.shape[-1]} experts for each token, and this "
                    f"model chooses {a.route_width}: they are not the same model"
                )
            count = a.experts_per_token
            recorded = jax.lax.dynamic_slice_in_dim(recorded, layer * count, count, axis=2)
        choice, gates = route(x, w["router"], a, recorded)
        real = jnp.arange(x.shape[1]) < batch.nodes[:, None]  # padding would crowd one expert
        return mix_spread(x, jnp.where(real[..., None], choice, a.experts), gates, w, mesh), None

    def place(x: Array) -> Array:
        pinned: Array = jax.lax.with_sharding_constraint(x, sharding(mesh, PACKS, "sequence"))
        return pinned

    def place_embedding(table: Array) -> Array:  # else every device looks up every pack's tokens
        pinned: Array = jax.lax.with_sharding_constraint(table, sharding(mesh, "tensor"))
        return pinned

    return model(
        place(batch.token),
        place(batch.position),
        attend,
        None,
        recall=recall,
        mix=mix,
        remat=remat,
        place=place,
        place_embedding=place_embedding,
    )[0]


def target_logprobs(
    model: Decoder, batch: TreeBatch, temperature: Array, mesh: Mesh, remat: bool
) -> Array:
    hidden = tree_hidden(model, batch, mesh, remat)
    (packs, length), ways = batch.target.shape, mesh.shape["sequence"]
    chunk = min(length // ways, 128 if on_cpu(mesh) else 2048)

    def dealt(values: Array) -> Array:
        """Targets go round the devices along sequence, so that each gets as many used ones."""
        hands = values.reshape(packs, -1, ways).swapaxes(1, 2)
        return jnp.pad(hands, ((0, 0), (0, 0), (0, -(length // ways) % chunk)), "wrap")

    def by_device(values: Array) -> Array:
        flat = values.reshape(packs * ways, -1, *values.shape[2:])
        pinned: Array = jax.lax.with_sharding_constraint(flat, sharding(mesh, (*PACKS, "sequence")))
        return pinned

    source, target = (dealt(each).reshape(packs, -1) for each in (batch.source, batch.target))
    states = by_device(at_places(hidden, source, mesh))
    head = jax.lax.with_sharding_constraint(model.head, sharding(mesh, "tensor"))
    chunks = -(-batch.targets.max() // (chunk * ways))
    slabs = _slabs(len(head)) if on_cpu(mesh) and mesh.shape["tensor"] == 1 else 1
    found = _logprobs(chunk, slabs, states, head, by_device(target), chunks, temperature)
    return found.reshape(packs, ways, -1).swapaxes(1, 2).reshape(packs, -1)[:, :length]


def _slabs(vocabulary: int) -> int:
    """Parts of the head whose gradient stays in a CPU's cache while it is made."""
    return next(n for n in range(max(1, vocabulary // _SLAB_ROWS), 0, -1) if vocabulary % n == 0)


def at_places(values: Array, places: Array, mesh: Mesh) -> Array:
    """`values[pack, places[pack]]`, wherever along sequence they lie; zeros for a place of -1."""

    def take(values: Array, places: Array) -> Array:
        whole: Array = jax.lax.all_gather(values[0], "sequence", tiled=True)
        return whole.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    by_token = PartitionSpec(PACKS, "sequence")
    taken: Array = jax.shard_map(take, mesh=mesh, in_specs=by_token, out_specs=by_token)(
        values, places
    )
    return taken


def scaled_logits(hidden: Array, head: Array, temperature: Array) -> Array:
    logits = jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=jnp.float32)
    return logits / temperature


# The loops' length is data, which automatic differentiation cannot reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logprobs(chunk: int, slabs: int, *operands: Array) -> Array:
    return _forward(chunk, slabs, *operands)[0]


def _forward(
    chunk: int, _: int, hidden: Array, head: Array, target: Array, chunks: Array, temperature: Array
) -> tuple[Array, _Saved]:
    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = scaled_logits(_chunk(hidden, index, chunk), head, temperature)
        picked = jnp.take_along_axis(logits, _chunk(target, index, chunk)[..., None], -1)[..., 0]
        total = jax.nn.logsumexp(logits, -1)
        return _with_chunk(carry[0], index, picked - total), _with_chunk(carry[1], index, total)

    zeros = jnp.zeros(target.shape, jnp.float32)
    logprobs, totals = jax.lax.fori_loop(0, chunks, step, (zeros, zeros))
    return logprobs, (hidden, head, target, chunks, temperature, totals)


def _backward(
    chunk: int, slabs: int, saved: _Saved, d_out: Array
) -> tuple[Array, Array, None, None, None]:
    hidden, head, target, chunks, temperature, totals = saved
    if slabs > 1:  # with the totals known, each part of the vocabulary stands alone

        def add(d_hidden: Array, slab: tuple[Array, Array]) -> tuple[Array, Array]:
            own = hidden, slab[0], target - slab[1], chunks, temperature, totals
            addition, d_slab, *_ = _backward(chunk, 1, own, d_out)
            return d_hidden + addition, d_slab

        parts = head.reshape(slabs, -1, head.shape[1]), jnp.arange(0, len(head), len(head) // slabs)
        d_hidden, d_head = jax.lax.scan(add, jnp.zeros(hidden.shape, jnp.float32), parts)
        return d_hidden.astype(hidden.dtype), d_head.reshape(head.shape), None, None, None

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, wanted, total, d = (
            _chunk(x, index, chunk) for x in (hidden, target, totals, d_out)
        )
        probability = jnp.exp(scaled_logits(states, head, temperature) - total[..., None])
        d_logits = (jax.nn.one_hot(wanted, len(head)) - probability) * (d / temperature)[..., None]
        d_logits = d_logits.astype(head.dtype)
        d_head = jnp.einsum("pcv,pcd->vd", d_logits, states, preferred_element_type=jnp.float32)
        return _with_chunk(carry[0], index, d_logits @ head), carry[1] + d_head

    zeros = jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)
    d_hidden, d_head = jax.lax.fori_loop(0, chunks, step, zeros)
    return d_hidden, d_head.astype(head.dtype), None, None, None


_logprobs.defvjp(_forward, _backward)


def _chunk(array: Array, index: Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=1)


def _with_chunk(array: Array, index: Array, values: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, values, index * values.shape[1], axis=1)
