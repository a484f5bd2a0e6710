"""LoRA: a small adapter that is trained over a frozen base, and stored as PEFT stores it."""

import dataclasses
import json
import math
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from whiffletree.engine.config import LoraConfig
from whiffletree.engine.model.architecture import Adapter, Architecture
from whiffletree.engine.model.decoder import Decoder
from whiffletree.engine.model.hf_io import fetch_layers, write_files
from whiffletree.engine.model.layers.base import Weight
from whiffletree.engine.model.params import lora_targets, weight_table
from whiffletree.engine.parallel import multihost
from whiffletree.engine.parallel.mesh import sharding
from whiffletree.proxy.errors import InputError

CONFIG = "adapter_config.json"


def adapted(architecture: Architecture, lora: LoraConfig) -> Architecture:
    """What is trained under these settings: the architecture itself, if the rank is 0."""
    if not lora.lora_rank:
        if lora != LoraConfig():
            raise InputError("--lora_rank=0: --lora_alpha and --lora_targets need a rank")
        return architecture
    known = sorted(set(lora_targets(architecture).values()))
    targets = sorted(set(lora.lora_targets.replace(",", " ").split())) or known
    if unknown := [each for each in targets if each not in known]:
        raise InputError(f"--lora_targets: {unknown[0]} is not among {', '.join(known)}")
    adapter = Adapter(lora.lora_rank, lora.lora_alpha or 2 * lora.lora_rank, tuple(targets))
    return dataclasses.replace(architecture, adapter=adapter)


def fresh_adapter(architecture: Architecture, base: Decoder, mesh: Mesh, seed: int) -> Decoder:
    """As in PEFT: A is uniform and B is zero, so the model starts out as its base."""
    rng = np.random.default_rng(seed)

    def make(weight: Weight) -> jax.Array:
        bound = weight.shape[-1] ** -0.5 if "lora_A" in weight.stored_as else 0
        values = rng.uniform(-bound, bound, weight.shape).astype(np.float32)
        where = sharding(mesh, *weight.axes)
        return jax.make_array_from_callback(weight.shape, where, values.__getitem__)

    return Decoder.made(architecture, make, base)


def save_adapter(
    model: Decoder, folder: Path, dtype: DTypeLike = np.float32, base_name: str | None = None
) -> None:
    """Writes what PEFT and SGLang load. Every process must call it."""
    adapter, table = model.architecture.adapter, weight_table(model.architecture)
    if adapter is None:
        raise ValueError("the model has no adapter")
    if multihost.leads():
        write_config(adapter, base_name, folder, wrapped=model.architecture.prefix != "model.")
    write_files(
        table,
        lambda name: fetch_layers(model.weight(name), table[name], dtype),
        folder,
        dtype,
        "adapter_model",
        math.inf,  # PEFT reads one file only
        untrained={},
    )


def write_config(
    adapter: Adapter, base_name: str | None, folder: Path, wrapped: bool = False
) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        "target_modules": adapter.targets,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    if wrapped:  # Gemma's towers have a `q_proj` too, which PEFT would try to adapt
        config["exclude_modules"] = r".*\.(vision|audio)_tower\..*"
    (folder / CONFIG).write_text(json.dumps(config, indent=2))


def read_config(folder: Path) -> tuple[Adapter | None, str]:
    """What `write_config` left in this folder, if anything: the adapter and its base's name."""
    if not (folder / CONFIG).exists():
        return None, ""
    config = json.loads((folder / CONFIG).read_bytes())
    adapter = Adapter(config["r"], config["lora_alpha"], tuple(config["target_modules"]))
    return adapter, config["base_model_name_or_path"]
