"""Says what to run when a package that pip does not install by itself is missing."""

import importlib.util
import shlex
import sys

from sketch_agg.errors import InstallError


def require(module: str, pip_arguments: str) -> None:
    if importlib.util.find_spec(module) is None:
        python = shlex.quote(sys.executable)
        raise InstallError(f"{module} is missing. Run: {python} -m pip install {pip_arguments}")


def require_tff() -> None:
    require("tensorflow_federated", "--no-deps tensorflow-federated==0.87.0")
