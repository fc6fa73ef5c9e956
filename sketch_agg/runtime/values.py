"""Moves values between Python and the runtime, where every leaf is an eager tensor."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from sketch_agg.aggregators.structure import leaves, nest
from sketch_agg.runtime.graph import tensor_spec


def to_tensors(value: Any, type_: tff.Type) -> list[tf.Tensor]:
    """The leaves of an unplaced value."""
    return [_to_tensor(*leaf) for leaf in leaves(value, type_)]


def to_python(tensors: Iterator[tf.Tensor], type_: tff.Type) -> Any:
    """Takes an unplaced value's leaves from `tensors`. Gives NumPy values, as TFF does."""

    def build(type_: tff.Type) -> Any:
        if isinstance(type_, tff.StructType):
            fields = tff.structure.to_elements(type_)
            return tff.structure.Struct([(name, build(member)) for name, member in fields])
        if isinstance(type_, tff.SequenceType):
            return [to_python(iter(e), type_.element) for e in elements(next(tensors), type_)]
        return next(tensors).numpy()

    return tff.types.type_to_py_container(build(type_), type_)


def elements(sequence: tf.Tensor, type_: tff.SequenceType) -> Iterator[list[tf.Tensor]]:
    specs = nest([tensor_spec(t) for t in tff.structure.flatten(type_.element)], type_.element)
    for element in tf.data.experimental.from_variant(sequence, specs):
        yield [leaf for leaf, _ in leaves(element, type_.element)]


def to_sequence(items: list[list[tf.Tensor]], type_: tff.SequenceType) -> tf.Tensor:
    # A dataset takes its structure from an element, so an empty one needs a blank.
    specs = map(tensor_spec, tff.structure.flatten(type_.element))
    blank = [tf.zeros([size or 0 for size in spec.shape], spec.dtype) for spec in specs]
    nested = [nest(item, type_.element) for item in items or [blank]]
    return tf.data.experimental.to_variant(tf.data.experimental.from_list(nested).take(len(items)))


def _to_tensor(value: Any, type_: tff.Type) -> tf.Tensor:
    if isinstance(type_, tff.SequenceType):
        if not isinstance(value, tf.data.Dataset):
            return to_sequence([to_tensors(item, type_.element) for item in value], type_)
        _check_elements(value, type_)
        return tf.data.experimental.to_variant(value)
    spec = tensor_spec(type_)
    try:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiu":
            value = value.astype(spec.dtype.as_numpy_dtype, casting="same_kind", copy=False)
        tensor = tf.convert_to_tensor(value, spec.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected a value of type {type_}, not {value!r:.200}.") from error
    if not spec.shape.is_compatible_with(tensor.shape):
        raise TypeError(f"Expected a value of type {type_}, not one of shape {tensor.shape}.")
    return tensor


def _check_elements(dataset: tf.data.Dataset, type_: tff.SequenceType) -> None:
    for spec, leaf_type in leaves(dataset.element_spec, type_.element):
        if not tensor_spec(leaf_type).is_compatible_with(spec):
            raise TypeError(f"Expected a dataset of {type_.element}, not {dataset.element_spec}.")
