"""Which servers to use, and what a run asks of them."""

import os
import re
import shlex
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from whiffletree.proxy.errors import InputError

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
_RESERVED = ("--host", "--port", "--model-path", "--api-key", "--admin-api-key")


class SGLangConfig(msgspec.Struct, frozen=True, kw_only=True):
    sglang_urls: Annotated[
        str,
        Meta(
            description="The addresses of running servers to sample from, separated by commas: "
            "SGLang, or `whiffletree sampler`."
        ),
    ] = ""
    sglang_gpus: Annotated[
        str, Meta(description="The GPUs on which to launch SGLang servers, such as 0,1,2,3.")
    ] = ""
    sglang_tensor: Annotated[
        int,
        Meta(
            ge=1,
            description="The number of GPUs for each launched SGLang server (its tensor "
            "parallelism).",
        ),
    ] = 1
    sglang_python: Annotated[
        str,
        Meta(description="The Python interpreter of the environment in which SGLang is installed."),
    ] = "python"
    sglang_arguments: Annotated[
        str,
        Meta(description="More arguments for the launched SGLang servers, quoted as in a shell."),
    ] = ""
    sglang_request_seconds: Annotated[
        float,
        Meta(
            gt=0,
            description="The seconds to wait for a sampler server to give one reply or to load "
            "weights.",
        ),
    ] = 900.0
    sglang_wait_seconds: Annotated[
        float,
        Meta(
            gt=0, description="The seconds to wait for a sampler server to start or to come back."
        ),
    ] = 900.0
    sglang_seeds: Annotated[
        bool,
        Meta(
            description="Send a seed with each request to SGLang, and launch its servers in "
            "deterministic mode."
        ),
    ] = False
    sglang_weights_dir: Annotated[
        str,
        Meta(
            description="The folder in which to write new weights. SGLang servers that take no "
            "deltas must be able to read it."
        ),
    ] = ""
    ray_samplers: Annotated[
        int,
        Meta(
            ge=0,
            description="The number of `whiffletree sampler` servers that Ray places on the "
            "cluster at --ray_address.",
        ),
    ] = 0
    ray_sampler_resources: Annotated[
        str,
        Meta(description="What Ray reserves for each of the --ray_samplers, as GPU=8 or TPU=4."),
    ] = "GPU=1"

    def __post_init__(self) -> None:
        self.urls(), self.gpu_groups(), self.arguments(), self.sampler_resources()

    @property
    def wanted(self) -> bool:
        return bool(self.urls() or self.gpu_groups() or self.ray_samplers)

    def sampler_resources(self) -> dict[str, int]:
        items = _items(self.ray_sampler_resources)
        found = [re.fullmatch(r"([^=]+)=([1-9][0-9]{0,5})", each) for each in items]
        if not (found and all(found)):
            raise InputError(
                f"--ray_sampler_resources={self.ray_sampler_resources}: expected Ray's resources "
                "with whole amounts, such as GPU=8"
            )
        return {each[1]: int(each[2]) for each in found if each}

    def urls(self) -> list[str]:
        return list(dict.fromkeys(map(_address, _items(self.sglang_urls))))

    def gpu_groups(self) -> list[str]:
        """What CUDA_VISIBLE_DEVICES is for each server to launch."""
        gpus, size = _items(self.sglang_gpus), self.sglang_tensor
        place = f"--sglang_gpus={self.sglang_gpus}"
        if not all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w-]+", each) for each in gpus):
            raise InputError(f"{place}: expected GPU numbers, such as 0,1,2,3")
        if len(set(gpus)) < len(gpus):
            raise InputError(f"{place}: a GPU is named twice")
        if len(gpus) % size:
            raise InputError(f"{place}: these do not divide into servers of --sglang_tensor={size}")
        return [",".join(gpus[start : start + size]) for start in range(0, len(gpus), size)]

    def arguments(self) -> list[str]:
        try:
            words = shlex.split(self.sglang_arguments)
        except ValueError as error:
            raise InputError(f"--sglang_arguments: {str(error).lower()}") from error
        for name in (word.partition("=")[0] for word in words):
            # SGLang accepts an option's abbreviations too.
            if len(name) > 2 and any(each.startswith(name) for each in _RESERVED):
                raise InputError(
                    f"--sglang_arguments: whiffletree sets {name} itself; "
                    f"a key goes in {KEY_VARIABLE}"
                )
        return words


class Needs(msgspec.Struct, frozen=True, kw_only=True):
    max_context: int
    routes: bool = False
    """Whether the run records the experts chosen for each token."""
    publishes: bool = False
    """Whether the run sends weights. If it does, sampling waits for the first `publish`."""
    dtype: str = "auto"
    """The number type in which launched servers compute."""
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()

    def lora_arguments(self) -> list[str]:
        """With `all` as its targets, SGLang would set memory aside for every expert too."""
        rank = str(self.lora_rank)
        return [
            "--enable-lora",
            "--max-lora-rank",
            rank,
            "--lora-target-modules",
            *self.lora_targets,
        ]


def admin_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE}: holds a character that a header cannot carry")
    return key


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _address(text: str) -> str:
    if "@" in text:  # flags are stored with the run
        raise InputError(f"--sglang_urls: an address cannot hold a password; set {KEY_VARIABLE}")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or url.query or url.fragment:
        raise InputError(f"--sglang_urls: {text!r} is not an address like http://host:30000")
    return url.geturl().rstrip("/").removesuffix("/v1").removesuffix("/generate")
