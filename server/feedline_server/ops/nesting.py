"""Ops that apply other ops to some of the samples."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws
from feedline_server.ops.base import NothingToActOnError, Objections, PlannedOp, op_of
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema

_Message = TypeVar("_Message", pb.RandomApply, pb.RandomChoice)


class _Nesting(PlannedOp[_Message]):
    is_random = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        # The builder's check has refused any that is not planned.
        self._ops: list[Any] = []
        idle: list[SpecError] = []
        for each in self.arguments.ops:
            try:
                self._ops.append(op_of(each, schema, objections))
            except NothingToActOnError as error:
                idle.append(error)
        if idle:
            raise SpecError(str(idle[0])) if self._ops else idle[0]
        return [name for name in schema if any(name in op.fields for op in self._ops)]


class RandomApply(_Nesting[pb.RandomApply]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        active, fixed_size = geometry.active, geometry.fixed_size
        geometry.active = active & (draws.uniform(1)[:, 0] < self.arguments.p)
        for place, op in enumerate(self._ops):
            op.apply(geometry, draws.at(place))
        geometry.active = active
        if geometry.fixed_size != fixed_size:
            geometry.fixed_size = None


class RandomChoice(_Nesting[pb.RandomChoice]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        ends = np.cumsum(list(self.arguments.p) or [1] * len(self._ops))
        chosen = np.searchsorted(ends / ends[-1], draws.uniform(1)[:, 0], "right")
        active, fixed_size, fixed_sizes = geometry.active, geometry.fixed_size, set()
        for place, op in enumerate(self._ops):
            geometry.active, geometry.fixed_size = active & (chosen == place), fixed_size
            op.apply(geometry, draws.at(place))
            fixed_sizes.add(geometry.fixed_size)
        geometry.active = active
        geometry.fixed_size = fixed_sizes.pop() if len(fixed_sizes) == 1 else None
