"""The block-shift sketch: shift each block of the vector cyclically, flip signs, and add.

Two coordinates in different blocks meet with chance 1/w and two in one block never do, so this
is a count sketch with a 2-universal hash. It reads memory in order, and is meant for XLA.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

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
        head, tail = (tf.slice(padded, [begin], [width]) for begin in (start + width, start))
        return tf.where(tf.range(width) < width - offset, head, tail)

    def add_block(index: tf.Tensor, shifts: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
        return [
            total + flip(shifted(index, shifts[row]), hashes.signs[index, row])
            for row, total in enumerate(sums)
        ]

    zeros = [tf.zeros([shape.width], vector.dtype)] * shape.rows
    return tf.concat(_over_blocks(add_block, zeros, hashes), 0) * shape.rows**-0.5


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

    def write_block(index: tf.Tensor, shifts: tf.Tensor, blocks: tf.TensorArray) -> tf.TensorArray:
        estimates = [
            _shift(flip(values, hashes.signs[index, row]), shape.width - shifts[row])
            for row, values in enumerate(rows)
        ]
        estimate = combine(estimates) if combine else tf.add_n(estimates) / shape.rows
        return blocks.write(index, estimate)

    empty = tf.TensorArray(sketched.dtype, shape.blocks, element_shape=[shape.width])
    blocks = _over_blocks(write_block, empty, hashes).stack()
    return tf.reshape(blocks, [shape.blocks * shape.width])[: shape.dimension]


def _shift(block: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return tf.slice(tf.concat([block, block], 0), [offset], block.shape)


def _over_blocks(
    step: Callable[[tf.Tensor, tf.Tensor, Any], Any], start: Any, hashes: Hashes
) -> Any:
    """Folds `step(index, shifts, state)` over the blocks.

    A block's shifts come as a loop variable. If the step looked them up itself, XLA would take them
    all for constants, and compile again in every round.
    """
    blocks = hashes.shifts.shape[0]

    def advance(index: tf.Tensor, shifts: tf.Tensor, state: Any) -> Any:
        following = tf.gather(hashes.shifts, (index + 1) % blocks)
        return index + 1, following, step(index, shifts, state)

    first = (0, hashes.shifts[0], start)
    return tf.while_loop(lambda index, *_: index < blocks, advance, first)[-1]
