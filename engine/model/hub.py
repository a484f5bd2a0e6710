"""Finds a model's folder, on a disk, in a bucket or on the hub, and reads its configuration."""

from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec

from whiffletree.engine.model.architecture import Architecture
from whiffletree.engine.model.families import architecture_from, family_of
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.text import read_text
from whiffletree.rollout.filesystem import (
    EXPORT_STAMP,
    check_version,
    fetched,
    place_of,
    read_if_there,
)

EXPORT_VERSION = 1


def read_architecture(path: Path) -> Architecture:
    """From a model's folder, or from a configuration file alone."""
    place = path if path.is_file() else path / "config.json"
    if (stamp := path / EXPORT_STAMP).is_file():
        check_version(stamp, _read_config(stamp).get("format_version"), EXPORT_VERSION)
    return architecture_from(_read_config(place), place)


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
        family_of(_read_config(config), model)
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


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(read_text(path), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from error
