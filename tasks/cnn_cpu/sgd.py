"""A client's steps."""

import functools
from collections.abc import Iterable

import numba
import numpy as np

from sketch_agg.training.task import Examples
from sketch_agg_tasks.cnn_cpu import dense, first, second
from sketch_agg_tasks.cnn_cpu.arrays import (
    BLOCK,
    BLOCKS,
    FEATURES,
    GROUP,
    UNITS,
    Memory,
    Weights,
    aligned,
)

_compile = numba.njit(nogil=True)
_to_blocks, _subtract = _compile(dense.to_blocks), _compile(dense.subtract)


def train(
    start: list[np.ndarray], batches: Iterable[Examples], rate: float, random: np.random.Generator
) -> list[np.ndarray]:
    """A task's `cpu_sgd`: the change in the weights after a step on each batch."""
    before = Weights(*start)
    weights = Weights(
        *(aligned(BLOCKS, UNITS, BLOCK) if w is before.dense_kernel else w.copy() for w in before)
    )
    _to_blocks(weights.dense_kernel, before.dense_kernel)
    memory_for = functools.cache(Memory.of)
    for images, labels in batches:
        rows = len(labels) + -len(labels) % GROUP
        padded = np.zeros((rows, 28, 28), np.float32)
        padded[: len(labels)] = images[..., 0]
        draws, kept = draw_dropout(random, rows)
        kept[:, len(labels) :] = 0  # So the padding has no gradient.
        _step(weights, memory_for(rows), padded, labels, draws, kept, rate)
    change = aligned(FEATURES, UNITS)
    _subtract(change, weights.dense_kernel, before.dense_kernel)
    return [
        change if w is weights.dense_kernel else w - b for w, b in zip(weights, before, strict=True)
    ]


def draw_dropout(random: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A byte for each [example, feature], and a bit for each [unit, example]."""
    draws = random.bit_generator.random_raw((rows, FEATURES // 8)).view(np.uint8)
    return draws, random.bit_generator.random_raw((UNITS // 8, rows)).view(np.uint8).reshape(
        UNITS, rows
    ) & 1


@_compile
def _step(
    weights: Weights,
    memory: Memory,
    images: np.ndarray,
    labels: np.ndarray,
    draws: np.ndarray,
    kept: np.ndarray,
    rate: float,
) -> None:
    first.forward(weights, memory, images)
    second.forward(weights, memory, draws)
    dense.forward(weights, memory, kept)
    dense.output(weights, memory, labels, rate)
    dense.backward(weights, memory)
    second.backward(weights, memory)
    first.backward(weights, memory, images)
