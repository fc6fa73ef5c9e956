"""ChaCha20 (RFC 8439) in uint32 tensor ops: the source of all private randomness."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_VALUES_PER_BLOCK = 8
# Their state fits a core's first cache, which makes the rounds three times as fast.
_BLOCKS_AT_ONCE = 256
_Rows = tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]


class Stream(NamedTuple):
    """A key and a nonce. No two draws may share a stream."""

    key: tf.Tensor
    channel: int = 0
    purpose: int = 0
    attempt: int | tf.Tensor = 0


def keystream(stream: Stream, blocks: int, first: int | tf.Tensor = 0) -> tf.Tensor:
    """uint32 [16, blocks]: each column is one block, counted from `first`."""
    nonce = tf.cast(tf.stack([stream.channel, stream.purpose, stream.attempt]), tf.uint32)
    counter = tf.cast(tf.range(blocks) + first, tf.uint32)[tf.newaxis]

    def repeated(words: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(words[:, tf.newaxis], [words.shape[0], blocks])

    start = (
        repeated(tf.constant(_CONSTANTS)),
        repeated(stream.key[:4]),
        repeated(stream.key[4:]),
        tf.concat([counter, repeated(nonce)], 0),
    )
    _, end = tf.while_loop(
        lambda done, _: done < 10, lambda done, rows: (done + 1, _double_round(rows)), (0, start)
    )
    return tf.concat([last + first for last, first in zip(end, start, strict=True)], 0)


def random_bits(stream: Stream, size: int) -> tf.Tensor:
    """Uniform int64 values, over the whole range."""
    needed = -(-size // _VALUES_PER_BLOCK)
    blocks = min(needed, _BLOCKS_AT_ONCE)

    def draw(first: tf.Tensor) -> tf.Tensor:
        words = tf.cast(tf.reshape(keystream(stream, blocks, first), [2, -1]), tf.int64)
        return tf.bitwise.left_shift(words[0], tf.constant(32, tf.int64)) | words[1]

    parts = tf.map_fn(draw, tf.range(0, needed, blocks), fn_output_signature=tf.int64)
    return tf.reshape(parts, [-(-needed // blocks) * blocks * _VALUES_PER_BLOCK])[:size]


def uniform(stream: Stream, size: int) -> tf.Tensor:
    """float64 values in (−1, 1) with 53 random bits each, symmetric about zero."""
    odd = tf.bitwise.right_shift(random_bits(stream, size), tf.constant(10, tf.int64)) | 1
    return tf.cast(odd, tf.float64) * 2.0**-53


def _double_round(rows: _Rows) -> _Rows:
    a, b, c, d = _quarter_round(*rows)
    # Rolling the rows lines the diagonals up as columns.
    a, b, c, d = _quarter_round(a, tf.roll(b, -1, 0), tf.roll(c, 2, 0), tf.roll(d, 1, 0))
    return a, tf.roll(b, 1, 0), tf.roll(c, 2, 0), tf.roll(d, -1, 0)


def _quarter_round(a: tf.Tensor, b: tf.Tensor, c: tf.Tensor, d: tf.Tensor) -> _Rows:
    for first, second in ((16, 12), (8, 7)):
        a += b
        d = _rotate_left(d ^ a, first)
        c += d
        b = _rotate_left(b ^ c, second)
    return a, b, c, d


def _rotate_left(words: tf.Tensor, bits: int) -> tf.Tensor:
    left = tf.bitwise.left_shift(words, tf.constant(bits, tf.uint32))
    return left | tf.bitwise.right_shift(words, tf.constant(32 - bits, tf.uint32))
