"""The TFF aggregation factories."""

from sketch_agg.install import require_tff

require_tff()
