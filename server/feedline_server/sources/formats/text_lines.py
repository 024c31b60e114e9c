"""One sample for each line that is not blank, as text or as tokens."""

from __future__ import annotations

import array
import collections
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import check_size
from feedline_server.codecs import tokenizer
from feedline_server.digest import digest
from feedline_server.jit.native import copy_runs
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    opens,
    run_lengths,
)
from feedline_server.sources.formats.indexed import (
    IndexedFile,
    ManyFiles,
    index_of_file,
    indexes_of,
)
from feedline_server.sources.formats.tables.stored import TEXT, StoredColumn
from feedline_server.storage import index as indexes
from feedline_server.storage import text
from feedline_server.storage.index import Index
from feedline_server.storage.patterns import files_named
from feedline_server.storage.storage import Storage
from feedline_server.types.base import field_of, schema_of
from feedline_server.types.tokens import Tokens, tokenized


class LinesReader(ManyFiles):
    """Each file's index is that of a table with one column."""

    def __init__(self, source: pb.TextLines, storage: Storage) -> None:
        def index_of(path: str) -> Index:
            return index_of_file(
                storage, path, "plain lines", partial(_index_of_text, storage, path)
            )

        paths = files_named(storage, [source.path, *source.more_patterns])
        super().__init__(storage, paths, indexes := indexes_of(storage, paths, index_of))
        self._column = StoredColumn("text", indexes)
        self.info = replace(self.info, schema=schema_of([self._column.field]))

    def name(self, record: int) -> str:
        ((file, row),) = self._places(np.array([record]))
        return f"{self._paths[file]}, line {self._indexes[file]['lines'][row]}"

    def lengths(self, name: str, records: Array) -> Array:
        return self._column.lengths(*self._files_and_rows(records))

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        files, rows = self._files_and_rows(records)
        self._check_unchanged(files)
        return Samples({"text": self._column.take(files, rows)} if options.wants("text") else {})


def _index_of_text(storage: Storage, path: str) -> Index:
    data, ends, numbers = bytearray(), array.array("q", [0]), array.array("q")
    for number, line in text.lines(storage, path, strip=False):
        data += line.encode()
        ends.append(len(data))
        numbers.append(number)
    values, offsets = np.frombuffer(data, np.uint8), np.frombuffer(ends, np.int64)
    return {
        "forms": {"text": (TEXT, "uint8", [])},
        "values text": values,
        "offsets text": offsets,
        "lines": np.array(numbers, np.int64),
        "count": len(numbers),
        "fingerprint": digest(values, offsets),
    }


_PAD, _UNKNOWN = "<pad>", "<unk>"
# Of the lines that are encoded at once. A tokenizer's work on so many is kept if it is stopped.
_CHARACTERS_AT_ONCE = 16 << 20
# Takes lines, and gives the tokens of each.
_Encode = Callable[[list[str]], Ragged]


@opens(pb.TextLines)
def open_text_lines(source: pb.TextLines, opening: OpenContext) -> Reader:
    return LinesReader(source, opening.storage) if source.text else TextLinesReader(source, opening)


class TextLinesReader(IndexedFile):
    def __init__(self, source: pb.TextLines, opening: OpenContext) -> None:
        storage = opening.storage
        paths = files_named(storage, [source.path, *source.more_patterns])
        others = tokenizer.files_of(storage, source.tokenizer) if source.tokenizer else []
        others += files_named(storage, [source.vocabulary_of]) if source.vocabulary_of else []
        words = digest(json.dumps([*source.vocabulary]).encode())
        options = ["lines of tokens", bool(source.tokenizer), words, len(paths)]
        super().__init__(
            storage, paths, options, lambda: _build(source, paths, others, storage), others
        )
        tokens = field_of("tokens", np.int64, (-1,), Tokens(), fill=self._index["pad"])
        stamp, vocabulary = self.info.stamp, self._index["vocabulary"]
        if source.tokenizer:
            # The fingerprint is of stripped lines, which another may encode alike.
            stamp = digest(stamp.encode(), self._index["offsets"])
            opening_tokens, closing_tokens, *more = self._index["conventions"]
            conventions = tokenizer.Conventions(tuple(opening_tokens), tuple(closing_tokens), *more)
            tokens = tokenized(tokens, conventions)
        self.info = replace(
            self.info,
            schema=schema_of([tokens]),
            stamp=stamp,
            classes=vocabulary,
            vocabulary=vocabulary,
            reads_spans=True,
        )

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        self._check_unchanged(records)
        offsets = self._index["offsets"]
        firsts, counts = offsets[records], run_lengths(offsets, records)
        if options.spans is not None:
            firsts, counts = firsts + options.spans[:, 0], options.spans[:, 1]
            if (firsts + counts > offsets[records + 1]).any():
                raise IndexError("a span reaches past its line")
        check_size(8 * counts.sum())
        tokens = np.empty(counts.sum(), np.int32)
        copy_runs(self._index["tokens"].ctypes.data + 4 * firsts, 4 * counts, tokens.view(np.uint8))
        tokens = tokens.astype(np.int64) if options.spans is None else tokens
        return Samples({"tokens": Ragged(tokens, counts[:, None])})

    def stripped_lengths(self, records: Array) -> Array:
        """What `bucket_by` sorts by."""
        key = "stripped_offsets" if "stripped_offsets" in self._index else "offsets"
        return run_lengths(self._index[key], records)


