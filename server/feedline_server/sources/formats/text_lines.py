"""One sample for each line that is not blank, as text or as tokens."""

from __future__ import annotations

import array
import collections
import json
import os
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
    NoSamplesError,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    SourceFile,
    lists,
    opens,
    run_lengths,
)
from feedline_server.sources.formats.indexed import (
    IndexedFile,
    ManyFiles,
)
from feedline_server.sources.formats.tables.stored import TEXT, Form, StoredColumn
from feedline_server.sources.formats.unpacked import (
    is_by_blocks,
    keeping_for,
    placement_of,
    unpacked,
)
from feedline_server.storage import text
from feedline_server.storage.index import Index
from feedline_server.storage.patterns import files_named
from feedline_server.storage.pieces import DataFiles
from feedline_server.storage.storage import Storage
from feedline_server.system.context import AllCores
from feedline_server.types.base import field_of, schema_of
from feedline_server.types.tokens import Tokens, tokenized


@lists(pb.TextLines)
def _list_text_files(source: pb.TextLines, opening: OpenContext) -> list[SourceFile]:
    return list(map(SourceFile, files_named(opening.storage, [source.path, *source.more_patterns])))


class LinesReader(ManyFiles):
    """Each file's index is that of a table with one column."""

    def __init__(self, source: pb.TextLines, opening: OpenContext) -> None:
        def build(number: int) -> Index:
            return _index_of_text(files.storage, files.paths[number])

        files = DataFiles(opening.storage, [each.path for each in opening.files(source)])
        by_blocks = is_by_blocks(opening.layout, lambda: files.size)
        keeping = keeping_for(opening, by_blocks)
        found = unpacked(files, "lines", lambda _: "", build, keeping, by_blocks)
        super().__init__(files, found.summaries)
        form, has_faults = Form(TEXT, "uint8", []), np.zeros(len(files.paths), bool)
        self._column = StoredColumn("text", form, found.columns(None), has_faults)
        self._lines = found.lines["lines"]
        placement = placement_of(found, files, self._firsts)
        self.info = replace(self.info, schema=schema_of([self._column.field]), placement=placement)

    def name(self, record: int) -> str:
        files, rows = self._files_and_rows(np.array([record]))
        return f"{self._paths[files[0]]}, line {self._lines.take(files, rows)[0]}"

    def lengths(self, name: str, records: Array) -> Array:
        return self._column.lengths(*self._files_and_rows(records))

    def hold(self, records: Array, options: ReadOptions) -> object:
        return self._column.hold(*self._files_and_rows(records)) if options.wants("text") else None

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        files, rows = self._files_and_rows(records)
        self._ranges.check_unchanged(files)
        return Samples({"text": self._column.take(files, rows)} if options.wants("text") else {})

    def _work_on(self, file: int, fields: list[str]) -> object:
        return "lines"


def _index_of_text(storage: Storage, path: str) -> Index:
    data, ends, numbers = bytearray(), array.array("q", [0]), array.array("q")
    for number, line in text.lines(storage, path, strip=False):
        data += line.encode()
        ends.append(len(data))
        numbers.append(number)
    values, offsets = np.frombuffer(data, np.uint8), np.frombuffer(ends, np.int64)
    return {
        "values text": values,
        "offsets text": offsets,
        "lines": np.array(numbers, np.int64),
        "count": len(numbers),
        "fingerprint": digest(values, offsets),
    }


_PAD, _UNKNOWN = "<pad>", "<unk>"
# Of the lines that are encoded at once.
_CHARACTERS_AT_ONCE = 16 << 20
# Takes lines, and gives the tokens of each.
_Encode = Callable[[list[str]], Ragged]


@opens(pb.TextLines)
def open_text_lines(source: pb.TextLines, opening: OpenContext) -> Reader:
    return LinesReader(source, opening) if source.text else TextLinesReader(source, opening)


