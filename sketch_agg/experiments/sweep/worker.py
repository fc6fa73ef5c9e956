"""A process that imports TensorFlow once, and forks a fresh copy of itself for each job.

The import takes longer than a small run does. It starts none of TensorFlow's runtime, so a copy
is as clean as a new process. Jobs arrive as JSON lines, and each is answered with its exit status.
"""

import ctypes
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys

from sketch_agg.runtime.process import configure_process

_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.


def serve(parent: int, preload: str) -> None:
    _die_with(parent)
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # No stray print may pass for an answer.
    configure_process()
    importlib.import_module(preload)
    for line in sys.stdin:
        print(_fork(json.loads(line)), file=answers, flush=True)


def _fork(job: dict[str, object]) -> int | None:
    child = multiprocessing.get_context("fork").Process(target=_run, args=[os.getpid()], kwargs=job)
    child.start()
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    child.join()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return child.exitcode


def _run(parent: int, module: str, arguments: list[str], log: str, cwd: str) -> None:
    """Does what `cd CWD; python -m MODULE ARGUMENTS >> LOG 2>&1` does."""
    _die_with(parent)
    with open(log, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(cwd)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


def _die_with(parent: int) -> None:
    """The kernel then kills this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It had ended already.
        os._exit(1)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
