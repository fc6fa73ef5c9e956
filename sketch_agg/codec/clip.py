"""Bounds an update's norm."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

# Brings the largest float32 into a range where a sum of squares cannot overflow.
_SHRINK = 2.0**-80
# Far more than the relative error of a float64 norm, so that rounding cannot lengthen a vector.
_MARGIN = 1e-9


class Size(NamedTuple):
    half_square: tf.Tensor  # Of the norm of the update times `shrink`.
    shrink: tf.Tensor


def measure(pieces: Sequence[tf.Tensor]) -> Size:
    """Of a float32 update. TensorFlow's own sums are faster than XLA's."""
    half_square = tf.add_n([tf.nn.l2_loss(piece) for piece in pieces])
    return tf.cond(
        tf.math.is_finite(half_square),
        lambda: Size(half_square, tf.constant(1.0)),
        lambda: Size(tf.add_n([tf.nn.l2_loss(p * _SHRINK) for p in pieces]), tf.constant(_SHRINK)),
    )


def normalize(mapped: tf.Tensor, size: Size, clip_norm: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Scales a linear map of an update as clipping and dividing by the clip norm would.

    If the update is not finite, the result is zero. Also returns its vote on the clip norm: +1 if
    it was within, −1 if it was clipped, and 0 if it is zero or not finite. A zero update thus sends
    noise alone, as the guarantee's neighbour does.
    """
    norm = tf.sqrt(size.half_square) * 2**0.5
    counts = tf.math.is_finite(norm) & (norm > 0)
    limit = clip_norm * size.shrink
    unit = tf.where(counts, mapped * size.shrink / tf.maximum(norm, limit), 0.0)
    return unit, tf.where(counts, tf.where(norm <= limit, 1.0, -1.0), 0.0)


def clip_to_unit_ball(vector: tf.Tensor) -> tf.Tensor:
    """The clip that carries the guarantee: float64 of norm at most 1, whatever comes in."""
    vector = tf.cast(vector, tf.float64)
    norm = tf.norm(vector)
    factor = 1 / tf.maximum(norm * (1 + _MARGIN), 1)
    return tf.where(tf.math.is_finite(norm), vector * factor, tf.zeros([], tf.float64))
