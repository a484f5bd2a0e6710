"""GRPO's advantage: how many standard deviations a reward lies above the mean of its group."""

from whiffletree.engine.config import ObjectiveConfig
from whiffletree.engine.trainer.advantages.protocol import AdvantageInputs, PerEpisode


def standardised_advantages(group: AdvantageInputs, objective: ObjectiveConfig) -> PerEpisode:
    advantages: PerEpisode = (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-6)
    return advantages
