"""Chooses a clip's frames, so that the others need not be decoded."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below, window_starts
from feedline_server.ops.base import Objections, PlannedOp
from feedline_server.system.refusing import Unsuited
from feedline_server.transforms.base import PickFrames
from feedline_server.transforms.plan import Timeline, TransformPlan
from feedline_server.types.base import Schema, of_type
from feedline_server.types.video import Video

# Matroska rounds times to milliseconds. A frame that begins this much after a time is shown at it.
_ROUNDING = 0.0011


class SampleFrames(PlannedOp[pb.SampleFrames]):
    is_random = True
    implied_kind = "video"

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        every = of_type(schema, Video)
        names = list(self.arguments.fields) or every
        if not names or (wrong := [name for name in names if name not in every]):
            raise self.lacks(f"{wrong[0]!r} to be a video" if names else "a video", schema)
        return names

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        if op.HasField("fps") or op.uniform:
            numbers = self._by_time(geometry, draws)
        else:
            frames = np.array([geometry.frames[name] for name in self.fields])
            firsts = self._starts(frames - 1 - (op.count - 1) * op.stride, draws)
            numbers = (firsts[:, :, None] + op.stride * np.arange(op.count)).reshape(
                1, len(firsts), self._kept
            )
            # The last frame stands for any that lie past it.
            numbers = np.minimum(numbers, frames[:, :, None] - 1)
        for name, own in zip(self.fields, numbers, strict=True):
            geometry.transforms.append(PickFrames(self.origin._replace(fields=(name,)), own))
            geometry.frames[name] = np.full(len(own), self._kept)
            geometry.timelines[name] = list(map(self._after, geometry.timelines[name], own))

    @property
    def _kept(self) -> int:
        return self.arguments.count * (self.arguments.clips or 1)

    def _starts(self, spare: Array, draws: Draws) -> Array:
        """Shape (samples, clips). `spare` is how many frames are left out, by field and sample."""
        op = self.arguments
        if op.clips > 1:
            starts: Array = (
                spare.min(axis=0).clip(0)[:, None] * np.arange(op.clips) // (op.clips - 1)
            )
            return starts
        uniform = draws.uniform(1)[:, 0] if op.random and not op.clips else None
        return window_starts(spare, uniform)[:, None]

    def _by_time(self, geometry: TransformPlan, draws: Draws) -> Array:
        """Shape (fields, samples, frames). The first field's frames set the times for all."""
        op, count = self.arguments, len(geometry.sizes)
        timelines = [self._timelines(geometry, row) for row in range(count)]
        every = [[each.on_show for each in own] for own in timelines]
        seconds = np.array([min(each[-1] - each[0] for each in own) for own in every])
        if op.uniform:
            shares = draws.uniform(op.count) if op.random and not op.clips else [None] * count
            wanted = [
                self._spread(own[0], length, drawn)
                for own, length, drawn in zip(timelines, seconds, shares, strict=True)
            ]
        else:
            # The last frame at which a clip can begin, and still end within the video.
            latest = seconds - (op.count - 1) / op.fps - 2 * _ROUNDING
            spare = np.array(
                [[_shown_at(own[0], at) for own, at in zip(every, latest, strict=True)]], np.int64
            )
            steps = np.arange(op.count) / op.fps
            wanted = [
                (own[0][starts, None] - own[0][0] + steps).ravel()
                for own, starts in zip(every, self._starts(spare, draws), strict=True)
            ]
        numbers = np.zeros((len(self.fields), count, self._kept), np.int64)
        for row, (own, times) in enumerate(zip(every, wanted, strict=True)):
            numbers[:, row] = [_shown_at(each, times) for each in own]
            numbers[:, row] -= [[each.held_from is not None] for each in timelines[row]]
        return numbers

    def _timelines(self, geometry: TransformPlan, row: int) -> list[Timeline]:
        """Frames that came as arrays have no times, and are evenly spread."""
        own = [geometry.timelines[name][row] for name in self.fields]
        if all(len(each.times) for each in own):
            return own
        if not self.arguments.uniform:
            reason = Unsuited(
                f"SampleFrames with fps= needs the times of its {self.fields[0]}'s frames, which "
                "only a file has; put it before any Map, or pass stride="
            )
            geometry.failures.setdefault(row, reason)
        return [Timeline(np.arange(geometry.frames[name][row] + 1.0)) for name in self.fields]

    def _spread(self, timeline: Timeline, seconds: float, shares: Array | None) -> Array:
        """An instant in each of the equal parts, for each clip."""
        op, parts, times = self.arguments, np.arange(self.arguments.count + 1), timeline.on_show
        within = (np.arange(op.clips or 1)[:, None] + 0.5) / (op.clips or 1)
        instants = seconds * (parts[:-1] + (within if shares is None else shares)) / op.count
        if not timeline.is_steady:
            return np.asarray(instants.ravel())
        # At a constant rate the parts are of whole frames, so that none is taken twice needlessly.
        bounds = _shown_at(times, seconds * parts / op.count)
        bounds[-1] = _shown_at(times, seconds - 2 * _ROUNDING) + 1
        lows, counts = bounds[:-1], np.diff(bounds).clip(1)
        if shares is None:
            numbers = _shown_at(times, instants).clip(lows, lows + counts - 1).ravel()
        else:
            numbers = lows + below(shares, counts)
        return np.asarray(times[numbers] - times[0])

    def _after(self, timeline: Timeline, numbers: Array) -> Timeline:
        """Several clips are no one timeline."""
        if not len(times := timeline.on_show) or self.arguments.clips > 1:
            return Timeline(times[:0])
        numbers = numbers + (timeline.held_from is not None)
        return Timeline(np.append(times[numbers], times[numbers[-1] + 1]), timeline.is_steady)


def _shown_at(times: Array, seconds: Array | float) -> Array:
    """The frames on show so long after the first began. The last stands for any later time."""
    late = min(_ROUNDING, (times[-1] - times[0]) / len(times) / 4)
    return np.asarray(np.searchsorted(times[:-1], times[0] + seconds + late, "right") - 1).clip(0)