class _Tokens:
    def __init__(self) -> None:
        self._values, self._lengths = array.array("i"), array.array("q")

    def add(self, lines: Ragged) -> None:
        self._values.frombytes(lines.values.astype(np.int32).tobytes())
        self._lengths.frombytes(lines.shapes.tobytes())

    def arrays(self) -> tuple[Array, Array]:
        lengths = np.frombuffer(self._lengths, np.int64)
        return np.frombuffer(self._values, np.int32), offsets_of(lengths)


def _build(
    source: pb.TextLines, paths: Sequence[str], others: Sequence[str], storage: Storage
) -> Index:
    encode: _Encode
    if resumable := source.tokenizer and _Resumable(source.tokenizer, storage):
        vocabulary, pad, encode = resumable.own.vocabulary, resumable.own.pad, resumable.encode
    else:
        vocabulary = list(source.vocabulary) or _vocabulary(others or paths, storage)
        pad = vocabulary.index(_PAD) if _PAD in vocabulary else 0
        encode = _by_words(vocabulary, source.path)
    tokens, numbers, firsts = _Tokens(), array.array("q"), []
    # Checkpoints and coordinators store the fingerprint, and for one file that and the bucketed
    # order are defined by the tokens of its stripped lines.
    stripped = _Tokens() if source.tokenizer and len(paths) == 1 else tokens
    for path in paths:
        firsts.append(len(numbers))
        for whole in _runs_of(text.lines(storage, path, strip=False), numbers):
            tokens.add(encoded := encode(whole))
            if stripped is not tokens:
                bare = [line.strip() for line in whole]
                stripped.add(encoded if bare == whole else encode(bare))
    if not numbers:
        raise DataError(f"{source.path} has no text")
    values, offsets = tokens.arrays()
    own_words = vocabulary
    if resumable:
        resumable.discard()
        # The others count towards the fingerprint only where the text has them.
        own_words = vocabulary[: len(vocabulary) - len(resumable.own.added_words)]
    index = {
        "tokens": values,
        "offsets": offsets,
        "lines": np.frombuffer(numbers, np.int64),
        "firsts": np.array(firsts),
        "vocabulary": vocabulary,
        "pad": pad,
        "conventions": resumable.own.conventions if resumable else None,
        "fingerprint": digest(*stripped.arrays(), json.dumps(own_words).encode()),
    }
    return index if stripped is tokens else index | {"stripped_offsets": stripped.arrays()[1]}


def _runs_of(lines: Iterable[tuple[int, str]], numbers: array.array[int]) -> Iterator[list[str]]:
    """It appends each line's number to `numbers`."""
    run, characters = [], 0
    for number, line in lines:
        numbers.append(number)
        run.append(line)
        if (characters := characters + len(line)) >= _CHARACTERS_AT_ONCE:
            yield run
            run, characters = [], 0
    yield run


class _Resumable:
    """Keeps the tokens of each full run of lines on the disk, until the index is whole."""

    def __init__(self, path: str, storage: Storage) -> None:
        self.own, self._activity = tokenizer.Tokenizer(storage, path), storage.activity
        self._kept: list[object] = []

    def encode(self, lines: list[str]) -> Ragged:
        def build() -> Index:
            made = self.own.encode_on_all_cores(lines, failures := dict[int, str]())
            for row, reason in failures.items():
                raise DataError(f"a line begins {lines[row][:60]!r}, and {reason}")
            values = made.values.astype(np.int32)
            return {"values": values, "shapes": made.shapes}

        if sum(map(len, lines)) < _CHARACTERS_AT_ONCE // 2:
            found = build()
        else:
            self._kept.append(["lines", self.own.digest, digest("\n".join(lines).encode())])
            found = indexes.cached(self._kept[-1], 0, build, self._activity)
        return Ragged(found["values"], found["shapes"])

    def discard(self) -> None:
        for identity in self._kept:
            indexes.discard(identity)


def _vocabulary(paths: Sequence[str], storage: Storage) -> list[str]:
    """The commonest first, and then by spelling, so the lines' order makes no difference."""
    counts: collections.Counter[str] = collections.Counter()
    for path in paths:
        with storage.activity.called(f"counting the words of {path}"):
            for _, line in text.lines(storage, path):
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

    def encode(lines: list[str]) -> Ragged:
        values, lengths = array.array("i"), array.array("q")
        for line in lines:
            values.extend(own := [ids[word] for word in line.split()])
            lengths.append(len(own))
        return Ragged(np.array(values, np.int32), np.array(lengths, np.int64)[:, None])

    return encode
