"""XLA compilation of the codec's functions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Fuses a function of tensors. The codec writes its loops as tf.while_loop, so no AutoGraph."""
    return tf.function(function, jit_compile=True, autograph=False)
