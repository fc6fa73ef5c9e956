"""Fetches TFF's official files into its cache. A file appears whole or not at all."""

import contextlib
import hashlib
import http.client
import io
import lzma
import os
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from sketch_agg.errors import DataError

ORIGIN = "https://storage.googleapis.com/tff-datasets-public/"
WORD_COUNTS = "stackoverflow.word_count"
WORD_COUNTS_SHA256 = "1dc00256d6e527c54b9756d968118378ae14e6692c0b3b6cad470cdd3f0c519c"
MAX_ARCHIVE_BYTES = 2**30
TIMEOUT_SECONDS = 30


def cache_dir() -> Path:
    return Path.home() / ".tff"


def database(name: str) -> Path:
    """The cached SQLite file of this name, downloaded first if it is missing."""
    path = cache_dir() / name
    if not path.exists():
        with _fetch(f"{name}.lzma", path) as (source, target), lzma.open(source) as unpacked:
            shutil.copyfileobj(unpacked, target, 2**20)
    return path


def word_counts(folder: Path) -> Path:
    """The published Stack Overflow word list: in `folder`, where TFF keeps it, or downloaded."""
    path = cache_dir() / WORD_COUNTS
    for place in (folder, folder / "datasets", Path.home() / ".keras" / "datasets"):
        if (place / WORD_COUNTS).exists():
            return place / WORD_COUNTS
    if not path.exists():
        with _fetch(f"{WORD_COUNTS}.tar.bz2", path) as (source, target):
            content = source.read(MAX_ARCHIVE_BYTES)
            if hashlib.sha256(content).hexdigest() != WORD_COUNTS_SHA256:
                raise OSError("its checksum is wrong")
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                members = {Path(member.name).name: member for member in archive}
                words: Any = archive.extractfile(members[WORD_COUNTS])
                shutil.copyfileobj(words, target)
    return path


@contextlib.contextmanager
def _fetch(name: str, path: Path) -> Iterator[tuple[Any, IO[bytes]]]:
    """Yields the download and a scratch file, which becomes `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            urllib.request.urlopen(ORIGIN + name, timeout=TIMEOUT_SECONDS) as response,
            tqdm.wrapattr(response, "read", total=_length(response), desc=name) as source,
            tempfile.TemporaryDirectory(dir=path.parent, prefix="partial-") as scratch,
            open(Path(scratch, path.name), "wb") as target,
        ):
            yield source, target
            target.flush()
            os.fsync(target.fileno())
            os.replace(target.name, path)
    except (OSError, EOFError, lzma.LZMAError, http.client.HTTPException) as error:
        raise DataError(
            f"Cannot download {ORIGIN}{name}: {getattr(error, 'reason', error)}. Try again, or "
            f"fetch it elsewhere and unpack it as {path}, or give your own file with --data."
        ) from None


def _length(response: Any) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None
