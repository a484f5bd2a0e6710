"""Calls merged into prefix trees, wherever their ids agree."""

import array
import functools
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from whiffletree.proxy.call import Call
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.rollout.episode import Episode

type Ints = NDArray[np.int32]
type Floats = NDArray[np.float32]

NO_ROUTE = 2**16 - 1


class Rows(msgspec.Struct, frozen=True, eq=False):
    """One row for each sampled token, in call order. A node may have many rows or none."""

    node: Ints
    call: Ints
    logprob: Floats
    version: Ints


class TokenTree(msgspec.Struct, frozen=True, eq=False, dict=True):
    """A forest in depth-first order: j is i or its ancestor iff `j <= i < subtree_end[j]`."""

    token: Ints
    parent: Ints
    """-1 at a root."""
    subtree_end: Ints
    rows: Rows
    routes: NDArray[np.uint16] | None = None
    """[nodes, expert layers x choices]: the experts first recorded for each node, or `NO_ROUTE`."""
    route_conflicts: int = 0
    """How often a later call recorded other experts for a node."""

    def path(self, node: int) -> Ints:
        """The nodes from a root down to this one."""
        runs = [np.zeros(0, np.int32)]
        while node >= 0:  # a run of first children is contiguous, so it is taken in one piece
            first = self._run_starts[np.searchsorted(self._run_starts, node, "right") - 1]
            runs.append(np.arange(first, node + 1, dtype=np.int32))
            node = self.parent.item(first)
        return np.concatenate(runs[::-1])

    @functools.cached_property
    def _run_starts(self) -> NDArray[np.intp]:
        return np.flatnonzero((self.parent < 0) | (self.parent != np.arange(len(self.parent)) - 1))


def depths(subtree_end: Ints) -> Ints:
    """A node's depth is the number of nodes before it whose subtrees are still open."""
    size = len(subtree_end)
    closed = np.cumsum(np.bincount(subtree_end, minlength=size + 1))[:size]
    return (np.arange(size) - closed).astype(np.int32)


def calls_of(episodes: Sequence[Episode]) -> list[Call]:
    """All the calls of the episodes, in the order that `Rows.call` indexes."""
    return [call for episode in episodes for call in episode.calls]


def build_tree(calls: Sequence[Call]) -> TokenTree:
    packed = [_sortable(call) for call in calls]
    none = np.zeros(0, np.int32)
    tokens, parents, row_nodes = [none], [none], [none] * len(calls)
    previous, path, size = none, none, 0
    closings: list[tuple[Ints, int]] = []
    # Once sorted, a sequence shares its longest earlier prefix with the one just before it.
    for index in sorted(range(len(calls)), key=packed.__getitem__):
        sequence = np.frombuffer(packed[index], ">i4").astype(np.int32)
        shared = _common_prefix(previous, sequence)
        closings.append((path[shared:].copy(), size))
        fresh = np.arange(size, size + len(sequence) - shared, dtype=np.int32)
        path = np.concatenate([path[:shared], fresh])
        tokens.append(sequence[shared:].copy())
        parents.append(np.insert(fresh, 0, path[shared - 1] if shared else -1)[:-1])
        row_nodes[index] = path[len(calls[index].prompt_ids) :].copy()
        previous, size = sequence, size + len(fresh)
    subtree_end = np.full(size, size, np.int32)
    for nodes, end in closings:
        subtree_end[nodes] = end
    spans = [span for call in calls for span in call.versions]
    rows = Rows(
        np.concatenate([none, *row_nodes]),
        np.repeat(np.arange(len(calls), dtype=np.int32), [len(nodes) for nodes in row_nodes]),
        np.array([each for call in calls for each in call.logprobs], np.float32),
        np.repeat(np.array([s.version for s in spans], np.int32), [s.tokens for s in spans]),
    )
    tree = TokenTree(np.concatenate(tokens), np.concatenate(parents), subtree_end, rows)
    return _with_routes(tree, calls) if any(call.routes for call in calls) else tree


def _sortable(call: Call) -> bytes:
    """Big-endian, so that the bytes sort as the ids do. `array` reads a list faster than NumPy."""
    ids = array.array("I", call.prompt_ids)
    ids.extend(call.sampled_ids)
    return np.asarray(ids).astype(">i4").tobytes()


def _with_routes(tree: TokenTree, calls: Sequence[Call]) -> TokenTree:
    # An episode's first call has a route for every token that it fed, which gives their size.
    fed = [len(call.prompt_ids) + len(call.sampled_ids) - 1 for call in calls]
    width = max(-(-len(c.routes) // (2 * n)) for c, n in zip(calls, fed, strict=True) if c.routes)
    routes, conflicts = np.full((len(tree.token), width), NO_ROUTE, np.uint16), 0
    tips = tree.rows.node[np.cumsum([len(call.sampled_ids) for call in calls]) - 1]
    for call, tip in zip(calls, tips.tolist(), strict=True):
        if len(call.routes) % (2 * width):
            raise InfrastructureError("the sampler's expert choices do not match its tokens")
        recorded = np.frombuffer(call.routes, "<u2").reshape(-1, width)
        nodes = routed_nodes(tree, tip, len(recorded))
        fresh = routes[nodes, 0] == NO_ROUTE
        routes[nodes[fresh]] = recorded[fresh]
        unlike = (routes[nodes] != recorded).any(1)
        # The same experts in another order are no conflict.
        conflicts += int((np.sort(routes[nodes[unlike]]) != np.sort(recorded[unlike])).any(1).sum())
    return msgspec.structs.replace(tree, routes=routes, route_conflicts=conflicts)


def routed_nodes(tree: TokenTree, tip: int, count: int) -> Ints:
    """The nodes whose routes a call holds: the last `count` before its last sampled token."""
    return tree.path(tip)[-1 - count : -1]


def _common_prefix(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def sequence_tokens(tree: TokenTree, episodes: Sequence[Episode]) -> int:
    """Tokens in a sequence per leaf of each episode: what training without trees would take."""
    sampled = np.array([len(call.sampled_ids) for call in calls_of(episodes)], np.int64)
    tips, depth = tree.rows.node[np.cumsum(sampled) - 1], depths(tree.subtree_end)
    total, start = 0, 0
    for episode in episodes:
        own = np.unique(tips[start : start + len(episode.calls)])
        is_leaf = np.append(own[1:], len(tree.token)) >= tree.subtree_end[own]
        total += int((depth[own[is_leaf]] + 1).sum())
        start += len(episode.calls)
    return total
