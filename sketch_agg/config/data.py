"""The settings that choose a task and its data."""

import dataclasses

from sketch_agg.config.settings import Settings, setting, text


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    task: str = setting(
        "digits", text, "digits, emnist, stackoverflow, classify, or your own module:function."
    )
    data: str | None = setting(None, text, "The task's data: a file or a folder.")
