"""Chooses a clip's frames, so that the others need not be decoded."""

from __future__ import annotations

import numpy as np

from feedline.v1 import pipeline_pb2 as pb
from feedline_server.ops.base import PlannedOp, Warnings
from feedline_server.plan.draws import Draws
from feedline_server.plan.geometry import GeometryPlan, PickFrames
from feedline_server.plan.windows import are_uneven, window_starts
from feedline_server.schema import Schema, of_kind


class SampleFrames(PlannedOp[pb.SampleFrames]):
    is_random = True
    implied_kind = "video"

    def acts_on(self, schema: Schema, warnings: Warnings) -> list[str]:
        if not (names := of_kind(schema, "video")):
            raise self.lacks("a video", schema)
        return names

    def plan(self, geometry: GeometryPlan, draws: Draws) -> None:
        op, frames = self.arguments, np.array([geometry.frames[name] for name in self.fields])
        uniform = draws.uniform(1)[:, 0] if op.random else None
        firsts = window_starts(frames - 1 - (op.count - 1) * op.stride, uniform)
        pick = PickFrames(self.origin, op.count, op.stride, firsts, are_uneven(frames))
        geometry.moves.append(pick)
        geometry.frames |= dict.fromkeys(self.fields, np.full_like(firsts, op.count))
