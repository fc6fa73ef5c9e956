"""The error that wrap-around adds to a modular sum. Functions take floats or tensors."""

import math
from collections.abc import Callable
from typing import Any

from sketch_agg.privacy.channel import Channel

# Wrap error as a fraction of the noise's: a scale is safe below the one, a run stops at the other.
SAFE = 0.01
SPOILT = 0.5


def noise_variance(channel: Channel, clients: Any) -> Any:
    """Of one coordinate of the sum, rounding included."""
    share = channel.client_stddev**2 + channel.rounding_variance
    return clients * share + channel.server_stddev**2


def sum_variance(channel: Channel, clients: Any, signal: float = 1.0) -> Any:
    """`signal` is ρ, the squared norm of the clients' mean over the clip norm's."""
    signal_variance = (channel.scale * clients) ** 2 * signal / channel.size
    return signal_variance + noise_variance(channel, clients)


def wrap_error(variance: Any, modulus: int, erfc: Callable[[Any], Any] = math.erfc) -> Any:
    """The mean squared error of wrapping a Gaussian whose deviation is at most the modulus."""
    step = modulus / (2 * variance) ** 0.5
    return float(modulus**2) * sum((2 * j - 1) * erfc((j - 0.5) * step) for j in range(1, 8))


def wrap_ratio(channel: Channel, clients: int, signal: float = 1.0) -> float:
    """Wrap error over the noise's."""
    variance = sum_variance(channel, clients, signal)
    # Once the residues are uniform, all further variance is error.
    beyond = max(0.0, variance - channel.modulus**2)
    error = wrap_error(min(variance, channel.modulus**2), channel.modulus) + beyond
    return error / noise_variance(channel, clients)
