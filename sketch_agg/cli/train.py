"""Usage: sketch-agg train [--task=NAME] [--config=FILE] [FLAGS]

Trains a model with private, sketched federated averaging. The same command resumes a run.
A task has defaults of its own, which replace those below.
"""

from collections.abc import Sequence

from sketch_agg.cli import flags
from sketch_agg.config import Config


def run(argv: Sequence[str]) -> int:
    from sketch_agg.runtime.process import configure_process

    configure_process()  # Before a user's task module can import TensorFlow.
    config = flags.parse(argv, __doc__, flags.ConfigFile, Config).config()

    from sketch_agg.cli import progress
    from sketch_agg.training.folder import RunFolder
    from sketch_agg.training.resolve import load_task

    folder = RunFolder.of(config)
    with folder.locked():
        folder.check_same_run(config)
        # A task may deal its data by population, so another one is left to the ledger's check.
        summary = folder.read_summary()
        if summary and config.population in (None, summary["population"]):
            return progress.show_result(summary, folder)
        task = load_task(config)

        from sketch_agg.training.trainer import Trainer

        return progress.train_to_end(Trainer(config, task, folder), task, folder)
