"""Fits a table's preprocessing, from the settings, the header and private statistics alone."""

import collections
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from sketch_agg.config.tables import TableConfig
from sketch_agg.data import headers, kinds, names
from sketch_agg.data.cells import Cells
from sketch_agg.data.declared import Declared
from sketch_agg.data.formats import EITHER, Formats
from sketch_agg.data.labelled_users import LabelledUsers
from sketch_agg.data.preprocessing import NUMERIC, Input, Preprocessing
from sketch_agg.data.sample import Sample
from sketch_agg.data.scaling import Scaling, is_feasible
from sketch_agg.data.spread import Measures, Spread, Spreads, placed
from sketch_agg.data.statistics import Fitting, NoiseLevel, Outlook, exact_answer, run_fitting
from sketch_agg.data.users import is_private
from sketch_agg.data.whitening import LEAST_FEATURES, MOST_FEATURES
from sketch_agg.errors import ConfigError

# A user's part in the statistics comes from this many of their rows at most.
MAX_SAMPLED_ROWS = 256
_DAYS_TO_2020 = 18_262.0


class Fitted(NamedTuple):
    """What a task builds its model from.

    Attributes:
      scaling: The centre and scale of each numeric input, for the model's first layer. None if
        the inputs are to stay as they are.
      left_out: The reason for each column that the model does not read.
      remarks: What else there is to say of a column, or of the label.
      whitening_share: The part of the statistics' budget that is left for whitening.
    """

    preprocessing: Preprocessing
    scaling: Scaling | None
    left_out: dict[str, str]
    remarks: dict[str, list[str]]
    whitening_share: float


def asks_users(config: TableConfig, declared: Declared) -> bool:
    """Whether `fit` may ask for private statistics."""
    are_inputs_known = (
        declared.pixels
        or kinds.IMAGE in declared.kinds.values()
        or (config.feature_scale and not config.categorical_columns)
    )
    is_all_known = are_inputs_known and (declared.classes or declared.label)
    return config.whitens or (is_private(config) and not is_all_known)


def can_whiten(found: Preprocessing, has_classes: bool) -> bool:
    """Whether the inputs are images, or else many dense values whose norm says little."""
    if found.image_shape:
        return True
    is_dense = not any(column.sparse_width for column in found.columns)
    is_suited = is_dense and (has_classes or not found.of_kind(*NUMERIC))
    return is_suited and LEAST_FEATURES <= found.shape[0] <= MOST_FEATURES


def fit(
    config: TableConfig, users: LabelledUsers, declared: Declared, noise_level: NoiseLevel
) -> Fitting[Fitted]:
    """Asks the training users. Public users, if the settings declare any, answer exactly."""
    deployed, public = Outlook(*noise_level(1)).deployed, users.split.public
    if is_private(config):
        # A server may ask any client, but a simulation's sums take only the first users.
        voters = users.split.train if deployed else users.voters
        sample = Sample(users.train, voters, MAX_SAMPLED_ROWS)
        return (yield from _Fit(config, users, declared, sample, noise_level).run())
    exact = Outlook(0.0, max(len(public), 1), deployed=deployed)
    steps = _Fit(config, users, declared, Sample(users.train, public, None), lambda _: exact)
    fitted = run_fitting(steps.run(), functools.partial(exact_answer, users=public))
    # Nothing else was asked of the training users, so whitening may have the whole budget.
    return fitted._replace(whitening_share=float(fitted.whitening_share > 0))


