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
from feedline_server.sources.agreement import shortened
from feedline_server.sources.base import (
    ONE_OFF,
    Opening,
    Reading,
    Samples,
    opens,
    run_lengths,
    runs,
)
from feedline_server.sources.indexed_file import IndexedFile
from feedline_server.storage import text
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.patterns import files_named
from feedline_server.storage.storage import Storage

_PAD, _UNKNOWN = "<pad>", "<unk>"
_LINES_AT_ONCE = 4096
# Takes lines, and gives the tokens of each.
_Encode = Callable[[list[str]], Iterable[Sequence[int]]]


@opens(pb.TextLines)
class TextLinesReader(IndexedFile):
    def __init__(self, source: pb.TextLines, opening: Opening) -> None:
        storage = opening.storage
        paths = files_named(storage, [source.path, *source.more_patterns])
        others = [source.tokenizer] if source.tokenizer else []
        others += files_named(storage, [source.vocabulary_of]) if source.vocabulary_of else []
        words = digest(json.dumps([*source.vocabulary]).encode())
        # Version 0.1 gave a tokenizer stripped lines, so its indexes of those do not serve.
        options: list[object] = ["text", "whole lines" if source.tokenizer else False, words]
        options += [len(paths)] if len(paths) > 1 or len(others) > 1 else []
        super().__init__(
            storage, paths, options, lambda: _build(source, paths, others, storage), others
        )
        self.classes = self._index["vocabulary"]
        tokens = field_of("tokens", np.int64, (-1,), kind="tokens", fill=self._index["pad"])
        self.schema = schema_of([tokens])

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        self._check_unchanged(records)
        check_size(8 * run_lengths(self._index["offsets"], records).sum())
        chosen, lengths = runs(self._index["offsets"], records)
        tokens = self._index["tokens"][chosen].astype(np.int64)
        return Samples({"tokens": Ragged(tokens, lengths[:, None])})

    def lengths(self, name: str, records: Array) -> Array:
        key = "stripped_offsets" if "stripped_offsets" in self._index else "offsets"
        return run_lengths(self._index[key], records)


class _Tokens:
    def __init__(self) -> None:
        self._values, self._lengths = array.array("i"), array.array("q")

    def add(self, lines: Iterable[Sequence[int]]) -> None:
        for encoded in lines:
            self._values.extend(encoded)
            self._lengths.append(len(encoded))

    def arrays(self) -> tuple[Array, Array]:
        lengths = np.frombuffer(self._lengths, np.int64)
        return np.frombuffer(self._values, np.int32), offsets_of(lengths)


def _build(
    source: pb.TextLines, paths: Sequence[str], others: Sequence[str], storage: Storage
) -> Index:
    if source.tokenizer:
        vocabulary, pad, encode, longest = _hugging_face(source.tokenizer, storage)
    else:
        vocabulary = list(source.vocabulary) or _vocabulary(others or paths, storage)
        pad = vocabulary.index(_PAD) if _PAD in vocabulary else 0
        encode, longest = _by_words(vocabulary, source.path), None
    tokens, numbers, firsts, warnings = _Tokens(), array.array("q"), [], list[str]()
    # The fingerprint and the bucketed order go by the tokens of stripped lines, as checkpoints of
    # version 0.1 have them. That version took only one file.
    stripped = _Tokens() if source.tokenizer and len(paths) == 1 else tokens
    for path in paths:
        firsts.append(len(numbers))
        lines = text.lines(storage, path, warnings=warnings, strip=False)
        while part := list(itertools.islice(lines, _LINES_AT_ONCE)):
            numbers.extend(number for number, _ in part)
            tokens.add(encoded := list(encode(whole := [line for _, line in part])))
            if stripped is not tokens:
                again = iter(encode([line.strip() for line in whole if line != line.strip()]))
                pairs = zip(whole, encoded, strict=True)
                stripped.add(own if line == line.strip() else next(again) for line, own in pairs)
    if not numbers:
        raise DataError(f"{source.path} has no text")
    values, offsets = tokens.arrays()
    if longest and (cut := np.count_nonzero(np.diff(offsets) >= longest)):
        warnings.append(
            f"{source.tokenizer} truncates at {longest} tokens, which {cut} lines reach. To keep "
            'them whole, set its "truncation" to null'
        )
    index = {
        "tokens": values,
        "offsets": offsets,
        "lines": np.frombuffer(numbers, np.int64),
        "firsts": np.array(firsts),
        "vocabulary": vocabulary,
        "pad": pad,
        "warnings": shortened(warnings),
        "fingerprint": digest(*stripped.arrays(), json.dumps(vocabulary).encode()),
    }
    return index if stripped is tokens else index | {"stripped_offsets": stripped.arrays()[1]}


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
    return lambda lines: ([ids[word] for word in line.split()] for line in lines)


def _hugging_face(path: str, storage: Storage) -> tuple[list[str], int, _Encode, int | None]:
    """The vocabulary, the pad token, the encoder, and the length at which that truncates."""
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
    longest = (document.get("truncation") or {}).get("max_length")
    return vocabulary, pad, lambda lines: (e.ids for e in tokenizer.encode_batch(lines)), longest
