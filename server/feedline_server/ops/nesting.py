"""Ops that apply other ops to some of the samples."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws
from feedline_server.ops.base import NothingToActOnError, Objections, Op, PlannedOp, Scene, op_of
from feedline_server.ops.scenes import Mosaic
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


def mosaics_in(op: Op[Any]) -> list[Mosaic]:
    if isinstance(op, _Nesting):
        return [mosaic for each in op._ops for mosaic in mosaics_in(each)]
    return [op] if isinstance(op, Mosaic) else []


class RandomApply(_Nesting[pb.RandomApply]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        fields = super().acts_on(schema, objections)
        for place, op in enumerate(self._ops):
            for mosaic in mosaics_in(op):
                if any(map(mosaics_in, self._ops[:place])):
                    raise SpecError("a RandomApply cannot hold one Mosaic after another")
                mosaic.earlier[:0] = self._ops[:place]
        self._epochs = [range(each.start, each.stop, each.step) for each in self.arguments.epochs]
        return fields

    def apply(self, geometry: TransformPlan, draws: Draws, scene: Scene | None = None) -> None:
        active, fixed_size = geometry.active, geometry.fixed_size
        # In other epochs the ops are planned for no sample, so that the schema stays the same.
        is_on = not self._epochs or any(int(draws.epoch) in each for each in self._epochs)
        geometry.active = active & (draws.uniform(1)[:, 0] < self.arguments.p * is_on)
        for place, op in enumerate(self._ops):
            op.apply(geometry, draws.at(place), scene)
        geometry.active = active
        if geometry.fixed_size != fixed_size:
            geometry.fixed_size = None


class RandomChoice(_Nesting[pb.RandomChoice]):
    def apply(self, geometry: TransformPlan, draws: Draws, scene: Scene | None = None) -> None:
        ends = np.cumsum(list(self.arguments.p) or [1] * len(self._ops))
        chosen = np.searchsorted(ends / ends[-1], draws.uniform(1)[:, 0], "right")
        active, fixed_size, fixed_sizes = geometry.active, geometry.fixed_size, set()
        for place, op in enumerate(self._ops):
            geometry.active, geometry.fixed_size = active & (chosen == place), fixed_size
            op.apply(geometry, draws.at(place), scene)
            fixed_sizes.add(geometry.fixed_size)
        geometry.active = active
        geometry.fixed_size = fixed_sizes.pop() if len(fixed_sizes) == 1 else None
