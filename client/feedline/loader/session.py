"""A Loader once it is connected: turns a cursor into that step's batch."""

from __future__ import annotations

import atexit
import contextlib
import copy
import itertools
import logging
import os
import secrets
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from feedline._version import __version__
from feedline.batch import Batch, Origin
from feedline.errors import (
    DATA_REMEDY,
    PIPELINE_REMEDY,
    FeedlineError,
    SampleError,
    SpecError,
    printable,
)
from feedline.fields import Array
from feedline.loader import buckets, numbering, steering, tokens
from feedline.loader.cursor import Cursor, Opening, Order, Schedule, Steps
from feedline.loader.device import as_levels
from feedline.loader.launcher import Rank
from feedline.loader.options import Options
from feedline.loader.outputs import Padder, check_bucket_by
from feedline.loader.progress import Progress
from feedline.loader.sampling import ENDLESS, Listing
from feedline.loader.scheduler import Delivery
from feedline.loader.stats import Stats
from feedline.loader.transport.fetcher import Fetcher
from feedline.loader.transport.membership import Membership, StartCheck
from feedline.loader.transport.service import Attachments, GroupCounter, Service, Wait
from feedline.spec.parts import replace_urls, urls_in, with_layout
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.v1.pipeline_pb2 import LAYOUT_WHOLE
from feedline.v1.worker_pb2 import Caller, DescribeRequest, Failure, Field, TraceRequest
from feedline.wire import child, layout, limits, names
from feedline.wire.layout import Listed
from feedline.wire.stream import GROUPS, Plan

_log = logging.getLogger("feedline")
# By default an epoch may skip 1% of a rank's samples, or this many if that is more.
_FEW_SKIPS = 16
_CODE_REMEDY = 'Fix that code, or pass on_error="skip" if it is meant to fail on some samples'
# The processes whose first Loader has been logged. A forked child has a first one of its own.
_introduced: set[int] = set()
_on_private_servers: weakref.WeakSet[Session] = weakref.WeakSet()


@atexit.register
def _leave_private_servers() -> None:
    """It runs before they are stopped, as that was registered first."""
    for session in list(_on_private_servers):
        session.close()


def _introduce(resolved: Rank, service: Service) -> None:
    if os.getpid() in _introduced:
        return
    _introduced.add(os.getpid())
    workers = f"it reads from the workers of {printable(service.address)}"
    if private := service.private:
        source = "FEEDLINE_THREADS" if "FEEDLINE_THREADS" in os.environ else private.share.source
        count = private.threads()
        workers = f"its private server has {count} thread{'s' * (count != 1)}, from {source}"
    # srun sets the same variables for tasks that have nothing to do with each other.
    is_doubtful = resolved.world_size > 1 and resolved.source.startswith("SLURM_")
    _log.log(
        logging.WARNING if is_doubtful else logging.INFO,
        "Feedline: this process is rank %d of %d, from %s; %s.",
        *(resolved.rank, resolved.world_size, resolved.source, workers),
    )


def _remedy_for(failure: Failure) -> str:
    if failure.in_pipeline:
        return PIPELINE_REMEDY
    return _CODE_REMEDY if failure.in_code else DATA_REMEDY


def _usage(progress: Progress) -> dict[str, dict[str, Any]]:
    cursor, bookmarks = progress.cursor, progress.history.bookmarks
    return steering.usage(Plan.of(cursor.current.order.stream), cursor.position, bookmarks)


