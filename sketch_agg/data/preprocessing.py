"""How a table's rows become a model's inputs. Training and `predict` both use this one record.

All of it comes from the settings, the header or private statistics, so it can be published.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketch_agg.data import kinds
from sketch_agg.data.cells import Cells, checksums
from sketch_agg.data.encoder import Encoder, open_encoder
from sketch_agg.data.formats import Formats, normalized
from sketch_agg.data.images import read_image
from sketch_agg.data.words import hashed_words
from sketch_agg.errors import DataError

FORMAT_VERSION = 1
NUMERIC = (kinds.NUMBER, kinds.BOOLEAN, kinds.DATE)
# The lengths of a year, a week and a day, in days. A date gives its place in each.
_CYCLES = np.array([365.2425, 7, 1])
# A scaled number is about 1 in every row, but a word or a category is in few. So they are made
# larger, as scaling them would, or one step size could not suit them all.
TEXT_NORM, CATEGORY_HEIGHT = 6.0, 3.0
_LARGEST = float(np.finfo(np.float32).max)


class Part(NamedTuple):
    """Some rows of a table: their input columns by name, or else an array of their `pixels`."""

    columns: Mapping[str, Cells]
    rows: int
    separator: str = ""
    folder: Path = Path()
    pixels: np.ndarray | None = None


class Features(NamedTuple):
    """Prepared rows. Categories and hashed words are kept as a sparse matrix until they are used.

    Pixels stay in the file's own type, and `full_pixel` is what they are to be divided by.
    """

    dense: np.ndarray
    sparse: Any = None
    full_pixel: float = 1.0


@dataclasses.dataclass(frozen=True)
class Input:
    """One column that the model reads.

    Attributes:
      origin: Is subtracted from each number, if float32 could not hold the differences otherwise.
      fill: What a missing number is taken for. If None it stays NaN, for the model to fill.
      limits: The range to which numbers are clipped.
      has_gaps: Whether one more input says that the cell is missing.
      categories: Each gets an input of its own. Two more are for any other and for none.
      buckets: Without `categories`, the number of inputs among which cells or words are hashed.
      letters: The length to which a word is cut before it is hashed. With 0, none is cut.
    """

    name: str
    kind: str = kinds.NUMBER
    origin: float = 0.0
    fill: float | None = 0.0
    limits: Sequence[float] | None = None
    has_gaps: bool = False
    categories: Sequence[str] | None = None
    buckets: int = 0
    letters: int = 0

    def values(self, cells: Cells, formats: Formats, separator: str) -> np.ndarray:
        """A numeric column in float64, with NaN where a cell is missing or cannot be read."""
        if self.kind == kinds.DATE:
            return cells.days(formats.date_order)
        return cells.numbers(formats.mark_in(separator))

    def unreadable(self, cells: Cells, formats: Formats, separator: str) -> np.ndarray:
        """Whether each cell of a numeric column holds something that is not of its kind."""
        if cells.codes is None:
            return np.zeros(len(cells), bool)
        return (cells.codes >= 0) & np.isnan(self.values(cells, formats, separator))

    @property
    def sparse_width(self) -> int:
        if self.kind == kinds.CATEGORY:
            return self.buckets + 1 if self.categories is None else len(self.categories) + 2
        return self.buckets


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """A model's inputs are its numeric columns in order, then any further inputs of those, then the
    encoder's vectors, and last the categories and hashed words.

    Attributes:
      by_position: Whether the inputs were an array, so that the columns have no real names.
      array: The name of that array, if the settings gave one.
      divisor: Divides the numbers or pixels. Unset: 255 for pixels, but for an array of floats.
      inverted: Whether the model takes 1 less each divided pixel.
      encoder: The name or folder of the model that reads the text, if words are not hashed.
      encoder_digest: That of its weights, so that no other model can stand in for it.
      label_scaling: For regression, the label is `centre + scale * output`.
    """

    columns: Sequence[Input] = ()
    formats: Formats = dataclasses.field(default_factory=Formats)
    by_position: bool = False
    array: str | None = None
    image_shape: Sequence[int] | None = None
    divisor: float | None = None
    inverted: bool = False
    encoder: str | None = None
    encoder_digest: str | None = None
    label: str = ""
    classes: Sequence[str] | None = None
    label_scaling: Sequence[float] | None = None

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps({"format_version": FORMAT_VERSION} | dataclasses.asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Preprocessing:
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) == FORMAT_VERSION:
                fields["columns"] = [Input(**column) for column in fields["columns"]]
                found = cls(**fields | {"formats": Formats(**fields["formats"])})
                if all(column.kind in kinds.KINDS for column in found.columns):
                    return found
                raise ValueError
        except ValueError, KeyError, TypeError, AttributeError:
            raise DataError(f"{path} is damaged. Restore it, or run `train` again.") from None
        raise DataError(f"{path} has format {version}, from a newer sketch-agg. Upgrade.")

    def of_kind(self, *wanted: str) -> list[Input]:
        return [column for column in self.columns if column.kind in wanted]

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example, as the model takes it."""
        if self.image_shape:
            return tuple(self.image_shape)
        return (self._dense_width + sum(column.sparse_width for column in self.columns),)

    @property
    def typical_norm(self) -> float:
        """About the norm of a table's row of inputs, once its numbers are scaled."""
        numbers, dates, categories, texts = (
            len(self.of_kind(*some))
            for some in (NUMERIC, [kinds.DATE], [kinds.CATEGORY], [kinds.TEXT])
        )
        squares = numbers + len(_CYCLES) * dates
        return math.sqrt(squares + categories * CATEGORY_HEIGHT**2 + texts * TEXT_NORM**2)

    def prepare(self, part: Part) -> Features:
        """Does all the slow work on some rows. Each row's result depends on that row alone."""
        if part.pixels is not None:
            # The file's type decides. Were it the values, one user could rescale everyone's inputs.
            usual = 255 if part.pixels.dtype.kind in "iu" else 1
            return Features(part.pixels, None, self.divisor or usual)
        if images := self.of_kind(kinds.IMAGE):
            return Features(self._images(part.columns[images[0].name], part.folder), None, 255)
        if self.image_shape:
            mark = self.formats.mark_in(part.separator)
            pixels = [
                cells.numbers(mark).clip(-_LARGEST, _LARGEST) for cells in part.columns.values()
            ]
            return Features(np.array(pixels, np.float32).T, None, self.divisor or 255)
        numbers, further, sparse = [], [], []
        for column in self.of_kind(*NUMERIC):
            values = column.values(part.columns[column.name], self.formats, part.separator)
            numbers.append(self._number(column, values))
            further += [np.isnan(values)] * column.has_gaps
            if column.kind == kinds.DATE:
                angles = 2 * math.pi * (values / _CYCLES[:, None] % 1)
                further += [*np.nan_to_num(np.sin(angles)), *np.nan_to_num(np.cos(angles))]
        dense = np.array(numbers + further, np.float32).reshape(len(numbers + further), part.rows).T
        for column in self.of_kind(kinds.CATEGORY, kinds.TEXT):
            names, codes = part.columns[column.name].names()
            if column.kind == kinds.CATEGORY:
                sparse.append(_one_hot(column, names, codes))
            elif self.encoder:
                vectors = np.pad(self._encoder.encode(names.to_pylist()), ((0, 1), (0, 0)))
                dense = np.hstack([dense, TEXT_NORM * vectors[codes]])
            else:
                texts = pa.concat_arrays([names, pa.array([""])])
                rows = hashed_words(texts, column.buckets, column.letters)
                rows.data[rows.indptr[-2] :] = 0  # The last row stands for a missing text.
                sparse.append(TEXT_NORM * rows[codes])
        if not sparse:
            return Features(dense)
        from scipy.sparse import hstack

        return Features(dense, hstack(sparse, "csr", np.float32))

    def inputs(self, features: Features, rows: np.ndarray) -> np.ndarray:
        """The model's float32 inputs for some of the prepared rows."""
        dense, sparse = features.dense[rows], features.sparse
        if self.image_shape:
            pixels = np.divide(dense, features.full_pixel, dtype=np.float32).reshape(
                -1, *self.shape
            )
            if dense.dtype.kind == "f":
                pixels[~np.isfinite(pixels)] = 0
            return 1 - pixels if self.inverted else pixels
        if sparse is None:
            return dense
        inputs = np.zeros((len(rows), *self.shape), np.float32)
        inputs[:, : dense.shape[1]] = dense
        # This is sparse[rows].toarray(), less SciPy's checks, which take longer than the work.
        starts = sparse.indptr[rows]
        counts = sparse.indptr[rows + 1] - starts
        places = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
        owners = np.repeat(np.arange(len(rows)), counts)
        inputs[owners, dense.shape[1] + sparse.indices[places]] = sparse.data[places]
        return inputs

    def check_pixels(self, features: Features, rows: np.ndarray, file: str) -> None:
        """Refuses pixels on another scale than their type's. A few odd images are let through."""
        if self.divisor or not self.image_shape or self.of_kind(kinds.IMAGE) or not len(rows):
            return
        some = features.dense[rows[:: len(rows) // 1000 + 1]]
        tops = np.nan_to_num(some.reshape(len(some), -1).astype(float)).max(1)
        top, full = np.quantile(tops, 0.9, method="nearest"), features.full_pixel
        if top and not full / 255 < top <= full:
            raise DataError(
                f"Pixels should run from 0 to {full:g}, but those in {file} reach {top:g}. "
                "Set --feature_scale in training to a full pixel's value, or rescale them."
            )

    @property
    def _dense_width(self) -> int:
        numeric, texts = self.of_kind(*NUMERIC), self.of_kind(kinds.TEXT)
        width = len(numeric) + sum(column.has_gaps for column in numeric)
        width += 2 * len(_CYCLES) * len(self.of_kind(kinds.DATE))
        return width + (len(texts) * self._encoder.size if self.encoder and texts else 0)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        assert self.encoder
        encoder = open_encoder(self.encoder)
        if encoder.digest != self.encoder_digest:
            raise DataError(
                f"The encoder {self.encoder} has other weights than the model was trained with. "
                "Give the folder of that one with --encoder."
            )
        return encoder

    def _number(self, column: Input, values: np.ndarray) -> np.ndarray:
        if column.limits:
            values = np.clip(values, column.limits[0], column.limits[1])
        if column.fill is not None:
            values = np.where(np.isnan(values), column.fill, values)
        values = (values - column.origin) / (self.divisor or 1)
        return np.clip(values, -_LARGEST, _LARGEST, out=values).astype(np.float32)

    def _images(self, cells: Cells, folder: Path) -> np.ndarray:
        """A file that cannot be read counts as a black image."""
        names, codes = cells.names()
        images = np.zeros((len(names) + 1, *self.shape), np.uint8)
        for index, name in enumerate(names.to_pylist()):
            if (image := read_image(folder / name, self.shape)) is not None:
                images[index] = image
        return images[codes]


def _one_hot(column: Input, names: pa.Array, codes: np.ndarray) -> Any:
    from scipy.sparse import csr_array

    names, width = category_names(names), column.sparse_width
    if column.categories is None:
        places = checksums(names) % column.buckets
    else:
        known = pa.array(column.categories, pa.string())
        places = pc.index_in(names, known).fill_null(len(known)).to_numpy()
    places = np.append(places, width - 1)[codes]
    content = (np.full(len(codes), CATEGORY_HEIGHT, np.float32), places, np.arange(len(codes) + 1))
    return csr_array(content, shape=(len(codes), width))


def category_names(names: pa.Array) -> pa.Array:
    """`Rome`, `ROME` and `Rome.` are one category, but single letters keep their case."""
    folded = pc.replace_substring_regex(pc.utf8_lower(normalized(names, "NFKC")), r"(.)\.$", r"\1")
    return pc.if_else(pc.greater(pc.utf8_length(names), 1), folded, names)
