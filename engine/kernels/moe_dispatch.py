"""Takes tokens to their experts and back, on any mesh. No token is ever dropped."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from whiffletree.engine.kernels.experts import AnyExperts, Storage
from whiffletree.engine.kernels.grouped_matmul import (
    GroupedPath,
    grouped_matmul,
    lay_out,
    moved,
    sort_by,
)
from whiffletree.engine.parallel.mesh import EXPERT_STORAGE, PACKS

type _Tokens = Float[Array, "tokens hidden"]
type _Choice = Int[Array, "tokens k"]
type _Gates = Float[Array, "tokens k"]

_SLACK = 1.5
"""One exchange has room for this many times an even share. Further rows wait for the next."""
_BY_TOKEN = PartitionSpec(PACKS, "sequence")


def grouped_path(mesh: Mesh) -> GroupedPath:
    return "megablox" if mesh.devices.flat[0].platform == "tpu" else "tiles"


def moe_sharded(
    x: Float[Array, "packs tokens hidden"],
    choice: Int[Array, "packs tokens k"],
    gates: Float[Array, "packs tokens k"],
    experts: AnyExperts,
    mesh: Mesh,
    path: GroupedPath | None = None,
) -> Float[Array, "packs tokens hidden"]:
    """For the trainer, whose tokens are split over the mesh.

    A choice past the last expert adds nothing and costs nothing.
    """
    path, specs = path or grouped_path(mesh), _specs(experts, EXPERT_STORAGE)

    def on_device(x: Array, choice: Array, gates: Array, stored: AnyExperts) -> Array:
        own = jax.tree.map(_gathered, stored, specs)
        if mesh.shape["expert"] == 1:
            mixed = _weighted(_apply(x[0], choice[0], own, path), gates[0])
        else:
            mixed = _exchanged(path, x[0], gates[0], own, choice[0])
        return mixed.astype(x.dtype)[None, None]

    parts: Array = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(_BY_TOKEN, _BY_TOKEN, _BY_TOKEN, specs),
        out_specs=PartitionSpec("tensor", PACKS, "sequence"),
        check_vma=False,  # Pallas kernels do not declare which axes their outputs vary over
    )(x, choice, gates, experts)
    return parts.sum(0)


def moe_replicated(
    x: Float[Array, "rows tokens hidden"],
    choice: Int[Array, "rows tokens k"],
    gates: Float[Array, "rows tokens k"],
    experts: AnyExperts,
    mesh: Mesh,
) -> Float[Array, "rows tokens hidden"]:
    """For the sampler, where every device has all tokens and adds its own experts' outputs."""

    def on_device(x: Array, choice: Array, gates: Array, matrices: AnyExperts) -> Array:
        own = choice - jax.lax.axis_index("expert") * len(matrices.down)
        own = jnp.where(own < 0, len(matrices.down), own)
        outputs = _apply(x, own, matrices, grouped_path(mesh))
        total: Array = jax.lax.psum(_weighted(outputs, gates), ("expert", "tensor"))
        return total

    def flat(by_token: Array) -> Array:
        return by_token.reshape(-1, by_token.shape[-1])

    whole = PartitionSpec()
    mixed: Array = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(whole, whole, whole, _specs(experts, None)),
        out_specs=whole,
        check_vma=False,
    )(flat(x), flat(choice), flat(gates), experts)
    return mixed.reshape(x.shape).astype(x.dtype)


def _specs(experts: AnyExperts, storage: Storage) -> Any:
    return jax.tree.unflatten(jax.tree.structure(experts), experts.specs(storage))


def _gathered(part: Float[Array, "experts ..."], spec: PartitionSpec) -> Array:
    if EXPERT_STORAGE not in (axes := tuple(spec)):
        return part
    axis = axes.index(EXPERT_STORAGE)
    whole: Array = jax.lax.all_gather(part, EXPERT_STORAGE, axis=axis, tiled=True)
    return whole


