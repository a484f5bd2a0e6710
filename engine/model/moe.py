"""A mixture of experts in which no token is ever dropped."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from whiffletree.engine.kernels.grouped_matmul import (
    GroupedPath,
    grouped_matmul,
    lay_out,
    moved,
    sort_by,
)
from whiffletree.engine.model.architecture import Architecture
from whiffletree.engine.parallel.mesh import EXPERT_STORAGE, PACKS

type _Matrices = tuple[Array, Array, Array]
"""Gate, up and down, each [experts, out, in]."""

_SLACK = 1.5
"""Room in one exchange, over an even share. Rows beyond it take further exchanges."""
_BY_TOKEN = PartitionSpec(PACKS, "sequence")


def grouped_path(mesh: Mesh) -> GroupedPath:
    return "megablox" if mesh.devices.flat[0].platform == "tpu" else "tiles"


def route(
    x: Array, router: Array, a: Architecture, recorded: Array | None = None
) -> tuple[Array, Array]:
    """Each token's experts and their gates. `recorded` experts, where valid, replace the choice."""
    logits = jnp.einsum("...d,ed->...e", x, router, preferred_element_type=jnp.float32)
    choice = jax.lax.top_k(jax.lax.stop_gradient(logits), a.experts_per_token)[1]
    if recorded is not None:
        choice = jnp.where((recorded < a.experts).all(-1, keepdims=True), recorded, choice)
    choice = checkpoint_name(choice, "routes")  # a near tie could fall otherwise when recomputed
    chosen = jnp.where(choice[..., None] == jnp.arange(a.experts), logits[..., None, :], 0).sum(-1)
    total = jax.nn.logsumexp(chosen if a.normalised_gates else logits, -1, keepdims=True)
    return choice, jnp.exp(chosen - total)


def mix_spread(
    x: Array,
    choice: Array,
    gates: Array,
    weights: Mapping[str, Array],
    mesh: Mesh,
    path: GroupedPath | None = None,
) -> Array:
    """For [packs, tokens] spread over the mesh. A choice past the last expert costs nothing."""
    path = path or grouped_path(mesh)

    def on_device(x: Array, choice: Array, gates: Array, *stored: Array) -> Array:
        gate, up, down = (
            jax.lax.all_gather(each, EXPERT_STORAGE, axis=axis, tiled=True)
            for each, axis in zip(stored, (2, 2, 1), strict=True)
        )
        if mesh.shape["expert"] == 1:
            mixed = _weighted(_apply(x[0], choice[0], (gate, up, down), path), gates[0])
        else:
            mixed = _exchanged(path, x[0], gates[0], (gate, up, down), choice[0])
        return mixed.astype(x.dtype)[None, None]

    parts: Array = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(_BY_TOKEN, _BY_TOKEN, _BY_TOKEN, *_specs(EXPERT_STORAGE)),
        out_specs=PartitionSpec("tensor", PACKS, "sequence"),
        check_vma=False,  # Pallas kernels do not declare which axes their outputs vary over
    )(x, choice, gates, *_matrices(weights))
    return parts.sum(0)


def mix_shared(
    x: Array, choice: Array, gates: Array, weights: Mapping[str, Array], mesh: Mesh
) -> Array:
    """For the sampler's few tokens, which every device has: each adds its own experts' part."""

    def on_device(x: Array, choice: Array, gates: Array, *matrices: Any) -> Array:
        own = choice - jax.lax.axis_index("expert") * len(matrices[0])
        own = jnp.where(own < 0, len(matrices[0]), own)
        outputs = _apply(x, own, matrices, grouped_path(mesh))
        total: Array = jax.lax.psum(_weighted(outputs, gates), ("expert", "tensor"))
        return total

    whole = PartitionSpec()
    mixed: Array = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(whole, whole, whole, *_specs(None)),
        out_specs=whole,
        check_vma=False,
    )(*(each.reshape(-1, each.shape[-1]) for each in (x, choice, gates)), *_matrices(weights))
    return mixed.reshape(x.shape).astype(x.dtype)


def _matrices(weights: Mapping[str, Array]) -> _Matrices:
    return weights["expert_gate"], weights["expert_up"], weights["expert_down"]


