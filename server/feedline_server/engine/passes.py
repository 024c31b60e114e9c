"""Goes once through a source, file by file, and keeps what some work makes of each in the index.

Tokens, lengths, filters, class names and packing all come this way.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array
from feedline.v1.worker_pb2 import Timing
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools, in_slices
from feedline_server.engine.stages import Stage
from feedline_server.ordering.records import Choice
from feedline_server.sources.base import Reader, ReadOptions, Unit, units_in
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import TRANSIENT, Job, Piece, pieces_of
from feedline_server.storage.storage import Storage
from feedline_server.system.activity import Activity
from feedline_server.system.context import AllCores, Context
from feedline_server.usercode.policy import CodeFault

# A part of every key. It changes whenever the same work would make another piece.
_VERSION = 1
# If a source gives less of a unit than this, only that much is worked on.
_LEAST_SHARE = 1 / 8
# Of the samples that go through the stages together.
_BYTES_AT_ONCE, _MOST_AT_ONCE, _MOST_OF_CODE_AT_ONCE = 2 << 20, 1 << 16, 256
_log = logging.getLogger(__name__)


class Done(NamedTuple):
    units: list[Unit]
    # None where the source gives none of the unit.
    pieces: list[Piece | None]
    # Each unit's first record, and then the count.
    firsts: Array

    def places(self, records: Array) -> tuple[Array, Array]:
        """Each record's unit, and its row there."""
        units = np.searchsorted(self.firsts, records, "right") - 1
        return units, records - self.firsts[units]


def each_unit(
    reader: Reader,
    fields: Collection[str],
    kind: str,
    work: object | Callable[[Unit], object],
    build: Callable[[Unit, Array], Index],
    storage: Storage,
    doing: str,
    is_exact: bool = False,
) -> Done:
    """`build` gets a unit and the records to work on. `work` is all else that it depends on.

    Those are all the unit's, so that other subsets share the piece, unless it `is_exact`.
    """

    def job_of(unit: Unit, choice: Choice) -> Job:
        count = unit.stop - unit.first
        if choice.size >= _LEAST_SHARE * count and not is_exact and unit.key:
            choice = Choice(count, "", partial(np.arange, unit.first, unit.stop))
        key = [_VERSION, unit.key, choice.key, work(unit) if callable(work) else work]
        size = unit.size * choice.size // count
        return Job(key if unit.key else None, lambda: build(unit, choice.records()), size)

    units = units_in(reader, fields)
    choices = [reader.info.ids.among(unit.first, unit.stop) for unit in units]
    jobs = [job_of(*each) for each in zip(units, choices, strict=True) if each[1].size]
    total = sum(each.size for each in choices)
    with storage.activity.stage(printable(doing), total, "samples"):
        found = iter(pieces_of(storage, kind, jobs, doing))
    pieces = [next(found) if each.size else None for each in choices]
    return Done(units, pieces, np.array([*(unit.first for unit in units), units[-1].stop]))


@contextlib.contextmanager
def watched(context: Context, activity: Activity) -> Iterator[None]:
    """Meanwhile whoever waits for the context is shown this activity."""
    before, context.activity = context.activity, activity
    try:
        yield
    finally:
        context.activity = before


class Scan:
    """Takes records through stages, a run at a time."""

    def __init__(
        self,
        reader: Reader,
        stages: Sequence[Stage],
        fields: Collection[str],
        tools: Tools,
        context: Context,
        is_costly: bool,
    ) -> None:
        """It `is_costly` if a sample may be large or slow. Otherwise it may use all the cores."""
        self._reader, self._stages, self._fields = reader, stages, tuple(fields)
        self._tools, self._is_costly = tools, is_costly or reader.info.runs_code
        self.context, self._footprint = context, Footprint()

    def batches(
        self,
        unit: Unit,
        records: Array,
        take: Callable[[BatchState], None],
        ids: Array | None = None,
        most: int = _MOST_AT_ONCE,
    ) -> None:
        """`take` may be given a batch again, if it raises TooLargeError. `ids` key the draws."""

        def work(first: int, rows: slice) -> None:
            own, draws = records[first:][rows], Draws(0, 0, seeded[first:][rows])
            given = self._reader, own, self._tools, inner, self._footprint
            batch = BatchState(*given, draws, options, Timing())
            for stage in self._stages:
                stage.run(batch)
            refuse_faults_of_code(self._reader, own, batch.failures)
            take(batch)

        context, activity = self.context, self._tools.storage.activity
        inner = context if self._is_costly or most < _MOST_AT_ONCE else AllCores(context)
        options = ReadOptions(context=context, only=self._fields, is_scan=True)
        seeded = records - unit.first if ids is None else ids
        most = min(most, _MOST_OF_CODE_AT_ONCE) if self._is_costly else most
        step = max(1, min(most, _BYTES_AT_ONCE * (unit.stop - unit.first) // max(unit.size, 1)))
        step = most if self._is_costly else step
        with watched(context, activity):
            for first in range(0, len(records), step):
                context.check()
                run, costly = records[first : first + step], self._is_costly
                in_slices(self._reader, self._footprint, run, context, partial(work, first), costly)
                activity.advance(len(run), "samples")

    def finish(self) -> None:
        """The call that it was made for ends. A piece may still have to be built again."""
        self.context = Context()
        if self._tools.runner is not None and self._tools.runner.digest:
            self._tools.runner.rest()

    def marked(self, index: Index) -> Index:
        """So that it is not kept, if it was made by code that might not make it again."""
        objection = self._tools.runner and self._tools.runner.objection
        if objection:
            _warn_once(objection)
        return index | {TRANSIENT: bool(objection)}


@functools.cache
def _warn_once(objection: str) -> None:
    _log.warning("every opening goes through the data again, as %s", printable(objection))


def refuse_faults_of_code(reader: Reader, records: Array, failures: dict[int, str]) -> None:
    """Another worker might not meet the same fault, and would then plan other batches."""
    for row, reason in failures.items():
        if isinstance(reason, CodeFault):
            raise DataError(
                f"{printable(reader.name(int(records[row])))} must be read to plan the batches, "
                f"and {reason}\nFix that code, or leave the sample out with `select`"
            )
