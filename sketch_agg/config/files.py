"""Reads YAML config files. Values stay text, so that they are parsed exactly as flags are."""

import os
from pathlib import Path
from typing import Any

import yaml

from sketch_agg.errors import ConfigError

MAX_BYTES = 2**20
MAX_DEPTH = 8


class _Loader(yaml.BaseLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(None, None, "write the value in place of the alias", mark)
        if self.depth >= MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"nested over {MAX_DEPTH} deep", mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = self.construct_scalar(key_node).strip().lower()
            if key in mapping:
                problem = f"{key} is set twice; keep one"
                raise yaml.MarkedYAMLError(None, None, problem, key_node.start_mark)
            mapping[key] = self.construct_object(value_node, deep=deep)
        return mapping


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The file's top-level mapping, with lower-case keys and every scalar as text."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes. Is it really a config file?")
        values = yaml.load(content, _Loader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not YAML text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} holds no settings. Write one `name: value` on each line.")
    return values
