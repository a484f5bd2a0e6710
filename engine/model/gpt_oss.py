"""Picks gpt-oss's layers for a transformers configuration."""

from typing import Any

from whiffletree.engine.kernels.attention_types import Scoring
from whiffletree.engine.model.layers.attention import Attention
from whiffletree.engine.model.layers.base import Layer
from whiffletree.engine.model.layers.biased_moe import BiasedMoE, ClampedSwiGLU
from whiffletree.engine.model.rotary import rope_frequencies, rope_scale
from whiffletree.proxy.errors import InputError

MODULES = {"mlp.gate": "mlp.router"}


def attention(config: Any, block: int) -> Layer:
    is_sliding = config.layer_types[block] == "sliding_attention"
    return Attention(
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        rope_frequencies(config.rope_parameters, config.head_dim),
        biased=("q", "k", "v", "o") if config.attention_bias else (),
        rope_scale=rope_scale(config.rope_parameters),
        scoring=Scoring(config.sliding_window if is_sliding else None),
        sinks=True,
    )


def feed_forward(config: Any, block: int) -> Layer:
    experts, chosen = config.num_local_experts, config.num_experts_per_tok
    if not 0 < chosen <= experts:
        raise InputError(f"num_experts_per_tok must be from 1 to {experts}")
    gating = ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit)
    sizes = config.hidden_size, config.intermediate_size
    return BiasedMoE(*sizes, experts, chosen, normalised_gates=True, gating=gating)
