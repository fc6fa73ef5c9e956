"""Sketched, distributed-DP secure aggregation for TensorFlow Federated."""

import importlib
from typing import Any

from sketch_agg import errors as errors

# Imported on first use, so that `plan` and `--help` never load TensorFlow.
_EXPORTS = {
    "Config": "config",
    "RayBackend": "runtime.ray_backend",
    "SketchAggError": "errors",
    "SketchFactory": "aggregators.sketch",
    "SketchedDPFactory": "aggregators.sketched_dp",
    "Task": "training.task",
    "no_client_metrics": "aggregators.metrics",
    "set_execution_context": "runtime.context",
    "task_defaults": "training.task",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
