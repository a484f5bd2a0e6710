"""Reads other tokens of the same pack, which may lie on other devices along `sequence`."""

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from whiffletree.engine.parallel.mesh import PACKS


def gather_tokens(
    values: Float[Array, "packs tokens size"], places: Int[Array, "packs wanted"], mesh: Mesh
) -> Float[Array, "packs wanted size"]:
    """`values[pack, places[pack]]` for each pack, with zeros for a place of -1."""

    def take(values: Array, places: Array) -> Array:
        whole: Array = jax.lax.all_gather(values[0], "sequence", tiled=True)
        return whole.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    by_token = PartitionSpec(PACKS, "sequence")
    taken: Array = jax.shard_map(take, mesh=mesh, in_specs=by_token, out_specs=by_token)(
        values, places
    )
    return taken
