"""Copies a batch to the trainer's GPU on a side stream, while the trainer computes."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged

# Gives the result, waiting for it if need be.
Pending = Callable[[], Any]


class Uploader:
    """Memory is taken on the trainer's stream, so it is freed in order with the trainer's kernels.

    The side stream first waits for what that stream holds, which may still use the same memory.
    A thread makes the copy, since one from pageable memory blocks its caller.
    """

    def __init__(self) -> None:
        self._copier = ThreadPoolExecutor(1, "feedline-upload")

    def begin(self, values: dict[str, Any]) -> Pending:
        pairs: list[tuple[Any, Array]] = []

        def twin(value: Any) -> Any:
            if isinstance(value, Ragged):
                return Ragged(twin(value.values), value.shapes)
            if isinstance(value, Csr):
                return Csr(twin(value.data), twin(value.indices), twin(value.indptr), value.shape)
            pairs.append((self._empty_like(value), value))
            return pairs[-1][0]

        twins = {name: twin(value) for name, value in values.items()}
        copied = self._copier.submit(self._copy, pairs, self._mark())

        def result() -> dict[str, Any]:
            copied.result()
            return twins

        return result

    def close(self) -> None:
        self._copier.shutdown()

    def _empty_like(self, array: Array) -> Any:
        raise NotImplementedError

    def _mark(self) -> Any:
        """An event at the present end of the trainer's stream."""
        raise NotImplementedError

    def _copy(self, pairs: list[tuple[Any, Array]], after: Any) -> None:
        """Returns once the copies have ended."""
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

    def _empty_like(self, array: Array) -> Any:
        with self._device:
            return self._cupy.empty(array.shape, array.dtype)

    def _mark(self) -> Any:
        with self._device:
            return self._cupy.cuda.get_current_stream().record()

    def _copy(self, pairs: list[tuple[Any, Array]], after: Any) -> None:
        # For good. Going back to this thread's first card would make a context on card 0.
        self._device.use()
        self._stream.wait_event(after)
        for target, source in pairs:
            target.set(source, self._stream)
        self._stream.synchronize()


def card_of(device: str) -> int | None:
    """The N of "cuda:N". None stands for the current card."""
    number = device.partition(":")[2]
    return int(number) if number else None
