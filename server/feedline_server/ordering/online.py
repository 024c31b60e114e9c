"""Where documents lie in rows that are packed as they are read.

A pass shuffles the corpus's blocks, and takes them a group at a time. A window is the next slices
of a group's blocks. Its documents are shuffled and laid end to end, after those of the window
before, and the rows that begin in it are shuffled. So finding a row takes only the count of the
tokens before its window, which a bookmark saves.

Checkpoints depend on these exact places: a change needs a new checkpoint version.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np

from feedline.errors import DataChangedError, DataError, SpecError
from feedline.fields import Array, offsets_of
from feedline.v1.pipeline_pb2 import Packed
from feedline.wire.stream import Bookmark
from feedline_server.draws import key_of
from feedline_server.ordering.lanes import spread
from feedline_server.ordering.order import shuffled
from feedline_server.ordering.packing import Places, spans_in_rows, whole_in_rows
from feedline_server.ordering.records import even_cuts
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread

_WINDOW_SLICES = 16
# A resume reads a group's blocks up to its window. So a group has about this much, within counts.
_GROUP_BYTES, _FEWEST_BLOCKS = 1 << 30, 4
_WINDOWS_KEPT = 4
# A row that is this many windows ahead is worth a look for an index of the counts.
_FAR_WINDOWS = 8


class Slice(NamedTuple):
    """A run of a block's documents, with each one's eos. A bad one has no tokens."""

    # The number of the first in its file.
    first: int
    tokens: Array
    lengths: Array
    # The number and the fault of each bad one.
    faults: Sequence[tuple[int, str]]
    is_last: bool


class Corpus(Protocol):
    # Of each block: its stated size, and about how many slices it has.
    sizes: Array
    slice_counts: Array

    def slices(self, blocks: Sequence[int], numbers: range) -> list[list[Slice]]:
        """For each block, those of these slices that it has."""

    def tallies(self) -> Sequence[Sequence[int]] | None:
        """For each block, the tokens of each slice, if an index has them all."""

    def name(self, block: int, number: int) -> str: ...


class Mark(NamedTuple):
    """Where a window begins, as in a Bookmark."""

    row: int
    passes: int
    group: int
    slice: int
    skip: int


class Spans(NamedTuple):
    """The parts of documents in some rows, row after row."""

    # Each one's block, its document's number, and its first token there.
    places: Array
    # Where its tokens are in memory, for as long as `held` lives.
    addresses: Array
    # As `write_rows` takes them.
    writes: Array
    held: object


class Window:
    def __init__(
        self, mark: Mark, slices: Sequence[tuple[int, Slice]], source: Packed, key: np.uint64 | None
    ) -> None:
        """With no key, the documents keep their order."""
        self.mark, self._length, self._slices = mark, source.length, slices
        self.faults = [(block, *fault) for block, each in slices for fault in each.faults]
        columns = [np.empty((4, 0), np.int64)]
        for block, each in slices:
            numbers = each.first + np.arange(len(each.lengths))
            addresses = (
                each.tokens.ctypes.data + offsets_of(each.lengths)[:-1] * each.tokens.itemsize
            )
            columns.append(
                np.stack([np.full_like(numbers, block), numbers, addresses, each.lengths])
            )
        documents = (every := np.concatenate(columns, axis=1))[:, every[3] > 0]
        if key is not None:
            documents = documents[:, shuffled(np.arange(count := documents.shape[1]), count, key)]
        starts = offsets_of(documents[3])[:-1]
        if not source.split and len(starts):
            order, starts = whole_in_rows(documents[3], source.length)
            documents = documents[:, order]
        self.blocks, self.numbers, self._addresses, lengths = documents
        starts = starts - mark.skip
        self._places = Places.of(np.arange(len(starts)), starts, starts + lengths)
        # With the padding of whole documents' rows.
        self.tokens = int(starts[-1] + lengths[-1]) + mark.skip if len(starts) else 0
        self.tokens += 0 if source.split else -self.tokens % source.length
        self.rows = -((mark.skip - self.tokens) // source.length)
        # The tokens that its last row lacks, or that the row of the window before still does.
        self.lacking = mark.skip + self.rows * source.length - self.tokens

    def spans(self, rows: Array, owners: Array) -> Spans:
        """Row -1 has its first tokens. `owners` are the rows that the spans are written to."""
        documents, reads, writes = spans_in_rows(self._places, rows, self._length, False)
        writes[:, 0] = owners[writes[:, 0]]
        places = np.column_stack([self.blocks[documents], self.numbers[documents], reads[:, 0]])
        size = self._slices[0][1].tokens.itemsize if self._slices else 0
        return Spans(places, self._addresses[documents] + reads[:, 0] * size, writes, self)


class _Passed(NamedTuple):
    """What is remembered of a window."""

    tokens: int
    following: Mark


class OnlineRows:
    """The endless rows of one order. With no seed, the rows are not shuffled."""

    def __init__(self, corpus: Corpus, source: Packed, seed: int | None) -> None:
        self._corpus, self._source, self._seed = corpus, source, seed
        is_shuffled, count = seed is not None or source.HasField("seed"), len(corpus.sizes)
        most = min(max(_GROUP_BYTES // max(corpus.sizes.mean(), 1), _FEWEST_BLOCKS), _WINDOW_SLICES)
        self._cuts = even_cuts(count, math.ceil(count / most) if is_shuffled else count)
        self._is_shuffled, self._groups = is_shuffled, len(self._cuts) - 1
        self._order = functools.lru_cache(2)(self._order_of_pass)
        self._pass_rows = functools.lru_cache(4)(self._estimate_pass_rows)
        self._lock = threading.RLock()
        self._marks, self._passed = [Mark(0, 0, 0, 0, 0)], dict[Mark, _Passed]()
        # The tokens that bookmarks say their windows have.
        self._stated: dict[Mark, int] = {}
        self._futures: weakref.WeakValueDictionary[Mark, Future[Window]]
        self._futures = weakref.WeakValueDictionary()
        self._recent: collections.deque[Future[Window]] = collections.deque(maxlen=_WINDOWS_KEPT)
        # By the first row from their windows on: the name and the fault of each bad document.
        self.faults: dict[int, dict[str, str]] = {}
        self._activity = Activity(f"tokenizing the documents from {corpus.name(0, 0)} on")

    def learn(self, bookmarks: Iterable[Bookmark]) -> None:
        for each in bookmarks:
            mark = Mark(each.row, each.passes, each.group, each.slice, each.skip)
            if each.group >= self._groups or each.skip >= self._source.length:
                raise SpecError("a bookmark does not fit its part; use an earlier checkpoint")
            if mark not in self._stated:
                self._stated[mark] = each.tokens
                self._note(mark)

    def bookmark(self, row: int, context: Context) -> Bookmark:
        mark = self._mark_at(row, context)
        tokens, following = self._passed[mark]
        return Bookmark(*mark, tokens, self._pass_rows(following))

    def prepare(self, rows: Array, context: Context) -> object:
        """Waits for the windows of these rows, and begins the one after them."""
        held = self.spans(rows, context).held
        if len(rows):
            self._future(self._passed[self._mark_at(int(rows.max()), context)].following)
        return held

    def spans(self, rows: Array, context: Context) -> Spans:
        found, left = [], np.argsort(rows, kind="stable")
        while len(left):
            window = self._window(self._mark_at(int(rows[left[0]]), context), context)
            count = np.searchsorted(rows[left], window.mark.row + window.rows)
            own, left = left[:count], left[count:]
            found += self._spans_in(window, rows[own] - window.mark.row, own, context)
        empty = np.empty((0, 3), np.int64)
        places, addresses, writes, held = zip(
            Spans(empty, rows[:0], empty, None), *found, strict=True
        )
        order = np.argsort(np.concatenate(writes)[:, 0], kind="stable")
        joined = (np.concatenate(each)[order] for each in (places, addresses, writes))
        return Spans(next(joined), next(joined), next(joined), held)

    def rows_with(self, block: int, number: int, stop: int, context: Context) -> Iterator[int]:
        """Those before `stop` that hold a document."""
        for passes in range(self._mark_at(stop - 1, context).passes + 1 if stop else 0):
            place = np.flatnonzero(self._order(passes) == block)[0]
            target = passes, int(np.searchsorted(self._cuts, place, "right")) - 1
            self._leap(target=target)
            mark = max(each for each in self._marks if each[1:4] <= (*target, 0))
            while mark[1:3] <= target and mark.row <= stop:
                window = self._window(mark, context)
                if ((window.blocks == block) & (window.numbers == number)).any():
                    rows = np.arange(mark.row - bool(mark.skip), mark.row + window.rows)
                    spans = self.spans(rows := rows[rows < stop], context)
                    is_it = (spans.places[:, :2] == (block, number)).all(axis=1)
                    yield from rows[spans.writes[is_it, 0]].tolist()
                    break
                mark = self._passed[mark].following

    def _estimate_pass_rows(self, mark: Mark) -> int:
        """From the rows before this mark, and the share of the slices that they took."""
        counts = self._corpus.slice_counts[self._order(mark.passes)]
        first, stop = self._cuts[mark.group : mark.group + 2]
        done = counts[:first].sum() + np.minimum(counts[first:stop], mark.slice).sum()
        return max(1, round(mark.row / (mark.passes + float(done / counts.sum()))))

    def _spans_in(
        self, window: Window, rows: Array, owners: Array, context: Context
    ) -> list[Spans]:
        # A last row that is not full stays last, as the next window ends it.
        whole, mark = window.rows - bool(window.lacking), window.mark
        is_whole = rows < whole
        if self._seed is not None:
            rows[is_whole] = shuffled(rows[is_whole], whole, self._key(b"online rows", *mark[1:4]))
        found, owners = [window.spans(rows, owners)], owners[~is_whole]
        while len(owners) and (mark := self._passed[mark].following).skip:
            window = self._window(mark, context)
            found.append(window.spans(np.full(len(owners), -1), owners))
            if window.tokens >= mark.skip:
                break
        return found

    def _mark_at(self, row: int, context: Context) -> Mark:
        has_leapt = False
        while True:
            with self._lock:
                mark = self._marks[bisect.bisect_left(self._marks, (row + 1,)) - 1]
            if mark not in self._passed:
                self._window(mark, context)
            tokens, following = self._passed[mark]
            if row < following.row:
                return mark
            if following.passes and not any(following[2:]) and self._source.split:
                # Every pass has as many rows.
                passes = row // (length := following.row // following.passes)
                self._note(Mark(passes * length, passes, 0, 0, 0))
            elif not has_leapt and (row - mark.row) * self._source.length > _FAR_WINDOWS * tokens:
                has_leapt = True
                self._leap(row=row)

    def _leap(self, row: int = 0, target: tuple[int, int] | None = None) -> None:
        """Notes the mark of a row's window, or of a pass's group, if an index has the counts."""
        length = self._source.length
        if not self._source.split or (tallies := self._corpus.tallies()) is None:
            return
        totals = np.fromiter(map(sum, tallies), np.int64)
        if not (rows := -(-int(totals.sum()) // length)):
            return
        passes, place = target[0] if target else row // rows, row % rows * length
        before = offsets_of(totals[order := self._order(passes)])[self._cuts[:-1]]
        group = target[1] if target else int(np.searchsorted(before, place, "right")) - 1
        blocks = order[slice(*self._cuts[group : group + 2])]
        step, start, first = _slices_each(len(blocks)), int(before[group]), 0
        while not target:
            tokens = sum(sum(tallies[block][first : first + step]) for block in blocks)
            if start + tokens > place:
                break
            start, first = start + tokens, first + step
        self._note(Mark(passes * rows - -start // length, passes, group, first, -start % length))

    def _note(self, mark: Mark) -> None:
        with self._lock:
            place = bisect.bisect_left(self._marks, mark)
            if self._marks[place : place + 1] != [mark]:
                self._marks.insert(place, mark)

    def _window(self, mark: Mark, context: Context) -> Window:
        return context.result_of(self._future(mark), self._activity)

    def _future(self, mark: Mark) -> Future[Window]:
        with self._lock:
            future = self._futures.get(mark)
            if future is None or (future.done() and future.exception()):
                future = self._futures[mark] = on_own_thread(lambda: self._load(mark), "window")
            with contextlib.suppress(ValueError):
                self._recent.remove(future)
            self._recent.append(future)
            return future

    def _load(self, mark: Mark) -> Window:
        corpus, (_, passes, group, first, _) = self._corpus, mark
        blocks = self._order(passes)[slice(*self._cuts[group : group + 2])].tolist()
        found = corpus.slices(blocks, numbers := range(first, first + _slices_each(len(blocks))))
        slices = [(block, each) for block, own in zip(blocks, found, strict=True) for each in own]
        key = self._key(b"online documents", *mark[1:4]) if self._source.HasField("seed") else None
        window = Window(mark, slices, self._source, key)
        if self._stated.get(mark, window.tokens) != window.tokens:
            raise DataChangedError(
                f"the documents around {corpus.name(blocks[0], 0)} have other tokens than when the "
                "checkpoint was saved; restore the files, and the version of the tokenizers library"
            )
        following = Mark(mark.row + window.rows, passes, group, numbers.stop, window.lacking)
        if all(own[-1].is_last for own in found if own):
            following = following._replace(group=group + 1, slice=0)
        faults = {corpus.name(block, number): why for block, number, why in window.faults}
        if faults:
            self.faults[mark.row] = self.faults.get(mark.row, {}) | faults
        if following.group == self._groups:
            following = Mark(following.row, passes + 1, 0, 0, 0)
            if not following.row:
                first_fault = [*self.faults.get(0, {}).items()][:1]
                cause = "".join(f". {name} is bad: {why}" for name, why in first_fault)
                raise DataError(f"Packed finds no tokens in {corpus.name(0, 0)} and on{cause}")
        self._passed[mark] = _Passed(window.tokens, following)
        self._note(following)
        self._activity.advance()
        return window

    def _order_of_pass(self, passes: int) -> Array:
        count = len(self._corpus.sizes)
        if not self._is_shuffled:
            return np.arange(count)
        return spread(count, self._key(b"online blocks", passes))

    def _key(self, purpose: bytes, *coordinates: int) -> np.uint64:
        return key_of(purpose, self._source.seed, self._seed or 0, *coordinates)


def _slices_each(blocks: int) -> int:
    return max(1, _WINDOW_SLICES // blocks)
