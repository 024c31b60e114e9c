"""Copies a batch to the trainer's GPU on a side stream, while the trainer computes."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged
from feedline.loader.levels import Levels, take_by_method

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
