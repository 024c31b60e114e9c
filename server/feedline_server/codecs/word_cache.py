"""Remembers the tokens of words, for the tokenizers whose tokens never reach across a word's end.

Version 0 of the tokenizers library spends most of its time on cutting a text into words, and on the
strings of its tokens. Here it gets only the words that are new.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, indices_in_runs, offsets_of
from feedline_server.jit.compiled import compiled, signed

# It begins again once it has this many words, or this many of their bytes or tokens.
_WORDS, _BYTES = 1 << 19, 1 << 23
# Of the texts of one call. Each text counts as 4 more.
MOST_BYTES = 1 << 19
# Llama 3's and Qwen's. No match of these, or of GPT-2's, has a space after another character.
_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("", "{1,3}")
]


def goes_by_words(document: dict[str, Any]) -> bool:
    """Whether a text's tokens are those of its parts, if it is cut at each space after a sign."""
    whole = document.get("pre_tokenizer") or {}
    *steps, last = whole.get("pretokenizers") or [whole]
    splits = [each for each in steps if each["type"] != "Digits"]
    return (
        document["model"].get("type") == "BPE"
        and document.get("normalizer") in (None, {"type": "NFC"})
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and bool(splits or last.get("use_regex", True))
        and all(
            each.get("pattern", {}).get("Regex") in _PATTERNS
            and (each["behavior"], each["invert"]) == ("Isolated", False)
            for each in splits
        )
        and not any(
            " " in each["content"] or each["lstrip"] or each["rstrip"] or each["single_word"]
            for each in document["added_tokens"]
        )
    )


class WordCache:
    """For one thread at a time."""

    def __init__(self) -> None:
        # An open hash table of the words' numbers, each plus 1.
        self._slots = np.zeros(2 * _WORDS, np.int32)
        self._bytes, self._tokens = np.empty(_BYTES, np.uint8), np.empty(_BYTES, np.int32)
        # Where each word's bytes and its tokens end.
        self._byte_ends, self._token_ends = np.zeros((2, _WORDS + 1), np.int64)
        self._count = 0

    def encode(self, texts: list[bytes], encode: Callable[[list[str]], Ragged]) -> Ragged:
        """After an error, it must not be used again."""
        data, known = np.frombuffer(b"".join(texts), np.uint8), self._count
        # A word has at least two bytes, unless it is a text's first or last.
        most_words = len(data) // 2 + 2 * len(texts)
        # NFC makes at most three bytes of one.
        used = max(self._byte_ends[known], self._token_ends[known])
        if known + most_words > _WORDS or used + 3 * len(data) > _BYTES:
            self._slots[:] = known = 0
        words, ends = np.empty(most_words, np.int64), np.zeros(len(texts) + 1, np.int64)
        offsets = offsets_of(np.fromiter(map(len, texts), np.int64))
        table = self._slots, self._bytes, self._byte_ends
        self._count = count = number_words(data, offsets, *table, known, words, ends)
        if count > known:
            cuts = (self._byte_ends[known : count + 1] - self._byte_ends[known]).tolist()
            new = self._bytes[self._byte_ends[known] : self._byte_ends[count]].tobytes()
            made = encode([new[start:stop].decode() for start, stop in itertools.pairwise(cuts)])
            first = self._token_ends[known]
            self._tokens[first : first + len(made.values)] = made.values
            self._token_ends[known : count + 1] = first + made.offsets
        starts = self._token_ends[words[: ends[-1]]]
        lengths = self._token_ends[words[: ends[-1]] + 1] - starts
        values = self._tokens[indices_in_runs(starts, lengths)].astype(np.int64)
        return Ragged(values, np.diff(offsets_of(lengths)[ends])[:, None])


@compiled
def number_words(
    data: Array,
    offsets: Array,
    slots: Array,
    stored: Array,
    stored_ends: Array,
    count: int,
    words: Array,
    ends: Array,
) -> int:
    """Writes each word's number, and where each text's words end. It gives the new count."""
    done = 0
    for text in range(len(offsets) - 1):
        start, last = offsets[text], offsets[text + 1]
        while start < last:
            stop, key = start, np.uint64(0)
            while stop < last and not (stop > start and data[stop] == 32 < data[stop - 1] < 127):
                key, stop = (key ^ np.uint64(data[stop])) * np.uint64(0x9E3779B97F4A7C15), stop + 1
            slot, size = signed(key >> np.uint64(40)) & len(slots) - 1, stop - start
            while slots[slot]:
                first, same = stored_ends[slots[slot] - 1], 0
                if stored_ends[slots[slot]] - first == size:
                    while same < size and stored[first + same] == data[start + same]:
                        same += 1
                if same == size:
                    break
                slot = slot + 1 & len(slots) - 1
            if not slots[slot]:
                for index in range(size):
                    stored[stored_ends[count] + index] = data[start + index]
                stored_ends[count + 1], count = stored_ends[count] + size, count + 1
                slots[slot] = count
            words[done], done, start = slots[slot] - 1, done + 1, stop
        ends[text + 1] = done
    return count