class TextLinesReader(IndexedFile):
    def __init__(self, source: pb.TextLines, opening: OpenContext) -> None:
        storage = opening.storage
        paths = [each.path for each in opening.files(source)]
        others = tokenizer.files_of(storage, source.tokenizer) if source.tokenizer else []
        others += files_named(storage, [source.vocabulary_of]) if source.vocabulary_of else []
        words = digest(json.dumps([*source.vocabulary]).encode())
        work = [bool(source.tokenizer), words, len(paths), list(map(os.path.basename, others[1:]))]
        build = partial(_build, source, paths, others, storage)
        super().__init__(storage, paths, "token-lines", work, build, others)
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
            span_fields=frozenset(["tokens"]),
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

    def last_tokens(self, name: str, records: Array) -> Array:
        lasts: Array = self._index["tokens"][self._index["offsets"][records + 1] - 1]
        return lasts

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

    def arrays(self) -> Index:
        tokens = np.frombuffer(self._values, np.int32)
        return {"tokens": tokens, "lengths": np.frombuffer(self._lengths, np.int64)}


def _build(
    source: pb.TextLines, paths: Sequence[str], others: Sequence[str], storage: Storage
) -> Index:
    def of_file(number: int) -> Index:
        return _tokens_of(storage, paths[number], encode, is_stripped)

    # Checkpoints and coordinators store the fingerprint, and for one file that and the bucketed
    # order are defined by the tokens of its stripped lines.
    is_stripped, conventions = bool(source.tokenizer) and len(paths) == 1, None
    encode: _Encode
    if source.tokenizer:
        own = tokenizer.opened(storage, source.tokenizer)
        vocabulary, pad, conventions = own.vocabulary, own.pad, own.conventions
        encode, work = partial(_encoded, own), [own.digest, is_stripped]
        # A piece for each file, so that a new file costs only its own tokenizing.
        pieces = DataFiles(storage, paths).pieces("tokens-of-lines", lambda _: work, of_file)
        found = [each.whole() for each in pieces]
        # The others count towards the fingerprint only where the text has them.
        own_words = vocabulary[: len(vocabulary) - len(own.added_words)]
    else:
        vocabulary = own_words = list(source.vocabulary) or _vocabulary(others or paths, storage)
        pad = vocabulary.index(_PAD) if _PAD in vocabulary else 0
        encode = _by_words(vocabulary, source.path)
        found = list(map(of_file, range(len(paths))))
    values, lengths, lines = (
        np.concatenate([each[key] for each in found]) for key in ("tokens", "lengths", "lines")
    )
    if not len(lines):
        raise NoSamplesError(f"{source.path} has no text")
    stripped = stored = values, offsets_of(lengths)
    if is_stripped:
        stripped = found[0]["stripped_tokens"], offsets_of(found[0]["stripped_lengths"])
    index = {
        "tokens": stored[0],
        "offsets": stored[1],
        "lines": lines,
        "firsts": offsets_of(np.array([len(each["lines"]) for each in found]))[:-1],
        "vocabulary": vocabulary,
        "pad": pad,
        "conventions": conventions,
        "fingerprint": digest(*stripped, json.dumps(own_words).encode()),
    }
    return index | {"stripped_offsets": stripped[1]} if is_stripped else index


def _tokens_of(storage: Storage, path: str, encode: _Encode, is_stripped: bool) -> Index:
    tokens, stripped, numbers = _Tokens(), _Tokens(), array.array("q")
    for whole in _runs_of(text.lines(storage, path, strip=False), numbers):
        tokens.add(encoded := encode(whole))
        if is_stripped:
            bare = [line.strip() for line in whole]
            stripped.add(encoded if bare == whole else encode(bare))
    of_stripped = {f"stripped_{key}": each for key, each in stripped.arrays().items()}
    return tokens.arrays() | of_stripped | {"lines": np.array(numbers, np.int64)}


def _encoded(own: tokenizer.Tokenizer, lines: list[str]) -> Ragged:
    made = own.encode_all(lines, failures := dict[int, str](), AllCores().run)
    for row, reason in failures.items():
        raise DataError(f"a line begins {lines[row][:60]!r}, and {reason}")
    return made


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
