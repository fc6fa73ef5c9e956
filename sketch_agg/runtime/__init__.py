"""An in-process TFF execution context that streams the cohort."""

from sketch_agg.install import require_tff

require_tff()
