"""Copies a batch to the trainer's GPU on a side stream, and normalizes its images there."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Column, Csr, Ragged
from feedline.v1 import worker_pb2 as pb

# Images that cross the wire as 8-bit levels, and are normalized on the trainer's card. Normalize is
# a table of 3 by 256 values, which the worker states. So the result has the same bits on any
# device, and the wire carries a quarter of the bytes of float32.

# Takes a table, levels, what to add to those for their channels, and the array to write.
Take = Callable[[Any, Any, Any, Any], object]


@dataclass(frozen=True)
class Levels:
    """Stands for an array of normalized values, or for the values of a Ragged."""

    levels: Array
    table: Array
    planar: bool
    # If it is flat: the shape of each sample.
    shapes: Array | None = None
    # Otherwise, if set: the shape of the part of each row that holds pixels. The rest is `fill`.
    extents: Array | None = None
    fill: float = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype

    @property
    def inputs(self) -> tuple[Array, Array, Array]:
        """What `write` needs on the device."""
        channels = np.arange(0, 3 * 256, 256, dtype=np.int32)
        return self.table, self.levels, channels.reshape((3, 1, 1) if self.planar else 3)

    def padded(self, fill: float, at_least: Sequence[int]) -> Levels:
        assert self.shapes is not None
        levels = Ragged(self.levels, self.shapes).to_padded(at_least=at_least)
        return replace(self, levels=levels, shapes=None, extents=self.shapes, fill=fill)

    def write(self, out: Any, inputs: Sequence[Any], take: Take) -> None:
        """`out` and `inputs` are arrays of any one framework, and `take` is that framework's."""
        table, levels, channels = inputs
        if not self.levels.size:
            return
        if self.shapes is None:
            take(table, levels, channels, out)
        for start, stop, shape in self._runs():
            take(table, levels[start:stop].reshape(shape), channels, out[start:stop].reshape(shape))
        for margin in self._margins():
            out[margin] = self.fill

    def on_host(self) -> Array:
        self.write(out := np.empty(self.shape, self.dtype), self.inputs, take_by_method)
        return out

    def _runs(self) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """The parts of a flat array, each with a shape that its channels can be told by."""
        if self.shapes is not None and not self.planar:
            yield 0, self.levels.size, (self.levels.size // 3, 3)
        elif self.shapes is not None:
            offsets = Ragged(self.levels, self.shapes).offsets.tolist()
            runs = zip(offsets, offsets[1:], map(tuple, self.shapes.tolist()), strict=False)
            yield from (run for run in runs if run[0] < run[1])

    def _margins(self) -> Iterator[tuple[int | slice, ...]]:
        if self.extents is not None:
            for row, axis in np.argwhere(self.extents < self.shape[1:]).tolist():
                yield row, *[slice(None)] * axis, slice(int(self.extents[row, axis]), None)


def take_by_method(table: Any, levels: Any, channels: Any, out: Any) -> None:
    """For NumPy and CuPy."""
    table.take(levels + channels, out=out)


def as_levels(column: Column, field: pb.Field, made: Array) -> Levels | Ragged:
    """A row that was not `made` is zeros, or empty, as it is when the worker normalizes."""
    table, planar = np.frombuffer(field.lookup.table, field.dtype).copy(), field.lookup.planar
    if isinstance(column, Ragged):
        return Ragged(Levels(column.values, table, planar, column.shapes), column.shapes)
    assert isinstance(column, np.ndarray)
    extents = (
        None if made.all() else np.where(made[:, None], column.shape[1:], [0, *column.shape[2:]])
    )
    return Levels(column, table, planar, extents=extents)


def on_host(value: Any) -> Any:
    """Any field as it would have come from the worker."""
    if isinstance(value, Ragged) and isinstance(value.values, Levels):
        return Ragged(value.values.on_host(), value.shapes)
    return value.on_host() if isinstance(value, Levels) else value


# Gives the result, waiting for it if need be.
Pending = Callable[[], Any]
# What the side stream is to do, in order.
Steps = list[Callable[[], object]]


class Uploader:
    """Memory is taken on the trainer's stream, so it is freed in order with the trainer's kernels.

    The side stream first waits for what that stream holds, which may still use the same memory.
    A thread makes the copy, since one from pageable memory blocks its caller.
    """

    def __init__(self) -> None:
        self._copier = ThreadPoolExecutor(1, "feedline-upload")

    def begin(self, values: dict[str, Any]) -> Pending:
        steps: Steps = []
        twins = {name: self._twin(value, steps) for name, value in values.items()}
        return self._after(steps, twins)

    def close(self) -> None:
        self._copier.shutdown()

    def _twin(self, value: Any, steps: Steps) -> Any:
        """The same on the card, once the steps that this adds have been taken."""
        if isinstance(value, Ragged):
            return Ragged(self._twin(value.values, steps), value.shapes)
        if isinstance(value, Csr):
            data, indices, indptr = (
                self._twin(each, steps) for each in (value.data, value.indices, value.indptr)
            )
            return Csr(data, indices, indptr, value.shape)
        twin = self._empty_like(value)
        if isinstance(value, Levels):
            inputs = [self._twin(each, steps) for each in value.inputs]
            steps.append(partial(value.write, twin, inputs, self._take))
        else:
            steps.append(partial(self._copy, twin, value))
        return twin

    def _after(self, steps: Steps, twins: Any) -> Pending:
        def take_steps(mark: Any) -> None:
            with self._on_side_stream(mark):
                for step in steps:
                    step()

        done = self._copier.submit(take_steps, self._mark())

        def result() -> Any:
            done.result()
            return twins

        return result

    def _empty_like(self, array: Array | Levels) -> Any:
        raise NotImplementedError

    def _mark(self) -> Any:
        """An event at the present end of the trainer's stream."""
        raise NotImplementedError

    def _on_side_stream(self, after: Any) -> contextlib.AbstractContextManager[None]:
        """Around the next two calls. It is left once their work has ended."""
        raise NotImplementedError

    def _copy(self, target: Any, source: Any) -> None:
        raise NotImplementedError

    def _take(self, table: Any, levels: Any, channels: Any, out: Any) -> None:
        raise NotImplementedError


class CupyUploader(Uploader):
    def __init__(self, device: str) -> None:
        super().__init__()
        try:
            self._cupy = cupy = importlib.import_module("cupy")
            self._device = cupy.cuda.Device(card_of(device))
            with self._device:
                self._stream = cupy.cuda.Stream(non_blocking=True)
        except (ImportError, RuntimeError) as error:
            raise SpecError(
                f"device={device!r} needs a GPU and CuPy (cupy-cuda12x or cupy-cuda13x): {error}"
            ) from None

    def _empty_like(self, array: Array | Levels) -> Any:
        with self._device:
            return self._cupy.empty(array.shape, array.dtype)

    def _mark(self) -> Any:
        with self._device:
            return self._cupy.cuda.get_current_stream().record()

    @contextlib.contextmanager
    def _on_side_stream(self, after: Any) -> Iterator[None]:
        # For good. Going back to this thread's first card would make a context on card 0.
        self._device.use()
        self._stream.wait_event(after)
        try:
            with self._stream:
                yield
        finally:
            self._stream.synchronize()

    def _copy(self, target: Any, source: Any) -> None:
        target.set(source, self._stream)

    def _take(self, table: Any, levels: Any, channels: Any, out: Any) -> None:
        take_by_method(table, levels, channels, out)


def card_of(device: str) -> int | None:
    """The N of "cuda:N". None stands for the current card."""
    number = device.partition(":")[2]
    return int(number) if number else None