def _apply(
    x: _Tokens, choice: _Choice, matrices: AnyExperts, path: GroupedPath
) -> Float[Array, "tokens k hidden"]:
    """The output of each chosen expert, or zeros if it is not among `matrices`."""
    chosen, choices = choice.reshape(-1), choice.shape[1]
    layout = lay_out(chosen, len(matrices.down), path)
    product = functools.partial(grouped_matmul, layout=layout, path=path)
    rows = moved(x, layout.source // choices, layout.place.reshape(choice.shape))
    outputs = matrices.outputs(
        rows, jnp.where(layout.source < 0, -1, chosen[layout.source]), product
    )
    return moved(outputs, layout.place, layout.source[:, None]).reshape(*choice.shape, -1)


def _weighted(outputs: Float[Array, "tokens k hidden"], gates: _Gates) -> _Tokens:
    return (outputs * gates[..., None]).sum(1)


class _Exchange:
    """Sends rows to their experts' devices and back, in as many rounds as the busiest one needs.

    An uneven routing therefore costs more time, but no more memory.
    """

    def __init__(self, choice: _Choice, own_experts: int, path: GroupedPath) -> None:
        ways = jax.lax.axis_size("expert")
        self._shape, self._own_experts, self._path = choice.shape, own_experts, path
        self._device, self._expert = jnp.divmod(choice.reshape(-1), own_experts)
        self._order, self._rank, self._counts = sort_by(self._device, ways)
        self._room = math.ceil(_SLACK * choice.size / ways)
        # All devices take as many rounds, since each round is a collective.
        self.rounds = jax.lax.pmax(-(-self._counts.max() // self._room), (*PACKS, "sequence"))

    def round(
        self, number: Int[Array, ""], x: _Tokens, gates: _Gates, matrices: AnyExperts
    ) -> _Tokens:
        room, ways = self._room, len(self._counts)
        first = jnp.cumsum(self._counts) - self._counts
        queued = number * room + jnp.arange(room)
        source = jnp.where(queued < self._counts[:, None], self._order[first[:, None] + queued], -1)
        source = source.reshape(-1)
        slot = self._rank - first[self._device] - number * room
        leaves = (self._device < ways) & (slot >= 0) & (slot < room)
        place = jnp.where(leaves, self._device * room + slot, -1)

        def swap(rows: Array) -> Array:
            swapped: Array = jax.lax.all_to_all(rows, "expert", 0, 0, tiled=True)
            return swapped

        rows = swap(moved(x, source // self._shape[1], place.reshape(self._shape)))
        expert = swap(jnp.where(source < 0, self._own_experts, self._expert[source]))
        outputs = swap(_apply(rows, expert[:, None], matrices, self._path)[:, 0])
        return _weighted(moved(outputs, place, source[:, None]).reshape(*self._shape, -1), gates)


# The number of rounds is data, and automatic differentiation cannot reverse such a loop.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _exchanged(
    path: GroupedPath, x: _Tokens, gates: _Gates, matrices: AnyExperts, choice: _Choice
) -> _Tokens:
    exchange = _Exchange(choice, len(matrices.down), path)

    def step(number: Array, total: Array) -> Array:
        return total + exchange.round(number, x, gates, matrices)

    mixed: Array = jax.lax.fori_loop(0, exchange.rounds, step, jnp.zeros(x.shape, jnp.float32))
    return mixed


def _exchanged_forward(path: GroupedPath, *operands: Any) -> tuple[Array, Any]:
    return _exchanged(path, *operands), operands


def _exchanged_backward(path: GroupedPath, operands: Any, d_out: _Tokens) -> tuple[Any, ...]:
    x, gates, matrices, choice = operands
    exchange = _Exchange(choice, len(matrices.down), path)

    def step(number: Array, totals: Any) -> Any:
        _, pull = jax.vjp(functools.partial(exchange.round, number), x, gates, matrices)
        return jax.tree.map(jnp.add, totals, pull(d_out))

    zeros = jax.tree.map(jnp.zeros_like, (x, gates, matrices))
    return *jax.lax.fori_loop(0, exchange.rounds, step, zeros), None


_exchanged.defvjp(_exchanged_forward, _exchanged_backward)
