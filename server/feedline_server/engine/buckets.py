"""Works out each sample's bucket ahead, by following its size through the ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.ops._base import flattened
from feedline.v1.worker_pb2 import Timing
from feedline.wire.buckets import has_buckets
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools
from feedline_server.engine.compile import Program
from feedline_server.engine.image_sizes import ImageSizes
from feedline_server.engine.stages import Branch, CallMap, Plan, Stage, forked
from feedline_server.ops.base import PlannedOp
from feedline_server.ops.buckets import ResizeToBucket
from feedline_server.sources.base import Reader, ReadOptions
from feedline_server.system.context import Context
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Field, List
from feedline_server.types.spatial import UNRELATED, PixelType


class _Change(NamedTuple):
    """A step that may give the pictures other sizes."""

    name: str
    # None unless it is an op that only adds transforms.
    op: PlannedOp[Any] | None
    # The width and height that all the pictures have after it, if they have one.
    fixed_size: tuple[int, int] | None
    is_in_view: bool = False

    @property
    def is_foreseen(self) -> bool:
        """Whether a size after it follows from the size before it."""
        is_fixed = self.op is not None and not self.op.is_random
        return is_fixed or self.fixed_size is not None or isinstance(self.op, ResizeToBucket)

    def after(self, sizes: Array) -> Array:
        if self.fixed_size is not None:
            return np.tile(self.fixed_size, (len(sizes), 1))
        assert self.op is not None
        self.op.apply(plan := TransformPlan(sizes), Draws(0, 0, np.zeros(len(sizes), np.int64)))
        return plan.sizes


def is_bucketed(program: Program, name: str) -> bool:
    """Whether `bucket_by` this field asks for batches of one bucket."""
    fields = [schema[name] for schema in (program.schema, program.source_schema) if name in schema]
    return (
        name in program.schema
        and any(isinstance(each.type, PixelType) for each in fields)
        and has_buckets(flattened(program.ops))
    )


def dense_fields(program: Program, name: str) -> list[str]:
    """The ragged fields that have one shape in a batch: `name`, and the pictures beside it."""

    def is_dense(field: Field) -> bool:
        if not isinstance(field.type, PixelType):  # A Map may have made it anything.
            return field.name == name and not isinstance(field.type, List)
        # Any third side that varies, such as the number of frames, keeps it ragged.
        has_one_size = field.type.multiple not in (None, UNRELATED)
        return has_one_size and field.shape.count(-1) == 2 and not field.type.varies

    return [each.name for each in program.schema.values() if is_dense(each)]


class BucketPath:
    """The changes of size around a pipeline's last `ResizeToBucket`. It refuses any unforeseen."""

    def __init__(self, program: Program, reader: Reader, tools: Tools, context: Context) -> None:
        none, options = np.empty(0, np.int64), ReadOptions(context=context)
        given = reader, none, tools, context, Footprint(), Draws(0, 0, none), options, Timing()
        changes = list(_changes_in(program.stages, BatchState(*given), program.reading_stages))
        places = [
            place
            for place, each in enumerate(changes)
            if isinstance(each.op, ResizeToBucket) and not each.is_in_view
        ]
        if not places:
            raise SpecError(
                "bucket_by needs ResizeToBucket among the pipeline's own ops, before any Views, "
                "and not inside another op"
            )
        op, later = changes[places[-1]].op, changes[places[-1] + 1 :]
        assert isinstance(op, ResizeToBucket)
        start = max((n for n in range(places[-1]) if changes[n].fixed_size), default=0)
        self._op, self._earlier = op, changes[start : places[-1]]
        # Whether the buckets depend on the sizes of the stored pictures.
        self.needs_sizes = not (self._earlier and self._earlier[0].fixed_size)
        for each in self._earlier:
            if not each.is_foreseen:
                raise SpecError(
                    f"{each.name} may change the images' sizes before ResizeToBucket, so bucket_by "
                    "cannot know their buckets ahead. "
                    + (
                        "Put it after ResizeToBucket, or leave the images out of its fields="
                        if each.name == "a Map"
                        else 'Leave it out; for a random crop, use ResizeToBucket(crop="random")'
                    )
                )
        # Each bucket's width and height as it is delivered, as far as that can be foreseen.
        self.sizes = op.sizes
        for place, each in enumerate(later):
            if each.is_foreseen and not each.is_in_view:
                self.sizes = each.after(self.sizes)
            elif not (each.is_foreseen or each.op is None or _is_undone(later[place:])):
                raise SpecError(
                    f"{each.name} gives the images of one bucket different sizes, so bucket_by "
                    "cannot make dense batches of them; leave it out"
                )

    def buckets_of(self, records: Array, stored: ImageSizes | None) -> Array:
        """It is -1 for a sample whose size is not known."""
        sizes = stored.of(records) if stored else np.ones((len(records), 2), np.int64)
        is_known = sizes.all(axis=1)
        for each in self._earlier:
            sizes = each.after(sizes.clip(1))
        return np.where(is_known, self._op.buckets_of(sizes), -1)


def _is_undone(changes: Sequence[_Change]) -> bool:
    return any(each.fixed_size for each in changes)


def _changes_in(stages: Sequence[Stage], batch: BatchState, reading: int = 0) -> Iterator[_Change]:
    """Runs the stages on a batch of no samples. The first few only read the source."""
    for stage in stages[:reading]:
        stage.run(batch)
    name = ""
    for stage in stages[reading:]:
        if isinstance(stage, Branch):
            for _, own in stage.views:
                yield from (c._replace(is_in_view=True) for c in _changes_in(own, forked(batch)))
        for step in [Plan((op,)) for op in stage.ops] if isinstance(stage, Plan) else [stage]:
            op = step.ops[0][0] if isinstance(step, Plan) else None
            # A Map's pictures are attached by a later stage than the one that calls it.
            named = op or getattr(step, "op", None)
            name = "a Map" if isinstance(step, CallMap) else getattr(named, "name", name)
            sizes = plan.sizes if (plan := batch.scope and batch.scope.geometry) else None
            step.run(batch)
            if (plan := batch.scope and batch.scope.geometry) and plan.sizes is not sizes:
                yield _Change(name, op, plan.fixed_size)
