"""Feedline for MXNet Gluon."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from feedline import _dlpack
from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Csr, Ragged
from feedline.loader.loader import BaseLoader, Loader
from feedline.loader.outputs import Fields, select
from feedline.loader.upload import card_of
from feedline.pipeline import Pipeline

__all__ = ["DataLoader", "GluonIterator"]


class DataLoader(BaseLoader[tuple[Any, ...]], mx.gluon.data.DataLoader):  # type: ignore[misc]
    """A Loader that gives tuples of NDArrays.

    A ragged field is a list of NDArrays, and a sparse one a CSRNDArray.
    `fields` chooses and orders the outputs, `ids`, `valid` and `weight` among them.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int | None = None,
        *,
        fields: Fields = None,
        **options: Any,
    ) -> None:
        super().__init__(pipeline, batch_size, **options)
        self._fields = fields

    def _begin(self, batch: Batch) -> Callable[[], tuple[Any, ...]]:
        device, ctx = self._options.device, None
        if device != "cpu":
            if not mx.context.num_gpus():
                raise SpecError(f"device={device!r} needs a GPU, and MXNet finds none")
            ctx = mx.gpu(card_of(device) or 0)
        # MXNet's engine makes the copies by itself, on a stream that it keeps for them.
        outputs = tuple(_to_mxnet(value, ctx) for value in select(batch, self._fields).values())
        return lambda: outputs

    def close(self) -> None:
        super().close()
        _dlpack.collect()

    def __del__(self) -> None:
        """Gluon's would end a worker pool, which this loader does not have."""


class GluonIterator:
    """Stands in for DALI's DALIGluonIterator, over Loaders of distinct ranks.

    Each step is a list with an entry for each Loader, and each entry a list of outputs. An output
    tagged DENSE_TAG is one NDArray; one tagged SPARSE_TAG is a list of per-sample NDArrays.
    `ctx` is a context, or one for each Loader.
    """

    DENSE_TAG = "dense"
    SPARSE_TAG = "sparse"

    def __init__(
        self,
        loaders: Loader | Sequence[Loader],
        output_types: Sequence[str] | None = None,
        auto_reset: bool = False,
        ctx: Any = None,
        *,
        fields: Fields = None,
    ) -> None:
        self._loaders = list(loaders) if isinstance(loaders, Sequence) else [loaders]
        if not self._loaders or not all(isinstance(each, Loader) for each in self._loaders):
            raise SpecError("GluonIterator takes one or more feedline.Loader")
        ranks = [loader.rank for loader in self._loaders]
        if len(set(ranks)) < len(ranks):
            raise SpecError(
                f"the loaders have ranks {ranks}, so they would repeat each other's samples; "
                "give each its own rank= and the same world_size="
            )
        first, *others = (loader.state_dict() for loader in self._loaders)
        if differing := [key for key in first if any(each[key] != first[key] for each in others)]:
            raise SpecError(
                f"the loaders differ in {differing[0]}, so they would lose and repeat samples; "
                "give them the same arguments, the seed too, except for rank="
            )
        self._contexts = list(ctx) if isinstance(ctx, Sequence) else [ctx] * len(ranks)
        if len(self._contexts) != len(ranks):
            raise SpecError(f"ctx has {len(self._contexts)} contexts for {len(ranks)} loaders")
        if not set(output_types or ()) <= {self.DENSE_TAG, self.SPARSE_TAG}:
            raise SpecError("output_types takes GluonIterator.DENSE_TAG and .SPARSE_TAG")
        self._output_types = output_types
        self._auto_reset = auto_reset
        self._fields = fields
        self._passes: list[Iterator[Batch]] = []
        self._step: list[Batch | None] = []
        self._epoch_ended = False

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> GluonIterator:
        """Goes on after a `break`, as DALI does."""
        if self._auto_reset and self._epoch_ended:
            self._start_over()
        return self

    def __next__(self) -> list[list[Any]]:
        if not self._epoch_ended:
            self._passes = self._passes or [iter(loader) for loader in self._loaders]
            # Kept across an error, so that a retry loses no loader's batch.
            self._step += (next(each, None) for each in self._passes[len(self._step) :])
            batches, self._step = [each for each in self._step if each is not None], []
            self._epoch_ended = not batches or self._loaders[0].epoch != batches[0].epoch
            if batches:
                return list(map(self._outputs, batches, self._contexts))
        if self._auto_reset:
            self._start_over()
        raise StopIteration

    next = __next__

    def reset(self) -> None:
        """Begins the next epoch. In the middle of one it only warns, as DALI does."""
        if self._epoch_ended:
            self._start_over()
        elif self._passes:
            warnings.warn("reset() is ignored until the epoch has ended", stacklevel=2)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        for loader in self._loaders:
            loader.set_epoch(epoch, step)
        self._start_over()

    def state_dict(self) -> dict[str, Any]:
        return self._loaders[-1].state_dict()  # The last is never ahead, even after an error.

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for loader in self._loaders:
            loader.load_state_dict(state)
        self._start_over()

    @property
    def classes(self) -> list[str]:
        return self._loaders[0].classes

    def stats(self) -> list[dict[str, Any]]:
        return [loader.stats() for loader in self._loaders]

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()
        _dlpack.collect()

    def __enter__(self) -> GluonIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_over(self) -> None:
        self._passes, self._step, self._epoch_ended = [], [], False

    def _outputs(self, batch: Batch, ctx: Any) -> list[Any]:
        values = select(batch, self._fields)
        tags = self._output_types or [self.DENSE_TAG] * len(values)
        if len(tags) != len(values):
            raise SpecError(
                f"output_types has {len(tags)} tags for the outputs {', '.join(values)}; "
                "give one for each, or choose the outputs with fields="
            )
        outputs = []
        for (name, value), tag in zip(values.items(), tags, strict=True):
            if tag == self.SPARSE_TAG and not isinstance(value, Csr):
                outputs.append([_to_mxnet(sample, ctx) for sample in value])
            elif isinstance(value, Ragged) and self._output_types:
                raise SpecError(f"{name} is ragged: tag it SPARSE_TAG, or name it in padded=")
            else:
                outputs.append(_to_mxnet(value, ctx))
        return outputs


def _to_mxnet(value: Any, ctx: Any = None) -> Any:
    if isinstance(value, Ragged):
        return [_to_mxnet(sample, ctx) for sample in value]
    if isinstance(value, Csr):
        parts = (value.data, value.indices, value.indptr)
        return mx.nd.sparse.csr_matrix(parts, value.shape, ctx, value.data.dtype)
    if value.dtype == bool:  # MXNet's operators take masks as numbers.
        value = value.astype(np.float32)
    elif value.dtype in (np.uint16, np.int16):  # MXNet has no 16-bit whole numbers.
        value = value.astype(np.int32)
    if value.ndim == 0:  # MXNet has no scalars.
        value = np.array([value])
    if value.size:
        array = mx.nd.from_dlpack(_dlpack.lend(value)).as_in_context(ctx or mx.cpu())
    else:
        with mx.np_shape(True):  # Otherwise a 0 in a shape means "unknown".
            array = mx.nd.empty(value.shape, ctx or mx.cpu(), value.dtype)
    return array.as_np_ndarray() if mx.is_np_array() else array
