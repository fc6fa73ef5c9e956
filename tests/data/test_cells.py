"""Numbers and dates, against what Python itself makes of them."""

import datetime as dt
import math
import zlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sketch_agg.data.cells import Cells
from sketch_agg.data.formats import COMMA, DAY_FIRST, MONTH_FIRST, POINT
from sketch_agg.data.words import hashed_words


def cells(*texts):
    return Cells.of(pa.array(texts, pa.string())).packed()


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma"),
    [
        ("52.000", 52, 52_000),
        ("-1,234", -1234, -1.234),
        ("0.500", 0.5, 0.5),
        ("0,500", 0.5, 0.5),
        ("1234.567", 1234.567, 1234.567),
        ("1,234.5", 1234.5, 1234.5),
        ("1.234.567,5", 1234567.5, 1234567.5),
        ("12,34,567", 1234567, 1234567),
        (" 1\xa0234,5 ", 1234.5, 1234.5),
        ("1'234", 1234, 1234),
        ("−3", -3, -3),
        ("($1,234.50)", -1234.5, -1234.5),
        ("12,5 €", 12.5, 12.5),
        ("7-", -7, -7),
        ("１２", 12, 12),
        ("50%", 0.5, 0.5),
        ("1.5E3", 1500, 1500),
        ("TRUE", 1, 1),
        ("no", 0, 0),
        *(
            (text, math.nan, math.nan)
            for text in ("", "NA", "#DIV/0!", "inf", "1e999", "about 5", "1,2,3", "1-2", "1 2")
        ),
    ],
)
@pytest.mark.parametrize("neighbour", ["1", "word"])
def test_a_cell_has_one_value_whatever_the_other_cells_hold(
    text, with_point, with_comma, neighbour
):
    column = cells(text, neighbour)
    np.testing.assert_equal(column.numbers(POINT)[0], with_point)
    np.testing.assert_equal(column.numbers(COMMA)[0], with_comma)


@given(
    st.lists(st.floats() | st.integers(-(10**13), 10**13) | st.floats(-9, 9).map("{:.4f}".format))
)
def test_packing_loses_no_digit(values):
    expected = [float(value) if math.isfinite(float(value)) else math.nan for value in values]
    np.testing.assert_array_equal(cells(*map(str, values)).numbers(POINT), expected)


@given(
    st.lists(st.sampled_from(["1.234", "7", "7.0", "a", "b", "", "1,5"]), min_size=1),
    st.randoms(use_true_random=False),
)
def test_taking_and_joining_keep_each_cell(texts, random):
    rows = np.array(random.choices(range(len(texts)), k=9))
    joined = Cells.join([cells(*texts[:2]), cells(*texts[2:])]).take(rows)
    direct = cells(*(texts[row] for row in rows))
    np.testing.assert_array_equal(joined.numbers(COMMA), direct.numbers(COMMA))
    np.testing.assert_array_equal(joined.keys(), direct.keys())
    names, codes = joined.names()
    assert [[*names.to_pylist(), ""][code] for code in codes] == [
        texts[row].removesuffix(".0") for row in rows
    ]


@given(
    st.datetimes(dt.datetime(1970, 1, 1), dt.datetime(2068, 1, 1)),
    st.sampled_from(
        [
            *(("%Y-%m-%d", None), ("%Y/%m/%d %H:%M", None), ("%Y-%m-%dT%H:%M:%S.%f+0530", None)),
            *(("%d.%m.%Y", None), ("%m/%d/%y %I:%M %p", None), ("%d %b %Y", None)),
            *(("%B %d, %Y", None), ("%d/%m/%Y", DAY_FIRST), ("%m-%d-%Y", MONTH_FIRST)),
        ]
    ),
)
def test_dates_are_read_as_strptime_reads_them(moment, written):
    pattern, order = written
    text = moment.strftime(pattern)
    read = dt.datetime.strptime(text, pattern.replace("+0530", "%z"))
    expected = read.replace(tzinfo=read.tzinfo or dt.UTC).timestamp() / 86_400
    assert cells(text).days(order)[0] == pytest.approx(expected, abs=1e-8)


def test_a_date_may_be_a_spreadsheets_serial_or_unix_time_but_must_exist():
    days = cells("2024-03-15", "45366", "1710460800", "31/03/2024", "2023-02-29").days(MONTH_FIRST)
    np.testing.assert_equal(days, [19_797] * 3 + [19_813, math.nan])


def test_words_go_to_the_buckets_that_stored_models_rest_on():
    rows = hashed_words(pa.array(["Late, LATE!", "航班"]), 1000).toarray()
    for row, words in zip(rows, (["late", ",", "!"], ["航", "班"]), strict=True):
        buckets = sorted(zlib.crc32(word.encode()) % 1000 for word in words)
        assert np.flatnonzero(row).tolist() == buckets
        assert np.linalg.norm(row) == pytest.approx(1)


def test_a_word_is_cut_to_whole_letters_and_its_forms_count_once():
    rows = hashed_words(pa.array(["Delayed, delays", "Задержка late"]), 1000, 5).toarray()
    for row, words in zip(rows, (["delay", ","], ["задер", "late"]), strict=True):
        expected = np.zeros(1000)
        expected[[zlib.crc32(word.encode()) % 1000 for word in words]] = 0.5**0.5
        np.testing.assert_allclose(row, expected, rtol=1e-6)


def test_a_date_may_be_eight_digits_or_milliseconds():
    days = cells("20240315", "1710460800000", "19691231", "20230229").days(None)
    np.testing.assert_equal(days, [19_797, 19_797, -1, math.nan])
