"""Reads a tensor for each expert as the fused tensors of the published checkpoint.

transformers splits Qwen3.5's experts when it saves a model that it did not load fused.
"""

import collections
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class _Fused:
    experts: list[list[Any]]
    """The matrices of each expert, whose rows follow one another."""

    def get_shape(self) -> list[int]:
        rows, columns = self.experts[0][0].get_shape()
        return [len(self.experts), len(self.experts[0]) * rows, columns]

    def __getitem__(self, index: tuple[slice, ...]) -> Float[np.ndarray, "experts rows columns"]:
        experts, rows, columns = index
        return np.stack(
            [np.concat([each[:, columns] for each in own])[rows] for own in self.experts[experts]]
        )


def fused_name(name: str) -> str:
    name = re.sub(r"experts\.\d+\.(gate|up)_proj\.weight$", "experts.gate_up_proj", name)
    return re.sub(r"experts\.\d+\.down_proj\.weight$", "experts.down_proj", name)


def fused(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor for each complete set of equally shaped experts' matrices among a file's."""
    found = {}
    for name, count in collections.Counter(map(fused_name, tensors)).items():
        module, _, kind = name.rpartition(".")
        parts = kind.split("_")[:-1]
        if name in tensors or count % len(parts):
            continue
        experts = [
            [tensors.get(f"{module}.{number}.{part}_proj.weight") for part in parts]
            for number in range(count // len(parts))
        ]
        shapes = {each and tuple(each.get_shape()) for own in experts for each in own}
        if len(shapes) == 1 and len(shapes.pop() or ()) == 2:
            found[name] = _Fused(experts)
    return found
