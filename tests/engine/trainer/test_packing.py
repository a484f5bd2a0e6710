import numpy as np
import pytest
from support import call, episode, shard_of

from whiffletree.engine.trainer.packing import pack_tree

PREAMBLE, OPENING, REPLY, GROUP = 100, 5, 11, 4


def interleaved(seed, harnesses=3, groups=12):
    """Harness h has a preamble of the id h alone; a shard's groups come in no order of harness."""
    rng = np.random.default_rng(seed)
    episodes = [
        episode(1, call([harness] * PREAMBLE + [10 + group] * OPENING, [100 + member] * REPLY))
        for group, harness in enumerate(rng.permutation(np.arange(groups) % harnesses).tolist())
        for member in range(GROUP)
    ]
    return shard_of(episodes).tree


def packed_ids(tree, rows, length, packs=1, own=None):
    batches = pack_tree(tree, rows, tree.rows.logprob, length, packs, own)
    packs = (pair for each in batches for pair in zip(each.token, each.nodes, strict=True))
    return [ids[:used] for ids, used in packs if used]


def test_one_pack_holds_each_preamble_and_each_opening_once():
    tree = interleaved(0)
    [ids] = packed_ids(tree, np.arange(len(tree.rows.node)), 1024)
    assert len(ids) == 3 * PREAMBLE + 12 * (OPENING + GROUP * (REPLY - 1))


@pytest.mark.parametrize("minibatches", [1, 2, 3])
@pytest.mark.parametrize("hosts", [1, 2, 4])
@pytest.mark.parametrize("length", [128, 256, 384])
def test_a_preamble_is_repeated_only_where_a_pack_is_full(length, hosts, minibatches):
    tree = interleaved(length)
    for rows in np.split(np.arange(len(tree.rows.node)), minibatches):
        [whole] = packed_ids(tree, rows, 1024)
        shares = [None] if hosts == 1 else [(host,) for host in range(hosts)]
        packs = [ids for own in shares for ids in packed_ids(tree, rows, length, hosts, own)]
        counts = np.array([np.bincount(ids, minlength=3)[:3] for ids in packs])
        assert set(counts.ravel()) <= {0, PREAMBLE}
        # Each cut between two packs repeats one preamble at most, and one path below it.
        cuts = len(packs) - 1
        assert counts.sum() <= (whole < 3).sum() + cuts * PREAMBLE
        assert sum(map(len, packs)) <= len(whole) + cuts * (PREAMBLE + OPENING + REPLY)
        # A pack ends early only if the next preamble and opening do not fit.
        assert sum(len(ids) <= length - PREAMBLE - OPENING for ids in packs) <= 1
