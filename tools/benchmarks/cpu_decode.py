"""Sampling a quickstart batch on a CPU, beside transformers on PyTorch."""

import os
from collections.abc import Iterator

import jax

from whiffletree.engine.config import TrainConfig
from whiffletree.engine.runtime.policy import open_policy
from whiffletree.proxy.sampler import Sample
from whiffletree.tools.benchmarks.cpu_step import scripted_batch
from whiffletree.tools.benchmarks.environments import python_with
from whiffletree.tools.benchmarks.result import Result
from whiffletree.tools.benchmarks.sampling import require_same, sample_all
from whiffletree.tools.benchmarks.side_by_side import TORCH, in_turn, peer
from whiffletree.tools.flags import parse

_TOKENS = 32
"""About the length of a quickstart's tool call."""


def cpu_decode(*flags: str) -> Iterator[Result]:
    """`flags` change the quickstart's. Both sides start from an empty cache."""
    jax.config.update("jax_platforms", "cpu")
    settings = parse(TrainConfig, ["--config=quickstart", "--mesh=data=1", *flags])
    python = python_with("torch", TORCH)
    policy = open_policy(settings.policy, settings.rollouts.sampling)
    model = policy.load(policy.dtype)
    prompts = [each.calls[0].prompt_ids for each in scripted_batch(settings, policy).episodes]
    shared = [each[:-1] for each in prompts[:: settings.assignment.group_size]]

    def ours() -> list[Sample]:
        return sample_all(policy.sampler(model, 0), prompts, _TOKENS)

    with peer(python, "torch_generate") as call:

        def theirs(replies: list[list[int]] | None = None) -> object:
            call("prefill", shared=shared, own=[each[-1:] for each in prompts])
            return call("generate", tokens=_TOKENS, replies=replies)

        baseline = call("load", folder=policy.folder, dtype="float32", device="cpu")
        samples = ours()
        require_same(samples, theirs([each.ids for each in samples]), 1e-4)
        seconds = in_turn(ours, theirs, repeats=3)
    setting = (
        f"{settings.policy.model}, float32, {len(os.sched_getaffinity(0))} cores; {_TOKENS} tokens "
        f"after each of {len(prompts)} prompts of {sum(map(len, prompts)) // len(prompts)} on "
        f"average, {len(shared)} of them distinct; against {baseline}"
    )
    ratio = seconds[1] / seconds[0]
    yield Result("cpu_decode", seconds[0], seconds[1], ratio, "s a batch", setting)
