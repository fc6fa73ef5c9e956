"""Times one round of Flower's SecAgg+ and prints the CPU seconds as JSON.

scripts/bench_secagg.py runs this with the Python of an environment that has `flwr`. Flower's own
workflow and client mod do the work. Messages pass in memory, so serialization costs it nothing.
"""

import argparse
import copy
import json
import logging
import os
import time

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import flwr
import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.supercore.task_identity import TaskIdentity


def new_context(node: int) -> Context:
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


class LocalGrid:
    """Runs each client in turn. The first `dropouts` never send their masked input."""

    def __init__(self, clients: int, dropouts: int, update: np.ndarray) -> None:
        self.contexts = {node: new_context(node) for node in range(1, clients + 1)}
        self.dropouts = dropouts
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([update]), 1000, {})
        self.result = compat.fitres_to_recorddict(result, keep_input=True)
        self.client_seconds = 0.0
        self.own_seconds = 0.0

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        start = time.process_time()
        replies = [self.deliver(message) for message in messages if not self.is_lost(message)]
        self.own_seconds += time.process_time() - start
        return replies

    def is_lost(self, message: Message) -> bool:
        stage = message.content.config_records[RECORD_KEY_CONFIGS][Key.STAGE]
        node = message.metadata.dst_node_id
        return stage == Stage.COLLECT_MASKED_VECTORS and node <= self.dropouts

    def deliver(self, message: Message) -> Message:
        # The mod changes what it is given, and the workflow shares content between messages.
        message, result = copy.deepcopy((message, self.result))
        context = self.contexts[message.metadata.dst_node_id]
        start = time.process_time()
        reply = secaggplus_mod(message, context, lambda asked, _: Message(result, reply_to=asked))
        self.client_seconds += time.process_time() - start
        return reply


class FirstResult(FedAvg):
    """The workflow hands every result the same mean, so averaging again would only add time."""

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple:
        return results[0][1].parameters, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("clients", "dropouts", "length", "shares", "threshold"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    logging.getLogger("flwr").setLevel(logging.WARNING)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    update = np.random.default_rng(0).uniform(-1, 1, args.length).astype(np.float32)
    grid = LocalGrid(args.clients, args.dropouts, update)
    context = LegacyContext(new_context(0), strategy=FirstResult())
    for node in grid.contexts:
        context.client_manager.register(GridClientProxy(node, grid, 1))
    state = context.state
    state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    state[constant.MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(
        ndarrays_to_parameters([np.zeros(1)]), keep_input=True
    )

    start = time.process_time()
    SecAggPlusWorkflow(args.shares, args.threshold)(grid, context)
    server_seconds = time.process_time() - start - grid.own_seconds

    mean = compat.arrayrecord_to_parameters(state[constant.MAIN_PARAMS_RECORD], keep_input=True)
    np.testing.assert_allclose(parameters_to_ndarrays(mean)[0], update, atol=1e-3)
    seconds = {"client": grid.client_seconds / args.clients, "server": server_seconds}
    print(json.dumps({"version": flwr.__version__, **seconds}))


if __name__ == "__main__":
    main()
