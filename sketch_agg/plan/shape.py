"""The sizes of the sketch and of the rotation."""

import dataclasses
import math

from sketch_agg.config import AggregationConfig

_ROBUST_ROWS = 15
_MEASUREMENTS_PER_NONZERO = 8
# The block has over 100 values, so that rounding it up pads by under 1%.
_MAX_BLOCK = 200
_MAX_HADAMARD_LOG = 5


@dataclasses.dataclass(frozen=True)
class SketchShape:
    """`rows` (t) sums of `width` (w) values. One row as wide as the vector is no sketch."""

    dimension: int
    rows: int
    width: int

    @classmethod
    def of(cls, config: AggregationConfig, dimension: int) -> "SketchShape":
        size = dimension / config.compression_rate
        if config.sparsity is not None:
            size = _MEASUREMENTS_PER_NONZERO * config.sparsity * math.log(max(dimension, 2))
        if size >= dimension:
            return cls(dimension, 1, dimension)
        rows = config.num_repeats or (1 if config.decode_method == "mean" else _ROBUST_ROWS)
        return cls(dimension, rows, math.ceil(size / rows))

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def blocks(self) -> int:
        return -(-self.dimension // self.width)

    @property
    def is_identity(self) -> bool:
        return self.rows == 1 and self.width == self.dimension

    @property
    def error_factor(self) -> float:
        """The mean decoder's expected squared error over the vector's squared norm: r − 1/t."""
        return (self.dimension / self.width - 1) / self.rows


def rotation_factors(size: int) -> tuple[int, ...]:
    """Small powers of two and a last block of any size, whose product is just at least `size`."""
    log = max(0, math.ceil(math.log2(size / _MAX_BLOCK)))
    passes = -(-log // _MAX_HADAMARD_LOG)
    return (*(2 ** ((log + index) // passes) for index in range(passes)), -(-size // 2**log))
