"""Video: frames of RGB uint8. The backend moves them as images, all of a clip's alike."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline.wire import limits
from feedline.wire.layout import Blank
from feedline_server.codecs import clips
from feedline_server.codecs.images import COLUMNS, FORM, ORIENTATION, PIXELS, WIDTH, Images
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Output, Rendering
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.storage.long_files import LongFile
from feedline_server.system.refusing import Unsuited
from feedline_server.transforms.base import PickFrames
from feedline_server.transforms.plan import Timeline
from feedline_server.types.base import Encoding, Field, MisfitError, Renderer, Scope, Stored
from feedline_server.types.recordings import (
    Learning,
    Span,
    for_rows,
    has_recordings,
    recordings_in,
    whole_if_short,
)
from feedline_server.types.spatial import Rgb, RgbColumn, normalization_in, with_channels

# Of decoded frames, about the most that a batch has in hand.
_BYTES_AT_ONCE = 48 << 20
_ABSENT = clips.Header(1, 1, 1, 1)
# A frame that is this much before a span's start or end, in seconds, counts as being at it.
_ROUNDING = 1e-6


class VideoColumn(RgbColumn):
    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        recordings, files = recordings_in(column), {}
        self._items: list[Any] = [each.data for each in recordings]
        self._headers = [_ABSENT] * len(recordings)
        for row, item in enumerate(self._items):
            if row in scope.failures:
                continue
            if not isinstance(item, np.ndarray):
                files[row] = (item,)
            elif recordings[row].span:
                scope.failures[row] = Unsuited(
                    f"its {field.name} has no times for `spans` to go by; give it as a file"
                )
            elif item.size and item.shape[3:] == (3,):
                self._headers[row] = clips.Header(item.shape[2], item.shape[1], 1, len(item))
            else:
                scope.failures[row] = (
                    f"its {field.name} has the shape {item.shape}, not (frames, height, width, 3)"
                )
        assert scope.decoders is not None
        self._indexes = Learning(scope.decoders, scope.failures, field.name).of(clips.index, files)
        # The number in its file of each sample's first frame, and the seconds of that whole file.
        self._firsts, self.stored_seconds = [0] * len(recordings), np.zeros(len(recordings))
        timelines, items = [Timeline(np.empty(0))] * len(recordings), self._items
        for row, found in self._indexes.items():
            first, stop = 0, len(own := found["times"]) - 1
            if (span := recordings[row].span) and (
                fault := span.fault_in(own[-1], float(found["seconds"]))
            ):
                scope.failures[row] = f"its {field.name} cannot be used: {fault}"
                continue
            first, stop = _frames_in(span, own) if span else (first, stop)
            self._headers[row] = clips.Header(*found["header"].tolist())._replace(
                frames=stop - first
            )
            timeline = Timeline(own[first : stop + 1], bool(found["is_steady"]))
            self._firsts[row], timelines[row] = first, _cut(timeline, span) if span else timeline
            self.stored_seconds[row] = own[-1]
        headers = np.array(self._headers, np.int64).reshape(-1, len(_ABSENT))
        # A row for each clip, which stands for each of its frames.
        self._clips = Images(np.zeros((len(items), COLUMNS), np.int64), [])
        self._clips.table[:, FORM] = PIXELS
        self._clips.table[:, WIDTH : ORIENTATION + 1] = headers[:, :3]
        if not scope.exif:
            self._clips.table[:, ORIENTATION] = 1
        super().__init__(field, column, scope, self._clips.upright_sizes)
        self.geometry.frames[field.name] = headers[:, 3]
        self.geometry.timelines[field.name] = timelines

    def shapes_of(self, sizes: Array) -> Array:
        shapes = with_channels(sizes, 3, normalization_in(self.transforms))
        return np.column_stack([np.full(len(sizes), self._fixed_count()), shapes])

    def render(self, out: Any, renderer: Renderer) -> None:
        data = (out.values if isinstance(out, Ragged) else out).reshape(-1).view(np.uint8)
        frame_bytes = 3 * self.out_sizes.prod(axis=1) * self.dtype.itemsize
        offsets = offsets_of(self._counts * frame_bytes)
        regions = stored_regions(self._clips, self._plan.regions)
        decoded_bytes = 3 * self._counts * regions[:, 2] * regions[:, 3]
        for row in np.flatnonzero(decoded_bytes > limits.SAMPLE_BYTES).tolist():
            self._fail_as_too_long(row)
        groups = offsets_of(decoded_bytes)[:-1] // _BYTES_AT_ONCE
        for _, members in itertools.groupby(range(len(groups)), groups.__getitem__):
            rows = np.array(list(members))
            images = self._frames_of(rows, regions)
            owners = rows.repeat(self._counts[rows])
            transforms = [transform.of_rows(owners) for transform in self.own_transforms]
            room = data[offsets[rows[0]] : offsets[rows[-1] + 1]]
            plan = PixelPlan(self.sizes[owners], transforms, self.field.name)
            work = Rendering(images, [Output(plan, room, offsets_of(frame_bytes[owners]))])
            renderer.backend.render(work, renderer.run)
            renderer.timing.augment += work.decode_seconds + work.augment_seconds

    def _blank(self, fixed: tuple[int, int] | None) -> Ragged | Blank:
        count, failures = self._fixed_count(), self.scope.failures
        stored = np.array([each.frames for each in self._headers], np.int64)
        self._counts = stored if count < 0 else np.full(len(stored), count)
        if fixed and count > 0:
            return super()._blank(fixed)
        # Views may yet take fewer frames, or smaller ones.
        if not self.has_views:
            sizes = 3.0 * self._counts * self.out_sizes.prod(axis=1) * self.dtype.itemsize
            for row in np.flatnonzero(sizes > limits.SAMPLE_BYTES).tolist():
                self._fail_as_too_long(row)
        self._counts[list(failures)] = 0
        shapes = self.shapes_of(self.out_sizes)
        shapes[:, 0] = self._counts
        return Ragged(Blank(self.dtype, (int(shapes.prod(axis=1).sum()),)), shapes)

    def _fixed_size_of(self, field: Field) -> tuple[int, int] | None:
        return None if -1 in field.shape[1:] else (field.shape[2], field.shape[1])

    def _picks(self) -> list[PickFrames]:
        return [transform for transform in self.transforms if isinstance(transform, PickFrames)]

    def _fixed_count(self) -> int:
        return picks[-1].numbers.shape[1] if (picks := self._picks()) else self.field.shape[0]

    def _fail_as_too_long(self, row: int) -> None:
        reason = Unsuited(
            f"the {self._counts[row]} frames of its {self.field.name} would take over "
            f"{limits.SAMPLE_BYTES} bytes; take fewer with SampleFrames"
        )
        self.scope.failures.setdefault(row, reason)

    def _frames_of(self, rows: Array, regions: Array) -> Images:
        """A row for each frame of these clips. Those of a bad clip are absent."""

        def arguments_of(row: int) -> tuple[Any, ...]:
            file, own = self._items[row], wanted[row]
            seek = clips.seek_for(self._indexes[row], len(file), own)
            if isinstance(file, LongFile):
                file = file.holding(seek.runs.ranges()) if seek else whole_if_short(file)
            return file, self._headers[row], own.tolist(), regions[row].tolist(), seek

        firsts, wanted, places = offsets_of(self._counts[rows]), dict[int, Array](), {}
        images = Images(self._clips.table[rows.repeat(self._counts[rows])], [])
        images.table[:, FORM] = 0
        for row, first in zip(rows.tolist(), firsts.tolist(), strict=False):
            if row in self.scope.failures:
                continue
            picks = [pick.numbers[row] for pick in self._picks()]
            numbers = picks[0] if picks else np.arange(self._headers[row].frames)
            for later in picks[1:]:
                numbers = numbers[later]
            if not isinstance(item := self._items[row], np.ndarray):
                wanted[row], which = np.unique(self._firsts[row] + numbers, return_inverse=True)
                places[row] = first, which
            else:
                for place, number in enumerate(numbers.tolist(), first):
                    images.put_region(place, np.ascontiguousarray(item[number]), 0, 0)
        assert self.scope.decoders is not None
        asked = for_rows(arguments_of, {row: self._items[row] for row in wanted})
        for row, made in self.scope.decoders.call(clips.decode, self.field.name, asked).items():
            first, which = places[row]
            for place, number in enumerate(which.tolist(), first):
                images.put_region(place, made["frames"][number], *regions[row, :2].tolist())
        return images


def _frames_in(span: Span, times: Array) -> tuple[int, int]:
    """The first and the stop of those that begin in it, or else of the one that it lies within."""
    bounds = np.nan_to_num([span.start, span.stop], nan=np.inf) - _ROUNDING
    first, stop = np.searchsorted(times[:-1], bounds).tolist()
    return (first, stop) if first < stop else (max(first - 1, 0), max(first, 1))


def _cut(timeline: Timeline, span: Span) -> Timeline:
    """At a constant rate a span is its whole frames. At any other, one may fill most of it."""
    first = timeline.times[0]
    if timeline.is_steady and first >= span.start - _ROUNDING:
        return timeline
    times = np.fmin(timeline.times.clip(span.start), span.stop)
    return Timeline(
        times, timeline.is_steady, span.start if first > span.start + _ROUNDING else None
    )


@dataclass(frozen=True)
class Video(Rgb):
    name = "video"
    height_axis = 1

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        return column if has_recordings(column) else super().adapt(field, column, failures)

    def attach(self, field: Field, column: Stored, scope: Scope) -> VideoColumn:
        return VideoColumn(field, column, scope)

    def typed_as(
        self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...], probes: Sequence[Array]
    ) -> Field:
        is_frames = dtype == np.uint8 and len(shape) == 4
        if not (
            field.encoding == Encoding.FILE
            or (is_frames and all(p.shape[3:] == (3,) for p in probes))
        ):
            raise MisfitError("a video is a file, or uint8 of shape (frames, height, width, 3)")
        return replace(field, shape=(*(shape[:3] or (-1, -1, -1)), 3))

    def outline(self, data: bytes, exif: bool) -> Array | None:
        """Only the decoding processes look into a file."""
        return None
