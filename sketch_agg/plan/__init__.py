"""Settings and a dimension give the sketch's shape, the grid, the noise, the bytes and ε."""

from sketch_agg.plan.build import make_plan
from sketch_agg.plan.plan import Plan

__all__ = ["Plan", "make_plan"]