class _Fit:
    """One pass through the steps of fitting, and what they have found so far."""

    def __init__(
        self,
        config: TableConfig,
        users: LabelledUsers,
        declared: Declared,
        sample: Sample,
        noise_level: NoiseLevel,
    ) -> None:
        self._config, self._users, self._file = config, users, users.train
        self._declared, self._sample, self._noise_level = declared, sample, noise_level
        self._deployed = Outlook(*noise_level(1)).deployed
        # Between machines, the model's shape must be agreed on before anyone is asked anything.
        self._may_shape = bool(sample.users) and not self._deployed
        # A server needs something to score its model on, so only a client can have nothing.
        self._is_client = self._deployed and config.test_fraction == 0 and not config.test_data
        self._left_out: dict[str, str] = dict(users.train.left_out)
        self._remarks: dict[str, list[str]] = collections.defaultdict(list)
        self._budget = 1.0

    def run(self) -> Fitting[Fitted]:
        config, declared, is_noisy = self._config, self._declared, is_private(self._config)
        fits_label = not declared.has_classes and not declared.label
        if fits_label and self._deployed and is_noisy:
            raise ConfigError(
                "Between machines the label's scale is a setting. Give --label_range."
            )
        verdicts, formats = yield from self._vote()
        columns = self._columns(verdicts)
        are_scaled = not config.feature_scale if is_noisy else bool(self._sample.users)
        numeric = [column for column in columns if column.kind in NUMERIC and are_scaled]
        are_chosen = bool(config.feature_columns)
        rising = [c.name for c in numeric if verdicts[c.name].rises and not are_chosen]
        rising = [name for name in rising if name not in declared.kinds]
        measures = Measures(self._sample, formats, numeric, fits_label, bool(rising))

        selects_classes = declared.has_classes and not declared.classes
        whitens = config.whitens and can_whiten(
            declared.preprocessing(columns), declared.has_classes
        )
        share, selects_categories, scales = self._shares(
            columns, selects_classes + whitens, len(measures)
        )
        classes, spreads = declared.classes, Spreads({})
        if selects_classes:
            classes = yield from names.select_classes(self._users, share)
        if selects_categories:
            columns = yield from names.select_categories(columns, self._sample, share)
        if scales:
            spreads = (yield from measures.private(share)) if is_noisy else measures.exact()

        for column in columns:
            if column.categories == []:
                self._left_out[column.name] = "no value of it is common enough"
            if column.name in rising and spreads.counts_rows(column.name, len(self._file.users)):
                self._left_out[column.name] = "a row number"
        columns, scaling = [c for c in columns if c.name not in self._left_out], None
        if numeric:
            columns, scaling = self._scaled(columns, spreads)
        if fits_label and not spreads.label:
            self._remarks[self._file.label_column] += [
                "too few users to scale it: see --label_range"
            ]
        preprocessing = dataclasses.replace(
            declared.preprocessing(columns),
            formats=formats,
            classes=classes,
            label_scaling=None if classes else declared.label or spreads.label or (0.0, 1.0),
        )
        return Fitted(preprocessing, scaling, self._left_out, self._remarks, share * whitens)

    def _vote(self) -> Fitting[tuple[dict[str, kinds.Verdict], Formats]]:
        config, file, declared = self._config, self._file, self._declared
        columns = [] if declared.pixels else file.columns
        count = len(columns) + (not declared.has_classes)
        result = kinds.Result([kinds.Verdict()] * count)
        is_settled = config.all_are_numbers or file.shape or kinds.IMAGE in declared.kinds.values()
        is_own_or_public = (self._is_client and config.single_user) or not config.data
        if columns and not is_settled and self._deployed and is_own_or_public:
            # One user's file, or a test file, shows its own formats. Its kinds stay settings.
            own = self._ballot(Sample(file, file.users, MAX_SAMPLED_ROWS), share=1)
            shown = run_fitting(own, functools.partial(exact_answer, users=file.users))
            result = shown._replace(verdicts=result.verdicts)
        elif columns and not is_settled and self._may_shape:
            if share := kinds.share_for_vote(count, self._noise_level):
                result = yield from self._ballot(self._sample, share)
                self._budget -= share
            for name, verdict in zip(columns, result.verdicts, strict=False):
                if verdict.kind is None and name not in declared.kinds:
                    self._remarks[name] += ["too few users to be sure: see --categorical_columns"]
        order = config.date_order or result.date_order
        formats = Formats(result.decimal_mark, order, file.separator)
        if config.decimal_mark or config.plain_columns:  # These hold whatever a file's separator.
            formats = Formats(config.decimal_mark or EITHER, order)
        return dict(zip(columns, result.verdicts, strict=False)), formats

    def _ballot(self, sample: Sample, share: float) -> Fitting[kinds.Result]:
        """The vote on the columns. A regression's label is a last one, for its decimal mark."""
        columns, with_label = self._file.columns, not self._declared.has_classes

        def cells() -> list[Cells]:
            return [*map(sample.column, columns), *([sample.labels()] if with_label else [])]

        return kinds.vote(cells, len(columns) + with_label, sample.rows_of, share)

    def _columns(self, verdicts: dict[str, kinds.Verdict]) -> list[Input]:
        config, columns = self._config, []
        buckets = {kinds.CATEGORY: config.category_buckets}
        buckets[kinds.TEXT] = 0 if config.encoder else config.word_buckets
        for name, (voted, has_gaps, _) in verdicts.items():
            may_be_text = voted in (None, kinds.CATEGORY) and not config.all_are_numbers
            usual = kinds.TEXT if may_be_text and headers.key(name) in headers.TEXT_NAMES else voted
            kind = self._declared.kinds.get(name, usual or kinds.NUMBER)
            if kind == kinds.EMPTY:
                self._left_out[name] = "it is empty"
                continue
            origin = _DAYS_TO_2020 * (kind == kinds.DATE)
            column = Input(name, kind, origin, origin, buckets=buckets.get(kind, 0))
            if kind == kinds.TEXT and not config.encoder:
                column = dataclasses.replace(column, letters=config.word_letters)
            columns.append(dataclasses.replace(column, has_gaps=has_gaps and kind in NUMERIC))
        if image := next((column for column in columns if column.kind == kinds.IMAGE), None):
            others = (column.name for column in columns if column is not image)
            self._left_out |= dict.fromkeys(others, "the model reads the images alone")
            return [image]
        return columns

    def _shares(self, columns: list[Input], others: int, width: int) -> tuple[float, bool, bool]:
        """The equal share of each statistic, and whether categories and scales can use theirs.

        `others` is the number of further statistics that will be asked for.
        """
        categories = sum(column.kind == kinds.CATEGORY for column in columns) * self._may_shape
        share = self._budget / (others + bool(width) + bool(categories) or 1)
        outlook = Outlook(*self._noise_level(share))
        # A category that a quarter of the users have must be able to pass, or all are hashed.
        selects = categories > 0 and outlook.users >= 4 * outlook.least_votes * math.sqrt(
            categories
        )
        scales = width > 0 and is_feasible(width, share, self._noise_level)
        return self._budget / (others + scales + selects or 1), selects, scales

    def _scaled(self, columns: list[Input], spreads: Spreads) -> tuple[list[Input], Scaling | None]:
        """The columns with what follows from their spreads, and the model's scaling of them."""
        config, changed, moments = self._config, [], []
        for column in columns:
            spread = spreads.columns.get(column.name)
            if column.kind in NUMERIC and self._deployed and is_private(config):
                # A real client learns the spread only as the model's weights.
                column = dataclasses.replace(column, fill=None)
            elif spread and config.plain_columns:
                column = dataclasses.replace(column, fill=spread.centre)
            elif spread:
                column = placed(column, spread)
            if column.kind in NUMERIC:
                usual = Spread(column.origin, 365.0 if column.kind == kinds.DATE else 1.0)
                centre, scale = spread or usual
                moments.append((centre - column.origin, scale, bool(spread)))
                if not spread and not self._is_client:
                    self._remarks[column.name] += [
                        "too few users to scale it: see --feature_scale and --public_fraction"
                    ]
            changed.append(column)
        if not moments:
            return changed, None
        centres, scales, found = map(np.array, zip(*moments, strict=True))
        unit = config.feature_scale or 1
        return changed, Scaling(centres / unit, scales / unit, found)
