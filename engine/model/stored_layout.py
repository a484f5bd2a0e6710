"""Converts between a weight's own axes and those of its stored tensor (`Weight.stored_axes`)."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whiffletree.engine.model.layers.base import Weight


def stored_shape(weight: Weight) -> list[int]:
    shape = weight.shape[weight.stacked :]
    return [math.prod(shape[axis] for axis in each) for each in weight.stored_axes] or list(shape)


def as_stored(weight: Weight, values: NDArray[Any]) -> NDArray[Any]:
    if not weight.stored_axes:
        return values
    ordered = values.transpose(*itertools.chain(*weight.stored_axes))
    return np.ascontiguousarray(ordered).reshape(stored_shape(weight))


def read_part(weight: Weight, tensor: Any, index: tuple[slice, ...]) -> NDArray[Any]:
    """The part at `index`, which counts along the weight's own axes, of a tensor in a file."""
    if not weight.stored_axes:
        return np.asarray(tensor[index])
    shape, order = weight.shape[weight.stacked :], list(itertools.chain(*weight.stored_axes))
    # Axes that are stored as one are read whole, and cut afterwards.
    alone = {each[0] for each in weight.stored_axes if len(each) == 1}
    first = [index[axis] if axis in alone else slice(None) for axis in range(len(shape))]
    then = [slice(None) if axis in alone else index[axis] for axis in range(len(shape))]
    values: NDArray[Any] = tensor[tuple(first[each[0]] for each in weight.stored_axes)]
    values = values.reshape([len(range(shape[axis])[first[axis]]) for axis in order])
    return values.transpose(np.argsort(order).tolist())[*then]
