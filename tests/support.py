"""Stand-ins and builders that several test files use."""

import contextlib
import json
import os
import subprocess
import sys

import jax
import numpy as np

from whiffletree.engine.model.architecture import Architecture
from whiffletree.proxy.call import Call
from whiffletree.proxy.sampler import Sample, Span
from whiffletree.rollout.episode import Episode
from whiffletree.rollout.shards import Shard
from whiffletree.rollout.tree import build_tree, calls_of

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = Architecture(
    vocab_size=50,
    hidden_size=32,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=8,
    mlp_width=48,
    rope_frequencies=(1, 0.3, 0.1, 0.03),
    max_positions=4096,
    qk_norm=True,
    biased=("q", "v"),
)
COMMAND = [sys.executable, "-m", "whiffletree.tools.cli"]


def whiffletree(*arguments, cwd=None, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        timeout=1200,
    )


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Speaker:
    """Says its lines a character at a time, as no tokenizer would, so re-encoding shows."""

    def __init__(self, renderer, *lines):
        self.renderer, self.lines, self.requests, self.given = renderer, list(lines), [], []

    async def sample(self, request):
        self.requests.append(request)
        line = self.lines.pop(0) if len(self.lines) > 1 else self.lines[0]
        if isinstance(line, Exception):
            raise line
        encode = self.renderer.tokenizer.encode
        ids = [each for letter in line for each in encode(letter, add_special_tokens=False)]
        ids = [*ids, self.renderer.end_of_turn][: request.max_tokens]
        self.given.append(ids)
        return Sample(ids, [-0.5] * len(ids), (Span(3, len(ids)),))


def call(prompt, sampled, logprobs=None, **fields):
    logprobs = [-1.0] * len(sampled) if logprobs is None else list(logprobs)
    return Call(list(prompt), list(sampled), logprobs, (Span(0, len(sampled)),), **fields)


def episode(reward, *calls, task="t", harness="h"):
    failure = "broken" if reward is None else None
    return Episode(task, harness, calls or (call([1], [2]),), reward, failure)


def random_episodes(seed, groups=3, group_size=3, alphabet=3):
    """A small alphabet makes calls merge and fork everywhere, inside replies too."""
    rng = np.random.default_rng(seed)

    distinct = iter(rng.permutation(np.linspace(-5, -3, 4096, dtype=np.float32)).tolist())

    def tokens(most):
        return rng.integers(alphabet, size=rng.integers(1, most + 1)).tolist()

    preambles, episodes = [tokens(30), tokens(30)], []
    for group in range(groups):
        opening = preambles[group % 2] + tokens(6)
        for _ in range(group_size):
            calls, prompt = [], opening
            for _ in range(rng.integers(1, 4)):
                sampled = tokens(12)
                logprobs = [next(distinct) for _ in sampled]
                calls.append(call(prompt, sampled, logprobs))
                prompt = prompt + sampled
                if rng.random() < 0.3:
                    prompt = prompt[: rng.integers(len(prompt))]
                prompt = prompt + tokens(10)
            episodes.append(episode(float(rng.random()), *calls, task=str(group)))
    return episodes


def shard_of(episodes):
    return Shard(build_tree(calls_of(episodes)), tuple(episodes))


class Silent:
    def counting(self, what, total):
        return contextlib.nullcontext(lambda: None)

    def stepped(self, stage, total, metrics):
        pass

    def evaluated(self, result):
        pass


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever JAX compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def plain_logits(model, tokens):
    """Of ordinary sequences, through JAX's own causal attention."""

    def attend(q, k, v, layer, state):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True), state

    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    return model(tokens, positions, attend, None)[0] @ model.head.T


def plain_logprobs(model, calls, temperature):
    """Of each sampled token, with a sequence for each call."""
    sequences = [each.prompt_ids + each.sampled_ids for each in calls]
    longest = max(map(len, sequences))
    tokens = np.array([each + [0] * (longest - len(each)) for each in sequences])
    logprobs = jax.nn.log_softmax(jax.jit(plain_logits)(model, tokens) / temperature)
    spans = [range(len(c.prompt_ids), len(s)) for c, s in zip(calls, sequences, strict=True)]
    row, at = np.array([(row, at) for row, span in enumerate(spans) for at in span]).T
    return logprobs[row, at - 1, tokens[row, at]]
