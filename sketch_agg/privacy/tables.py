"""The distributions of the discrete mechanisms, as tables for inverse-CDF sampling."""

import functools
import math

import numpy as np

MAGNITUDE_BITS = 63


@functools.lru_cache(maxsize=16)
def magnitude_thresholds(mechanism: str, stddev: float) -> np.ndarray:
    """Ascending int64 thresholds: |noise| is the number of them that exceed a 63-bit draw.

    Each is 2**63 · P(|noise| ≥ j). They are summed from the far tail inwards, so that small
    probabilities keep their relative precision.
    """
    reach = math.ceil(12 * stddev) + 40
    if mechanism == "skellam":
        weights = _bessel_ratios(stddev**2, reach)
    else:
        weights = np.exp(-0.5 * (np.arange(1, reach + 1) / stddev) ** 2)
    tails = 2 * np.cumsum(weights[::-1].astype(np.longdouble))
    thresholds = np.rint(tails / (1 + tails[-1]) * 2**MAGNITUDE_BITS).astype(np.int64)
    return thresholds[min(np.searchsorted(thresholds, 1), reach - 1) :]


def _bessel_ratios(variance: float, reach: int) -> np.ndarray:
    """I_j(v)/I_0(v) for j = 1 … reach, by the backward recurrence, which is stable for any v."""
    ratios = np.empty(reach)
    ratio = 0.0
    for order in range(reach, 0, -1):
        ratio = ratios[order - 1] = 1 / (2 * order / variance + ratio)
    return np.cumprod(ratios)
