"""Chooses a clip's frames, so that the others need not be decoded."""

from __future__ import annotations

import numpy as np

from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, window_starts
from feedline_server.ops.base import Objections, PlannedOp
from feedline_server.transforms.base import PickFrames
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema, of_type
from feedline_server.types.video import Video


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
        op, frames = self.arguments, np.array([geometry.frames[name] for name in self.fields])
        uniform = draws.uniform(1)[:, 0] if op.random else None
        firsts = window_starts(frames - 1 - (op.count - 1) * op.stride, uniform)
        geometry.transforms.append(PickFrames(self.origin, op.count, op.stride, firsts))
        geometry.frames |= dict.fromkeys(self.fields, np.full_like(firsts, op.count))
