"""A training run whose clients are other processes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from sketch_agg.config import Config
from sketch_agg.config.network import ServeConfig
from sketch_agg.errors import ConfigError, RoundAbandoned
from sketch_agg.runtime.network.backend import Remote
from sketch_agg.runtime.network.coordinator import Coordinator, Outcome
from sketch_agg.runtime.network.endpoint import Endpoint
from sketch_agg.runtime.network.hub import Hub
from sketch_agg.runtime.network.listener import Listener
from sketch_agg.secagg.parameters import choose_parameters, traffic
from sketch_agg.training.folder import RunFolder
from sketch_agg.training.remote_log import NetworkLog
from sketch_agg.training.remote_terms import model_terms, setting_terms
from sketch_agg.training.task import Task
from sketch_agg.training.trainer import Trainer

MAX_MESSAGE_BYTES = 2**30


class RemoteTrainer(Trainer):
    """Within `listening`, call `wait` before each `step`, which charges the ledger at once."""

    def __init__(
        self,
        config: Config,
        task: Task,
        folder: RunFolder,
        roster: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        # The server knows its users by id alone.
        task = dataclasses.replace(task, clients=dict.fromkeys(roster, ((), ())))  # type: ignore[arg-type]
        super().__init__(config, task, folder, Remote(self._secure_sum))
        self.log = NetworkLog(folder)
        self._say = say
        # The schedule is public, so it can be read ahead of the ledger, which deals it too.
        self._dealt = self._ledger.releases
        self._cohorts = itertools.islice(self.plan.schedule.sampler.cohorts(), self._dealt, None)
        self._members = next(self._cohorts)

    @contextlib.contextmanager
    def listening(self, endpoint: Endpoint, timeouts: ServeConfig) -> Iterator[Listener]:
        config, plan = self.config, self.plan
        parameters = choose_parameters(
            plan.schedule.seats, config.max_dropouts, config.max_colluders
        )
        rungs = [rung.fields for rung in plan.rungs]
        limit = max(traffic(parameters, fields).max_message_bytes for fields in rungs)
        if limit > MAX_MESSAGE_BYTES:
            raise ConfigError(
                f"An upload of {limit:,} bytes is over {MAX_MESSAGE_BYTES:,}. "
                "Raise compression_rate."
            )
        hub = Hub(self._users, self.log.run, setting_terms(config) | model_terms(self._fedavg))
        with Listener(endpoint, hub, limit) as listener:
            self._coordinator = Coordinator(listener, parameters, rungs, timeouts, self._say)
            yield listener

    def wait(self, stopped: Callable[[], bool]) -> bool:
        """Waits for the next round's clients. False if `stopped` comes first."""
        if self.rounds >= self.config.total_rounds:
            return True
        if self._dealt < self._ledger.releases:
            self._dealt, self._members = self._dealt + 1, next(self._cohorts)
        return self._coordinator.wait_for(self._cohort, stopped)

    @property
    def _cohort(self) -> list[str]:
        return [self._users[member] for member in self._members]

    def _secure_sum(self, model: bytes, rung: int) -> Outcome:
        if self._ledger.releases != self._dealt + 1:
            raise RuntimeError("This cohort is not the one that was charged. Call wait first.")
        number = self.rounds + 1
        try:
            outcome = self._coordinator.sum(self._cohort, model, rung)
        except RoundAbandoned as error:
            self._say(f"Round {number}: {error}")
            raise
        self.log.append(number, outcome)
        return outcome
