"""What kind of decoder a Hugging Face folder holds, and where that folder is."""

import codecs
import copy
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import msgspec
import numpy as np
from numpy.typing import NDArray

from whiffletree.proxy.errors import InputError
from whiffletree.rollout.filesystem import (
    EXPORT_STAMP,
    check_version,
    fetched,
    place_of,
    read_if_there,
)

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "lfm2")
EXPORT_VERSION = 1
_ROPE_TYPES = ("default", "linear", "llama3")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """LoRA: each target W acts as W + (alpha / rank) B A."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    """The last parts of Hugging Face's names, such as `q_proj`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    rope_frequencies: tuple[float, ...]
    max_positions: int
    norm_epsilon: float = 1e-6
    tied_embedding: bool = True
    qk_norm: bool = False
    biased: tuple[str, ...] = ()
    """The projections that have a bias."""
    expert_layers: tuple[int, ...] = ()
    """The layers that have experts in place of an MLP."""
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    normalised_gates: bool = False
    convolution_layers: tuple[int, ...] = ()
    """The layers that have a short convolution in place of attention."""
    taps: int = 0
    lfm2_names: bool = False
    adapter: Adapter | None = None

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(n for n in range(self.layers) if n not in self.convolution_layers)

    @property
    def mlp_layers(self) -> tuple[int, ...]:
        return tuple(n for n in range(self.layers) if n not in self.expert_layers)

    @property
    def route_width(self) -> int:
        """How many experts a token chooses on its way through all layers."""
        return len(self.expert_layers) * self.experts_per_token

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a model's folder, or from a configuration file alone."""
        place = path if path.is_file() else path / "config.json"
        if (stamp := path / EXPORT_STAMP).is_file():
            check_version(stamp, _read_config(stamp).get("format_version"), EXPORT_VERSION)
        return cls.from_config(_read_config(place), place)

    @classmethod
    def from_config(cls, fields: Mapping[str, Any], place: object = "config.json") -> Self:
        """From what a `config.json` holds. `place` is named in errors."""
        from transformers import AutoConfig  # seconds to import

        _refuse_unsupported(fields, place)
        family = fields["model_type"]
        try:
            config: Any = AutoConfig.for_model(**copy.deepcopy(dict(fields)))
        except Exception as error:  # transformers' validators share no base class
            raise InputError(f"{place}: {' '.join(str(error).split())}") from error
        if family != "lfm2" and config.hidden_act != "silu":
            raise InputError(f"{place}: the activation {config.hidden_act} is not supported")
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()) or (
            family == "qwen3_moe" and config.sliding_window
        ):
            raise InputError(f"{place}: sliding-window attention is not supported")
        if (rope_type := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
            raise InputError(f"{place}: the rotary scaling {rope_type} is not supported")
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        found = cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            rope_frequencies=tuple(rope_frequencies(config.rope_parameters, head_dim).tolist()),
            max_positions=config.max_position_embeddings,
            tied_embedding=config.tie_word_embeddings,
            **(_lfm2_fields(config) if family == "lfm2" else _llama_fields(config)),
            **(_expert_fields(config) if family == "qwen3_moe" else {}),
        )
        if found.experts and not 0 < found.experts_per_token <= found.experts:
            raise InputError(f"{place}: num_experts_per_tok must be from 1 to {found.experts}")
        return found


def _llama_fields(config: Any) -> dict[str, Any]:
    biased = ["q", "k", "v"] if config.model_type == "qwen2" else []
    if config.model_type != "qwen2" and config.attention_bias:
        biased += ["q", "k", "v", "o"]
    if config.model_type == "llama" and config.mlp_bias:
        biased += ["gate", "up", "down"]
    return {
        "mlp_width": config.intermediate_size,
        "norm_epsilon": config.rms_norm_eps,
        "qk_norm": config.model_type.startswith("qwen3"),
        "biased": tuple(biased),
    }


def _expert_fields(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    if not layers or not config.num_experts:
        return {}
    return {
        "expert_layers": tuple(sorted(layers)),
        "experts": config.num_experts,
        "experts_per_token": config.num_experts_per_tok,
        "expert_width": config.moe_intermediate_size,
        "normalised_gates": config.norm_topk_prob,
    }


def _lfm2_fields(config: Any) -> dict[str, Any]:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    return {
        "mlp_width": width,
        "norm_epsilon": config.norm_eps,
        "qk_norm": True,
        "biased": ("conv_in", "conv", "conv_out") if config.conv_bias else (),
        "convolution_layers": tuple(n for n, x in enumerate(config.layer_types) if x == "conv"),
        "taps": config.conv_L_cache,
        "lfm2_names": True,
    }


def rope_frequencies(rope: dict[str, Any], head_dim: int) -> NDArray[np.float64]:
    plain: NDArray[np.float64] = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    kept = np.zeros_like(plain)
    if rope["rope_type"] == "llama3":  # slows only the waves that are long for the first context
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    factor: float = 1 if rope["rope_type"] == "default" else rope["factor"]
    return plain * (kept + (1 - kept) / factor)


def locate(model: str, weights: bool = True) -> Path:
    """The folder of a model given as a path, or downloaded from a bucket or the hub."""
    if "://" in model:
        if read_if_there((place := place_of(model)) / "config.json") is None:
            raise InputError(f"--model={model}: has no config.json; a run's model is in export/")
        return fetched(place)
    path = Path(model).expanduser()
    if (path / "run.json").exists():
        raise InputError(f"--model={model}: this is a run; its model is {path / 'export'}")
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise InputError(f"--model={model}: this is an adapter; export it with --export_as=merged")
    if path.is_dir():
        return path
    try:
        # The configuration first: an unsupported model should not cost a download of its weights.
        config = Path(huggingface_hub.hf_hub_download(model, "config.json"))
        _refuse_unsupported(_read_config(config), model)
        wanted = ["*.json", "*.jinja", "model*.safetensors"] if weights else ["config.json"]
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
    except InputError:
        raise
    except Exception as error:  # the hub's errors, and those of its HTTP client
        cause = " ".join(str(error.__cause__ or error).split())[:160]
        raise InputError(
            f"--model={model}: not a folder, and the Hugging Face hub did not give it; "
            f"check the name, your access and the network ({cause})"
        ) from error


class _Family(msgspec.Struct):
    model_type: str
    architectures: list[str] | None = None
    quantization_config: object = None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(text, type=dict[str, Any])
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from error


def _refuse_unsupported(fields: Mapping[str, Any], place: object) -> None:
    try:
        found = msgspec.convert(fields, _Family)
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {error}") from error
    classes = found.architectures or []
    if found.model_type not in FAMILIES or not all(c.endswith("ForCausalLM") for c in classes):
        raise InputError(
            f"{place}: the architecture {' '.join([found.model_type, *classes])} is not "
            f"supported; the causal models of {', '.join(FAMILIES)} are"
        )
    if found.quantization_config:
        raise InputError(f"{place}: quantised weights are not supported")
