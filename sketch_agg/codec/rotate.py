"""A random orthogonal map that spreads any vector evenly over its coordinates.

It is random signs followed by a Kronecker product of small flat matrices, one matmul for each:
Hadamard matrices, and a Hartley matrix for the one factor that need not be a power of two.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import linalg

from sketch_agg.codec.compile import compiled
from sketch_agg.codec.signs import flip

# From this size, TensorFlow's own batched products are faster than XLA's.
_LARGE = 2**18


def rotator(factors: tuple[int, ...]) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """`rotate` with these factors, traced once, and compiled where that is faster."""
    function = functools.partial(rotate, factors=factors)
    if math.prod(factors) >= _LARGE:
        return tf.function(function, autograph=False)
    return compiled(function)


def rotate(vector: tf.Tensor, signs: tf.Tensor, factors: tuple[int, ...]) -> tf.Tensor:
    return _mix(_pad_and_flip(vector, signs), factors)


def unrotate(vector: tf.Tensor, signs: tf.Tensor, factors: tuple[int, ...], size: int) -> tf.Tensor:
    return flip(_mix(vector, factors), signs)[:size]


@compiled
def _pad_and_flip(vector: tf.Tensor, signs: tf.Tensor) -> tf.Tensor:
    return flip(tf.pad(vector, [[0, signs.shape[0] - vector.shape[0]]]), signs)


def _mix(vector: tf.Tensor, factors: tuple[int, ...]) -> tf.Tensor:
    """Each matrix is symmetric and orthogonal, so this is its own inverse."""
    *powers_of_two, block = factors
    angles = 2 * np.pi / block * np.outer(np.arange(block), np.arange(block))
    hartley = tf.constant((np.cos(angles) + np.sin(angles)) / block**0.5, vector.dtype)
    vector = tf.matmul(tf.reshape(vector, [-1, block]), hartley)
    for axis, size in enumerate(powers_of_two):
        hadamard = tf.constant(linalg.hadamard(size) / size**0.5, vector.dtype)
        vector = tf.matmul(hadamard, tf.reshape(vector, [math.prod(factors[:axis]), size, -1]))
    return tf.reshape(vector, [-1])
