"""A place in a job's stream of steps, and its form as a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from feedline.errors import StateError
from feedline.loader.steps import Steps
from feedline.wire import limits

STATE_VERSION = 1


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


class Schedule(NamedTuple):
    order: Order
    steps: Steps


class Cursor(NamedTuple):
    """The next step to deliver."""

    epoch: int
    step: int
    # An epoch that was resumed keeps the schedule that it began with.
    current: Schedule
    later: Schedule
    position: int

    @classmethod
    def of(cls, epoch: int, step: int, current: Schedule, later: Schedule) -> Cursor:
        return cls(epoch, step, current, later, current.steps.start_of(step))

    @property
    def remaining(self) -> int:
        return self.current.steps.stop - self.step

    def advanced(self, count: int = 1) -> Cursor:
        """After `count` more steps, or at the next epoch's start if that comes first."""
        if count < self.remaining:
            return Cursor.of(self.epoch, self.step + count, self.current, self.later)
        return self.at(self.epoch + 1)

    def at(self, epoch: int, step: int = 0) -> Cursor:
        return Cursor.of(epoch, step, self.later, self.later)

    def to_state(self, fingerprint: str) -> dict[str, Any]:
        order = asdict(self.current.order)
        return {
            "version": STATE_VERSION,
            "fingerprint": fingerprint,
            "seed": order.pop("seed"),
            "epoch": self.epoch,
            "step": self.step,
            "position": self.position,
            "order": order,
            "steps": asdict(self.current.steps),
        }

    def restored(self, state: Mapping[str, Any], fingerprint: str, correction: str = "") -> Cursor:
        """The cursor that continues a checkpoint under this one's batch and world size.

        `correction` is what version 0.1 got wrong about this data, if anything.
        """
        saved = _parse(state)
        size, saved_size = self.later.steps.size, saved.current.steps.size
        if state["fingerprint"] != fingerprint or saved_size != size:
            raise StateError(
                f"this state is from other data: {saved_size} samples with fingerprint "
                f"{state['fingerprint']}, where the loader has {size} with {fingerprint}. "
                + f"If it is from Feedline 0.1, that is why: {correction}. " * bool(correction)
                + "To train on the new data from the start of an epoch, use set_epoch() instead"
            )
        order, steps = saved.current
        later = Schedule(replace(self.later.order, seed=order.seed), self.later.steps)
        if saved.position == 0:
            return Cursor.of(saved.epoch, 0, later, later)
        wanted = later.steps
        if (steps.global_batch_size, steps.last_batch) != (
            wanted.global_batch_size,
            wanted.last_batch,
        ):
            steps = replace(wanted, origin=saved.position, first=saved.step)
        return Cursor.of(saved.epoch, saved.step, Schedule(order, steps), later)


def _parse(state: Mapping[str, Any]) -> Cursor:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("this is not a Feedline loader's state; pass what state_dict() returned")
    if state["version"] != STATE_VERSION:
        raise StateError(
            f"this state has version {state['version']!r}, and this Feedline reads version "
            f"{STATE_VERSION}; upgrade Feedline"
        )
    try:
        order, steps = Order(seed=state["seed"], **state["order"]), Steps(**state["steps"])
        schedule = Schedule(order, steps)
        cursor = Cursor.of(state["epoch"], state["step"], schedule, schedule)
        numbers = [cursor.epoch, cursor.step, *asdict(order).values(), *asdict(steps).values()]
        numbers.remove(steps.last_batch)
        numbers.remove(str(order.bucket_by))
        sound = (
            isinstance(state["fingerprint"], str)
            and all(isinstance(number, int) and 0 <= number < 1 << 64 for number in numbers)
            and cursor.epoch <= limits.EPOCHS
            and steps.last_batch in ("partial", "pad", "drop")
            and 0 < steps.world_size <= steps.global_batch_size
            and steps.first <= cursor.step <= steps.stop
            and state["position"] == cursor.position < steps.size
        )
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"this state is damaged ({error!r}); use an earlier checkpoint") from None
    if not sound:
        raise StateError("this state is damaged: its numbers disagree; use an earlier checkpoint")
    return cursor
