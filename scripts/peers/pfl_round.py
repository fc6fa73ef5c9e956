"""Times pfl's FedAvg with central DP. Start one process for each core, with torchrun."""

import itertools
import os
import time
from typing import Any

import torch
import torch_emnist as emnist
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism


class Network(emnist.Network):
    def metrics(self, *_: torch.Tensor) -> dict[str, Weighted]:
        """pfl asks for these in its first round, which is not timed."""
        return {"batches": Weighted(1, 1)}


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.round_ends: list[float] = []

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.round_ends.append(time.perf_counter())
        return False, Metrics()


def main() -> None:
    options = emnist.options()
    torch.set_num_threads(1)
    seats = list(itertools.product(range(options.rounds), range(options.clients)))
    clients = {seat: emnist.load_client(options.cohorts, *seat) for seat in seats}
    data = FederatedDataset(
        lambda seat: Dataset(clients[seat]),
        itertools.cycle(seats).__next__,
        {seat: len(labels) for seat, (_, labels) in clients.items()},  # To balance the processes.
    )
    network, clock = Network(options.precision), Clock()
    noise = GaussianMechanism(emnist.CLIP, emnist.NOISE_MULTIPLIER)
    FederatedAveraging().run(
        NNAlgorithmParams(options.rounds, 10**6, options.clients, val_cohort_size=0),
        SimulatedBackend(data, None, [CentrallyAppliedPrivacyMechanism(noise)]),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 0.3, 0.9)),
        NNTrainHyperParams(
            local_batch_size=emnist.BATCH_SIZE,
            local_num_epochs=1,
            local_learning_rate=emnist.CLIENT_RATE,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [clock],
    )
    if os.environ["RANK"] == "0":
        emnist.write_result(options.result, clock.round_ends)


if __name__ == "__main__":
    main()
