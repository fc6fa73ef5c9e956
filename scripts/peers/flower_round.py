"""Times Flower's simulated FedAvg with central DP, with one Ray actor for each core."""

import os
import time

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import torch
import torch_emnist as emnist
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from flwr.simulation import run_simulation


def main() -> None:
    options, server, client = emnist.options(), ServerApp(), ClientApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        torch.set_num_threads(1)
        network = emnist.Network(options.precision)
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        round_number = message.content["config"]["server-round"] - 1
        data = emnist.load_client(
            options.cohorts, round_number, context.node_config["partition-id"]
        )
        optimizer = torch.optim.SGD(network.parameters(), emnist.CLIENT_RATE)
        for batch in zip(*(part.split(emnist.BATCH_SIZE) for part in data), strict=True):
            optimizer.zero_grad()
            network.loss(*batch).backward()
            optimizer.step()
        weights, weight = ArrayRecord(network.state_dict()), MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": weights, "metrics": weight}), reply_to=message)

    @server.main()
    def serve(grid: Grid, _: Context) -> None:
        clients, round_ends = options.clients, []
        plain = FedAvg(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
        result = DifferentialPrivacyServerSideFixedClipping(
            plain, emnist.NOISE_MULTIPLIER, emnist.CLIP, clients
        ).start(
            grid,
            ArrayRecord(emnist.Network(options.precision).state_dict()),
            options.rounds,
            evaluate_fn=lambda *_: round_ends.append(time.perf_counter()),
        )
        if not result.arrays:
            raise RuntimeError("No client finished.")
        emnist.write_result(options.result, round_ends[1:])  # The first call precedes round 1.

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, client, options.clients, backend_config=resources)


if __name__ == "__main__":
    main()
