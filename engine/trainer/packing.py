"""Cuts a tree into packs of one fixed shape, repeating ancestors where it must."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.tree import NO_ROUTE, Floats, Ints, TokenTree, depths

ROWS_PER_TOKEN = 8
_TARGET_COST = 1024
"""A target's logits, in pairs of a query and a key: about right for models of a few billion."""

type _Piece = tuple[Ints, Ints, NDArray[np.intp]]
"""The nodes of a pack, their depths, and its rows."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeBatch:
    """The leading axis counts packs. A target is a node that has rows."""

    token: Any
    position: Any
    subtree_end: Any
    parent: Any
    """-1 at a root and in the padding."""
    nodes: Any
    """How many tokens are not padding."""
    routes: Any
    """Each token's recorded experts, as in the tree; None if the tree has none."""
    source: Any
    """For each target, the place of its parent, whose hidden state predicts it."""
    target: Any
    targets: Any
    """How many of them are in use."""
    row: Any
    """Each row's number in the tree."""
    row_target: Any
    row_advantage: Any
    row_sampler_logprob: Any
    row_used: Any


def pack_tree(
    tree: TokenTree,
    rows: NDArray[np.intp],
    advantage: Floats,
    length: int,
    packs: int,
    own: Sequence[int] | None = None,
) -> list[TreeBatch]:
    """Each of `rows` lands in one pack. `advantage` has an entry for every row of the tree.

    A batch is `packs` that run at once. One host of several builds only its `own` of each, and
    looks at no other's tokens or routes. A batch lasts as long as its dearest pack, so hosts
    take packs in order of cost.
    """
    pieces, nothing = list(_pieces(tree, rows, length)), np.zeros(0, np.int32)
    if own is not None:
        pieces.sort(key=lambda piece: _cost(tree, piece), reverse=True)
    pieces += [(nothing, nothing, rows[:0])] * (-len(pieces) % packs)
    return [
        jax.tree.map(
            lambda *fields: np.stack(fields),
            *(_pack(tree, *pieces[start + at], advantage, length) for at in own or range(packs)),
        )
        for start in range(0, len(pieces), packs)
    ]


def _cost(tree: TokenTree, piece: _Piece) -> int:
    """Attention and logits. All else is computed on padding too, and so is the same in each."""
    _, depth, rows = piece
    return int((depth + 1).sum()) + _TARGET_COST * len(np.unique(tree.rows.node[rows]))


def _pieces(tree: TokenTree, rows: NDArray[np.intp], length: int) -> Iterator[_Piece]:
    """Nodes that feed no row are left out."""
    node = tree.rows.node[rows]
    order = np.lexsort((node, tree.parent[node]))
    rows, node = rows[order], node[order]
    source, size = tree.parent[node], len(tree.parent)
    sources_before = np.concatenate([[0], np.cumsum(np.bincount(source, minlength=size))])
    needed = np.flatnonzero(sources_before[tree.subtree_end] > sources_before[:-1]).astype(np.int32)
    place, depth = np.searchsorted(needed, source), depths(tree.subtree_end)
    target = np.cumsum(np.diff(node, prepend=-1) != 0)
    start = 0
    while start < len(rows):
        above = tree.path(source.item(start))[:-1]
        if len(above) >= length:
            longest = depth[source].max() + 1
            raise InputError(f"--pack_tokens={length} cannot hold a path of {longest} tokens")
        stop = min(
            int(np.searchsorted(place, place[start] + length - len(above))),
            int(np.searchsorted(target, target[start] + length)),
            start + ROWS_PER_TOKEN * length,
        )
        nodes = np.concatenate([above, needed[place[start] : place[stop - 1] + 1]])
        yield nodes, depth[nodes], rows[start:stop]
        start = stop


def _pack(
    tree: TokenTree,
    nodes: Ints,
    depth: Ints,
    rows: NDArray[np.intp],
    advantage: Floats,
    length: int,
) -> TreeBatch:
    def padded(values: NDArray[Any], dtype: type, size: int = length) -> NDArray[Any]:
        array: NDArray[Any] = np.zeros(size, dtype)
        array[: len(values)] = values
        return array

    def places(values: NDArray[Any], size: int = length) -> Ints:
        # Padding is spread out, or the backward pass would add it all to one address.
        array = np.tile(np.arange(length, dtype=np.int32), size // length)
        array[: len(values)] = values
        return array

    targets, row_target = np.unique(tree.rows.node[rows], return_inverse=True)
    subtree_end = np.arange(1, length + 1, dtype=np.int32)  # padding sees only itself
    subtree_end[: len(nodes)] = np.searchsorted(nodes, tree.subtree_end[nodes])
    parent, above = np.full(length, -1, np.int32), tree.parent[nodes]
    parent[: len(nodes)] = np.where(above < 0, -1, np.searchsorted(nodes, above))
    routes, padding = tree.routes, ((0, length - len(nodes)), (0, 0))
    if routes is not None:
        routes = np.pad(routes[nodes], padding, constant_values=NO_ROUTE)
    row_count = ROWS_PER_TOKEN * length
    return TreeBatch(
        token=padded(tree.token[nodes], np.int32),
        position=padded(depth, np.int32),
        subtree_end=subtree_end,
        parent=parent,
        nodes=np.int32(len(nodes)),
        routes=routes,
        source=places(np.searchsorted(nodes, tree.parent[targets])),
        target=padded(tree.token[targets], np.int32),
        targets=np.int32(len(targets)),
        row=padded(rows, np.int32, row_count),
        row_target=places(row_target, row_count),
        row_advantage=padded(advantage[rows], np.float32, row_count),
        row_sampler_logprob=padded(tree.rows.logprob[rows], np.float32, row_count),
        row_used=padded(np.ones(len(rows), bool), bool, row_count),
    )
