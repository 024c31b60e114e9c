"""A batch on its way through the stages, and the memory that it may take."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.fields import Array
from feedline.v1.worker_pb2 import Timing
from feedline.wire import layout
from feedline.wire.layout import check_size
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.draws import Draws
from feedline_server.kernels.backend import Backend
from feedline_server.sources.base import Reader, ReadOptions, read_sizes
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context
from feedline_server.types.base import LazyColumn, Renderer, Scope
from feedline_server.usercode.forms import COPIES
from feedline_server.usercode.policy import DECODE, Call
from feedline_server.usercode.runner import Runner

# About the most that one batch has in hand at once. A larger one is made in slices.
SLICE_BYTES = 128 << 20


class TooLargeError(Exception):
    """These samples would take too much memory together. The Footprint now tells how much."""


@dataclass
class Footprint:
    """The bytes that a sample has lately taken between stages."""

    per_sample: int = 0

    def note(self, size: int, rows: int) -> None:
        if rows:
            self.per_sample = max(COPIES * size // rows, int(0.9 * self.per_sample))

    def expect(self, size: int, rows: int) -> None:
        """Before the bytes are taken, within `in_slices`."""
        self.note(size, rows)
        if rows > 1 and COPIES * size > 1.5 * SLICE_BYTES:
            raise TooLargeError


def in_slices(
    reader: Reader,
    footprint: Footprint,
    records: Array,
    context: Context,
    work: Callable[[slice], None],
    is_costly: bool = True,
) -> None:
    """Calls `work` for runs of these samples in turn, each within the context's memory."""
    if not is_costly:
        work(slice(0, len(records)))
        return
    read_bytes, first = read_sizes(reader, records), 0
    if not reader.info.runs_code:
        check_size(int(read_bytes.sum()))
    while True:
        needs = np.cumsum(read_bytes[first:] + footprint.per_sample)
        least, whole = needs[[0, -1]].tolist() if len(needs) else (0, 0)
        with context.memory(max(least, min(whole, SLICE_BYTES)), least) as granted:
            stop = first + int(np.searchsorted(needs, granted, "right"))
            with contextlib.suppress(TooLargeError):
                work(slice(first, stop))
                first = stop
        if first == len(records):
            return


@dataclass(frozen=True)
class BatchDecoders:
    """Decodes a batch's sound and video in the job's own processes.

    libsndfile and FFmpeg parse far more than image decoders do. There, a crash or a hang costs one
    sample, and their calls back into Python do not hold the worker's GIL.

    It does not refer to its BatchState, as a cycle would keep the batch's files in memory.
    """

    runner: Runner
    reader: Reader
    records: Array
    context: Context
    footprint: Footprint
    failures: dict[int, str]
    timing: Timing
    # For the items of lists: the number of their samples, which is what a batch is sliced by.
    samples: int | None = None

    def call(
        self, function: Callable[..., Any], name: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, dict[str, Array]]:
        def name_of(number: int) -> str:
            return self.reader.name(int(self.records[rows[number]]))

        rows, made = list(arguments), {}
        call = Call(f"{function.__module__}:{function.__name__}", role=DECODE)
        given = list(arguments.values()), np.zeros(len(rows), np.int64), name_of, self.context
        outcomes, seconds = self.runner.map(call, *given) if rows else ([], 0.0)
        self.timing.decode += seconds
        for row, outcome in zip(rows, outcomes, strict=True):
            if isinstance(outcome, str):
                # Its type says whose fault it is.
                reason = type(outcome)(f"its {name} cannot be used: {outcome}")
                self.failures.setdefault(row, reason)
            else:
                made[row] = outcome
        return made

    def expect(self, size: int) -> None:
        self.footprint.expect(size, self.samples or len(self.records))


Allocate = Callable[[int], Array]


@dataclass(frozen=True)
class Tools:
    backend: Backend
    sandbox: Sandbox
    runner: Runner
    # For the files that ops name.
    storage: Storage


@dataclass
class BadPartners:
    """The samples that a batch's mosaics have drawn, and found to be bad.

    Each is reported at its own step, so here another takes its place. Damage may show in only a
    part of an image, so a key names the sample that drew it too.
    """

    # Gives the rows of a batch that has just been read whose files crash a decoder.
    crashes_in: Callable[[BatchState], dict[int, str]] = lambda batch: {}
    known: set[Hashable] = dataclasses.field(default_factory=set)
    _watched: list[tuple[Sequence[Hashable], dict[int, str], Array, dict[int, str]]] = (
        dataclasses.field(default_factory=list)
    )

    def learn(self, keys: Sequence[Hashable], failures: dict[int, str]) -> bool:
        """Takes the failures of a batch of partners. Tells whether any was not known."""
        new = {keys[row] for row in failures} - self.known
        self.known |= new
        return bool(new)

    def watch(
        self,
        keys: Sequence[Hashable],
        failures: dict[int, str],
        owners: Array,
        of_owners: dict[int, str],
    ) -> None:
        """For partners that are yet to be decoded. `owners` has the row of each one's sample."""
        self._watched.append((keys, failures, owners, of_owners))

    def spoil_batch(self) -> bool:
        """Once it is rendered: whether it must be made again, with other partners."""
        watched, self._watched = self._watched, []
        for keys, failures, owners, of_owners in watched:
            if self.learn(keys, failures):
                return True
            # A known one is taken only as the last resort, which is the sample itself.
            for row, reason in failures.items():
                of_owners.setdefault(int(owners[row]), reason)
        return False


@dataclass
class BatchState:
    reader: Reader
    records: Array
    tools: Tools
    context: Context
    footprint: Footprint
    draws: Draws
    options: ReadOptions
    timing: Timing
    # Each is as its type holds it, or is a LazyColumn.
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    # The fields that the next op gives one geometry.
    scope: Scope | None = None
    # If its rows are the items of lists: how many each sample has.
    counts: Array | None = None
    bad_partners: BadPartners = dataclasses.field(default_factory=BadPartners)

    def name_of(self, row: int) -> str:
        return self.reader.name(int(self.records[row]))

    @property
    def decoders(self) -> BatchDecoders:
        given = self.reader, self.records, self.context, self.footprint, self.failures, self.timing
        samples = None if self.counts is None else len(self.counts)
        return BatchDecoders(self.tools.runner, *given, samples)

    def render(
        self, names: Iterable[str], allocate: Allocate, labels: dict[str, Array] | None = None
    ) -> layout.Packed:
        """Lays these fields out in one buffer, after the labels, and makes the lazy ones in it."""
        chosen = {name: self.columns[name] for name in names}
        lazy = {name: each for name, each in chosen.items() if isinstance(each, LazyColumn)}
        planned = {name: column.lay_out() for name, column in lazy.items()}
        packed = layout.pack((labels or {}) | chosen | planned, allocate)
        if lazy:
            renderer = Renderer(self.tools.backend, self.context.run, self.timing)
            columns = layout.unpack(*packed)
            views = collections.defaultdict(list)
            for name, column in lazy.items():
                if column.trunk is None:
                    column.render(columns[name], renderer)
                else:
                    views[column.trunk].append((column, columns[name]))
            for trunk, own in views.items():
                trunk.render_views(own, renderer)
        return packed
