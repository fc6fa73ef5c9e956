"""Errors that a user can act on. Commands print their message without a traceback."""


class SketchAggError(Exception):
    """Base class. The message names the cause and the cure."""


class ConfigError(SketchAggError, ValueError):
    """A setting is invalid, or would void the guarantee."""


class DataError(SketchAggError, ValueError):
    """An input file or a stored run cannot be used."""


class RoundError(SketchAggError, RuntimeError):
    """A round cannot give a sound result."""


class RoundAbandoned(RoundError):
    """Too few clients survived, so nothing was released. Later rounds may succeed."""


class UnsupportedError(SketchAggError, NotImplementedError):
    """The runtime cannot execute this computation."""


class InstallError(SketchAggError, ImportError):
    """A package that this feature needs is missing."""
