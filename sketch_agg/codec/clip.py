"""Bounds an update's norm."""

import tensorflow as tf

from sketch_agg.codec.compile import compiled

# Brings the largest float32 into a range where a sum of squares cannot overflow.
_SHRINK = 2.0**-80
# Far more than the relative error of a float64 norm, so that rounding cannot lengthen a vector.
_MARGIN = 1e-9


def normalize(
    update: tf.Tensor, clip_norm: tf.Tensor, mapped: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Scales a linear map of a float32 update as clipping and dividing by the clip norm would.

    If the update is not finite, the result is zero. Also returns its vote on the clip norm: +1 if
    it was within, −1 if it was clipped, and 0 if it is zero or not finite. A zero update thus sends
    noise alone, as the guarantee's neighbour does.
    """
    half_square = tf.nn.l2_loss(update)  # Left to TensorFlow, which adds faster than XLA.
    shrink, half_square = tf.cond(
        tf.math.is_finite(half_square),
        lambda: (tf.constant(1.0), half_square),
        lambda: (tf.constant(_SHRINK), tf.nn.l2_loss(update * _SHRINK)),
    )
    return _scale(mapped, half_square, shrink, clip_norm)


@compiled
def _scale(
    mapped: tf.Tensor, half_square: tf.Tensor, shrink: tf.Tensor, clip_norm: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    norm = tf.sqrt(half_square) * 2**0.5
    counts = tf.math.is_finite(norm) & (norm > 0)
    limit = clip_norm * shrink
    unit = tf.where(counts, mapped * shrink / tf.maximum(norm, limit), 0.0)
    return unit, tf.where(counts, tf.where(norm <= limit, 1.0, -1.0), 0.0)


def clip_to_unit_ball(vector: tf.Tensor) -> tf.Tensor:
    """The clip that carries the guarantee: float64 of norm at most 1, whatever comes in."""
    vector = tf.cast(vector, tf.float64)
    norm = tf.norm(vector)
    factor = 1 / tf.maximum(norm * (1 + _MARGIN), 1)
    return tf.where(tf.math.is_finite(norm), vector * factor, tf.zeros([], tf.float64))
