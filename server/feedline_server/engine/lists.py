"""List fields. Their items are the rows of a batch of their own, which the same ops act on."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.fields import Array, indices_in_runs, offsets_of
from feedline.spec.declarations import item_kind
from feedline.wire.layout import Listed
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState
from feedline_server.engine.stages import Place, Stage
from feedline_server.storage.blobs import Blobs
from feedline_server.types.base import (
    Encoding,
    Field,
    LazyColumn,
    List,
    Renderer,
    failures_of_owners,
    holds_bytes,
    rows_of,
)
from feedline_server.types.json_arrays import BadItemError, items_in


class ListColumn(LazyColumn):
    """One column of a batch of items. `failures` are those of their samples."""

    def __init__(self, items: BatchState, name: str, failures: dict[int, str]) -> None:
        self.items, self._name, self._failures = items, name, failures

    @property
    def of_items(self) -> Any:
        return self.items.columns[self._name]

    @property
    def counts(self) -> Array:
        assert self.items.counts is not None
        return self.items.counts

    def lay_out(self) -> Listed:
        column = self.of_items
        return Listed(column.lay_out() if isinstance(column, LazyColumn) else column, self.counts)

    def render(self, out: Any, renderer: Renderer) -> None:
        if isinstance(column := self.of_items, LazyColumn):
            column.render(out.items, renderer)
        self.fail_samples()

    def fail_samples(self) -> None:
        """Those that have a bad item."""
        for row, reason in failures_of_owners(self.items.failures, self.counts).items():
            self._failures.setdefault(row, reason)


@dataclass(frozen=True)
class SplitLists:
    """Starts the batch of items for lists that go together. The first is their leader."""

    fields: tuple[Field, ...]
    # Those of RandomItems, which are made here so that no op works on an item that is left out.
    choices: tuple[tuple[int, Place], ...] = ()

    def run(self, batch: BatchState) -> None:
        lists = {f.name: as_listed(f, batch.columns[f.name], batch.failures) for f in self.fields}
        leader, counts = self.fields[0].name, lists[self.fields[0].name].counts
        for name, column in lists.items():
            for row in np.flatnonzero(column.counts != counts).tolist():
                batch.failures.setdefault(
                    row, f"it has {column.counts[row]} {name} for its {counts[row]} {leader}"
                )
        if batch.failures:
            lists = {name: without_rows(column, batch.failures) for name, column in lists.items()}
        for count, place in self.choices:
            is_kept = _chosen(lists[leader].counts, count, batch.draws.at(*place))
            lists = {name: _with_items(column, is_kept) for name, column in lists.items()}
        counts = lists[leader].counts
        items = replace(
            batch,
            records=batch.records.repeat(counts),
            draws=batch.draws.of_items(counts),
            columns={name: column.items for name, column in lists.items()},
            failures={},
            scope=None,
            counts=counts,
        )
        batch.columns |= {name: ListColumn(items, name, batch.failures) for name in lists}


@dataclass(frozen=True)
class ForItems:
    """Runs stages on the items of the list `name`, and of those that go with it."""

    name: str
    stages: tuple[Stage, ...]
    # The lists that those stages add.
    added: tuple[str, ...] = ()

    def run(self, batch: BatchState) -> None:
        column: ListColumn = batch.columns[self.name]
        for stage in self.stages:
            stage.run(column.items)
        column.fail_samples()
        batch.columns |= {n: ListColumn(column.items, n, batch.failures) for n in self.added}


def as_listed(field: Field, column: Any, failures: dict[int, str]) -> Listed:
    if isinstance(column, Listed):
        return column
    lists = []
    for row, sample in enumerate(rows_of(column)):
        try:
            lists.append(() if row in failures else _items_of(field, sample))
        except BadItemError as error:
            reason = f"in item {error.number}, its {field.name} cannot be used: {error}"
            failures.setdefault(row, reason)
            lists.append(())
        except ValueError as error:
            failures.setdefault(row, f"its {field.name} is no list: {error}")
            lists.append(())
    return Listed([item for each in lists for item in each], np.array([*map(len, lists)], np.int64))


def _items_of(field: Field, sample: Array) -> Sequence[Array]:
    items, item = items_in(sample, item_kind(field.type.kind)), field.item
    is_text = holds_bytes(item) or item.encoding == Encoding.NAMES
    for number, each in enumerate(items if field.type_as(List).is_json else ()):
        is_rounded = item.dtype.kind != "f" and (each.astype(item.dtype) != each).any()
        if holds_bytes(each) != is_text or is_rounded:
            raise BadItemError(number, "it is not of the type that the first samples' items are")
    return items


def without_rows(column: Listed, rows: Collection[int]) -> Listed:
    """It leaves these samples no items."""
    is_kept = np.isin(np.arange(len(column)), list(rows), invert=True)
    return _with_items(column, is_kept.repeat(column.counts))


def _with_items(column: Listed, is_kept: Array) -> Listed:
    items, counts = column.items, np.diff(offsets_of(is_kept)[column.offsets])
    if isinstance(items, Blobs):
        return Listed(Blobs.copied_from(items.addresses[is_kept], items.sizes[is_kept]), counts)
    return Listed(list(itertools.compress(rows_of(items), is_kept)), counts)


def _chosen(counts: Array, count: int, draws: Draws) -> Array:
    """Whether each item is among the `count` of its list that have drawn the lowest numbers."""
    owners = np.arange(len(counts)).repeat(counts)
    order = np.lexsort([draws.of_items(counts).words(1)[:, 0], owners])
    is_kept = np.empty(len(owners), bool)
    is_kept[order] = indices_in_runs(np.zeros_like(counts), counts) < count
    return is_kept
