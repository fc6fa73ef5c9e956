"""The flags of commands that run single rounds."""

import dataclasses
from typing import Any

from sketch_agg.config import AggregationConfig
from sketch_agg.config.aggregation import MAX_PARAMETERS
from sketch_agg.config.settings import Settings, integer, setting
from sketch_agg.errors import ConfigError

_SCHEDULE = ("population", "total_rounds", "sampling")


def round_flags(**defaults: Any) -> type[Settings]:
    """The aggregation settings that one round has, and its dimension, with other defaults."""
    fields = {field.name: field for field in dataclasses.fields(AggregationConfig)}
    fields["num_parameters"] = setting(None, integer(1, MAX_PARAMETERS), "d: values in a vector.")
    kept = [
        (name, Any, setting(defaults.get(name, field.default), **field.metadata))
        for name, field in fields.items()
        if name not in _SCHEDULE
    ]
    return dataclasses.make_dataclass("Round", kept, bases=(Settings,), frozen=True, kw_only=True)


def plan_round(values: dict[str, Any]) -> Any:
    """The plan of one release. With neither z nor ε set, z is 1."""
    from sketch_agg.plan import make_plan

    settings = values | {"total_rounds": 1}
    if (dimension := settings.pop("num_parameters")) is None:
        raise ConfigError("Set num_parameters.")
    if settings["noise_multiplier"] is None and settings["epsilon"] is None:
        settings["noise_multiplier"] = 1.0
    plan = make_plan(AggregationConfig.from_dict(settings), dimension)
    if plan.config.epsilon is not None and plan.planned_epsilon() > plan.config.epsilon:
        raise ConfigError("That noise_multiplier spends over epsilon. Leave one of them unset.")
    return plan
