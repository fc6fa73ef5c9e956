"""Moves between nested TFF values and flat vectors."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

# Copying this many values costs about what the ops on one more piece do.
_SMALL = 2**15


def members(value: Any, struct_type: tff.StructType) -> list[tuple[Any, tff.Type]]:
    """Each member of any container that TFF accepts, with its type, in the type's order."""
    fields = tff.structure.to_elements(struct_type)
    if isinstance(value, tff.structure.Struct | Sequence | np.ndarray):
        if len(value) == len(fields):
            return [(member, type_) for member, (_, type_) in zip(value, fields, strict=True)]
    elif isinstance(value, Mapping):
        if set(value) == {name for name, _ in fields}:
            return [(value[name], type_) for name, type_ in fields]
    elif all(name and hasattr(value, name) for name, _ in fields):
        return [(getattr(value, name), type_) for name, type_ in fields]
    raise TypeError(f"Expected a value of type {struct_type}, not {value!r:.200}.")


def leaves(value: Any, type_: tff.Type) -> list[tuple[Any, tff.Type]]:
    """Everything in `value` that is not a struct, with its type."""
    if not isinstance(type_, tff.StructType):
        return [(value, type_)]
    return [leaf for member in members(value, type_) for leaf in leaves(*member)]


def nest(flat: Sequence[Any], type_: tff.Type) -> Any:
    """The inverse of `leaves`, in the type's own containers."""
    remaining = iter(flat)
    return tff.types.structure_from_tensor_type_tree(lambda _: next(remaining), type_)


def dimension(value_type: tff.Type) -> int:
    """The number of values in a structure of floats. Raises TypeError for any other type."""
    types = tff.structure.flatten(value_type)
    for leaf in types:
        if not (
            isinstance(leaf, tff.TensorType)
            and tf.as_dtype(leaf.dtype).is_floating
            and tff.types.is_shape_fully_defined(leaf.shape)
        ):
            raise TypeError(
                f"Only float tensors of known shape can be aggregated, and {value_type} holds "
                f"{leaf}. Cast it to a float, fix its shape, or aggregate it apart."
            )
    return sum(math.prod(leaf.shape) for leaf in types)


def flatten(value: Any, value_type: tff.Type) -> list[tf.Tensor]:
    """The pieces of one float32 vector. Joining large ones would cost as much as the sketch."""
    parts = (tf.cast(tf.reshape(leaf, [-1]), tf.float32) for leaf, _ in leaves(value, value_type))
    pieces: list[tf.Tensor] = []
    for is_small, group in itertools.groupby(parts, lambda part: part.shape[0] < _SMALL):
        run = list(group)
        pieces += [tf.concat(run, 0)] if is_small else run
    return pieces


def unflatten(vector: tf.Tensor, value_type: tff.Type) -> Any:
    types = tff.structure.flatten(value_type)
    parts = zip(tf.split(vector, [math.prod(leaf.shape) for leaf in types]), types, strict=True)
    return nest([tf.cast(tf.reshape(part, t.shape), t.dtype) for part, t in parts], value_type)
