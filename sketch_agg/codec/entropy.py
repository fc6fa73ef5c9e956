"""A key from the operating system, read inside a graph so that any TFF runtime can run it."""

import tensorflow as tf

KEY_WORDS = 8
# The name of the op that gives the key, by which our runtime knows such a graph.
KEY_OP = "sketch_agg_private_key"

_UUID_SOURCE = "/proc/sys/kernel/random/uuid"
# Every digit of a version 4 UUID but the two that hold its version and variant.
_RANDOM_DIGITS = [i for i in range(36) if i not in (8, 13, 14, 18, 19, 23)]


def fresh_key() -> tf.Tensor:
    """256 new bits on every run, as eight uint32 words."""
    lines = tf.data.TextLineDataset([_UUID_SOURCE] * 3).batch(3).get_single_element()
    characters = tf.gather(tf.io.decode_raw(lines, tf.uint8), _RANDOM_DIGITS, axis=1)
    codes = tf.cast(tf.reshape(characters, [-1])[: 8 * KEY_WORDS], tf.int64)
    digits = tf.where(codes >= ord("a"), codes - ord("a") + 10, codes - ord("0"))
    place_values = tf.constant([16**place for place in range(8)], tf.int64)
    words = tf.reduce_sum(tf.reshape(digits, [KEY_WORDS, 8]) * place_values, axis=1)
    return tf.identity(tf.cast(words, tf.uint32), name=KEY_OP)
