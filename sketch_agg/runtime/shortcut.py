"""Lets a TensorFlow block name a NumPy function that does its work faster on a CPU.

The block stays whole, so it still runs on an accelerator or on TFF's own runtime.
"""

import functools
import json
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_NODE = "sketch_agg_cpu_shortcut"


def declare(function: Callable[..., list[np.ndarray]], **settings: Any) -> None:
    """Call it in a block. `function(leaves, **settings)` must be importable, and settings JSON."""
    name = f"{function.__module__}:{function.__qualname__}"
    tf.constant(json.dumps([name, settings]), name=_NODE)


def find(graph_def: Any) -> Callable[..., list[np.ndarray]] | None:
    """The function that a block declared, unless this process uses an accelerator."""
    node = next((node for node in graph_def.node if node.name == _NODE), None)
    if node is None or any(d.device_type != "CPU" for d in tf.config.list_logical_devices()):
        return None
    name, settings = json.loads(node.attr["value"].tensor.string_val[0])
    return functools.partial(pkgutil.resolve_name(name), **settings)
