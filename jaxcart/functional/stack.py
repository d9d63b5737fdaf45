"""The axes of a stack of models, and their flattening to the two axes that the kernels use.

Models that differ only in limits that apply after growth share one grown tree. The axes along which
the grown tree differs become the axis *tree*, and all the others the axis *setting*.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxcart.functional.limits import GROWTH_LIMITS, Limits
from jaxcart.runtime.arrays import AnyArray, get_array_namespace


class StackInputs(NamedTuple):
    """The arrays of a fit. Their leading axes broadcast to the stack's shape."""

    X: AnyArray  # (..., row, feature); it has leading axes over 1 only under `vmap`
    y: AnyArray  # (..., row)
    weight: AnyArray | None  # (..., row)
    seeds: AnyArray
    limits: Limits


def broadcast_named_shapes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the shape to which `shapes`, the stack axes of each argument by name, broadcast."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The stack axes of the arguments do not broadcast: {listing}. For a grid, give each "
            "argument its own axis, as numpy.ix_ does."
        ) from None


class StackLayout(NamedTuple):
    """The shape of a stack, and that of its grown trees, which has 1 along the other axes."""

    shape: tuple[int, ...]
    growth_shape: tuple[int, ...]

    @classmethod
    def from_inputs(cls, inputs: StackInputs) -> "StackLayout":
        """Return the layout of the stack that `inputs` define."""
        shapes = [inputs.X.shape[:-2], inputs.y.shape[:-1], inputs.seeds.shape]
        shapes += [] if inputs.weight is None else [inputs.weight.shape[:-1]]
        shapes += [getattr(inputs.limits, name).shape for name in GROWTH_LIMITS]
        shape = np.broadcast_shapes(*shapes, *(array.shape for array in inputs.limits))
        return cls(shape, np.broadcast_shapes((1,) * len(shape), *shapes))

    @property
    def flat_shape(self) -> tuple[int, int]:
        """The lengths of the axes tree and setting."""
        n_trees = math.prod(self.growth_shape)
        return n_trees, math.prod(self.shape) // n_trees

    @property
    def axis_order(self) -> list[int]:
        """The stack's axes, with those along which the grown tree differs first."""
        return sorted(range(len(self.shape)), key=lambda axis: self.growth_shape[axis] == 1)

    def flatten_inputs(self, inputs: StackInputs) -> StackInputs:
        """Return `inputs` with the axis tree in place of the stack's axes, and one matrix `X`.

        The limits have shape (tree, setting).
        """

        def flatten_trees(array: AnyArray, *n_rows: int) -> AnyArray:
            shape = *self.growth_shape, *n_rows
            return get_array_namespace(array).broadcast_to(array, shape).reshape(-1, *n_rows)

        def flatten_models(array: AnyArray) -> AnyArray:
            array = get_array_namespace(array).broadcast_to(array, self.shape)
            return array.transpose(self.axis_order).reshape(self.flat_shape)

        X = inputs.X.reshape(inputs.X.shape[-2:])
        return StackInputs(
            X,
            flatten_trees(inputs.y, len(X)),
            None if inputs.weight is None else flatten_trees(inputs.weight, len(X)),
            flatten_trees(inputs.seeds),
            Limits._make(map(flatten_models, inputs.limits)),
        )

    def unflatten_arrays[T](self, arrays: T) -> T:
        """Return the pytree `arrays` with the stack's axes in place of (tree, setting)."""
        order = self.axis_order

        def unflatten_array(array: AnyArray) -> AnyArray:
            array = array.reshape((*(self.shape[axis] for axis in order), *array.shape[2:]))
            return get_array_namespace(array).moveaxis(array, range(len(order)), order)

        return jax.tree.map(unflatten_array, arrays)
