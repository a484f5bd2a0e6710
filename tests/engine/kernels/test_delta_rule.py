import jax
import jax.numpy as jnp
import numpy as np
import pytest

from whiffletree.engine.kernels.delta_rule import tree_delta_rule

TOKENS, HEADS = 96, 2


def recurrence(q, k, v, g, beta, parent, subtree_end):
    def step(states, t):
        state = jnp.where(parent[t] < 0, 0, states[parent[t]]) * jnp.exp(g[t])[:, None, None]
        u = beta[t][:, None] * (v[t] - jnp.einsum("hk,hkv->hv", k[t], state))
        state += k[t][:, :, None] * u[:, None]
        return states.at[t].set(state), jnp.einsum("hk,hkv->hv", q[t], state)

    return jax.lax.scan(step, jnp.zeros((*k.shape, v.shape[-1])), jnp.arange(TOKENS))[1]


def with_gradients(rule):
    def run(inputs, *tree):
        out, pull = jax.vjp(lambda *inputs: rule(*inputs, *tree), *inputs)
        return out, *pull(jnp.cos(inputs[2]))

    return jax.jit(run)


CHUNKED = with_gradients(lambda *arguments: tree_delta_rule(*arguments, size=8))
PLAIN = with_gradients(recurrence)


def forest(rng, forks):
    parent, end, path = np.zeros(TOKENS, np.int32), np.arange(1, TOKENS + 1), []
    for token in range(TOKENS):
        if rng.random() < forks:
            path = path[: max(0, len(path) - rng.geometric(0.8 * forks))]
        parent[token] = path[-1] if path else -1
        end[path] = token + 1
        path.append(token)
    return parent, end


@pytest.mark.parametrize("forks", [0, 0.05, 0.3, 0.7, 1])
@pytest.mark.parametrize("decay", [0.1, 20])
def test_chunks_give_the_outputs_and_gradients_of_the_recurrence_on_any_forest(forks, decay):
    rng = np.random.default_rng(0)
    for _ in range(5):
        q, k, v = (rng.standard_normal((TOKENS, HEADS, n), np.float32) for n in (4, 4, 6))
        g, beta = rng.random((2, TOKENS, HEADS), np.float32)
        inputs = q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -decay * g, beta
        tree = forest(rng, forks)
        for ours, expected in zip(CHUNKED(inputs, *tree), PLAIN(inputs, *tree), strict=True):
            np.testing.assert_allclose(ours, expected, atol=5e-5, rtol=1e-4)
