"""The block-shift sketch: shift each block of the vector cyclically, flip signs, and add.

Two coordinates in different blocks meet with chance 1/w and two in one block never do, so this
is a count sketch with a 2-universal hash. It reads memory in order, and runs only under XLA.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from sketch_agg.codec.signs import draw_signs, flip
from sketch_agg.plan.shape import SketchShape


class Hashes(NamedTuple):
    signs: tf.Tensor  # [blocks, rows, width]
    shifts: tf.Tensor  # [blocks, rows]


def hash_shapes(shape: SketchShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the signs and of the shifts. With no sketch, both are empty."""
    grid = (0 if shape.is_identity else shape.blocks, shape.rows)
    return (*grid, shape.width), grid


def draw_hashes(seed: tf.Tensor, shape: SketchShape) -> Hashes:
    signs, grid = hash_shapes(shape)
    sign_seed, shift_seed = tf.unstack(tf.random.split(seed, 2, alg="philox"))
    shifts = tf.random.stateless_uniform(grid, shift_seed, 0, shape.width, tf.int32, alg="philox")
    return Hashes(draw_signs(sign_seed, signs), shifts)


def sketch(vector: tf.Tensor, hashes: Hashes, shape: SketchShape) -> tf.Tensor:
    """S·x, with the rows end to end."""
    if shape.is_identity:
        return vector
    width = shape.width
    padded = tf.pad(vector, [[width, (shape.blocks + 1) * width - shape.dimension]])

    def shifted(index: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """`_shift` of one block, as a choice between two windows, which XLA vectorises."""
        start = index * width + offset
        head, tail = (_window(padded, begin, width) for begin in (start + width, start))
        return tf.where(tf.range(width) < width - offset, head, tail)

    def add_block(index: tf.Tensor, sums: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return index + 1, [
            total + flip(shifted(index, hashes.shifts[index, row]), hashes.signs[index, row])
            for row, total in enumerate(sums)
        ]

    zeros = [tf.zeros([shape.width], vector.dtype)] * shape.rows
    _, sums = tf.while_loop(lambda index, _: index < shape.blocks, add_block, (0, zeros))
    return tf.concat(sums, 0) * shape.rows**-0.5


def unsketch(
    sketched: tf.Tensor,
    hashes: Hashes,
    shape: SketchShape,
    combine: Callable[[list[tf.Tensor]], tf.Tensor] | None = None,
) -> tf.Tensor:
    """Combines each row's estimate of every coordinate. Their mean, the default, is Sᵀ·y."""
    if shape.is_identity:
        return sketched
    rows = tf.unstack(tf.reshape(sketched * shape.rows**0.5, [shape.rows, shape.width]))

    def block(index: tf.Tensor) -> tf.Tensor:
        estimates = [
            _shift(flip(values, hashes.signs[index, row]), shape.width - hashes.shifts[index, row])
            for row, values in enumerate(rows)
        ]
        return combine(estimates) if combine else tf.add_n(estimates) / shape.rows

    blocks = tf.map_fn(block, tf.range(shape.blocks), fn_output_signature=sketched.dtype)
    return tf.reshape(blocks, [shape.blocks * shape.width])[: shape.dimension]


def _shift(block: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return _window(tf.concat([block, block], 0), offset, block.shape[0])


def _window(vector: tf.Tensor, start: tf.Tensor, width: int) -> tf.Tensor:
    """With tf.slice, XLA would take the shifts for constants and compile again every round."""
    return tf.ensure_shape(xla.dynamic_slice(vector, [start], [width]), [width])
