"""Frozen, validated settings: the one source of flags and config keys."""

from sketch_agg.config.aggregation import AggregationConfig
from sketch_agg.config.files import read_yaml
from sketch_agg.config.run import Config, RuntimeConfig

__all__ = ["AggregationConfig", "Config", "RuntimeConfig", "read_yaml"]
