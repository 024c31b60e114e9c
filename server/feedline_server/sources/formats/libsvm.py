"""LibSVM: a label, then index:value pairs, on each line. Read as scikit-learn reads it."""

from __future__ import annotations

import array
import itertools
import math
from dataclasses import replace

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import check_size
from feedline_server.digest import digest
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    ReadOptions,
    Samples,
    opens,
    run_lengths,
    runs,
    typed_labels,
)
from feedline_server.sources.formats.indexed import IndexedFile
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import BadLines, lines
from feedline_server.system.refusing import refuse
from feedline_server.types.base import Sparse, field_of, schema_of

_FORM = "each line must be a label, then index:value pairs with rising indices, between spaces"


@opens(pb.LibSVM)
class LibSVMReader(IndexedFile):
    def __init__(self, source: pb.LibSVM, opening: OpenContext) -> None:
        storage, paths = opening.storage, [source.path]
        super().__init__(storage, paths, "libsvm", source.query_id, lambda: _build(source, storage))
        (lowest, lowest_line), (highest, highest_line) = self._index["extremes"]
        self._first = int(not source.zero_based if source.HasField("zero_based") else lowest > 0)
        self._width = source.num_features or max(highest + 1 - self._first, 1)
        if lowest < self._first:
            raise DataError(
                f"{source.path}, line {lowest_line}: it has index 0; pass zero_based=True"
            )
        if highest - self._first >= self._width:
            raise DataError(
                f"{source.path}, line {highest_line}: index {highest} is past num_features="
                f"{self._width}; raise that to {highest + 1 - self._first}"
            )
        # With a stated width, its columns must agree with those of other files.
        is_unclear = not source.HasField("zero_based") and 1 < lowest <= highest
        if is_unclear and highest < source.num_features:
            refuse(
                SpecError(
                    f"{source.path} has neither index 0 nor 1, so it does not show where its "
                    "indices count from; pass zero_based=False if from 1, or zero_based=True"
                )
            )
        sparse = Sparse(guessed_first_index=None if source.HasField("zero_based") else self._first)
        features = field_of("features", np.float32, (self._width,), sparse)
        shape = (-1,) if "label_offsets" in self._index else ()
        label = field_of("label", self._index["label"].dtype, shape)
        self.info = replace(
            self.info,
            schema=schema_of([features, label, *[field_of("qid", np.int64)] * source.query_id]),
            fingerprint=digest(self.info.fingerprint.encode(), np.array([self._first])),
        )

    def lengths(self, name: str, records: Array) -> Array:
        return run_lengths(self._index["label_offsets" if name == "label" else "offsets"], records)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        self._check_unchanged(records)
        check_size(12 * self.lengths("features", records).sum())
        index = self._index
        chosen, lengths = runs(index["offsets"], records)
        columns = index["indices"][chosen] - self._first
        features = Csr(
            index["values"][chosen], columns, offsets_of(lengths), (len(records), self._width)
        )
        if "label_offsets" in index:
            chosen, lengths = runs(index["label_offsets"], records)
            label = Ragged(index["label"][chosen], lengths[:, None])
        else:
            label = index["label"][records]
        queries = {"qid": index["qid"][records]} if "qid" in index else {}
        return Samples({"features": features, "label": label, **queries})


def _build(source: pb.LibSVM, storage: Storage) -> Index:
    path, labels, values = source.path, array.array("d"), array.array("f")
    indices, ends, numbers = array.array("q"), array.array("q", [0]), array.array("q")
    label_counts, queries = array.array("q"), array.array("q")
    with BadLines(path) as bad:
        for number, line in lines(storage, path, bad):
            if words := line.partition("#")[0].split():
                before = len(labels)
                try:
                    labels.extend(_labels_in(words.pop(0)) if ":" not in words[0] else ())
                    has_query = bool(words) and words[0].startswith("qid:")
                    _parse(words[has_query:], indices, values)
                    if source.query_id and not has_query:
                        raise ValueError("it has no qid after its label, which query_id=True needs")
                    if source.query_id:
                        queries.append(int(words[0].removeprefix("qid:")))
                except (ValueError, OverflowError) as error:
                    bad.add(number, f"{error}; {_FORM}")
                ends.append(len(indices))
                numbers.append(number)
                label_counts.append(len(labels) - before)
        # A sample may have no label only where others have several.
        is_multilabel = max(label_counts, default=0) > 1
        faulty = {number for number, _ in bad.faults}
        for number, count in zip(numbers, label_counts, strict=True):
            if not count and number not in faulty and not is_multilabel:
                bad.add(number, f"it has no label; {_FORM}")
    if not numbers:
        raise DataError(f"{path} has no samples")
    index = {
        "label": typed_labels(np.frombuffer(labels, np.float64)),
        "offsets": np.frombuffer(ends, np.int64),
        "indices": np.frombuffer(indices, np.int64),
        "values": np.frombuffer(values, np.float32),
    }
    if is_multilabel:
        index["label_offsets"] = offsets_of(np.frombuffer(label_counts, np.int64))
    if queries:
        index["qid"] = np.frombuffer(queries, np.int64)
    places = [index["indices"].argmin(), index["indices"].argmax()] if indices else []
    extremes = [[indices[at], numbers[np.searchsorted(ends, at, "right") - 1]] for at in places]
    return {
        **index,
        "fingerprint": digest(*index.values()),
        "lines": np.frombuffer(numbers, np.int64),
        "extremes": extremes or [[1, 0], [0, 0]],
    }


def _labels_in(word: str) -> list[float]:
    labels = sorted(map(float, word.split(",")))
    if not all(map(math.isfinite, labels)):
        raise ValueError(f"the label is {word[:40]}")
    return labels


def _parse(words: list[str], indices: array.array[int], values: array.array[float]) -> None:
    """Appends a line's features."""
    pairs = [word.partition(":") for word in words]
    if lone := [index for index, colon, _ in pairs if not colon]:
        raise ValueError(f"{lone[0][:40]!r} is not index:value")
    row = [int(index) for index, _, _ in pairs]
    if any(before >= index for before, index in itertools.pairwise([-1, *row])):
        raise ValueError("an index is negative, repeated or out of order")
    indices.extend(row)
    values.extend([float(value) for _, _, value in pairs])
