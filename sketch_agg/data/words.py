"""Turns text into hashed words, which needs no vocabulary and so costs no privacy."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sketch_agg.data.cells import checksums

# Punctuation and emoji each count as a word, and so does a character of a script without spaces.
_STANDS_ALONE = r"([^\pL\pN\pM\s']|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"


def hashed_words(texts: pa.Array, buckets: int, letters: int = 0) -> Any:
    """Returns a sparse row of length 1 for each text, with equal values in its words' buckets.

    Only the first `letters` of a word count, or all of them if that is 0.
    """
    from scipy import sparse

    texts = pc.replace_substring(pc.utf8_lower(texts), "’", "'")
    texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, _STANDS_ALONE, r" \1 "))
    lists = pc.utf8_split_whitespace(texts)
    words = lists.flatten().dictionary_encode()
    stems = pc.utf8_slice_codeunits(words.dictionary, 0, letters or None)
    columns = (checksums(stems) % buckets)[words.indices.to_numpy()]
    content = (np.ones(len(columns), np.float32), columns, lists.offsets.to_numpy().copy())
    rows = sparse.csr_array(content, shape=(len(texts), buckets))
    rows.sum_duplicates()
    counts = np.diff(rows.indptr)
    rows.data = np.repeat(np.maximum(counts, 1) ** -0.5, counts).astype(np.float32)
    return rows
