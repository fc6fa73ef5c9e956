"""Finds a task by name, and layers its defaults under the user's settings. No TensorFlow."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from sketch_agg.config import Config
from sketch_agg.config.settings import suggest
from sketch_agg.errors import ConfigError, DataError
from sketch_agg.training.task import Task, TaskLoader

ENTRY_POINT_GROUP = "sketch_agg.tasks"
DEFAULT_NOISE_MULTIPLIER = 1.0


@functools.cache
def find_task(name: str) -> TaskLoader:
    """`name` is an entry point, or module:function with the working folder on the path."""
    if ":" not in name:
        installed = metadata.entry_points(group=ENTRY_POINT_GROUP)
        if name.lower() not in installed.names:
            raise ConfigError(
                f"Unknown task {name!r}. {suggest(name, installed.names)} "
                "For your own, write module:function."
            )
        return installed[name.lower()].load()
    module_name, _, function_name = name.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or module_name.startswith("."):
        raise ConfigError(f"Write task={name!r} as module:function, from the module's folder.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Task {name!r} cannot be imported: {error}. Install it, or run from its folder."
        ) from None
    if not callable(loader := getattr(module, function_name, None)):
        raise ConfigError(
            f"{module_name} has no function {function_name!r}. Check the task's name."
        )
    return loader


def resolve_config(*layers: Mapping[str, Any]) -> Config:
    """Settings from the task's defaults and then each layer, later ones first in rank.

    A layer that sets epsilon but not noise_multiplier asks for calibration, so it cancels the
    noise_multiplier of those below it.
    """
    parsed = [Config.parse(layer) for layer in layers]
    task = next((layer["task"] for layer in reversed(parsed) if "task" in layer), Config.task)
    defaults = dict(getattr(find_task(task), "defaults", {}))
    if any(layer.get("data") for layer in parsed):  # These describe the task's usual data.
        defaults.pop("population", None)
        defaults.pop("num_parameters", None)
    values: dict[str, Any] = {}
    for layer in (defaults, *parsed):
        if layer.get("epsilon") is not None:
            values.pop("noise_multiplier", None)
        values |= layer
    if values.get("noise_multiplier") is None and values.get("epsilon") is None:
        values["noise_multiplier"] = DEFAULT_NOISE_MULTIPLIER
    return Config(**values)


def load_task(config: Config) -> Task:
    task = find_task(config.task)(config)
    if not isinstance(task, Task):
        raise DataError(
            f"Task {config.task!r} returned {type(task).__name__}. Return a sketch_agg.Task."
        )
    return task
