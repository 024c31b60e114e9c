"""A place in a job's stream of steps, and its form as a checkpoint."""

from __future__ import annotations

import bisect
import contextlib
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from feedline.errors import StateError
from feedline.loader.steering import continued
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.buckets import LAST_BATCHES
from feedline.wire.stream import Plan


@dataclass(frozen=True)
class Steps:
    """The steps that cover the positions from `origin` to `size`, numbered from `first`."""

    size: int
    global_batch_size: int
    world_size: int
    last_batch: str
    origin: int = 0
    first: int = 0

    @cached_property
    def stop(self) -> int:
        """One past the last step's number."""
        full, remainder = divmod(self.size - self.origin, self.global_batch_size)
        return self.first + full + (remainder > 0 and self.last_batch != "drop")

    @cached_property
    def _evened(self) -> int:
        """How many last steps share their samples, so that each has one for every rank."""
        count = self.stop - self.first
        missing = self.world_size - (self.size - self.origin) % self.global_batch_size
        if self.last_batch != "partial" or count < 2 or not 0 < missing < self.world_size:
            return 0
        if self.size - self.origin < self.world_size * count:
            return 2
        # More than two only if a step has under two samples for each rank.
        return 1 + -(-missing // (self.global_batch_size - self.world_size))

    def gives_empty_batches(self, world_size: int) -> bool:
        # No step is shorter than the last.
        last = self.stop - 1
        return last >= self.first and self.start_of(last + 1) - self.start_of(last) < world_size

    def start_of(self, step: int) -> int:
        """A step's first position; for `stop`, the end of the last. Padding lies past `size`."""
        even_from = self.stop - self._evened
        start = self.origin + (min(step, even_from) - self.first) * self.global_batch_size
        if step > even_from:
            each, larger = divmod(self.size - start, self._evened)
            start += (step - even_from) * each + min(step - even_from, larger)
        return min(start, self.size) if self.last_batch == "partial" else start

    def step_at(self, position: int) -> int:
        """The step that has this position, or `stop` if it is dropped."""
        after = range(self.first + 1, self.stop + 1)
        return self.first + bisect.bisect_right(after, position, key=self.start_of)


# A state has the lowest version that can hold it. The second adds a budget to the order. The third
# adds lanes, and says how the data was opened. The fourth adds a stream's plan. The fifth adds
# buckets, and a sampler's state.
STATE_VERSIONS = (1, 2, 3, 4, SAMPLER_VERSION := 5)
_OF_BUDGET = ("budget", "lengths_digest", "earlier")
_LAYOUTS = {"whole": pb.LAYOUT_WHOLE, "by size": pb.LAYOUT_BY_SIZE, "blocks": pb.LAYOUT_BLOCKS}
# Where earlier versions took the same files for other samples, with the sources that did so.
# Their checkpoints of such files have another fingerprint, and so are refused.
_EARLIER_FAULTS = {
    "left out the objects that have no bbox": ["coco"],
    "left out .m4a and .aac files": ["audio_folder"],
    "took InsightFace's header and persons for samples": ["record_io"],
    "read only the first of several joined tars, left out links, took notes such as a README for "
    "samples, or took a .cls member for text": ["web_dataset"],
    "also read files that are stale or of another split, or left out the columns that folders "
    "give": ["table", "parquet"],
    "took totals or a repeated header for a sample, took quotation marks for quoted cells, or "
    "rounded large whole numbers": ["table"],
    "took a lone carriage return for the end of a line": ["text_lines", "lib_svm"],
    "cut texts short by a tokenizer's saved truncation, took no tokens from the files beside it, "
    "or doubled the special tokens that texts have": ["text_lines", "packed"],
    "added an eos to documents that end in it": ["packed"],
    "split the repeats of one sample among several parts": ["split"],
}


@dataclass(frozen=True)
class Order:
    """What decides the sample at each position. The fields are those of the Order message."""

    seed: int
    shuffle: bool
    contiguous_shards: int
    bucket_by: str = ""
    bucket_step: int = 0
    bucket_ranks: int = 0
    shuffle_block: int = 0
    budget: float = 0
    lengths_digest: int = 0
    earlier: tuple[float, ...] = ()
    lanes: int = 0
    stream: str = ""
    bucket_rest: str = ""


class Opening(NamedTuple):
    """How the data was opened. Only the same way gives a checkpoint's samples again."""

    layout: pb.Layout.ValueType = pb.LAYOUT_WHOLE
    # Each URL that may later name other data, and one that will not.
    pins: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Opening:
        Cursor.saved_in(state)
        with as_damaged():
            pins = tuple(sorted(state.get("pins", {}).items()))
            if not all(isinstance(each, str) for pair in pins for each in pair):
                raise TypeError("a pin is not text")
            return cls(_LAYOUTS[state.get("layout", "whole")], pins)


@contextlib.contextmanager
def as_damaged() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise StateError(f"this state is damaged ({error!r}); use an earlier checkpoint") from None


# Under a budget: gives the number of an epoch's positions.
CountGroups = Callable[[Order, int], int]


class Schedule(NamedTuple):
    order: Order
    steps: Steps


class Cursor(NamedTuple):
    """The next step to deliver."""

    epoch: int
    step: int
    # An epoch that was resumed keeps the schedule that it began with.
    current: Schedule
    # The one that this epoch has from its start. Under a budget, another's size may differ.
    later: Schedule
    position: int
    count_groups: CountGroups | None = None

    @classmethod
    def of(
        cls,
        epoch: int,
        step: int,
        current: Schedule,
        later: Schedule,
        count_groups: CountGroups | None = None,
    ) -> Cursor:
        return cls(epoch, step, current, later, current.steps.start_of(step), count_groups)

    @staticmethod
    def saved_in(state: Mapping[str, Any]) -> Cursor:
        return _parse(state)

    @property
    def is_stream(self) -> bool:
        """A Stream is one epoch that is too long to end."""
        return bool(self.current.order.stream)

    @property
    def remaining(self) -> int:
        return self.current.steps.stop - self.step

    def advanced(self, count: int = 1) -> Cursor:
        """After `count` more steps, or at the next epoch's start if that comes first."""
        if count < self.remaining:
            return Cursor.of(
                self.epoch, self.step + count, self.current, self.later, self.count_groups
            )
        return self.at(self.epoch + 1)

    def skipped(self, count: int) -> Cursor:
        """After `count` more steps, through any number of epochs."""
        cursor = self
        while count and count >= cursor.remaining:
            count, cursor = count - cursor.remaining, cursor.at(cursor.epoch + 1)
            if self.count_groups is None:
                epochs, count = divmod(count, cursor.remaining)
                cursor = cursor.at(cursor.epoch + epochs)
        return cursor.advanced(count) if count else cursor

    def at(self, epoch: int, step: int = 0) -> Cursor:
        order, steps = self.later
        if self.count_groups is not None:
            steps = replace(steps, size=self.count_groups(order, epoch))
        return Cursor.of(epoch, step, whole := Schedule(order, steps), whole, self.count_groups)

    def with_seed(self, seed: int) -> Cursor:
        """At the start of its epoch."""
        order, steps = self.later
        return self._replace(later=Schedule(replace(order, seed=seed), steps)).at(self.epoch)

    def to_state(self, fingerprint: str, opening: Opening | None = None) -> dict[str, Any]:
        order = asdict(self.current.order)
        order["earlier"], plan = list(order["earlier"]), order.pop("stream")
        if not (has_budget := bool(order["budget"])):
            order = {name: each for name, each in order.items() if each or name not in _OF_BUDGET}
        layout, pins = opening or Opening()
        if not (has_buckets := bool(order["bucket_rest"])):
            del order["bucket_rest"]
        is_third = bool(order["lanes"] or layout or pins or plan or has_buckets)
        names = {number: name for name, number in _LAYOUTS.items()}
        if not is_third:
            del order["lanes"]
        needs = True, has_budget, is_third, plan, has_buckets
        return {
            "version": 1 + max(n for n, has in enumerate(needs) if has),
            **({"layout": names[layout], "pins": dict(pins)} if is_third else {}),
            "fingerprint": fingerprint,
            "seed": order.pop("seed"),
            "epoch": self.epoch,
            "step": self.step,
            "position": self.position,
            "order": order,
            "steps": asdict(self.current.steps),
            **({"stream": json.loads(plan)} if plan else {}),
        }

    def restored(
        self,
        state: Mapping[str, Any],
        fingerprint: str,
        sources: Collection[str] = (),
        allow_changes: bool = False,
        classes: Sequence[str] = (),
        evened_from: int | None = None,
    ) -> Cursor:
        """The cursor that continues a checkpoint under this one's batch and world size.

        `sources` are the kinds of source in the pipeline, for the reason of a refusal.
        `evened_from` is the number of samples, if some are dropped to even the ranks.
        """
        saved = _parse(state)
        if saved.is_stream != self.is_stream:
            theirs, ours = ("a Stream", "epochs")[:: 1 if saved.is_stream else -1]
            raise StateError(
                f"this state is from a run of {theirs}, and this Loader has {ours}. Load it with "
                "the pipeline that saved it, or begin this one from its start"
            )
        if self.is_stream:
            return self._restored_stream(saved, allow_changes, classes)
        size, saved_size = self.later.steps.size, saved.current.steps.size
        orders = self.later.order, saved.current.order
        has_buckets = any(each.bucket_rest for each in orders)
        counts_samples = not (has_buckets or any(each.budget for each in orders))
        is_same_size = saved_size == size
        if evened_from is not None:  # The saved ranks may have dropped another number of them.
            is_same_size = 0 <= evened_from - saved_size < saved.current.steps.world_size
        if state["fingerprint"] != fingerprint or (counts_samples and not is_same_size):
            counted = "batches" if saved.current.order.budget else "samples"
            raise StateError(
                f"this state is from other data: {saved_size} {counted} with fingerprint "
                f"{state['fingerprint']}, where the loader has {size} with {fingerprint}. "
                + _earlier_faults(sources)
                + _STREAM_ADVICE * ("mix" in sources or allow_changes)
                + "To train on the new data from the start of an epoch, use set_epoch() instead"
            )
        order, steps = saved.current
        start = self._replace(epoch=saved.epoch).with_seed(order.seed)
        if saved.position == 0:
            return start
        wanted, is_regrouped = start.later.steps, False
        if not counts_samples:
            regrouped = _in_buckets if has_buckets else _under_budget
            order = regrouped(order, start.later.order, saved.position)
            is_regrouped = order != saved.current.order
        if is_regrouped or (steps.global_batch_size, steps.last_batch) != (
            wanted.global_batch_size,
            wanted.last_batch,
        ):
            size = self.count_groups(order, saved.epoch) if self.count_groups else size
            size = size if self.count_groups else max(size, saved.position + 1)
            steps = replace(wanted, size=size, origin=saved.position, first=saved.step)
        current = Schedule(order, steps)
        return Cursor.of(saved.epoch, saved.step, current, start.later, self.count_groups)

    def restored_for_sampler(self, state: Mapping[str, Any], fingerprint: str) -> Cursor:
        """Its steps are only numbers. The sampler's own state says which samples are left."""
        saved = _parse(state)
        if state["fingerprint"] != fingerprint:
            raise StateError(
                f"this state is from other data, with fingerprint {state['fingerprint']}, where "
                f"the loader has {fingerprint}. To train on the new data from the start of an "
                "epoch, use set_epoch() instead"
            )
        return self.with_seed(saved.current.order.seed).at(saved.epoch, saved.step)

    def _restored_stream(
        self, saved: Cursor, allow_changes: bool, classes: Sequence[str]
    ) -> Cursor:
        (order, steps), (fresh, wanted) = saved.current, self.later
        plans = Plan.of(order.stream), Plan.of(fresh.stream)
        plan = continued(*plans, saved.position, allow_changes, classes)
        order = replace(order, stream=plan.text, budget=fresh.budget, bucket_by=fresh.bucket_by)
        if replace(steps, origin=0, first=0, world_size=wanted.world_size) != wanted:
            steps = replace(wanted, origin=saved.position, first=saved.step)
        later = Schedule(replace(order, stream=fresh.stream), wanted)
        return Cursor.of(0, saved.step, Schedule(order, steps), later)

    def check_lengths(self, change: str) -> None:
        """Refuses to go on with a bucketed epoch that was begun on other lengths.

        Earlier versions saved no digest of them. `change` is what those got wrong, if anything.
        """
        saved, now = self.current.order, self.later.order
        if saved.bucket_by != now.bucket_by or saved.lengths_digest == now.lengths_digest:
            return
        if saved.lengths_digest or change:
            cause = f"an earlier version of Feedline saved it, and {change}"
            cause = "the tokenizer or the files have changed" if saved.lengths_digest else cause
            raise StateError(
                f"this state's samples were bucketed by other lengths than {now.bucket_by!r} has "
                f"now, as {cause}. Begin an epoch with set_epoch()"
            )


_STREAM_ADVICE = (
    "Weights and data can change in mid-run only in a Stream, which takes the place of a Mix. "
)


def _earlier_faults(sources: Collection[str]) -> str:
    faults = [fault for fault, own in _EARLIER_FAULTS.items() if set(sources).intersection(own)]
    causes = "; or it ".join(faults)
    return f"If an earlier version of Feedline saved it, that may be why: it {causes}. " * bool(
        faults
    )


def _under_budget(saved: Order, wanted: Order, position: int) -> Order:
    """The order in which an epoch goes on. A new budget groups the samples that are left afresh."""
    remedy = "Load it with the earlier arguments, or begin an epoch with set_epoch()"
    if not (saved.budget and wanted.budget):
        had = "a batch_budget" if saved.budget else "a batch size"
        raise StateError(f"this state is from the middle of an epoch that had {had}. {remedy}")
    if (saved.bucket_by, saved.lengths_digest) != (wanted.bucket_by, wanted.lengths_digest):
        raise StateError(
            f"this state's batches were grouped by other lengths than {wanted.bucket_by!r} has "
            f"now: bucket_by, the tokenizer or an op such as Truncate has changed. {remedy}"
        )
    if saved.budget == wanted.budget:
        return saved
    return replace(saved, budget=wanted.budget, earlier=(*saved.earlier, saved.budget, position))


def _in_buckets(saved: Order, wanted: Order, position: int) -> Order:
    """As `_under_budget`, for another batch size, world size or last_batch."""
    if (
        not (saved.bucket_rest and wanted.bucket_rest)
        or saved.lengths_digest != wanted.lengths_digest
    ):
        raise StateError(
            "this state is from the middle of an epoch whose images were in other buckets: "
            "bucket_by, ResizeToBucket's sizes or an op before it has changed. Load it with the "
            "earlier arguments, or begin an epoch with set_epoch()"
        )
    cut: Any = {n: getattr(wanted, n) for n in ("bucket_step", "bucket_ranks", "bucket_rest")}
    if replace(saved, **cut) == saved:
        return saved
    former = saved.bucket_step, saved.bucket_ranks, LAST_BATCHES.index(saved.bucket_rest)
    return replace(saved, **cut, earlier=(*saved.earlier, *former, position))


def _parse(state: Mapping[str, Any]) -> Cursor:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a Feedline loader's state; pass what state_dict() returned")
    if state["version"] not in STATE_VERSIONS:
        raise StateError(
            f"this state has version {state['version']!r}, and this Feedline reads up to version "
            f"{STATE_VERSIONS[-1]}; upgrade Feedline"
        )
    with as_damaged():
        written = state["version"] == 4 and json.dumps(state["stream"], separators=(",", ":"))
        plan = Plan.of(written).text if written else ""
        order = Order(seed=state["seed"], stream=plan, **state["order"])
        steps = Steps(**state["steps"])
        schedule = Schedule(order := replace(order, earlier=tuple(order.earlier)), steps)
        cursor = Cursor.of(state["epoch"], state["step"], schedule, schedule)
        numbers = [cursor.epoch, cursor.step, *asdict(order).values(), *asdict(steps).values()]
        numbers.remove(order.earlier)
        numbers.remove(order.budget)
        numbers.remove(plan)
        numbers.remove(order.bucket_rest)
        numbers += [*order.earlier[1::2], *map(math.floor, (order.budget, *order.earlier[::2]))]
        numbers.remove(steps.last_batch)
        numbers.remove(str(order.bucket_by))
        sound = (
            isinstance(state["fingerprint"], str)
            and all(isinstance(number, int) and 0 <= number < 1 << 64 for number in numbers)
            and cursor.epoch <= limits.EPOCHS
            and steps.last_batch in ("partial", "pad", "drop")
            and order.bucket_rest in ("", steps.last_batch)
            and 0 < steps.world_size <= steps.global_batch_size
            and steps.first <= cursor.step <= steps.stop
            and state["position"] == cursor.position < steps.size
        )
    if not sound:
        raise StateError("this state is damaged: its numbers disagree; use an earlier checkpoint")
    return cursor
