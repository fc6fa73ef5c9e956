"""Times sketch-agg beside stock TensorFlow Federated, on the same cores and in the same run.

Usage: python scripts/benchmark.py [CASE...] [--femnist=FOLDER] [--stackoverflow=FILE]

Each measurement has a process of its own, and times the rounds after an untimed first one.
TFF's worker listens on every interface, so it runs through scripts/loopback.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
DIMENSION, CLIENTS = 1_018_174, 100


def median_seconds(run_round: Callable[[], Any], rounds: int) -> float:
    def timed() -> float:
        start = time.perf_counter()
        run_round()
        return time.perf_counter() - start

    run_round()
    return statistics.median(timed() for _ in range(rounds))


def time_aggregation(factory: Any, rounds: int) -> float:
    import numpy as np
    import tensorflow_federated as tff

    process = factory.create(tff.TensorType(np.float32, [DIMENSION]))
    updates = np.random.default_rng(0).standard_normal((CLIENTS, DIMENSION), np.float32)
    updates /= 2 * DIMENSION**0.5
    state = process.initialize()
    return median_seconds(lambda: process.next(state, list(updates)), rounds)


def our_aggregation(rounds: int, **settings: Any) -> float:
    """As a library user runs it, with none of the commands' process-wide tuning."""
    import sketch_agg

    sketch_agg.set_execution_context()
    factory = sketch_agg.SketchedDPFactory(
        noise_multiplier=0.5, clients_per_round=CLIENTS, adaptive_clip=True, **settings
    )
    return time_aggregation(factory, rounds)


def stock_aggregation(rounds: int) -> float:
    import tensorflow_federated as tff
    from google._upb import _message

    _message.SetAllowOversizeProtos(True)  # Its factories nest deeper than protobuf allows.
    tff.backends.test.set_sync_test_cpp_execution_context()
    return time_aggregation(tff.learning.ddp_secure_aggregator(0.5, CLIENTS, zeroing=False), rounds)


def our_round(rounds: int, **settings: Any) -> float:
    """All that `train` does in a round without evaluation: ledger, data, logs and checkpoint."""
    from sketch_agg.runtime.process import configure_process

    configure_process()
    from sketch_agg.training.folder import RunFolder
    from sketch_agg.training.resolve import load_task, resolve_config
    from sketch_agg.training.trainer import Trainer

    config = resolve_config(settings | {"rounds_per_eval": 1000})
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(config, load_task(config), RunFolder(Path(folder)))
        if rounds == 0:
            trainer.step()
            return 0
        return median_seconds(trainer.step, rounds)


def stock_round(rounds: int, **settings: Any) -> float:
    """FedAvg with no privacy, on the same model and cohorts. Datasets are made beforehand."""
    import itertools

    import tensorflow as tf
    import tensorflow_federated as tff

    from sketch_agg.privacy.sampling import ShuffleSampler
    from sketch_agg.training.resolve import load_task, resolve_config

    config = resolve_config(settings)
    task = load_task(config)
    users = list(task.clients)
    sampler = ShuffleSampler(len(users), config.clients_per_round, config.seed)
    cohorts = [
        [
            tf.data.Dataset.from_tensor_slices(task.clients[users[i]]).batch(
                config.client_batch_size
            )
            for i in cohort
        ]
        for cohort in itertools.islice(sampler.cohorts(), rounds + 1)
    ]
    loss = task.loss
    if not isinstance(loss, tf.keras.losses.Loss):
        loss = type("Loss", (tf.keras.losses.Loss,), {"call": staticmethod(loss)})()
    spec, sgd = cohorts[0][0].element_spec, tff.learning.optimizers.build_sgdm
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(task.model_fn(), loss, spec),
        sgd(config.client_learning_rate),
        sgd(config.server_learning_rate, config.server_momentum),
    )
    state, remaining = process.initialize(), iter(cohorts)
    return median_seconds(lambda: process.next(state, next(remaining)), rounds)


def measure(function: Callable[..., float], **arguments: Any) -> dict[str, float]:
    """Runs a function of this file in a new process. Gives its `seconds` and peak `gigabytes`."""
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result")
        job = json.dumps([function.__name__, arguments, str(result)])
        with log.open("w") as output:  # Not a pipe, which TFF's worker would hold open.
            command = [HERE / "loopback", sys.executable, __file__, "--job", job]
            if subprocess.run(command, stdout=output, stderr=output).returncode:
                sys.exit(log.read_text()[-3000:])
        return json.loads(result.read_text())


def run_job(name: str, arguments: dict[str, Any], result: str) -> None:
    import psutil

    try:
        seconds = globals()[name](**arguments)
    finally:
        for worker in psutil.Process().children():
            worker.kill()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    Path(result).write_text(json.dumps({"seconds": seconds, "gigabytes": peak}))


def show(label: str, ours: dict[str, float], stock: dict[str, float]) -> None:
    ratio = stock["seconds"] / ours["seconds"]
    print(
        f"{label}: {ours['seconds']:.2f} s, stock {stock['seconds']:.2f} s, {ratio:.1f}x",
        flush=True,
    )


def aggregation(options: argparse.Namespace) -> None:
    stock = measure(stock_aggregation, rounds=options.rounds)
    cases = [("gaussian", 10), ("gaussian", 1), ("skellam", 10), ("discrete_gaussian", 10)]
    for mechanism, rate in [*cases, ("central", 10)]:
        ours = measure(
            our_aggregation, rounds=options.rounds, mechanism=mechanism, compression_rate=rate
        )
        show(f"Aggregation, {mechanism}, r = {rate}", ours, stock)


def task_settings(task: str, options: argparse.Namespace) -> dict[str, Any]:
    flag, settings = "femnist", {"compression_rate": 100, "num_bits": 8}
    if task == "stackoverflow":
        # Enough public users for the full vocabulary, so that the model has the paper's size.
        flag, settings = task, {"compression_rate": 10, "public_fraction": 0.15}
    if getattr(options, flag) is None:
        sys.exit(f"This case needs data. Set --{flag}.")
    return {"task": task, "data": getattr(options, flag), "clients_per_round": CLIENTS, **settings}


def training(task: str, options: argparse.Namespace) -> None:
    settings = task_settings(task, options) | {"rounds": options.rounds}
    show(f"A round of {task}", measure(our_round, **settings), measure(stock_round, **settings))


def memory(task: str, options: argparse.Namespace) -> None:
    settings = task_settings(task, options) | {"rounds": 0, "num_bits": None}
    small, large = (
        measure(our_round, **settings | {"clients_per_round": n})["gigabytes"] for n in (100, 1000)
    )
    print(f"Peak memory of {task}: {small:.2f} GB at n = 100, {large:.2f} GB at n = 1,000")


CASES: dict[str, Callable[[argparse.Namespace], None]] = {
    "aggregation": aggregation,
    "emnist": lambda options: training("emnist", options),
    "stackoverflow": lambda options: training("stackoverflow", options),
    "emnist_memory": lambda options: memory("emnist", options),
    "stackoverflow_memory": lambda options: memory("stackoverflow", options),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--femnist", help="--data for the emnist task")
    parser.add_argument("--stackoverflow", help="--data for the stackoverflow task")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds in a measurement")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return run_job(*json.loads(options.job))
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}")
    for name in options.cases or CASES:
        CASES[name](options)
    return None


if __name__ == "__main__":
    main()
