"""Chooses where a simulation's clients run and how their sum is formed."""

from scipy import stats

from sketch_agg.config import Config
from sketch_agg.errors import ConfigError
from sketch_agg.plan import Plan
from sketch_agg.runtime.devices import find_devices
from sketch_agg.runtime.ray_backend import RayBackend
from sketch_agg.runtime.secure import Dropouts, Masked
from sketch_agg.runtime.threads import Threads
from sketch_agg.runtime.visit import Backend
from sketch_agg.training.source import Source
from sketch_agg.training.task import Task


class Placement:
    """Make it before the model: devices must be set up first, and workers start meanwhile.

    Attributes:
      threads: This process's. They evaluate, and run the clients unless a cluster does.
      source: How a cluster's workers find the task's data.
    """

    def __init__(self, config: Config, task: Task) -> None:
        self._config = config
        self.source = Source(config, task.clients)
        self._cluster: RayBackend | None = None
        if config.ray_address is None:
            self.threads = Threads(config.threads, find_devices(config.device, config.tpu))
            return
        if config.secagg == "masked":
            raise ConfigError(
                "secagg=masked runs every party in one process, so it cannot use ray_address. "
                "Set secagg=ideal, which gives the same sum, or leave ray_address unset."
            )
        if config.tpu is not None:
            raise ConfigError("tpu and ray_address both choose where clients run. Keep one.")
        # This machine's GPUs are left to its worker.
        self.threads = Threads(config.threads, find_devices("cpu"))
        self._cluster = RayBackend(
            config.ray_address, config.threads, config.device, self.source.trial()
        )

    @property
    def description(self) -> str:
        return (self._cluster or self.threads).description

    def backend(self, plan: Plan, releases: int) -> Backend:
        """`releases` is the ledger's length, so that a resumed run draws new dropouts."""
        config = self._config
        dropouts = stats.binom(plan.schedule.seats, config.dropout_rate)
        if dropouts.cdf(config.max_dropouts) < 0.1:
            raise ConfigError(
                f"With dropout_rate={config.dropout_rate:g}, nearly every round would be abandoned."
                f" Raise max_dropouts to about {dropouts.ppf(0.99):.0f}, or lower dropout_rate."
            )
        backend: Backend = self.threads
        if self._cluster:
            self._cluster.wait()  # Before a round is charged to the ledger.
            backend = self._cluster
        elif config.secagg == "masked":
            backend = Masked(self.threads, config.max_dropouts, config.max_colluders)
        if config.dropout_rate == 0:
            return backend
        # With public dropouts, who is left in a secret cohort would depend on who else is in it.
        seed = (config.seed, releases) if plan.schedule.secret_rate is None else None
        return Dropouts(backend, config.dropout_rate, config.max_dropouts, seed)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