def _specs(storage: tuple[str, ...] | None) -> tuple[PartitionSpec, ...]:
    widening = PartitionSpec("expert", "tensor", storage)
    return widening, widening, PartitionSpec("expert", storage, "tensor")


def _apply(x: Array, choice: Array, matrices: _Matrices, path: GroupedPath) -> Array:
    """[tokens, choices, width]: the output of each chosen expert among `matrices`, else zeros."""
    (gate, up, down), choices = matrices, choice.shape[1]
    layout = lay_out(choice.reshape(-1), len(gate), path)
    product = functools.partial(grouped_matmul, layout=layout, path=path)
    rows = moved(x, layout.source // choices, layout.place.reshape(choice.shape))
    outputs = product(jax.nn.silu(product(rows, gate)) * product(rows, up), down)
    return moved(outputs, layout.place, layout.source[:, None]).reshape(*choice.shape, -1)


def _weighted(outputs: Array, gates: Array) -> Array:
    return (outputs * gates[..., None]).sum(1)


class _Exchange:
    """Sends rows to their experts' devices and back, in as many rounds as the busiest one needs.

    So memory is that of a nearly even routing, however uneven the routing is.
    """

    def __init__(self, choice: Array, own_experts: int, path: GroupedPath) -> None:
        ways = jax.lax.axis_size("expert")
        self._shape, self._own_experts, self._path = choice.shape, own_experts, path
        self._device, self._expert = jnp.divmod(choice.reshape(-1), own_experts)
        self._order, self._rank, self._counts = sort_by(self._device, ways)
        self._room = math.ceil(_SLACK * choice.size / ways)
        # The same everywhere, since a collective in a loop must be entered by all alike.
        self.rounds = jax.lax.pmax(-(-self._counts.max() // self._room), (*PACKS, "sequence"))

    def round(self, number: Array, x: Array, gates: Array, matrices: _Matrices) -> Array:
        room, ways = self._room, len(self._counts)
        first = jnp.cumsum(self._counts) - self._counts
        queued = number * room + jnp.arange(room)
        source = jnp.where(queued < self._counts[:, None], self._order[first[:, None] + queued], -1)
        source = source.reshape(-1)
        seat = self._rank - first[self._device] - number * room
        leaves = (self._device < ways) & (seat >= 0) & (seat < room)
        place = jnp.where(leaves, self._device * room + seat, -1)

        def swap(rows: Array) -> Array:
            swapped: Array = jax.lax.all_to_all(rows, "expert", 0, 0, tiled=True)
            return swapped

        rows = swap(moved(x, source // self._shape[1], place.reshape(self._shape)))
        expert = swap(jnp.where(source < 0, self._own_experts, self._expert[source]))
        outputs = swap(_apply(rows, expert[:, None], matrices, self._path)[:, 0])
        return _weighted(moved(outputs, place, source[:, None]).reshape(*self._shape, -1), gates)


# The number of rounds is data, which automatic differentiation cannot reverse.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _exchanged(
    path: GroupedPath, x: Array, gates: Array, matrices: _Matrices, choice: Array
) -> Array:
    exchange = _Exchange(choice, len(matrices[0]), path)

    def step(number: Array, total: Array) -> Array:
        return total + exchange.round(number, x, gates, matrices)

    mixed: Array = jax.lax.fori_loop(0, exchange.rounds, step, jnp.zeros(x.shape, jnp.float32))
    return mixed


def _exchanged_forward(path: GroupedPath, *operands: Any) -> tuple[Array, Any]:
    return _exchanged(path, *operands), operands


def _exchanged_backward(path: GroupedPath, operands: Any, d_out: Array) -> tuple[Any, ...]:
    x, gates, matrices, choice = operands
    exchange = _Exchange(choice, len(matrices[0]), path)

    def step(number: Array, totals: Any) -> Any:
        _, pull = jax.vjp(functools.partial(exchange.round, number), x, gates, matrices)
        return jax.tree.map(jnp.add, totals, pull(d_out))

    zeros = jax.tree.map(jnp.zeros_like, (x, gates, matrices))
    return *jax.lax.fori_loop(0, exchange.rounds, step, zeros), None


_exchanged.defvjp(_exchanged_forward, _exchanged_backward)
