"""Usage: sketch-agg dme [--data=FILE] [FLAGS]

Writes one private estimate of the mean of clients' vectors, with its ε. With --trials, or lists
such as --compression_rate=1,10,100, it writes a table and a plot of measured against predicted
error instead, which are not private. Lists are for noise_multiplier, epsilon, compression_rate,
num_bits, clients_per_round, num_parameters and mechanism.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sketch_agg import files
from sketch_agg.cli import flags, release
from sketch_agg.config.settings import Settings, integer, number, setting, text
from sketch_agg.errors import ConfigError

Round = release.round_flags(num_parameters=10_000)
_SIZES = ("clients_per_round", "num_parameters")
_LISTS = ("noise_multiplier", "epsilon", "compression_rate", "num_bits", "mechanism", *_SIZES)
MAX_POINTS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class DmeOptions(Settings):
    data: str | None = setting(None, text, "A .npy or CSV file, a row a client. Unset: generated.")
    mean_norm: float = setting(0.5, number(0, 1), "The generated mean's norm over the clip norm.")
    nonzeros: int | None = setting(
        None, integer(1, 10**9), "Non-zeros in the generated mean. Unset: sparsity, or else all."
    )
    trials: int | None = setting(None, integer(1, 10**6), "Rounds for each error. Unset: 5.")
    output_dir: str | None = setting(None, text, "The results' folder. Unset: a new runs/dme-N.")


def run(argv: Sequence[str]) -> None:
    from sketch_agg.runtime.process import configure_process

    arguments = flags.parse(argv, __doc__, DmeOptions, Round)
    options, given = arguments.settings(DmeOptions), arguments.of(Round)
    configure_process()

    from sketch_agg.experiments.vectors import Generated, read_vectors

    rows = read_vectors(Path(options.data).expanduser()) if options.data else None
    for name, size in zip(_SIZES, () if rows is None else rows.shape, strict=False):
        if given.setdefault(name, str(size)) != str(size):
            raise ConfigError(f"{options.data} sets {name} to {size}. Leave that flag out.")
    lists = {name: given[name].split(",") for name in _LISTS if "," in given.get(name, "")}
    if math.prod(map(len, lists.values())) > MAX_POINTS:
        raise ConfigError(f"The lists make over {MAX_POINTS:,} settings. Shorten them.")
    points = [dict(zip(lists, point, strict=True)) for point in itertools.product(*lists.values())]
    plans = [release.plan_round(Round.from_dict(given | point).to_dict()) for point in points]
    nonzeros = options.nonzeros or plans[0].config.sparsity
    unused = (path for i in itertools.count(1) if not (path := Path(f"runs/dme-{i}")).exists())
    folder = Path(options.output_dir or next(unused)).expanduser()
    folder.mkdir(parents=True, exist_ok=True)

    def vectors(plan: Any) -> Any:
        if rows is not None:
            return rows
        sizes = plan.config.clients_per_round, plan.sketch.dimension
        return Generated(*sizes, options.mean_norm, nonzeros, plan.config.seed)

    if not (lists or options.trials):
        unit = 1.0 if rows is None else plans[0].config.l2_clip
        _write_estimate(plans[0], vectors(plans[0]), unit, folder)
        return

    import pandas as pd

    from sketch_agg.experiments.dme import measure
    from sketch_agg.experiments.dme_plot import plot_errors

    table = pd.DataFrame(measure(p, vectors(p), options.trials or 5, nonzeros) for p in plans)
    files.write_text(folder / "errors.csv", table.assign(private=False).to_csv(index=False))
    asked = pd.DataFrame(map(Round.parse, points)).dropna(axis=1)
    plot_errors(table.assign(**asked), list(lists), folder / "errors.png")
    print(table.to_string(index=False, float_format="{:.4g}".format))
    print(f"Saved errors.csv and errors.png in {folder}. They use the true mean: NOT PRIVATE.")


def _write_estimate(plan: Any, vectors: Any, unit: float, folder: Path) -> None:
    import numpy as np

    from sketch_agg.cli import display
    from sketch_agg.experiments.dme import estimate
    from sketch_agg.plan.summary import summarize

    mean, summary = estimate(plan, vectors, unit), summarize(plan, 1, 1)
    with files.replacing(folder / "estimate.npy") as draft:
        np.save(draft, mean)
    record = {"format_version": 1, "l2_clip": plan.config.l2_clip, **summary}
    files.write_text(folder / "estimate.json", json.dumps(record, indent=2) + "\n")
    lines = {
        "Clip": f"vectors longer than l2_clip={plan.config.l2_clip:g} are scaled down to it",
        "Mean": np.array2string(mean, precision=4, threshold=8, suppress_small=True),
        "Saved": f"estimate.npy and estimate.json in {folder}. Each further run spends ε again",
    }
    print(display.table(display.describe(summary) | lines))
