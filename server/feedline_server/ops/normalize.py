"""Normalize, which is on the 0 to 1 scale for an image and in stored units for a raster."""

from __future__ import annotations

import numpy as np

from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws
from feedline_server.ops.base import Objections, PlannedOp
from feedline_server.transforms.base import Normalization
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Field, Schema, of_type
from feedline_server.types.spatial import Picture, Rgb, normalization_of


class Normalize(PlannedOp[pb.Normalize]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        candidates, named = of_type(schema, Picture), list(self.arguments.fields)
        if wrong := [name for name in named if name not in candidates]:
            raise self.lacks(f"{wrong[0]!r} to be an image or a raster", schema)
        if not candidates:
            raise self.lacks("an image, as RGB uint8 HWC, or a raster", schema)
        misfits = {name: why for name in named or candidates if (why := self._misfit(schema[name]))}
        fitting = [name for name in named or candidates if name not in misfits]
        for name, why in misfits.items():
            if named or not fitting:
                raise SpecError(f"Normalize cannot act on {schema[name]}: {why}")
            # A raster is in units of its own, but an image would reach the model as 0 to 255.
            if normalization_of(schema[name]) is None and isinstance(schema[name].type, Rgb):
                objections[f"normalize {name}"] = SpecError(
                    f"Normalize would leave {schema[name]} as it is: {why}. To say which fields it "
                    "is for, pass fields="
                )
        for name in fitting:
            objections.pop(f"normalize {name}", None)
        return fitting

    def _misfit(self, field: Field) -> str | None:
        op = self.arguments
        if normalization_of(field) is not None:
            return "a field can have only one Normalize"
        if not {len(op.mean), len(op.std)} <= {1, field.shape[-1]}:
            return f"mean and std have {len(op.mean)} and {len(op.std)} numbers for its channels"
        if isinstance(field.type, Rgb) and not all(abs(mean) <= 1 for mean in op.mean):
            return f"its mean is on the 0 to 1 scale; divide {list(op.mean)} and std by 255"
        return None

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        geometry.normalize(
            Normalization(tuple(op.mean), tuple(op.std), np.dtype(op.dtype), op.layout == "CHW")
        )
