"""Usage: sketch-agg plan [--json] [--num_parameters=D --population=N] [FLAGS]

Shows the privacy, noise, bytes and error of some settings, without training. It takes the flags
of `train`, and D and N from the task where that knows them.
"""

import dataclasses
import json
from collections.abc import Sequence

from sketch_agg.cli import display, flags
from sketch_agg.config import Config
from sketch_agg.config.settings import Settings, boolean, setting
from sketch_agg.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(Settings):
    json: bool = setting(False, boolean, "Print one JSON object.")


def run(argv: Sequence[str]) -> None:
    arguments = flags.parse(argv, __doc__, PlanOptions, flags.ConfigFile, Config)
    options, config = arguments.settings(PlanOptions), arguments.config()
    if config.num_parameters is None or config.population is None:
        raise ConfigError("A plan reads no data. Set --num_parameters and --population.")

    from sketch_agg.plan import make_plan  # SciPy takes most of a second, which --help spares.
    from sketch_agg.plan.summary import summarize

    plan = make_plan(config.aggregation(), config.num_parameters)
    summary = summarize(
        plan, plan.schedule.participations, config.total_rounds, config.repeatable_noise
    )
    print(
        json.dumps(summary, indent=2) if options.json else display.table(display.describe(summary))
    )
