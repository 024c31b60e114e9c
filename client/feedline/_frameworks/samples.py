"""Single samples, for a `collate_fn` or a `batchify_fn`."""

from __future__ import annotations

import itertools
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._frameworks.folders import Files
from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Csr, offsets_of
from feedline.loader.cursor import Cursor
from feedline.loader.device import on_host
from feedline.loader.options import Options
from feedline.pipeline import Pipeline
from feedline.sources import Source
from feedline.sources._code import Dataset
from feedline.v1 import worker_pb2 as pb

_PICKLE = "pickle"
# The default of an argument for which None has a meaning.
ABSENT: Any = object()


def pipeline_of(data: Any) -> tuple[Pipeline, bool]:
    """Also gives whether it is a framework's own data set, whose samples `unpickled` then gives."""
    if isinstance(data, Pipeline | Source):
        return data if isinstance(data, Pipeline) else Pipeline(data), False
    check_is_data_set(data)
    return Pipeline(source_of(data)), True


def check_is_data_set(data: Any) -> None:
    if isinstance(data, str) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise SpecError(
            f"{data!r:.100} is not a Pipeline, nor a data set with __len__ and __getitem__"
        )


def source_of(data: Any, collator: Any = None) -> Source:
    """Always wrapped alike, so that a checkpoint holds whichever way a data set runs."""
    if isinstance(data, Files):
        return Dataset(_Pickling(data), ragged=["image"]).declare({"image": "image"})
    return Dataset(_Pickling(data, collator), ragged=[_PICKLE])


def seeded(options: Options, seed: int | None) -> Options:
    """With a seed that this process has drawn. Ranks must share one, so they keep theirs."""
    if seed is None or options.resolved_rank().world_size > 1:
        return options
    return replace(options, seed=seed)


def is_for_one_rank(options: Options, is_own_data: bool) -> bool:
    """A framework's loader gives a rank all of an unshuffled data set, as for validation."""
    is_in_order = not (options.shuffle or options.sampling)
    return is_own_data and is_in_order and options.batch_size is not None


def steps_for(size: int, cursor: Cursor) -> int:
    """The steps of an epoch, for a data set whose size may have changed since it began."""
    return replace(cursor.later.steps, size=size).stop


class _Pickling:
    """Samples of any structure reach the trainer as they were made."""

    def __init__(self, dataset: Any, collator: Any = None) -> None:
        # A collator makes whole steps, and then no single sample is needed.
        self._dataset, self.collator = dataset, collator

    @property
    def classes(self) -> Any:
        return getattr(self._dataset, "classes", None) or getattr(self._dataset, "synsets", ())

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if isinstance(self._dataset, Files):
            return self._dataset[index]
        data = b"" if self.collator else pickle.dumps(self._dataset[index], pickle.HIGHEST_PROTOCOL)
        return {_PICKLE: np.frombuffer(data, np.uint8)}


def unpickled(batch: Batch) -> list[Any]:
    """They come from this process's private server, as only that takes an object."""
    return [pickle.loads(row) for row in batch[_PICKLE] if len(row)]


def rows_of(
    values: Mapping[str, Any],
    batch: Batch,
    fields: Sequence[pb.Field],
    split: Callable[[Any], Sequence[Any]],
) -> list[dict[str, Any]]:
    """A dict for each sample, with text and JSON as Python's values, and a list for each list.

    `split` gives any other column's rows.
    """
    if "cu_seq_lens" in batch and all(each.name != "cu_seq_lens" for each in fields):
        raise SpecError("padding_free gives one row, which has no samples to collate; leave it out")
    # An output may have another name than its field.
    described = {id(batch[each.name]): each for each in fields}
    count, columns = len(batch.ids), dict[str, list[Any]]()
    for name, given in values.items():
        field, value = described.get(id(given), pb.Field()), on_host(given)
        if field.is_text and not isinstance(value, np.ndarray):
            rows: list[Any] = [row.tobytes().decode(errors="replace") for row in value]
            rows = [*map(json.loads, rows)] if "json" in field.kind else rows
        elif isinstance(value, Csr):
            rows = [split(value[row : row + 1])[0] for row in range(count)]
        elif isinstance(value, np.ndarray) and not value.ndim:
            rows = [*split(np.full(count, value))]
        else:
            rows = [*split(value)] if len(value) else []
        lists = (
            f.name for f in fields if f.is_list and (f is field or name == f"{f.name}_lengths")
        )
        if list_name := next(lists, None):
            bounds = itertools.pairwise(offsets_of(batch[f"{list_name}_counts"]).tolist())
            rows = [rows[start:stop] for start, stop in bounds]
        columns[name] = rows
    return [{name: rows[row] for name, rows in columns.items()} for row in range(count)]
