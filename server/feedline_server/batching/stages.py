"""Takes samples through a pipeline's ops: runs of Feedline's own, and users' functions between."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Timing
from feedline.wire import layout
from feedline.wire.arguments import member_of
from feedline_server.backends.base import Backend, Run
from feedline_server.backends.sandbox import Sandbox
from feedline_server.batching.pictures import Pictures
from feedline_server.geometry.draws import Draws
from feedline_server.geometry.ops import Placed
from feedline_server.readers.base import Reader, Samples
from feedline_server.usercode.forms import KINDS, Forms
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Runner

Allocate = Callable[[int], Array]


@dataclass(frozen=True)
class Tools:
    backend: Backend
    run: Run
    sandbox: Sandbox
    runner: Runner


@dataclass
class Plan:
    """The last stage of a batch: its columns, and what will fill those that are blank."""

    columns: dict[str, Any]
    pictures: list[Pictures]
    failures: dict[int, str]

    def render(
        self, extra: dict[str, Array], tools: Tools, allocate: Allocate, timing: Timing
    ) -> layout.Packed:
        packed = layout.pack(extra | self.columns, allocate)
        for each in self.pictures:
            work = each.render(layout.unpack(*packed), tools.backend, tools.run)
            self.failures.update(each.failures)
            timing.decode += work.decode_seconds
            timing.augment += work.augment_seconds
        return packed


class Stages:
    def __init__(self, ops: Sequence[pb.Op], reader: Reader, tools: Tools) -> None:
        self._ops = [member_of(op) for op in ops]
        self._reader = reader
        self._tools = tools
        # By the op's place. The first batch, which is the recipe's probe, decides them.
        self._forms: dict[int, Forms] = {}
        self.kinds = KINDS | dict(reader.kinds)

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(op, pb.Map) for op in self._ops)

    def plan(self, samples: Samples, draws: Draws, timing: Timing) -> Plan:
        name = self._reader.image_field
        pending: list[Placed] = []
        for place, op in enumerate(self._ops):
            if isinstance(op, pb.Map):
                done = self._finish(self._plan(samples, name, pending, timing), timing)
                samples, pending = self._map(op, place, *done, draws, timing), []
            elif isinstance(op, pb.Views):
                rest = [(each, draws.at(n)) for n, each in enumerate(self._ops) if n > place]
                return self._views(
                    op,
                    self._plan(samples, name, pending, timing),
                    name,
                    draws.at(place),
                    rest,
                    timing,
                )
            else:
                pending.append((op, draws.at(place)))
        return self._plan(samples, name, pending, timing)

    def _plan(self, samples: Samples, name: str, ops: list[Placed], timing: Timing) -> Plan:
        began, columns = time.perf_counter(), dict(samples.columns)
        for op, _ in ops:
            if isinstance(op, pb.Truncate):
                columns[op.field] = _truncated(columns, op)
            elif samples.images is None:
                raise SpecError(
                    f"{op.DESCRIPTOR.name} has nothing to act on in {', '.join(columns)}: "
                    "it needs an image, as RGB uint8 HWC"
                )
        plan = Plan(columns, [], samples.failures)
        if samples.images is not None:
            visual = [each for each in ops if not isinstance(each[0], pb.Truncate)]
            ignore = int(self._reader.fills.get("mask", 255))
            pictures = Pictures(name, replace(samples, columns=columns), visual, self.kinds, ignore)
            plan = Plan(pictures.columns(), [pictures], pictures.failures)
        timing.augment += time.perf_counter() - began
        return plan

    def _finish(self, plan: Plan, timing: Timing) -> tuple[dict[str, Any], dict[int, str]]:
        """Makes a stage's columns in memory, for the next stage."""
        packed = plan.render({}, self._tools, lambda size: np.empty(size, np.uint8), timing)
        return layout.unpack(*packed), plan.failures

    def _map(
        self,
        op: pb.Map,
        place: int,
        columns: dict[str, Any],
        failures: dict[int, str],
        draws: Draws,
        timing: Timing,
    ) -> Samples:
        if any(isinstance(column, Csr) for column in columns.values()):
            raise SpecError("Map cannot take a sparse field")
        rows = [row for row in range(len(draws.ids)) if row not in failures]
        items = [{name: column[row] for name, column in columns.items()} for row in rows]
        seeds = draws.at(place).words(1)[rows, 0]
        made, seconds = self._tools.runner.map(Call(op.function), items, seeds, self._tools.run)
        timing.augment += seconds
        by_row = {**failures, **dict(zip(rows, made, strict=True))}
        outcomes = [by_row[row] for row in range(len(draws.ids))]
        if place not in self._forms:
            # What was ragged and was left alone stays so, whatever the probe happened to hold.
            untouched = [
                name
                for name, column in columns.items()
                if isinstance(column, Ragged)
                and all(
                    isinstance(o, str) or (name in o and o[name].shape == i[name].shape)
                    for i, o in zip(items, made, strict=True)
                )
                and any(not isinstance(o, str) for o in made)
            ]
            self._forms[place] = Forms(
                op.function, outcomes, [*op.ragged, *untouched], self._reader.image_field
            )
        return self._forms[place].collate(outcomes, failures)

    def _views(
        self,
        op: pb.Views,
        shared: Plan,
        name: str,
        draws: Draws,
        rest: list[Placed],
        timing: Timing,
    ) -> Plan:
        if not shared.pictures or {"boxes", "mask"} & shared.columns.keys():
            raise SpecError("Views needs images, with no boxes or masks")
        if any(isinstance(each, pb.Map | pb.Views) for each, _ in rest):
            raise SpecError("Map and Views cannot follow Views")
        if shared.pictures[0].scene.finish.mean is not None:
            raise SpecError("Normalize must come inside or after Views")
        columns, failures = self._finish(shared, timing)
        pixels = Samples(list(columns.pop(name)), {}, failures=failures)
        pixels.fixed_size = shared.pictures[0].scene.fixed_size
        plan = Plan({}, [], failures)
        for number, view in enumerate(op.views):
            if view.name in columns:
                raise SpecError(f"the view {view.name!r} has the name of a field")
            own = [(member_of(each), draws.at(number).at(n)) for n, each in enumerate(view.ops)]
            made = self._plan(pixels, view.name, own + [(o, d.at(number)) for o, d in rest], timing)
            plan.columns |= made.columns
            plan.pictures += made.pictures
        plan.columns |= columns
        return plan


def ops_on_files(pipeline: pb.Pipeline) -> list[pb.Op]:
    """The first stage's: those before any Map or Views."""
    ops = pipeline.ops
    return list(itertools.takewhile(lambda op: op.WhichOneof("kind") not in ("map", "views"), ops))


def _truncated(columns: dict[str, Any], op: pb.Truncate) -> Ragged:
    tokens = cast(Ragged, columns.get(op.field))
    if not isinstance(tokens, Ragged) or tokens.shapes.shape[1] != 1:
        raise SpecError(f"Truncate needs {op.field!r} to be a ragged list; pass another field=")
    places = np.arange(len(tokens.values)) - np.repeat(tokens.offsets[:-1], tokens.shapes[:, 0])
    return Ragged(tokens.values[places < op.length], np.minimum(tokens.shapes, op.length))
