"""Times sketch-agg beside its peers, on the same cores and in the same run.

Each measurement has a process of its own, and is the median of the rounds after an untimed first.
TFF's worker, torchrun and Ray listen on every interface, so all run through scripts/loopback.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
DIMENSION, CLIENTS = 1_018_174, 100
Figures = dict[str, float]


def run_quietly(*command: Any) -> float:
    """Gives the seconds that it took."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:  # Not a pipe, which TFF's worker would hold open.
        if subprocess.run([HERE / "loopback", *command], stdout=log, stderr=log).returncode:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return time.perf_counter() - start


def figures_of(*command: Any) -> Figures:
    """Runs a command whose last argument, added here, is the file for its result."""
    with tempfile.NamedTemporaryFile() as result:
        run_quietly(*command, result.name)
        return json.load(result)


def measure(job: str, **arguments: Any) -> Figures:
    return figures_of(sys.executable, HERE / "bench_jobs.py", job, json.dumps(arguments))


def show(label: str, ours: Figures, **peers: Figures) -> None:
    seconds = ours["seconds"]
    others = (
        f"; {k} {v['seconds']:.3g} s, {v['seconds'] / seconds:.1f}x" for k, v in peers.items()
    )
    print(f"{label}: {seconds:.3g} s{''.join(others)}", flush=True)


def commands(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for arguments in (
            ["--help"],
            ["plan", "--task=emnist"],
            ["train", "--total_rounds=1", f"--output_dir={folder}/one"],
            ["train", f"--output_dir={folder}/all"],
            ["report", f"{folder}/all"],
        ):
            seconds = run_quietly(sys.executable, "-m", "sketch_agg", *arguments)
            show(" ".join(arguments).replace(folder, "runs"), {"seconds": seconds})
        summary = json.loads(Path(folder, "all", "summary.json").read_text())
    line = (
        "digits: {test_accuracy:.1%}, ε = {epsilon:.4g}, {bits_per_parameter:.3g} bits a parameter"
    )
    print(line.format_map(summary))


def compare_aggregation(rounds: int, d: int, n: int, cases: list[tuple[str, float]]) -> None:
    sizes = {"rounds": rounds, "dimension": d, "clients": n}
    stock = measure("stock_aggregation", **sizes)
    for mechanism, rate in cases:
        ours = measure("our_aggregation", **sizes, mechanism=mechanism, compression_rate=rate)
        show(f"Aggregation, d = {d:,}, n = {n:,}, r = {rate}, {mechanism}", ours, TFF=stock)


def aggregation(options: argparse.Namespace) -> None:
    others = [(mechanism, 10) for mechanism in ("skellam", "discrete_gaussian", "central")]
    cases = [("gaussian", rate) for rate in (1, 10, 200)] + others
    compare_aggregation(options.rounds, DIMENSION, CLIENTS, cases)


def sizes(options: argparse.Namespace) -> None:
    for d, n in ((10**3, 10), (10**3, 10**4), (10**5, 10**3), (10**7, 10)):
        compare_aggregation(options.rounds, d, n, [("gaussian", 10)])


def task_settings(task: str, options: argparse.Namespace) -> dict[str, Any]:
    flag, settings = "femnist", {"compression_rate": 100, "num_bits": 8}
    if task == "stackoverflow":
        # Enough public users for the full vocabulary, so that the model has the paper's size.
        flag, settings = task, {"compression_rate": 10, "public_fraction": 0.15}
    if getattr(options, flag) is None:
        sys.exit(f"This case needs data. Set --{flag}.")
    data = {"task": task, "data": getattr(options, flag), "rounds": options.rounds}
    return {**data, "clients_per_round": CLIENTS, **settings}


def show_parts(ours: Figures) -> None:
    line = (
        "  {parameters:,} parameters; privacy and compression {share:.1%}; "
        "loading {loading:.2g} s, checkpoint {checkpoint:.2g} s, evaluation {evaluation:.2g} s"
    )
    print(line.format_map(ours))


def torch_peers(options: argparse.Namespace, cohorts: str, precision: str) -> dict[str, Figures]:
    if options.peer_python is None:
        return {}
    python, cores = options.peer_python, len(os.sched_getaffinity(0))
    flags = [f"--rounds={options.rounds + 1}", f"--clients={CLIENTS}", f"--precision={precision}"]
    torchrun = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    peers = {
        "pfl": [*torchrun, f"--nproc-per-node={cores}", HERE / "peers" / "pfl_round.py"],
        "Flower": [python, HERE / "peers" / "flower_round.py"],
    }
    if precision != "float32":
        del peers["Flower"]  # Its time goes on messages, whatever the precision.
    return {name: figures_of(*command, *flags, cohorts) for name, command in peers.items()}


def emnist(options: argparse.Namespace) -> None:
    settings = task_settings("emnist", options)
    with tempfile.TemporaryDirectory() as cohorts:
        measure("export_cohorts", folder=cohorts, **settings)
        ours, stock = measure("our_round", **settings), measure("stock_round", **settings)
        show("A round of emnist", ours, TFF=stock, **torch_peers(options, cohorts, "float32"))
        show_parts(ours)
        show("The same, with peers in bfloat16", ours, **torch_peers(options, cohorts, "bfloat16"))


def stackoverflow(options: argparse.Namespace) -> None:
    settings = task_settings("stackoverflow", options)
    ours = measure("our_round", **settings)
    show("A round of stackoverflow", ours, TFF=measure("stock_round", **settings))
    show_parts(ours)


def memory(options: argparse.Namespace) -> None:
    for task in ("emnist", "stackoverflow"):
        settings = task_settings(task, options) | {"rounds": 0, "num_bits": None}
        peaks = (measure("our_round", **settings | {"clients_per_round": n}) for n in (100, 1000))
        small, large = (peak["gigabytes"] for peak in peaks)
        print(f"Peak memory of {task}: {small:.2f} GB at n = 100, {large:.2f} GB at n = 1,000")


def script(name: str, *arguments: str) -> None:
    sys.stdout.flush()
    subprocess.run([HERE / "loopback", sys.executable, HERE / name, *arguments], check=True)


def secagg(options: argparse.Namespace) -> None:
    flags = [f"--flower_python={options.peer_python}"] if options.peer_python else []
    script("bench_secagg.py", *flags)


CASES: dict[str, Callable[[argparse.Namespace], None]] = {
    **{
        c.__name__: c for c in (commands, aggregation, sizes, emnist, stackoverflow, memory, secagg)
    },
    "ray": lambda o: script("bench_ray.py", f"--data={task_settings('emnist', o)['data']}"),
    "loading": lambda _: script("bench_loading.py", "--rows=10000"),
    "lasso": lambda _: script("paper_experiments.py", "lasso_speed"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--femnist", help="--data for the emnist task")
    parser.add_argument("--stackoverflow", help="--data for the stackoverflow task")
    parser.add_argument("--peer_python", help="a Python that has pfl, torch and flwr[simulation]")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds in a measurement")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}")
    for name in options.cases or CASES:
        CASES[name](options)


if __name__ == "__main__":
    main()
