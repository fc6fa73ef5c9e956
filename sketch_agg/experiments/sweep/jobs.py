"""Runs one command in a child process, and says why it failed if it did."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import yaml

from sketch_agg import files
from sketch_agg.config import Config

_ERROR_PREFIX = "sketch-agg: "
_TAIL_BYTES = 2**16
_POLL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Job:
    """`python -m module arguments`, with its output added to `log`."""

    module: str
    arguments: list[str]
    log: str
    cwd: str = dataclasses.field(default_factory=os.getcwd)


def write_settings(path: Path, config: Config) -> None:
    """A config file that states every setting, so that no default of the task applies."""
    files.write_text(path, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))


class Worker:
    """Runs jobs one after another, in the process of worker.py, which first imports `preload`.

    That process is killed when the thread that started it ends, so use a long-lived thread.
    """

    def __init__(self, preload: str = "sketch_agg.training.trainer") -> None:
        # -P keeps files in the working folder from shadowing libraries.
        python = [sys.executable, "-P", "-u"]
        self._command = [*python, "-m", f"{__package__}.worker", str(os.getpid()), preload]
        self._process: subprocess.Popen[bytes] | None = None
        self._signals: list[signal.Signals] = []

    def run(self, job: Job) -> str | None:
        """Returns the reason if the job fails."""
        log = Path(job.log)
        with log.open("ab") as output:
            start = output.tell()
            if self._process is None or self._process.poll() is not None:
                self.close()
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    bufsize=0,
                    start_new_session=True,  # Ctrl-C reaches only the sweep, which passes it on.
                )
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(dataclasses.asdict(job)).encode() + b"\n")
        # Not a blocking read, during which Ray could not cancel a task either.
        while not select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
            if self._signals:
                process.send_signal(self._signals.pop())
        answer = process.stdout.readline()
        status = int(answer) if answer else process.wait() or 1
        return _reason(status, log, start) if status else None

    def send(self, number: signal.Signals) -> None:
        """Signals the job of another thread, even one that is only starting."""
        self._signals.append(number)

    def close(self, finish_round: bool = False) -> None:
        """Ends the process and waits for it. Call it only while no thread is in `run`."""
        if self._process:
            self._process.send_signal(signal.SIGTERM if finish_round else signal.SIGKILL)
            self._process.communicate()
            self._process = None


def _reason(status: int, log: Path, start: int) -> str:
    if status < 0:
        memory = " If memory ran out, lower --jobs." if status == -signal.SIGKILL else ""
        return f"Ended by signal {-status} ({signal.strsignal(-status)}).{memory}"
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _TAIL_BYTES))
        output = file.read().decode(errors="replace").strip()
    _, found, message = f"\n{output}".rpartition(f"\n{_ERROR_PREFIX}")
    if found:
        return message.splitlines()[0]
    return output.splitlines()[-1].strip() if output else f"Exit status {status}."
