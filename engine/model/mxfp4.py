"""Reads MXFP4 tensors: blocks of 32 four-bit floats, each block scaled by a power of two."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from whiffletree.proxy.text import read_text

_BLOCK, _EXPONENT_BIAS = 32, 127
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES, _BYTES = np.concat([_MAGNITUDES, -_MAGNITUDES]), np.arange(256)
_PAIRS = np.stack([_VALUES[_BYTES % 16], _VALUES[_BYTES // 16]], -1)
"""The two values in each byte. Its low half comes first."""


@dataclasses.dataclass(frozen=True)
class _Packed:
    """Is sliced as the [experts, in, out] tensor that an unquantised file would hold."""

    blocks: Any
    """[experts, out, in / 32, 16] bytes."""
    scales: Any
    """[experts, out, in / 32] exponents."""

    def get_shape(self) -> list[int]:
        experts, outputs, blocks = self.scales.get_shape()
        return [experts, blocks * _BLOCK, outputs]

    def __getitem__(self, index: tuple[slice, ...]) -> Float[np.ndarray, "experts inputs outputs"]:
        experts, inputs, outputs = index
        start, stop, _ = inputs.indices(self.get_shape()[1])
        covering = experts, outputs, slice(start // _BLOCK, -(-stop // _BLOCK))
        exponents = self.scales[covering].astype(np.int32) - _EXPONENT_BIAS
        values = _PAIRS.take(self.blocks[covering], axis=0).reshape(*exponents.shape, _BLOCK)
        values *= np.ldexp(np.float32(1), exponents)[..., None]
        rows: np.ndarray = values.reshape(*exponents.shape[:2], -1)
        return rows[..., start % _BLOCK :][..., : stop - start].mT


def unpacked_name(name: str) -> str:
    return re.sub(r"_(blocks|scales)$", "", name)


def unpacked(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor for each well-formed pair of `NAME_blocks` and `NAME_scales` among a file's."""
    found = {}
    for name in map(unpacked_name, tensors):
        blocks, scales = tensors.get(f"{name}_blocks"), tensors.get(f"{name}_scales")
        if blocks is None or scales is None or {blocks.get_dtype(), scales.get_dtype()} != {"U8"}:
            continue
        if len(shape := scales.get_shape()) == 3 and blocks.get_shape() == [*shape, _BLOCK // 2]:
            found[name] = _Packed(blocks, scales)
    return found


def drop_claim(config: Path) -> None:
    """For the `config.json` beside weights that we write, since those are never quantised."""
    if (fields := json.loads(read_text(config))).pop("quantization_config", None):
        config.write_text(json.dumps(fields, indent=2))
