"""What a checkpoint keeps of the past, so that an earlier step can be worked out again."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from feedline.loader.cursor import Cursor, Schedule, as_damaged
from feedline.wire.stream import Bookmark

# An epoch and a step.
Point = tuple[int, int]


def point_of(cursor: Cursor) -> Point:
    return cursor.epoch, cursor.step


@dataclass(frozen=True)
class History:
    # Each schedule that has given way to another, and the point up to which it held.
    schedules: tuple[tuple[Point, Schedule], ...] = ()
    # The first step of each skip, and the one after its last.
    skipped: tuple[tuple[Point, Point], ...] = ()
    # By the key of each online part, in ascending order.
    bookmarks: Mapping[str, Sequence[Bookmark]] = field(default_factory=dict)

    @classmethod
    def of(cls, state: Mapping[str, Any], saved: Cursor) -> History:
        order, steps = saved.current
        with as_damaged():
            written = state.get("history", {})
            schedules = tuple(
                (
                    _point(each["until"]),
                    Schedule(
                        replace(
                            order, **own | {"earlier": tuple(own.get("earlier", order.earlier))}
                        ),
                        replace(steps, **each.get("steps", {})),
                    ),
                )
                for each in written.get("schedules", ())
                for own in [each.get("order", {})]
            )
            skipped = tuple(
                (_point(each[:2]), _point(each[2:])) for each in written.get("skipped", ())
            )
            marks = state.get("bookmarks", {}).items()
            return cls(schedules, skipped, {key: list(map(Bookmark.of, own)) for key, own in marks})

    def to_state(self, cursor: Cursor) -> dict[str, Any]:
        """It is empty for a run that has only ever gone on."""
        now = point_of(cursor)
        schedules = [
            {"until": list(until)} | _differences(schedule, cursor.current)
            for until, schedule in self.schedules
            if until <= now
        ]
        skipped = [[*start, *stop] for start, stop in self.skipped if stop <= now]
        written = {"schedules": schedules, "skipped": skipped}
        state = {
            "history": {key: each for key, each in written.items() if each},
            "bookmarks": json.loads(self.bookmarks_text or "{}"),
        }
        return {key: each for key, each in state.items() if each}

    @cached_property
    def bookmarks_text(self) -> str:
        return json.dumps(self.bookmarks, sort_keys=True) if self.bookmarks else ""

    def resumed(self, saved: Cursor, cursor: Cursor) -> History:
        """For a checkpoint at `saved`, which goes on as `cursor`."""
        past = tuple(each for each in self.schedules if each[0] <= point_of(saved))
        added = []
        if point_of(saved) > _last_change(past) and _differences(saved.current, cursor.current):
            added.append((point_of(saved), saved.current))
        if not cursor.is_stream and _differences(cursor.current, cursor.later):
            added.append(((cursor.epoch + 1, 0), cursor.current))
        return replace(self, schedules=(*past, *added))

    def with_skip(self, start: Cursor, stop: Cursor) -> History:
        earlier, first = self.skipped, point_of(start)
        if earlier and earlier[-1][1] == first:
            earlier, first = earlier[:-1], earlier[-1][0]
        return replace(self, skipped=(*earlier, (first, point_of(stop))))

    def before(self, target: Cursor) -> History:
        """For a jump, after which any later steps are made anew."""
        now, schedules = point_of(target), self.schedules
        skipped = tuple((start, min(stop, now)) for start, stop in self.skipped if start < now)
        if not _differences(target.current, target.later):
            cut = [(now, each) for until, each in schedules if until > now][:1]
            schedules = tuple(each for each in schedules if each[0] <= now)
            schedules += tuple(cut) if now > _last_change(schedules) else ()
        return replace(self, schedules=schedules, skipped=skipped)

    def with_bookmarks(self, text: str) -> History:
        """Takes in a step's. Older ones are kept ever further apart, so that they stay few."""
        bookmarks = dict(self.bookmarks)
        for key, written in json.loads(text).items():
            kept = [newest := Bookmark.of(written)]
            older = [each for each in bookmarks.get(key, ()) if each.row < newest.row]
            for place in reversed(range(len(older))):
                before = older[place - 1].row if place else 0
                if kept[-1].row - before > newest.row - kept[-1].row:
                    kept.append(older[place])
            bookmarks[key] = kept[::-1]
        return replace(self, bookmarks=bookmarks)

    def schedule_at(self, point: Point, last: Cursor) -> Schedule:
        """`last` is the checkpoint's cursor."""
        return next((each for until, each in self.schedules if point < until), last.current)

    def is_skipped(self, point: Point) -> bool:
        return any(start <= point < stop for start, stop in self.skipped)


def _last_change(schedules: Sequence[tuple[Point, Schedule]]) -> Point:
    return schedules[-1][0] if schedules else (0, 0)


def _differences(schedule: Schedule, base: Schedule) -> dict[str, Any]:
    """A stream's latest plan covers its past, and an epoch's size can be found again."""
    found = {
        kind: {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(getattr(schedule, kind)).items()
            if value != getattr(getattr(base, kind), name) and name not in ("stream", "size")
        }
        for kind in Schedule._fields
    }
    return {kind: each for kind, each in found.items() if each}


def _point(written: Sequence[Any]) -> Point:
    epoch, step = written
    if not (isinstance(epoch, int) and isinstance(step, int)):
        raise TypeError("a place is not whole numbers")
    return epoch, step
