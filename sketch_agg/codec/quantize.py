"""Rounding to the integer grid, and residues."""

import tensorflow as tf

from sketch_agg.codec import chacha


def round_to_nearest(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.floor(values + 0.5), tf.int64)


def round_at_random(values: tf.Tensor, stream: chacha.Stream, max_norm: float) -> tf.Tensor:
    """Rounds up or down without bias, and redraws until the norm is at most `max_norm`."""

    def draw(attempt: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        offsets = chacha.uniform(stream._replace(attempt=attempt), values.shape[0])
        floor = tf.floor(values)
        return attempt + 1, floor + tf.cast(2 * (values - floor) - 1 > offsets, values.dtype)

    _, rounded = tf.while_loop(
        lambda attempt, rounded: (attempt == 0) | (tf.norm(rounded) > max_norm),
        draw,
        (tf.constant(0), values),
    )
    return tf.cast(rounded, tf.int64)


def reduce(integers: tf.Tensor, modulus: int) -> tf.Tensor:
    """Into [0, modulus), for a power of two."""
    return integers & (modulus - 1)


def centre(integers: tf.Tensor, modulus: int) -> tf.Tensor:
    """Into [−modulus/2, modulus/2), as float64."""
    return tf.cast(reduce(integers + modulus // 2, modulus) - modulus // 2, tf.float64)
