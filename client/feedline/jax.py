"""Feedline for JAX."""

from __future__ import annotations

from feedline._frameworks import require

require("jax", "0.4.35", "jax")

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Array
from feedline.loader.loader import BaseLoader
from feedline.loader.options import Options
from feedline.loader.outputs import Fields, Padded, Padder, Sizes, select
from feedline.loader.unwanted import unwanted_among
from feedline.pipeline import Pipeline
from feedline.sources import Source
from feedline.v1.worker_pb2 import Field

__all__ = ["DataLoader"]


# One compiled call hands over many small arrays sooner than `device_put` does a few.
_SMALL_BYTES = 1 << 18
_as_arrays = jax.jit(lambda *arrays: arrays)


class DataLoader(BaseLoader[dict[str, jax.Array]]):
    """A Loader that gives dicts of `jax.Array`, whose shapes are the same at every step.

    So `jit` compiles once, or once for each size of a `ResizeToBucket`. The rank is
    `jax.process_index()`. Sparse fields are not supported, and
    an integer that JAX would cut to 32 bits is an error.

    Examples:
        >>> from feedline.jax import DataLoader
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> loader = DataLoader(pipeline, 16)
        >>> {batch["valid"].shape for batch in loader}
        {(16,)}

    Args:
        pipeline: A Pipeline or a source.
        batch_size: The samples that one process reads at a step.
        fields: The outputs, in order. They may include the batch's `ids`, `valid` and `weight`. A
            dict from an output's name to its field also renames them. By default they are the
            data's fields and `valid`.
        out_sharding: Where the arrays go. Over several processes they are global arrays, and
            processes that hold the same rows get the same samples.
        pad_to: For a ragged field, the length to pad it to, or the sizes of its first axes. A
            larger sample is an error, and is never cut.
        padded: As for `feedline.Loader`. Shapes that then vary make `jit` compile again.
        last_batch: By default the last batch is padded, and `valid` marks its real rows.
        **options: The other arguments of `feedline.Loader`.
    """

    def __init__(
        self,
        pipeline: Pipeline | Source,
        batch_size: int | None = None,
        *,
        fields: Fields = None,
        out_sharding: Sharding | None = None,
        pad_to: Sizes = None,
        padded: Padded = False,
        last_batch: str = "pad",
        **options: Any,
    ) -> None:
        if isinstance(options.get("sharding"), Sharding):
            raise SpecError("sharding= says how ranks share an epoch; pass JAX's as out_sharding=")
        if not isinstance(out_sharding, Sharding | None):
            raise SpecError(f"out_sharding must be a jax.sharding.Sharding, not {out_sharding!r}")
        pipeline = Pipeline(pipeline) if isinstance(pipeline, Source) else pipeline
        super().__init__(pipeline, batch_size, last_batch=last_batch, **options)
        if self._options.device != "cpu":
            raise SpecError("arrays go to JAX's default device; choose others with out_sharding=")
        self._fields, self._out_sharding = fields, out_sharding
        self._padding, self._padder = (padded, pad_to), Padder(False, ())
        self._first_shapes: dict[str, tuple[int, ...]] | None = None
        self._usual_shapes: list[tuple[int, ...]] = []

    @property
    def _is_global(self) -> bool:
        return self._out_sharding is not None and not self._out_sharding.is_fully_addressable

    def _settled(self, options: Options) -> Options:
        if self._is_global:
            return self._placed_by_sharding(options)
        if jax.process_count() > 1 and (options.rank, options.world_size) == (None, None):
            return replace(options, rank=jax.process_index(), world_size=jax.process_count())
        return options

    def _placed_by_sharding(self, options: Options) -> Options:
        """Processes that hold the same rows of a global batch are replicas."""
        assert self._out_sharding is not None
        of_rows: Any = _for_axes(self._out_sharding, 1)
        starts: dict[int, set[int]] = {}
        for device, (rows,) in of_rows.devices_indices_map((len(of_rows.device_set),)).items():
            starts.setdefault(device.process_index, set()).add(rows.start or 0)
        processes = sorted(starts, key=lambda each: (min(starts[each]), each))
        groups = {frozenset(each) for each in starts.values()}
        if (
            sum(map(len, groups)) != len(frozenset().union(*groups))
            or len(set(map(len, groups))) > 1
        ):
            raise SpecError(
                "out_sharding must give any two processes the same rows, or as many others"
            )
        found = {
            "rank": processes.index(jax.process_index()),
            "world_size": len(processes),
            "replicas": len(processes) // len(groups),
        }
        for name, value in found.items():
            if getattr(options, name) not in (1 if name == "replicas" else None, value):
                raise SpecError(f"out_sharding makes {name} {value}; leave out {name}=")
        if options.batch_budget:
            raise SpecError("a global array needs as many rows from each process: use a batch size")
        if options.last_batch == "partial" or (options.global_batch_size or 0) % len(groups):
            raise SpecError(
                'a global array needs as many rows from each process: use last_batch="pad" or '
                f'"drop", and a global_batch_size that {len(groups)} divides'
            )
        if options.on_error == "skip" and options.last_batch != "pad":
            raise SpecError(
                'a global array needs a row for each skipped sample: use last_batch="pad"'
            )
        return replace(options, **found)  # type: ignore[arg-type]

    def _unwanted_among(self, described: Sequence[Field]) -> list[str]:
        return unwanted_among(described, self._fields, self._padding)

    def _begin(self, batch: Batch) -> Callable[[], dict[str, jax.Array]]:
        if self._first_shapes is None:
            padded, pad_to = self._padding
            fields = self._connected().description.fields
            if self._is_global and (lists := [each.name for each in fields if each.is_list]):
                raise SpecError(
                    f"the list {lists[0]} has another length in each process, so it makes no "
                    "global array; stack its items into one array in a Map"
                )
            self._padder = Padder(padded, fields, pad_to)
        batch = batch._with_fields(self._padder.apply(dict(batch)))
        values = select(batch, self._fields)
        if self._fields is None and self._options.last_batch == "pad":
            values.setdefault("valid", batch.valid)
        arrays = {name: _checked(name, value) for name, value in values.items()}
        self._check_shapes(values, batch)
        if self._out_sharding is None and self._is_small_and_usual(arrays):
            handed = dict(zip(arrays, _as_arrays(*arrays.values()), strict=True))
            return lambda: handed
        placed = {name: self._placed(name, array) for name, array in arrays.items()}
        return lambda: placed

    def _is_small_and_usual(self, arrays: dict[str, Array]) -> bool:
        """Any other shapes would each be compiled for."""
        shapes = [each.shape for each in arrays.values()]
        self._usual_shapes = self._usual_shapes or shapes
        is_small = all(each.nbytes <= _SMALL_BYTES for each in arrays.values())
        return is_small and shapes == self._usual_shapes

    def _check_shapes(self, values: dict[str, Array], batch: Batch) -> None:
        # `jit` compiles once for each bucket, which the user has asked for.
        bucketed = [batch[each.name] for each in self._connected().bucketed]
        shapes = {n: a.shape[1:] for n, a in values.items() if not any(a is b for b in bucketed)}
        if self._first_shapes is None:
            if self._is_global and (varying := self._padder.varying):
                raise SpecError(
                    f"{varying[0]} must have one shape in all processes; name it in pad_to="
                )
            self._first_shapes = shapes
        elif changed := [name for name in shapes if shapes[name] != self._first_shapes[name]]:
            warnings.warn(
                f"{changed[0]} changes its shape, so jit compiles again; name it in pad_to=",
                stacklevel=1,
            )

    def _placed(self, name: str, array: Array) -> jax.Array:
        placed: jax.Array
        if self._out_sharding is None:
            placed = jax.device_put(array)
            return placed
        if self._is_global and not array.ndim:
            raise SpecError(f'{name} differs between processes; weigh a global batch by "valid"')
        groups = self.world_size // self._options.replicas if self._is_global else 1
        shape = (len(array) * groups, *array.shape[1:]) if array.ndim else ()
        try:
            sharding = _for_axes(self._out_sharding, array.ndim)
            placed = jax.make_array_from_process_local_data(sharding, array, shape)  # type: ignore[no-untyped-call]
        except ValueError as error:
            raise SpecError(
                f"out_sharding does not fit {name}, of shape {shape}; choose sizes that its "
                f"devices divide ({error})"
            ) from None
        return placed


def _for_axes(sharding: Sharding, count: int) -> Sharding:
    """One sharding serves all the fields, whose numbers of axes differ."""
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) <= count:
        return sharding
    spec = PartitionSpec(*sharding.spec[:count])  # type: ignore[no-untyped-call]
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _checked(name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray):
        raise SpecError(
            f"{name} is ragged or sparse, and JAX needs static shapes; resize it with an op, give "
            f"its size as pad_to={{{name!r}: ...}}, or leave it out with fields="
        )
    narrowed = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    if narrowed is not value and value.dtype.kind in "iu" and (narrowed != value).any():
        raise SpecError(
            f"{name} has numbers that JAX would cut to 32 bits; set jax_enable_x64, or leave it "
            "out with fields="
        )
    return narrowed
