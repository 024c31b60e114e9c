"""Ops that change the values of pixels, and leave them in their places."""

from __future__ import annotations

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below
from feedline_server.kernels import changes
from feedline_server.ops.base import ImageOp, Objections, PlannedOp
from feedline_server.transforms.base import Normalization, fill_of
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Field, Schema, of_type
from feedline_server.types.raster import Raster
from feedline_server.types.spatial import Picture, Rgb, normalization_of

_ERASE_ATTEMPTS = 10


class ColorJitter(ImageOp[pb.ColorJitter]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        ranges = [
            (change, *bounds)
            for change, bounds, neutral in (
                (changes.BRIGHTNESS, op.brightness, 1),
                (changes.CONTRAST, op.contrast, 1),
                (changes.SATURATION, op.saturation, 1),
                (changes.PILLOW_HUE if op.pillow else changes.HUE, op.hue, 0),
            )
            if list(bounds) != [neutral, neutral]
        ]
        kinds, least, most = np.array(ranges).reshape(-1, 3).T
        uniform = draws.uniform(8)
        amounts = least + uniform[:, : len(ranges)] * (most - least)
        # Each image has the ranges in an order of its own.
        for chosen in np.argsort(uniform[:, 4 : 4 + len(ranges)], axis=1).T:
            geometry.recolour(
                kinds[chosen].astype(np.int64), amounts[np.arange(len(chosen)), chosen]
            )


class RandomHSV(ImageOp[pb.RandomHSV]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        most = np.array([self.arguments.h, self.arguments.s, self.arguments.v])
        amounts = (2 * draws.uniform(3) - 1) * most + [0, 1, 1]
        geometry.recolour(np.full(len(amounts), changes.HSV_GAINS * most.any()), amounts)


class RandomGrayscale(ImageOp[pb.RandomGrayscale]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        uniform = draws.uniform(1)[:, 0]
        geometry.recolour(
            np.where(uniform < self.arguments.p, changes.GREY, changes.NOTHING), uniform
        )


class RandomSolarize(ImageOp[pb.RandomSolarize]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        chosen = draws.uniform(1)[:, 0] < self.arguments.p
        thresholds = np.full(len(chosen), np.ceil(self.arguments.threshold))
        geometry.recolour(np.where(chosen, changes.SOLARIZE, changes.NOTHING), thresholds)


class GaussianBlur(ImageOp[pb.GaussianBlur]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op = self.arguments
        sigmas = op.sigma[0] + draws.uniform(1)[:, 0] * (op.sigma[-1] - op.sigma[0])
        size = (op.kernel_size[0], op.kernel_size[-1])
        geometry.recolour(np.full(len(sigmas), changes.BLUR), sigmas, size)


class RandomErasing(PlannedOp[pb.RandomErasing]):
    is_random = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not (names := of_type(schema, Rgb) or of_type(schema, Raster)):
            raise self.lacks("an image or a raster", schema)
        self.refuse_unrelated(names, schema)
        return names

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        fewest, most = self.arguments.count or (1, 1)
        counts = fewest + below(draws.at(1).uniform(1), most - fewest + 1)
        counts *= draws.uniform(1) < self.arguments.p
        for number in range(most):
            self._erase(geometry, draws.at(2, number) if number else draws, counts, number)

    def _erase(self, geometry: TransformPlan, draws: Draws, counts: Array, number: int) -> None:
        """Makes one more hole in the samples that have more than `number`."""
        op = self.arguments
        sizes, uniform = geometry.sizes, draws.uniform(2 * _ERASE_ATTEMPTS + 3)
        (least, most), (flattest, tallest) = op.scale, op.ratio
        areas = sizes.prod(axis=1)[:, None] * (least + uniform[:, 3::2] * (most - least))
        areas /= counts.clip(1)
        ratios = flattest * (tallest / flattest) ** uniform[:, 4::2]
        attempts = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2))).astype(
            np.int64
        )
        fits = (attempts < sizes[:, None]).all(axis=2)
        chosen = (number < counts) & fits.any(axis=1, keepdims=True)
        holes = attempts[np.arange(len(sizes)), fits.argmax(axis=1)] * chosen
        corners = below(uniform[:, 1:3], sizes - holes + 1)
        if op.noise:
            seeds = draws.at(0).words(1)[:, 0].view(np.int64) | 1
            geometry.erase(corners, holes, None, seeds, op.flat, number)
        else:
            geometry.erase(corners, holes, fill_of(op.value), number=number)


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
