"""One sample for each line of text that is not blank."""

from __future__ import annotations

import array
import collections
import io
import itertools
import json
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from feedline.errors import DataError, FeedlineError, needed
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import check_size
from feedline_server.schema import (
    field_of,
    schema_of,
)
from feedline_server.sources.base import ONE_OFF, Opening, Reading, Samples, opens, runs
from feedline_server.sources.indexed_file import IndexedFile
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

_PAD, _UNKNOWN = "<pad>", "<unk>"
_LINES_AT_ONCE = 4096
# Takes lines, and gives the tokens of each.
_Encode = Callable[[list[str]], Iterable[Sequence[int]]]


@opens(pb.TextLines)
class TextLinesReader(IndexedFile):
    def __init__(self, source: pb.TextLines, opening: Opening) -> None:
        storage = opening.storage
        paths = [path for path in (source.path, source.tokenizer, source.vocabulary_of) if path]
        options = [
            "text",
            bool(source.tokenizer),
            digest(json.dumps([*source.vocabulary]).encode()),
        ]
        super().__init__(storage, paths, options, lambda: _build(source, storage))
        self.classes = self._index["vocabulary"]
        tokens = field_of("tokens", np.int64, (-1,), kind="tokens", fill=self._index["pad"])
        self.schema = schema_of([tokens])

    def read(self, ids: Array, reading: Reading = ONE_OFF) -> Samples:
        self._check_unchanged()
        check_size(8 * self.lengths("tokens", ids).sum())
        chosen, lengths = runs(self._index["offsets"], ids)
        tokens = self._index["tokens"][chosen].astype(np.int64)
        return Samples({"tokens": Ragged(tokens, lengths[:, None])})


def _build(source: pb.TextLines, storage: Storage) -> Index:
    if source.tokenizer:
        vocabulary, pad, encode = _hugging_face(source.tokenizer, storage)
    else:
        vocabulary = list(source.vocabulary) or _vocabulary(
            source.vocabulary_of or source.path, storage
        )
        pad, encode = (
            vocabulary.index(_PAD) if _PAD in vocabulary else 0,
            _by_words(vocabulary, source.path),
        )
    tokens, lengths, numbers = array.array("i"), array.array("q"), array.array("q")
    lines = storage.lines(source.path)
    while part := list(itertools.islice(lines, _LINES_AT_ONCE)):
        numbers.extend(number for number, _ in part)
        for encoded in encode([line for _, line in part]):
            tokens.extend(encoded)
            lengths.append(len(encoded))
    if not numbers:
        raise DataError(f"{source.path} has no text")
    values, offsets = np.frombuffer(tokens, np.int32), offsets_of(np.frombuffer(lengths, np.int64))
    return {
        "tokens": values,
        "offsets": offsets,
        "lines": np.frombuffer(numbers, np.int64),
        "vocabulary": vocabulary,
        "pad": pad,
        "fingerprint": digest(values, offsets, json.dumps(vocabulary).encode()),
    }


def _vocabulary(path: str, storage: Storage) -> list[str]:
    """The commonest first, and then by spelling, so the lines' order makes no difference."""
    counts: collections.Counter[str] = collections.Counter()
    with storage.activity.called(f"counting the words of {path}"):
        for _, line in storage.lines(path):
            counts.update(line.split())
    words = sorted(counts.keys() - {_PAD, _UNKNOWN}, key=lambda word: (-counts[word], word))
    return [_PAD, _UNKNOWN, *words]


def _by_words(vocabulary: list[str], path: str) -> _Encode:
    class Ids(dict[str, int]):
        def __missing__(self, word: str) -> int:
            if _UNKNOWN not in self:
                raise DataError(
                    f"{path} has the word {word[:60]!r}; add it, or {_UNKNOWN}, to the vocabulary"
                )
            return self[_UNKNOWN]

    ids = Ids((word, number) for number, word in enumerate(vocabulary))
    return lambda lines: ([ids[word] for word in line.split()] for line in lines)


def _hugging_face(path: str, storage: Storage) -> tuple[list[str], int, _Encode]:
    library = needed("tokenizers", "text", "a tokenizer")
    with io.TextIOWrapper(storage.stream(path), "utf-8-sig") as file:
        try:
            document = json.load(file)
            # Either would make a sample depend on its neighbours, or on chance.
            padding, document["padding"] = document.get("padding") or {}, None
            if document["model"].get("dropout"):
                document["model"]["dropout"] = None
            tokenizer = library.Tokenizer.from_str(json.dumps(document))
            if hasattr(tokenizer, "compile"):  # From version 1 of the library.
                tokenizer = tokenizer.compile()
        except FeedlineError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise DataError(f"{path} is not a Hugging Face tokenizer.json: {error}") from None
    ids = tokenizer.get_vocab()
    pad = padding.get("pad_id", next((ids[n] for n in ("[PAD]", _PAD, "<|pad|>") if n in ids), 0))
    vocabulary = [tokenizer.id_to_token(n) or "" for n in range(max(ids.values(), default=0) + 1)]
    return vocabulary, pad, lambda lines: (each.ids for each in tokenizer.encode_batch(lines))