class Session:
    def __init__(
        self,
        options: Options,
        stats: Stats,
        takes_levels: bool = False,
        only_describes: bool = False,
        listing: Listing | None = None,
        unwanted_among: Callable[[Sequence[Field]], list[str]] = lambda _: [],
    ) -> None:
        """With `takes_levels`, batches hold Levels in place of the fields that can travel so."""
        if child.LOADING_USERS_CODE in os.environ:
            raise SpecError(
                "a worker imported this script to find its Dataset or Map, and that started a "
                'Loader; put the training under `if __name__ == "__main__":`'
            )
        self._options = options
        self._stats = stats
        self._listing = listing
        self._cut = options.cut() if listing else None
        self._pid = os.getpid()
        self._skipped: set[int | str] = set()
        self._skipped_epoch = -1
        self._notices_shown = 0
        # Ctrl-C can land anywhere, the fetcher's reset included. This is set until a reset ends.
        self._distrusts_fetcher = False
        self._resolved = resolved = options.resolved_rank()
        self.rank, self.world_size = resolved.rank, resolved.world_size
        self.job = options.job or names.unnamed(self.rank)
        caller = Caller(
            job=self.job,
            rank=self.rank,
            session=secrets.token_hex(16),
            version=__version__,
            timeout=options.timeout,
        )
        spec = options.job_spec(self.world_size)
        attachments = Attachments(options.pipeline, options.address is None)
        spec.pipeline.CopyFrom(attachments.message)
        with_layout(spec.pipeline.source, options.chosen_layout)
        urls = set(urls_in(spec.pipeline))
        pins = {url: pin for url, pin in options.pins if url in urls}
        replace_urls(spec.pipeline, pins)
        self.spec = spec
        # How many different batches a step has.
        self._groups = spec.world_size
        self._parts = parts = contextlib.ExitStack()
        try:
            self._service = service = Service(
                options.address, options.credentials, caller, attachments
            )
            parts.callback(service.close)
            if service.private:
                _on_private_servers.add(self)
            with contextlib.closing(Wait(options.timeout, spec.on_error == "skip")) as wait:
                request = DescribeRequest(pipeline=spec.pipeline, caller=caller)
                if spec.bucket_by:
                    request.order.budget = spec.batch_budget
                    request.order.bucket_by = spec.bucket_by
                if options.asks_for_buckets:
                    request.order.bucket_step = spec.global_batch_size
                    request.order.bucket_ranks = self._groups
                    request.order.bucket_rest = spec.last_batch
                self.description = service.describe(request, wait)
            data = self.description
            for pipeline in (spec.pipeline, request.pipeline):
                replace_urls(pipeline, data.pins)
            laid_out = spec.pipeline.source.layout if data.is_relaid else LAYOUT_WHOLE
            # A part that is added later may be one that the layout matters for.
            laid_out = options.chosen_layout if data.parts else laid_out
            self.opening = Opening(laid_out, tuple(sorted((pins | dict(data.pins)).items())))
            service.ops_digest = self.description.ops_digest
            if not only_describes:
                _introduce(resolved, service)
            spec.size, spec.fingerprint = self.description.size, self.description.fingerprint
            for warning in self.description.warnings:
                warnings.warn(printable(warning), stacklevel=4)
            self._skip_or_raise_unreadable()
            parts.callback(numbering.register(self.description))
            schedule = self._schedule_of(spec)
            stats.advise_for(data, schedule.order)
            self.check_steps(schedule.steps)
            unwanted = unwanted_among(data.fields)
            for field in [each for each in data.fields if each.name in unwanted]:
                data.fields.remove(field)
            self._flattener = tokens.Flattener(data.fields) if options.padding_free else None
            unflattened = [
                f for f in data.fields if not (self._flattener and self._flattener.has(f))
            ]
            self._padder = Padder(options.padded, unflattened)
            if options.token_weight:
                tokens.check_has_labels(data.fields)
            self.bucketed = buckets.bucketed_among(data.fields)
            is_counted = data.groups and not data.parts
            counter = GroupCounter(service, request, data) if is_counted else None
            self.progress = progress = Progress(Cursor.of(0, 0, schedule, schedule, counter))
            # The history that a step's bookmarks have last gone into, and those.
            self._bookmarked = progress.history, ""
            stats.parts = partial(_usage, progress) if data.parts else dict
            # The fingerprint tells layouts apart, and a job that was stored before them has none.
            (joined := copy.deepcopy(spec)).pipeline.source.ClearField("layout")
            self._membership = Membership(
                service, self.job, joined, self.rank, lambda: stats.report(progress.cursor)
            )
            parts.callback(self._membership.close)
            if counter is not None:
                membership = self._membership
                counter.known_workers = lambda: [*membership.workers, *membership.standby]
            self._membership.join(options.timeout)
            self._start_check = StartCheck(
                self._membership, bool(options.job) and self.world_size > 1
            )
            fields = self.description.fields if takes_levels else ()
            self._as_levels = [each for each in fields if each.HasField("lookup")]
            self._fetcher = Fetcher(
                service,
                self._membership,
                self.job,
                spec,
                options.transport,
                stats,
                bool(self._as_levels),
                data.is_remote and bool(schedule.order.lanes),
                listing,
                options.is_collated,
            )
            self._fetcher.unwanted = unwanted
            self._fetcher.counts_tokens = options.token_weight and self._groups > 1
            parts.callback(self._fetcher.close)
            parts.callback(self._membership.close)  # First, so that a waiting call knows why.
        except BaseException:  # Not `with` and `pop_all`, after which a Ctrl-C would close nothing.
            parts.close()
            raise

    def _schedule_of(self, spec: JobSpec) -> Schedule:
        contiguous_shards = spec.num_shards if spec.sharding == "contiguous" else 0
        order = Order(spec.seed, spec.shuffle, contiguous_shards, shuffle_block=spec.shuffle_block)
        data = self.description
        if self._listing is not None:
            last = "pad" if spec.last_batch == "pad" else "drop"
            return Schedule(order, Steps(ENDLESS * self._groups, self._groups, self._groups, last))
        if data.parts:
            plan, size = steering.first_plan(spec, data).text, limits.SAMPLES
            order = replace(order, stream=plan, budget=spec.batch_budget, bucket_by=spec.bucket_by)
            size, last = (GROUPS, "pad") if spec.batch_budget else (size, spec.last_batch)
            return Schedule(order, Steps(size, spec.global_batch_size, self._groups, last))
        if steering.reads_by_blocks(spec, data):
            order = replace(order, lanes=self._groups)
        if spec.batch_budget:
            lengths = self.description.lengths_digest
            order = replace(
                order, bucket_by=spec.bucket_by, budget=spec.batch_budget, lengths_digest=lengths
            )
            # A last step that reaches past the groups has them shared among all the ranks.
            return Schedule(
                order, Steps(self.description.groups, self._groups, self._groups, "pad")
            )
        if spec.bucket_by:
            if not data.groups:
                check_bucket_by(spec.bucket_by, self.description.fields)
            order = replace(
                order,
                bucket_by=spec.bucket_by,
                bucket_step=spec.global_batch_size,
                bucket_ranks=self._groups,
                lengths_digest=self.description.lengths_digest,
                bucket_rest=spec.last_batch if data.groups else "",
            )
        size = data.groups or self._options.evened(spec.size, self._groups)
        return Schedule(order, Steps(size, spec.global_batch_size, self._groups, spec.last_batch))

    @property
    def evened_from(self) -> int | None:
        """The number of samples, if each epoch drops some to even the ranks."""
        return self.spec.size if self._options.evens_ranks else None

    def check_steps(self, steps: Steps) -> None:
        if steps.stop == 0:
            raise SpecError(
                f'last_batch="drop" leaves no step: there are {steps.size} samples, and a step '
                f'takes {steps.global_batch_size}. Lower the batch size, or use "partial" or "pad"'
            )
        if steps.gives_empty_batches(self._groups) and not self.description.parts:
            warnings.warn(
                f"some batches will be empty: the last steps of {steps.size} samples do not "
                f'reach all {self.world_size} ranks. last_batch="pad" or "drop" avoids that',
                stacklevel=5,
            )

    def check_rank(self) -> None:
        """Catches a Loader that was used before its process had the rank that it has now."""
        now = self._options.resolved_rank()
        # A process group that has been destroyed leaves no rank, and that changes nothing.
        if now.world_size > 1 and now[:2] != self._resolved[:2]:
            raise SpecError(
                "this Loader was first used before its process had a rank, or its present one: "
                f"as rank {self.rank} of {self.world_size}, and {now.source} now gives rank "
                f"{now.rank} of {now.world_size}. It would lose or repeat samples; use it only "
                "after init_process_group(), or pass rank= and world_size="
            )

    def after(self, cursor: Cursor, is_new_loop: bool = False) -> tuple[Cursor, bool]:
        """The cursor that follows, and whether this one has a step at all."""
        if self._listing is None or self._cut is None:
            # A state that is loaded under "drop", with a larger batch, may have no step left.
            return cursor.advanced(), bool(cursor.remaining)
        left, is_void = self._listing.seek(cursor, self._cut, self.description.size, is_new_loop)
        if is_void:
            self.discard_prefetched()
        return cursor.advanced() if left > 1 else cursor.at(cursor.epoch + 1), bool(left)

    def take(self, cursor: Cursor, following: Cursor) -> Delivery:
        if os.getpid() != self._pid:
            raise FeedlineError(
                "this Loader was in use before the process forked, and belongs to the parent; "
                "make a new one in the child"
            )
        timeout = self._options.timeout
        self._stats.begin_wait()
        try:
            if self._distrusts_fetcher:
                self._reset_fetcher()
            self._start_check.before(cursor)
            self._fetcher.bookmarks = self.progress.history.bookmarks_text
            while True:
                delivery = self._fetcher.take(cursor, following, timeout)
                if self._membership.claim(cursor, following, delivery.shards, timeout):
                    break
        except FeedlineError:
            raise
        except BaseException:
            self._distrusts_fetcher = True
            self._membership.check()  # Another thread may have closed the Loader under this call.
            self._reset_fetcher()
            raise
        finally:
            self._stats.end_wait()
        while self._notices_shown < len(notices := self._fetcher.notices):
            self._notices_shown += 1
            warnings.warn(printable([*notices.values()][self._notices_shown - 1]), stacklevel=5)
        if delivery.failures:
            self._skip_or_raise(cursor, delivery)
        if delivery.bookmarks:
            self._note_bookmarks(delivery.bookmarks)
        self._start_check.after(following)
        self._stats.batches += 1
        self._stats.samples += int(np.count_nonzero(cast(Array, delivery.columns[layout.VALID])))
        return delivery

    def _note_bookmarks(self, bookmarks: str) -> None:
        progress, (history, known) = self.progress, self._bookmarked
        if bookmarks != known or progress.history is not history:
            progress.history = progress.history.with_bookmarks(bookmarks)
            self._bookmarked = progress.history, bookmarks

    def origins(self, order: Order, epoch: int, ids: Array) -> list[list[Origin]]:
        request = TraceRequest(epoch=epoch, ids=ids.tolist(), order=vars(order))  # type: ignore[arg-type]
        opening, now = request.open, self.progress.cursor.current.order
        opening.job, opening.fingerprint = self.job, self.spec.fingerprint
        opening.pipeline.CopyFrom(self.spec.pipeline)
        opening.caller.CopyFrom(self._service.caller)
        if (order.seed, order.shuffle) == (now.seed, now.shuffle):
            request.bookmarks = self.progress.history.bookmarks_text
        membership = self._membership
        with contextlib.closing(Wait(self._options.timeout)) as wait:
            reply = self._service.trace(
                request, wait, lambda: [*membership.workers, *membership.standby]
            )
        paths = list(map(os.fsdecode, reply.paths))
        found = (
            Origin(paths[each.path], each.row, *span)
            for each in reply.origins
            for span in [(each.start, each.stop) if each.HasField("stop") else (None, None)]
        )
        return [list(itertools.islice(found, count)) for count in reply.counts]

    def end_epoch(self, epoch: int) -> None:
        if verdict := self._stats.end_epoch():
            _log.warning("Feedline, rank %d, epoch %d: %s.", self.rank, epoch, verdict)

    def peek(self) -> Delivery | None:
        """What the next `take` will most likely give. Nothing counts as consumed."""
        try:
            return self._fetcher.peek()
        except BaseException:
            self._distrusts_fetcher = True
            self._reset_fetcher()
            raise

    def discard_prefetched(self) -> None:
        self._fetcher.discard_prefetched()

    def _reset_fetcher(self) -> None:
        self._fetcher.reset()
        self._distrusts_fetcher = False

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._parts.close()

    def batch_of(self, cursor: Cursor, delivery: Delivery) -> Batch:
        fields, steps = dict[str, Any](), cursor.current.steps
        for name, column in delivery.columns.items():
            if isinstance(column, Listed):
                fields |= {name: column.items, f"{name}_counts": column.counts}
            else:
                fields[name] = column
        ids, valid = fields.pop(layout.IDS), fields.pop(layout.VALID)
        samples = int(np.count_nonzero(valid))
        planned = min(steps.start_of(cursor.step + 1), steps.size) - cursor.position
        planned = self._listing.samples_at(cursor) or 1 if self._listing else planned
        weight = samples * self._groups / (delivery.step_samples or planned)
        made = fields.pop(layout.MADE, valid)
        fields |= buckets.stacked(fields, self.bucketed, ids, delivery.sides)
        fields |= {f.name: as_levels(fields[f.name], f, made) for f in self._as_levels}
        learnt = tokens.learnt_in(fields["labels"], valid) if self._options.token_weight else None
        fields = self._flattener.apply(fields, valid) if self._flattener else fields
        fields = self._padder.apply(fields)
        # Copies, so that a trainer that collects ids does not hold on to each batch's memory.
        batch = Batch(fields, ids.copy(), valid.copy(), cursor.epoch, cursor.step, weight)
        batch._order = cursor.current.order
        if learnt is not None:
            batch._token_weight = learnt * self._groups / (delivery.step_tokens or learnt or 1)
        return batch

    def _skip_or_raise_unreadable(self) -> None:
        """For the bad samples that were met as the source was scanned."""
        failures, count = self.description.unreadable, self.description.left_out
        if too_long := self.description.too_long:
            self._stats.skipped += too_long
            _log.warning("skipped %d documents that are longer than a row", too_long)
        if not failures:
            return
        first, most = failures[0], self._options.max_skipped
        if self._options.on_error == "raise":
            raise SampleError(first.sample, first.reason, -1, _remedy_for(first))
        if most is not None and count > most:
            remedy = f"{count} bad samples would be left out. Repair them, or raise max_skipped"
            raise SampleError(first.sample, first.reason, -1, remedy)
        self._stats.skipped += count
        for failure in failures[:count]:
            _log.warning("skipped %s: %s", printable(failure.sample), failure.reason)
        if count > len(failures):
            _log.warning("skipped %d more bad samples", count - len(failures))

    def _skip_or_raise(self, cursor: Cursor, delivery: Delivery) -> None:
        if cursor.epoch != self._skipped_epoch:
            self._skipped, self._skipped_epoch = set(), cursor.epoch
        size, most = self.description.size, self._options.max_skipped
        is_stated = most is not None
        if most is None and cursor.is_stream:
            most = max(_FEW_SKIPS, self._stats.samples // 100)
        elif most is None:
            most = min(max(_FEW_SKIPS, size // self._groups // 100), size - 1)
        for failure in delivery.failures:
            # An online part's bad document is in no row. As when it is packed ahead, it has no
            # id, and only the user's own number limits how many are skipped.
            has_row = failure.HasField("record") or not cursor.is_stream
            given = failure.sample, failure.reason, failure.sample_id if has_row else -1
            if self._options.on_error == "raise":
                raise SampleError(*given, _remedy_for(failure))
            cause = f"{printable(failure.sample)}: {failure.reason}"
            # In a stream, a sample has another id in each pass.
            sample = failure.sample if cursor.is_stream else failure.sample_id
            if sample not in self._skipped:
                if len(self._skipped) >= most and (has_row or is_stated):
                    repair = "Fix that code" if failure.in_code else "Repair the data set"
                    repair = "Change the pipeline" if failure.in_pipeline else repair
                    when = "so far" if cursor.is_stream else f"in epoch {cursor.epoch}"
                    remedy = (
                        f"Too many samples were skipped: over {most} {when}. "
                        f"{repair}, or raise max_skipped"
                    )
                    raise SampleError(*given, remedy)
                self._skipped.add(sample)
                self._stats.skipped += 1
                _log.warning("skipped %s%s", f"sample {failure.sample_id}, " * has_row, cause)
