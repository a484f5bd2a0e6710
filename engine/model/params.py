"""The table of a model's weights: their short and stored names, shapes and sharding."""

from collections.abc import Iterator

from jax.sharding import Mesh

from whiffletree.engine.model import per_layer_inputs
from whiffletree.engine.model.architecture import Architecture
from whiffletree.engine.model.layers.base import COLUMN_PARALLEL, Layer, Split, Weight
from whiffletree.proxy.errors import InputError

BLOCK_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
"""The norms before a block's mixer and before its feed-forward layer, with their modules."""


def base_table(a: Architecture) -> dict[str, Weight]:
    """The weights without any adapter. Those of the blocks are stacked along a leading axis."""
    renamed = dict(a.renamed_modules)

    def own_name(stored_as: str) -> str:
        module, dot, tensor = stored_as.rpartition(".")
        name = renamed.get(module, module) + dot + tensor
        return a.prefix + name.removeprefix("model.") if name.startswith("model.") else name

    vocabulary = a.vocab_size, a.hidden_size
    table = {
        "embedding": Weight(own_name("model.embed_tokens.weight"), vocabulary, COLUMN_PARALLEL),
        "final_norm": Weight(own_name("model.norm.weight"), (a.hidden_size,)),
    }
    if not a.tied_embedding:
        table["head"] = Weight(own_name("lm_head.weight"), vocabulary, COLUMN_PARALLEL)
    for name, weight in per_layer_inputs.weights(a).items():
        table[name] = weight._replace(stored_as=own_name(weight.stored_as))
    in_blocks: dict[str, tuple[Weight, list[int]]] = {}
    for name, weight, blocks in _block_weights(a):
        first, owners = in_blocks.setdefault(name, (weight, []))
        if weight != first or name in table or not set(owners).isdisjoint(blocks):
            raise ValueError(f"two different weights have the short name {name!r}")
        owners += blocks
    for name, (weight, owners) in in_blocks.items():
        table[name] = weight._replace(
            stored_as=a.prefix + "layers.{}." + own_name(weight.stored_as),
            shape=(len(owners), *weight.shape),
            axes=(None, *weight.axes),
            blocks=tuple(sorted(owners)),
        )
    return {
        name: weight._replace(axes=weight.axes + (None,) * (len(weight.shape) - len(weight.axes)))
        for name, weight in table.items()
    }


def _block_weights(a: Architecture) -> Iterator[tuple[str, Weight, list[int]]]:
    """Each weight with the blocks that have it. The order decides what a seed initialises."""
    column: tuple[Layer, ...]
    for column in zip(*a.blocks, strict=True):
        for layer in sorted(dict.fromkeys(column), key=lambda layer: type(layer).__name__):
            blocks = [block for block, each in enumerate(column) if each == layer]
            yield from ((name, weight, blocks) for name, weight in layer.weights().items())
    for name, module in BLOCK_NORMS.items():
        yield name, Weight(f"{module}.weight", (a.hidden_size,)), list(range(len(a.blocks)))


def weight_table(a: Architecture) -> dict[str, Weight]:
    """The weights that training changes: all of them, or only the adapter's if there is one."""
    if a.adapter is None:
        return base_table(a)
    table, base, rank = {}, base_table(a), a.adapter.rank
    for name, target in lora_targets(a).items():
        if target in a.adapter.targets:
            weight = base[name]
            (count, rows, columns), (_, by_row, by_column) = weight.shape, weight.axes
            stem = "base_model.model." + weight.stored_as.removesuffix("weight")
            for half, shape, axes in (
                ("A", (count, rank, columns), (None, None, by_column)),
                ("B", (count, rows, rank), (None, by_row, None)),
            ):
                table[f"{name}_{half.lower()}"] = Weight(
                    f"{stem}lora_{half}.weight", shape, axes, blocks=weight.blocks
                )
    return table


def lora_targets(a: Architecture) -> dict[str, str]:
    """The matrices that can take an adapter, and what PEFT calls each.

    PEFT adapts every module of a given name. So where experts, which take no adapter, have a
    `gate_proj`, an MLP's `gate_proj` cannot take one either.
    """
    table = base_table(a)
    modules = {name: weight.stored_as.split(".")[-2] for name, weight in table.items()}
    barred = {modules[name] for name, weight in table.items() if weight.stacked > 1}
    return {n: each for n, each in modules.items() if table[n].adaptable and each not in barred}


def check_divides(mesh: Mesh, a: Architecture) -> None:
    if mesh.shape["expert"] > 1 and not a.route_width:
        raise InputError(f"--mesh: expert={mesh.shape['expert']}, but the model has no experts")
    splits = [split for layer in a.layers for split in layer.splits()]
    splits += [
        Split(f"{name} weights", size, (axes,) if isinstance(axes, str) else axes)
        for name, weight in base_table(a).items()
        for size, axes in zip(weight.shape, weight.axes, strict=True)
        if axes
    ]
    for split in splits:
        if not split.allows(mesh.shape):
            what, size, axes = split
            named = " x ".join(f"{x}={mesh.shape[x]}" for x in axes if mesh.shape[x] > 1)
            raise InputError(f"--mesh: {named} does not divide the model's {what} ({size})")
