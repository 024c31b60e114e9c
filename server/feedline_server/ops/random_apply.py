"""RandomApply, which holds other ops."""

from __future__ import annotations

from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.ops.base import PlannedOp, Warnings, op_of
from feedline_server.plan.draws import Draws
from feedline_server.plan.geometry import GeometryPlan
from feedline_server.schema import Schema


class RandomApply(PlannedOp[pb.RandomApply]):
    is_random = True

    def acts_on(self, schema: Schema, warnings: Warnings) -> list[str]:
        ops = [op_of(each, schema, warnings) for each in self.arguments.ops]
        self._ops = [op for op in ops if isinstance(op, PlannedOp)]
        if len(self._ops) < len(ops):
            raise SpecError("RandomApply can hold only ops that act on images")
        return [name for name in schema if any(name in op.fields for op in ops)]

    def plan(self, geometry: GeometryPlan, draws: Draws) -> None:
        active, fixed_size = geometry.active, geometry.fixed_size
        geometry.active = active & (draws.uniform(1)[:, 0] < self.arguments.p)
        for place, op in enumerate(self._ops):
            op.apply(geometry, draws.at(place))
        geometry.active = active
        if geometry.fixed_size != fixed_size:
            geometry.fixed_size = None
