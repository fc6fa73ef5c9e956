"""The runtime's backend whose clients are other processes."""

from collections.abc import Callable, Sequence

from sketch_agg.runtime.network import tensors
from sketch_agg.runtime.network.coordinator import Outcome
from sketch_agg.runtime.secure import partial_of, upload_of
from sketch_agg.runtime.visit import Partial, Visit


class Remote:
    """Sends a visit's broadcast and takes back its modular sums. No client's argument is read."""

    def __init__(self, secure_sum: Callable[[bytes, int], Outcome]) -> None:
        self._secure_sum = secure_sum

    def run(self, visit: Visit, clients: Sequence[int]) -> Partial:
        outcome = self._secure_sum(tensors.to_bytes(visit.broadcast), upload_of(visit).rung)
        return partial_of(visit.stage, outcome.sums, len(outcome.survivors))
