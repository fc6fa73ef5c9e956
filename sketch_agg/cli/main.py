"""The `sketch-agg` entry point: picks the command and turns errors into messages."""

import importlib
import io
import re
import sys
from collections.abc import Sequence

from sketch_agg.config.settings import suggest
from sketch_agg.errors import ConfigError, SketchAggError

COMMANDS = {
    "train": "Train a model with private, sketched federated averaging.",
    "plan": "Show the privacy, noise, bytes and error of some settings.",
    "dme": "Estimate a mean privately, or measure the error of doing so.",
    "audit": "Find an empirical lower bound on ε.",
    "sweep": "Train over a grid of settings.",
    "report": "Make tables, figures and a page from runs.",
    "serve": "Train with real clients, as their server.",
    "join": "Take part in a server's training, as one client.",
    "credentials": "Make the certificates that serve and join need beyond loopback.",
}
INTERRUPTED = 130
_RETRY = "Mend that and run the same command again."
_NO_MEMORY = "Out of memory. Lower threads or the size of the job."


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has an ε.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if command in ("-h", "--help", "help"):
            rows = "".join(f"  {name:<12} {text}\n" for name, text in COMMANDS.items())
            print(f"Usage: sketch-agg COMMAND [FLAGS]\n\n{rows}\nEach command takes --help.")
            return 0
        if command not in COMMANDS:
            raise ConfigError(f"Unknown command {command!r}. {suggest(command, COMMANDS)}")
        return importlib.import_module(f"sketch_agg.cli.{command}").run(arguments) or 0
    except SketchAggError as error:
        return _fail(str(error), 2 if isinstance(error, ConfigError) else 1)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        return _fail(f"{error.strerror or error}{place}. {_RETRY}")
    except MemoryError:
        return _fail(_NO_MEMORY)
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    except Exception as error:
        if (message := _tensorflow_fault(error)) is None:
            raise
        return _fail(message)


def _tensorflow_fault(error: Exception) -> str | None:
    """TensorFlow has errors of its own for a full disk, an unwritable folder and a full GPU."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not isinstance(error, tf.errors.OpError):
        return None
    if re.search(r"\[Op:\w*Summary", error.message):
        cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message).strip().partition("\n")[0]
        return f"Cannot write the TensorBoard log: {cause}. {_RETRY}"
    return _NO_MEMORY if "OOM" in error.message else None


def _fail(message: str, status: int = 1) -> int:
    print(f"sketch-agg: {message}", file=sys.stderr)
    return status
