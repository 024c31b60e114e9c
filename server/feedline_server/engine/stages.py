"""Takes samples through a pipeline's ops: runs of Feedline's own, and users' functions between."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Timing
from feedline.wire import layout
from feedline.wire.arguments import member_of
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine.pictures import Pictures
from feedline_server.kernels.backend import Backend, RunTasks
from feedline_server.ops.geometric import Placed
from feedline_server.plan.draws import Draws
from feedline_server.sources.base import Reader, Samples
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.usercode.forms import COPIES, KINDS, Forms
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Outcome, Runner, bytes_of, hollow

Allocate = Callable[[int], Array]
# The forms that each Map gives, by its place among the ops.
MapForms = dict[int, Forms]
# About the most that one batch has in hand at once. A larger one is made in slices.
SLICE_BYTES = 128 << 20


class TooLargeError(Exception):
    """These samples would take too much memory together. `Stages.held_bytes` now tells how much."""


@dataclass(frozen=True)
class Tools:
    backend: Backend
    sandbox: Sandbox
    runner: Runner


@dataclass
class Plan:
    """The last stage of a batch: its columns, and what will fill those that are blank."""

    columns: dict[str, Any]
    pictures: list[Pictures]
    failures: dict[int, str]

    def render(
        self,
        extra: dict[str, Array],
        backend: Backend,
        run: RunTasks,
        allocate: Allocate,
        timing: Timing,
    ) -> layout.Packed:
        packed = layout.pack(extra | self.columns, allocate)
        for each in self.pictures:
            work = each.render(layout.unpack(*packed), backend, run)
            self.failures.update(each.failures)
            timing.decode += work.decode_seconds
            timing.augment += work.augment_seconds
        return packed


class Stages:
    def __init__(self, ops: Sequence[pb.Op], reader: Reader, tools: Tools) -> None:
        self._ops = [member_of(op) for op in ops]
        self._reader = reader
        self._tools = tools
        self.forms: MapForms = {}
        self.kinds = KINDS | dict(reader.kinds)
        # What a sample has lately taken between stages.
        self.held_bytes = 0
        breaks = [op for op in self._ops if isinstance(op, pb.Map | pb.Views)]
        if any(isinstance(op, pb.Views) for op in breaks[:-1]):
            raise SpecError("Map and Views cannot follow Views")

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(op, pb.Map) for op in self._ops)

    def plan(self, samples: Samples, draws: Draws, context: Context, timing: Timing) -> Plan:
        stop = next(
            (place for place, op in enumerate(self._ops) if isinstance(op, pb.Views)),
            len(self._ops),
        )
        plan = self._plan_up_to(stop, samples, draws, context, timing)
        if stop == len(self._ops):
            return plan
        rest = [(each, draws.at(n)) for n, each in enumerate(self._ops) if n > stop]
        return self._views(self._ops[stop], plan, draws.at(stop), rest, context, timing)

    def learn_forms(
        self, in_slices: Callable[[Callable[[Array], None]], None], context: Context
    ) -> None:
        """Tries each Map on the samples whose ids `in_slices` passes to its argument."""
        for place, op in enumerate(self._ops):
            if isinstance(op, pb.Map):
                outcomes: list[Outcome] = []
                untouched: list[set[str]] = []
                in_slices(partial(self._try_map, place, outcomes, untouched, context))
                ragged = [*op.ragged, *(set.intersection(*untouched) if untouched else ())]
                self.forms[place] = Forms(op.function, outcomes, ragged, self._reader.image_field)

    def _try_map(
        self,
        place: int,
        outcomes: list[Outcome],
        untouched: list[set[str]],
        context: Context,
        ids: Array,
    ) -> None:
        draws, timing = Draws(0, 0, ids), Timing()
        with as_data_errors():
            samples = self._reader.draw(ids, np.zeros_like(ids), context, timing)
        plan = self._plan_up_to(place, samples, draws, context, timing)
        columns, failures = self._finish(plan, len(ids), context, timing)
        made = self._map(place, columns, failures, draws, context, timing)
        outcomes += map(hollow, made)
        # What was ragged and was left alone stays so, whatever the probe happened to hold.
        ragged = {name: each for name, each in columns.items() if isinstance(each, Ragged)}
        untouched += [
            {n for n, column in ragged.items() if n in each and each[n].shape == column[row].shape}
            for row, each in enumerate(made)
            if not isinstance(each, str)
        ]

    def _plan_up_to(
        self, stop: int, samples: Samples, draws: Draws, context: Context, timing: Timing
    ) -> Plan:
        name = self._reader.image_field
        pending: list[Placed] = []
        for place, op in enumerate(self._ops[:stop]):
            if isinstance(op, pb.Map):
                plan = self._plan(samples, name, pending, timing)
                columns, failures = self._finish(plan, len(draws.ids), context, timing)
                outcomes = self._map(place, columns, failures, draws, context, timing)
                samples, pending = self.forms[place].collate(outcomes, failures), []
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

    def _finish(
        self, plan: Plan, rows: int, context: Context, timing: Timing
    ) -> tuple[dict[str, Any], dict[int, str]]:
        """Makes a stage's columns in memory, for the next stage."""

        def allocate(size: int) -> Array:
            self._note_held(size, rows)
            if rows > 1 and COPIES * size > 1.5 * SLICE_BYTES:
                raise TooLargeError
            return np.empty(size, np.uint8)

        packed = plan.render({}, self._tools.backend, context.run, allocate, timing)
        return layout.unpack(*packed), plan.failures

    def _note_held(self, size: int, rows: int) -> None:
        if rows:
            self.held_bytes = max(COPIES * size // rows, int(0.9 * self.held_bytes))

    def _map(
        self,
        place: int,
        columns: dict[str, Any],
        failures: dict[int, str],
        draws: Draws,
        context: Context,
        timing: Timing,
    ) -> list[Outcome]:
        def name_of(number: int) -> str:
            sample_id = int(draws.ids[rows[number]])
            return f"{self._reader.name(sample_id)} (sample {sample_id})"

        if any(isinstance(column, Csr) for column in columns.values()):
            raise SpecError("Map cannot take a sparse field")
        rows = [row for row in range(len(draws.ids)) if row not in failures]
        items = [{name: column[row] for name, column in columns.items()} for row in rows]
        call, seeds = Call(self._ops[place].function), draws.at(place).words(1)[rows, 0]
        made, seconds = self._tools.runner.map(call, items, seeds, name_of, context)
        timing.augment += seconds
        self._note_held(bytes_of(made), len(made))
        by_row = {**failures, **dict(zip(rows, made, strict=True))}
        return [by_row[row] for row in range(len(draws.ids))]

    def _views(
        self,
        op: pb.Views,
        shared: Plan,
        draws: Draws,
        rest: list[Placed],
        context: Context,
        timing: Timing,
    ) -> Plan:
        if not shared.pictures or {"boxes", "mask"} & shared.columns.keys():
            raise SpecError("Views needs images, with no boxes or masks")
        if shared.pictures[0].geometry.finish.mean is not None:
            raise SpecError("Normalize must come inside or after Views")
        columns, failures = self._finish(shared, len(draws.ids), context, timing)
        pixels = Samples(list(columns.pop(self._reader.image_field)), {}, failures=failures)
        pixels.fixed_size = shared.pictures[0].geometry.fixed_size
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
