"""The part of a shard's tree that some calls cover, as runs of tokens that can be drawn."""

import itertools
from collections.abc import Sequence

import msgspec
import numpy as np

from whiffletree.rollout.tree import TokenTree, depths


class Segment(msgspec.Struct):
    """Tokens with no fork among them, and neither the start nor the end of a reply."""

    node: int
    """The segment's last node."""
    parent: int | None
    tokens: int
    through: list[int]
    """The calls that have it in their prompt or their reply."""
    sampled_by: list[int]
    ends: list[int]
    """The calls whose reply ends here."""


def segments(tree: TokenTree, replies: Sequence[tuple[int, int]]) -> list[Segment]:
    """Depth first. `replies` has the first and the last node that each call sampled."""
    firsts, tips = np.array(replies, int).reshape(-1, 2).T
    cuts = {*tips.tolist(), *tree.parent[firsts].tolist()}
    for left, right in itertools.pairwise(sorted(cuts)):
        if left >= 0 and right >= tree.subtree_end[left]:
            above = tree.path(right)
            cuts.update(above[above < left][-1:].tolist())  # where the two part
    depth, found = depths(tree.subtree_end), list[Segment]()
    open_ones: list[int] = []
    for node in sorted(cuts - {-1}):
        while open_ones and node >= tree.subtree_end[found[open_ones[-1]].node]:
            open_ones.pop()
        parent = open_ones[-1] if open_ones else None
        tokens = depth.item(node) - (-1 if parent is None else depth.item(found[parent].node))
        through = (node <= tips) & (tips < tree.subtree_end[node])
        chosen = through, through & (firsts <= node), tips == node
        open_ones.append(len(found))
        found.append(Segment(node, parent, tokens, *(np.flatnonzero(c).tolist() for c in chosen)))
    return found
