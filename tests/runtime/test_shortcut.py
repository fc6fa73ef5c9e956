import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from training import tiny_tasks

from sketch_agg.config import Config
from sketch_agg.runtime import shortcut
from sketch_agg.runtime.context import ExecutionContext
from sketch_agg.training.client import ClientData, Weights, build_local_training
from sketch_agg.training.model import Model


def add(leaves, amount):
    return [leaves[0] + np.int32(amount)]


@pytest.mark.parametrize(("device", "expected"), [("CPU", 11), ("GPU", 2), ("TPU", 2)])
def test_only_a_process_without_accelerators_takes_the_shortcut(device, expected):
    @tff.tensorflow.computation(np.int32)
    def block(value):
        shortcut.declare(add, amount=10)
        return value + 1

    context = ExecutionContext()
    devices = [tf.config.LogicalDevice("", kind) for kind in ("CPU", device)]
    with mock.patch.object(tf.config, "list_logical_devices", return_value=devices):
        assert context.invoke(block, 1) == expected


def note_batches(weights, batches, rate, random):
    seen.extend(targets.tolist() for _, targets in batches)
    return [np.full_like(weight, rate) for weight in weights]


seen = []


def test_cpu_sgd_gets_every_example_once_in_each_epoch():
    task = dataclasses.replace(tiny_tasks.task(), cpu_sgd=f"{__name__}:note_batches")
    model = Model(task, seed=0)
    config = Config(client_epochs=2, client_batch_size=4, client_learning_rate=0.5)
    weights = tf.nest.map_structure(lambda v: v.numpy(), Weights.of(model.keras))
    data = ClientData(np.zeros((10, 4), "f"), np.arange(10, dtype="i"), np.array([-1, 2]))
    training = build_local_training(model, config)
    change = ExecutionContext().invoke(training, (weights, data))
    assert [np.unique(part).tolist() for part in change] == [[0.5], [0.5]]
    assert list(map(len, seen)) == [4, 4, 2] * 2
    first, second = np.concatenate(seen).reshape(2, 10).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))
    empty = ClientData(*model.no_examples, data.seed)
    assert not any(part.any() for part in ExecutionContext().invoke(training, (weights, empty)))
