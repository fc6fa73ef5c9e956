"""Finds a task's number of parameters and of users, by loading it in a child process."""

import json
import sys
import tempfile
from pathlib import Path

from sketch_agg.config import Config, read_yaml
from sketch_agg.errors import DataError, SketchAggError
from sketch_agg.experiments.sweep.jobs import Job, Worker, write_settings
from sketch_agg.training.resolve import load_task


def measure(worker: Worker, config: Config) -> dict[str, int]:
    """A child, so that the sweep holds on to neither the data nor a GPU."""
    with tempfile.TemporaryDirectory() as scratch:
        settings, answer, log = (Path(scratch, name) for name in ("settings", "answer", "log"))
        write_settings(settings, config)
        if reason := worker.run(Job(__name__, [str(settings), str(answer)], str(log))):
            raise DataError(reason)
        return json.loads(answer.read_bytes())


def _main(settings: str, answer: str) -> None:
    from sketch_agg.training.model import Model

    config = Config.from_dict(read_yaml(settings))
    try:
        task = load_task(config)
        sizes = {
            "num_parameters": Model(task, config.seed).num_parameters,
            "population": len(task.clients),
        }
    except SketchAggError as error:
        sys.exit(f"sketch-agg: {error}")
    Path(answer).write_text(json.dumps(sizes))


if __name__ == "__main__":
    _main(*sys.argv[1:])
