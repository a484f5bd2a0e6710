"""What an advantage estimator is given, and what it returns."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.rollout.episode import Episode

type PerEpisode = Float[np.ndarray, " episodes"]


class AdvantageInputs(NamedTuple):
    """One group: the episodes of a task and a harness that have tokens to train on."""

    rewards: PerEpisode
    """After the penalties. An episode whose verifier broke has the lowest of the group."""
    episodes: Sequence[Episode]


class AdvantageEstimator(Protocol):
    def __call__(self, group: AdvantageInputs, objective: ObjectiveConfig, /) -> PerEpisode:
        """Each episode's advantage, which all of its tokens share.

        It is called only for groups whose rewards differ, so there are at least two episodes. The
        advantages of a tied group are 0.
        """
