"""The settings that the tasks `classify` and `regress` share."""

import math
from typing import Any

from sketch_agg.config.run import NAMES, SUMS, ModelConfig
from sketch_agg.config.settings import integer, setting, text


def interval(value: Any) -> str:
    try:
        low, high = map(float, value if isinstance(value, list | tuple) else str(value).split(","))
    except TypeError, ValueError:
        low = high = math.nan
    if not -1e30 < low < high < 1e30:
        raise ValueError("two numbers with a comma between, the lower first, such as 0,100")
    return f"{low!r},{high!r}"


class TableConfig(ModelConfig):
    hidden_size: int = setting(
        64, integer(1, 10**4), "classify, regress: the units in a network's hidden layer."
    )
    encoder: str | None = setting(
        None,
        text,
        "classify, regress: a pretrained sentence encoder, by its Hugging Face name or its folder. "
        "Unset: words are hashed.",
    )
    word_buckets: int = setting(
        4096, integer(2, 2**20), "classify, regress: the inputs among which words are hashed."
    )
    word_letters: int = setting(
        0,
        integer(0, 100),
        "classify, regress: a word is cut to this many letters before it is hashed. 0 keeps all.",
    )
    category_buckets: int = setting(
        64,
        integer(2, 2**16),
        "classify, regress: the inputs among which a column's categories are hashed, between "
        "machines or with too few users to select them.",
    )
    label_range: str | None = setting(
        None,
        interval,
        "regress: the usual range of the label, such as 1,5. Unset: from private statistics.",
    )

    @classmethod
    def own_by_rule(cls) -> dict[str, Any]:
        # The forms of a word then share one weight, which more users lift above the noise.
        return super().own_by_rule() | {"word_letters": 5}

    @property
    def all_are_numbers(self) -> bool:
        """Whether a column holds numbers unless a setting says otherwise, so that nobody votes."""
        return bool(self.feature_scale or self.plain_columns)

    def statistics(self) -> frozenset[str]:
        if not self.private_statistics or self.public_fraction:
            return super().statistics()
        has_names = self.categorical_columns or not (self.all_are_numbers or self.image_shape)
        needs = {NAMES: has_names, SUMS: not (self.feature_scale or self.image_shape)}
        return super().statistics() | {kind for kind, is_needed in needs.items() if is_needed}
