import concurrent.futures
import hashlib
import io
import itertools
import lzma
import tarfile
import tracemalloc

import numpy as np
import pytest

from sketch_agg.errors import DataError
from sketch_agg_tasks import download, emnist, stackoverflow

PIXELS = np.random.default_rng(0).random((12, 28, 28, 1), np.float32)
WORDS = "".join(f"w{index} {10**5 - index}\n" for index in range(10_001))


@pytest.fixture
def handwriting(official_file, example):
    def handwriting(indexed=True):
        splits = ["all_train"] * 9 + ["all_test"] * 2 + ["digits_only_train"]
        rows = [
            (split, f"f'{i % 3}", example(pixels=PIXELS[i].ravel().tolist(), label=[i]))
            for i, split in enumerate(splits)
        ]
        return official_file("emnist_all.sqlite", rows, indexed)

    return handwriting


@pytest.fixture
def origin(tmp_path):
    (tmp_path / "origin").mkdir()
    return tmp_path / "origin"


@pytest.mark.parametrize("indexed", [True, False])
def test_emnist_is_read_from_any_thread(load, handwriting, indexed):
    task = load(emnist, data=handwriting(indexed).parent)
    assert list(task.clients) == ["f'0", "f'1", "f'2"]
    assert "f'00" not in task.clients
    assert task.description == "Found 3 users and 9 rows, and 2 to test."
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for i, (x, y) in enumerate(pool.map(task.clients.get, list(task.clients) * 4)):
            assert y.tolist() == list(range(i % 3, 9, 3))
            np.testing.assert_array_equal(x, PIXELS[y])
    assert sorted(label for _, y in task.test for label in y) == [9, 10]


def test_all_stack_overflow_users_cost_a_few_megabytes(load, official_file, example, write):
    sentence = example(tokens=[b"w1 other w0"], score=[1])
    rows = itertools.chain(
        (("train", f"{user:08}", sentence) for user in range(342_477)),
        [("train", "00000007", sentence)] * 300,
        [("heldout", "h", example(tokens=[b"w2"])), ("test", "00000007", sentence)],
    )
    path = official_file("stackoverflow.sqlite", rows)
    write("stackoverflow.word_count", WORDS)
    from sketch_agg_tasks import lstm  # noqa: F401  (so that its import is not measured)

    tracemalloc.start()
    task = load(stackoverflow, data=path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 12e6
    assert len(task.clients) == 342_477
    assert len(task.notes["vocabulary"]) == 10_000
    x, y = task.clients["00000007"]
    assert x.shape == y.shape == (256, 20)
    assert x[0, :6].tolist() == [10_002, 2, 10_001, 1, 10_003, 0]
    assert [y[:, :2].tolist() for _, y in task.test] == [[[3, 10_003]]]


@pytest.mark.parametrize("task", [emnist, stackoverflow])
@pytest.mark.parametrize("keep", [0, 50, 8192, -1])
def test_a_half_downloaded_file_is_recognised(load, handwriting, task, keep):
    path = handwriting()
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DataError, match=r"partly downloaded.*Delete it"):
        load(task, data=path)


def test_other_damage_is_recognised(load, handwriting, official_file, example, write):
    path = handwriting()
    with pytest.raises(DataError, match="another task's"):
        load(stackoverflow, data=path)
    with pytest.raises(DataError, match="Remove --test_fraction"):
        load(emnist, data=path, test_fraction=0.2)
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(DataError, match="malformed"):
        load(emnist, data=path)

    splits = ("all_train", "all_test", "train", "heldout")
    path = official_file("odd.sqlite", [(split, "a", example(label=[1])) for split in splits])
    with pytest.raises(DataError, match="a row does not hold pixels"):
        load(emnist, data=path).clients["a"]
    write("stackoverflow.word_count", WORDS[:1000])
    with pytest.raises(DataError, match="word_count is only partly there"):
        load(stackoverflow, data=path)


def test_a_download_appears_whole_or_not_at_all(load, handwriting, origin):
    packed = lzma.compress(handwriting().read_bytes(), lzma.FORMAT_ALONE, preset=0)
    for content in (None, packed[:-100], b"<html>"):
        if content:
            (origin / "emnist_all.sqlite.lzma").write_bytes(content)
        with pytest.raises(DataError, match=r"Cannot download.*--data"):
            load(emnist)
        assert not list(download.cache_dir().iterdir())
    (origin / "emnist_all.sqlite.lzma").write_bytes(packed)
    assert len(load(emnist).clients) == 3
    (origin / "emnist_all.sqlite.lzma").unlink()
    assert len(load(emnist).clients) == 3
    assert [path.name for path in download.cache_dir().iterdir()] == ["emnist_all.sqlite"]


def test_the_word_list_is_downloaded_only_with_the_pinned_hash(origin, monkeypatch):
    path = origin / "stackoverflow.word_count.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        member = tarfile.TarInfo("stackoverflow.word_count")
        member.size = len(WORDS)
        archive.addfile(member, io.BytesIO(WORDS.encode()))
    with pytest.raises(DataError, match="checksum"):
        download.word_counts(origin)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(download, "WORD_COUNTS_SHA256", digest)
    assert download.word_counts(origin).read_text() == WORDS
