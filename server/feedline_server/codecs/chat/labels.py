"""Finds the tokens that a text's learnt parts have.

Version 1 of the tokenizers library gives no offsets. But an added token always stands alone, so the
tokens before any place are those up to the last added one, and then those of a short piece of text.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from feedline.fields import NO_LOSS, Array, Ragged, indices_in_runs
from feedline_server.codecs.chat.model import Text
from feedline_server.codecs.tokenizer import Tokenizer


def labelled(
    tokenizer: Tokenizer, texts: Sequence[Text], failures: dict[int, str]
) -> tuple[Ragged, Array]:
    """Their tokens, and the label of each. A token is learnt if any of its characters is."""
    tokens = tokenizer.encode_bare([each.text for each in texts], failures)
    values, offsets = tokens.values, tokens.offsets.tolist()
    anchors = np.flatnonzero(np.isin(values, list(tokenizer.anchors)))
    cuts, words = np.searchsorted(anchors, offsets).tolist(), values[anchors].tolist()
    # For each start and stop in turn: a token at or before it, and the text from there to it.
    edges: list[tuple[int, str, int]] = []
    for row, (text, spans, _) in enumerate(texts):
        own = slice(cuts[row], cuts[row + 1])
        starts = _starts_of(map(tokenizer.anchors.__getitem__, words[own]), text)
        firsts, end = [offsets[row], *anchors[own].tolist()], offsets[row + 1]
        for place in itertools.chain.from_iterable(spans if row not in failures else ()):
            number = bisect.bisect_right(starts, place) - 1
            edge = (
                (end, "") if place == len(text) else (firsts[number], text[starts[number] : place])
            )
            edges.append((*edge, end))
    pieces = list(dict.fromkeys(piece for _, piece, _ in edges))
    encoded = dict(
        zip(pieces, map(np.ndarray.tolist, tokenizer.encode_bare(pieces, {})), strict=True)
    )
    labels, places = np.full_like(values, NO_LOSS), []
    for number, (first, piece, end) in enumerate(edges):
        expected = encoded[piece]
        found = values[first : min(first + len(expected), end)].tolist()
        count = len(found)
        if found != expected:  # A token lies across the place.
            pairs = enumerate(zip(found, expected, strict=False))
            count = next((n for n, (one, other) in pairs if one != other), count) + number % 2
        places.append(min(first + count, end))
    starts_at, stops_at = np.array(places, np.int64).reshape(-1, 2).T
    learnt = indices_in_runs(starts_at, (stops_at - starts_at).clip(0))
    labels[learnt] = values[learnt]
    return _with_special_tokens(tokenizer, tokens, labels, [each.is_plain for each in texts])


def _starts_of(words: map[str], text: str) -> list[int]:
    """0, and then where each word is. If a normalizer has made any of them, only the 0."""
    starts, place = [0], 0
    for word in words:
        if (place := text.find(word, place)) < 0:
            return [0]
        starts.append(place)
        place += len(word)
    return starts


def _with_special_tokens(
    tokenizer: Tokenizer, tokens: Ragged, labels: Array, lacks: Sequence[bool]
) -> tuple[Ragged, Array]:
    """Those that open a text. It ends in its own eos already."""
    opening, rows = tokenizer.conventions.opening, np.flatnonzero(lacks)
    if not (opening and len(rows)):
        return tokens, labels
    places = tokens.offsets[rows].repeat(len(opening))
    values = np.insert(tokens.values, places, np.tile(opening, len(rows)))
    shapes = tokens.shapes + len(opening) * np.array(lacks)[:, None]
    return Ragged(values, shapes), np.insert(labels, places, NO_LOSS)
