"""Chooses where a simulation's clients run and how their sum is formed."""

from scipy import stats

from sketch_agg.config import Config
from sketch_agg.errors import ConfigError
from sketch_agg.plan import Plan
from sketch_agg.runtime.secure import Dropouts, Masked
from sketch_agg.runtime.threads import Threads
from sketch_agg.runtime.visit import Backend


def simulation_backend(config: Config, plan: Plan, threads: Threads, releases: int) -> Backend:
    """`releases` is the ledger's length, so that a resumed run draws new dropouts."""
    backend: Backend = threads
    if config.secagg == "masked":
        backend = Masked(threads, config.max_dropouts, config.max_colluders)
    if config.dropout_rate == 0:
        return backend
    dropouts = stats.binom(plan.schedule.seats, config.dropout_rate)
    if dropouts.cdf(config.max_dropouts) < 0.1:
        raise ConfigError(
            f"With dropout_rate={config.dropout_rate:g}, nearly every round would be abandoned. "
            f"Raise max_dropouts to about {dropouts.ppf(0.99):.0f}, or lower dropout_rate."
        )
    return Dropouts(backend, config.dropout_rate, config.max_dropouts, (config.seed, releases))
