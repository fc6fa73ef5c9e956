"""Makes absl flags from settings classes."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any, TypeVar

from absl import flags

from sketch_agg.config import Config, read_yaml
from sketch_agg.config.settings import Settings, setting, suggest, text
from sketch_agg.errors import ConfigError
from sketch_agg.training.resolve import resolve_config

Group = TypeVar("Group", bound=Settings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigFile(Settings):
    config: str | None = setting(None, text, "A YAML file of settings. Flags override it.")


@dataclasses.dataclass(frozen=True)
class Arguments:
    given: dict[str, Any]  # Only the flags on the command line.
    positional: list[str]

    def of(self, group: type[Settings]) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name in group.names()}

    def settings(self, group: type[Group]) -> Group:
        return group.from_dict(self.of(group))

    def config(self, *defaults: dict[str, Any]) -> Config:
        """The task's defaults, then `defaults`, then --config, then the flags."""
        path = self.given.get("config")
        return resolve_config(*defaults, read_yaml(path) if path else {}, self.of(Config))


def parse(
    argv: Sequence[str], usage: str, *groups: type[Settings], positional: int = 0
) -> Arguments:
    """Prints help and exits if asked to. `usage` is the command's docstring."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group)}
    if {"-h", "--help", "--helpfull"}.intersection(argv):
        print(usage.strip(), "", *map(_describe, fields.values()), sep="\n")
        raise SystemExit(0)
    values = flags.FlagValues()
    for name, field in fields.items():
        define = flags.DEFINE_boolean if isinstance(field.default, bool) else flags.DEFINE_string
        define(name, None, field.metadata["help"], flag_values=values, module_name=__name__)
    try:
        _, *rest = values(["sketch-agg", *argv])
    except flags.UnrecognizedFlagError as error:
        hint = suggest(error.flagname, fields)
        raise ConfigError(f"Unknown flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise ConfigError(f"{error}. See --help.") from None
    if len(rest) != positional:
        problem = f"Unexpected {rest[positional]!r}" if rest[positional:] else "A path is missing"
        raise ConfigError(
            f"{problem}. Write flags as --name=value. {usage.strip().splitlines()[0]}"
        )
    return Arguments({name: values[name].value for name in fields if values[name].present}, rest)


def _describe(field: dataclasses.Field[Any]) -> str:
    default = "" if field.default is None else f" Default: {field.default}."
    body = textwrap.fill(field.metadata["help"] + default, 94)
    return f"  --{field.name}\n{textwrap.indent(body, ' ' * 6)}"
