"""Feedline for MXNet Gluon."""

from __future__ import annotations

from feedline._frameworks import require

require("mxnet", "1.6", "mxnet")

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np

from feedline import _dlpack
from feedline._frameworks.ranks import Placement
from feedline._frameworks.samples import (
    ABSENT,
    is_for_one_rank,
    pipeline_of,
    rows_of,
    seeded,
    steps_for,
    unpickled,
)
from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Csr, Ragged
from feedline.loader.device import Levels, card_of
from feedline.loader.loader import BaseLoader, Loader
from feedline.loader.options import Options
from feedline.loader.outputs import Fields, select
from feedline.loader.unwanted import unwanted_among
from feedline.v1.worker_pb2 import Field

__all__ = ["DataLoader", "GluonIterator"]

# Arguments of Gluon's DataLoader that Feedline settles by itself.
_NEEDLESS = ("num_workers", "pin_memory", "pin_device_id", "prefetch", "thread_pool")
_LAST_BATCH = {None: "partial", "keep": "partial", "discard": "drop"}


class DataLoader(BaseLoader[tuple[Any, ...]], mx.gluon.data.DataLoader):  # type: ignore[misc]
    """A Loader that gives tuples of NDArrays, with no copy.

    A ragged field is a list of NDArrays, and a sparse one a CSRNDArray. `valid` is float32, and
    whole numbers of a type that MXNet lacks are widened. Given a Gluon data set, it stands in
    for Gluon's DataLoader.

    Examples:
        >>> from feedline.gluon import DataLoader
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> loader = DataLoader(pipeline, 16)
        >>> [each.shape for each in next(iter(loader))]
        [(16, 32, 32, 3), (16,)]

    Args:
        pipeline: A Pipeline, a source, or a Gluon data set.
        batch_size: The samples of one rank's batch.
        shuffle: By default a Pipeline is shuffled, and a Gluon data set is not.
        fields: The outputs, in order. They may include the batch's `ids`, `valid` and `weight`.
        batchify_fn: Makes the batch from a list of samples, which are tuples.
        last_batch: As for `feedline.Loader`, or Gluon's `"keep"` or `"discard"`.
        dataset: Gluon's name for `pipeline`.
        **options: Those of `feedline.Loader`. Gluon's `num_workers` and the like are ignored.
    """

    def __init__(
        self,
        pipeline: Any = None,
        batch_size: int | None = None,
        shuffle: bool = ABSENT,
        *,
        fields: Fields = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        last_batch: str | None = None,
        dataset: Any = None,
        **options: Any,
    ) -> None:
        self._data = dataset if pipeline is None else pipeline
        pipeline, self._is_pickled = pipeline_of(self._data)
        if self._is_pickled and fields is not None:
            raise SpecError("a Gluon data set has no fields; wrap it in sources.Dataset")
        super().__init__(
            pipeline,
            batch_size,
            shuffle=not self._is_pickled if shuffle is ABSENT else shuffle,
            last_batch=_LAST_BATCH.get(last_batch, last_batch or ""),
            **{name: value for name, value in options.items() if name not in _NEEDLESS},
        )
        self._fields, self._batchify = fields, batchify_fn
        # As with Gluon's, each new loader has another order, which NumPy's seed decides.
        draws = self._is_pickled and "seed" not in options
        # A sampler may draw from the same generator, and must find it as it would under Gluon.
        state = np.random.get_state()
        self._seed = int(np.random.randint(1 << 31)) if draws else None
        if self._given.sampling:
            np.random.set_state(state)

    def __len__(self) -> int:
        if self._is_pickled and not (self._given.batch_budget or self._given.sampling):
            return steps_for(len(self._data), self._progress.cursor)
        return super().__len__()

    def _settled(self, options: Options) -> Options:
        if is_for_one_rank(options, self._is_pickled) or _is_a_shard(self._data, options):
            options = Placement().applied(options)
        return seeded(options, self._seed)

    def _follow_data(self) -> None:
        if self._is_pickled:
            self._follow_pipeline(pipeline_of(self._data)[0])

    @property
    def _collates(self) -> bool:
        return self._is_pickled or self._batchify is not None

    def _unwanted_among(self, described: Sequence[Field]) -> list[str]:
        return unwanted_among(described, self._fields, [self._given.padded])

    def _begin(self, batch: Batch) -> Callable[[], tuple[Any, ...]]:
        device, ctx = self._options.device, None
        if device != "cpu":
            if not mx.context.num_gpus():
                raise SpecError(f"device={device!r} needs a GPU, and MXNet finds none")
            ctx = mx.gpu(card_of(device) or 0)
        if self._collates:
            batchify = self._batchify or mx.gluon.data.dataloader.default_batchify_fn
            samples = self._samples_of(batch)
            return lambda: _moved(batchify(samples), ctx)
        # MXNet's engine makes the copies by itself, on a stream that it keeps for them.
        outputs = tuple(_to_mxnet(value, ctx) for value in select(batch, self._fields).values())
        return lambda: outputs

    def _samples_of(self, batch: Batch) -> list[Any]:
        if self._is_pickled:
            return unpickled(batch)
        fields = self._connected().description.fields
        return [
            (*row.values(),) for row in rows_of(select(batch, self._fields), batch, fields, _split)
        ]

    def close(self) -> None:
        super().close()
        _dlpack.collect()

    def __del__(self) -> None:
        """Gluon's would end a worker pool, which this loader does not have."""


class GluonIterator:
    """Stands in for DALI's DALIGluonIterator, over Loaders of distinct ranks.

    Each step is a list with an entry for each Loader, and each entry is a list of outputs. As in
    DALI, a loop goes on after a `break`, and begins the next epoch after a finished one.

    Examples:
        >>> from feedline.gluon import GluonIterator
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> loaders = [fl.Loader(pipeline, 8, rank=n, world_size=2) for n in range(2)]
        >>> with GluonIterator(loaders) as steps:
        ...     [image.shape for image, label in next(steps)]
        [(8, 32, 32, 3), (8, 32, 32, 3)]

    Args:
        loaders: One or more `feedline.Loader`, which differ only in their rank.
        output_types: A tag for each output. `DENSE_TAG` gives one NDArray, and `SPARSE_TAG` a
            list with one for each sample.
        auto_reset: With `True` or `"yes"`, `next()` goes on after an epoch's end. Otherwise it
            stays there until `reset()`.
        ctx: A context, or one for each Loader.
        fields: The outputs, in order.
    """

    DENSE_TAG = "dense"
    SPARSE_TAG = "sparse"

    def __init__(
        self,
        loaders: Loader | Sequence[Loader],
        output_types: Sequence[str] | None = None,
        auto_reset: bool | str | None = False,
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
        if isinstance(auto_reset, str) and auto_reset not in ("yes", "no"):
            warnings.warn(f'auto_reset={auto_reset!r} is neither "yes" nor "no"', stacklevel=2)
        self._auto_reset = bool(auto_reset) and auto_reset != "no"
        self._fields = fields
        self._passes: list[Iterator[Batch]] = []
        self._step: list[Batch | None] = []
        self._epoch_ended = False

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> GluonIterator:
        """As DALI does, it goes on after a `break`, and begins the next epoch after the last."""
        if self._epoch_ended:
            self._start_over()
        return self

    def __next__(self) -> list[list[Any]]:
        if not self._epoch_ended:
            self._passes = self._passes or [iter(loader) for loader in self._loaders]
            # Kept across an error, so that a retry loses no loader's batch.
            self._step += (next(each, None) for each in self._passes[len(self._step) :])
            batches, self._step = [each for each in self._step if each is not None], []
            self._epoch_ended = not batches or self._loaders[0].epoch != batches[0].epoch
            if self._epoch_ended:  # Or an epoch of one step would count as a peek.
                next(self._passes[0], None)
            if batches:
                return list(map(self._outputs, batches, self._contexts))
        if self._auto_reset:
            self._start_over()
        raise StopIteration

    def next(self) -> list[list[Any]]:
        """Gives the next step, as `next(iterator)` does."""
        return self.__next__()

    def reset(self) -> None:
        """Begins the next epoch. In the middle of one it only warns, as DALI does."""
        if self._epoch_ended:
            self._start_over()
        elif self._passes:
            warnings.warn("reset() is ignored until the epoch has ended", stacklevel=2)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Calls `set_epoch` of each Loader.

        Args:
            epoch: The epoch, from 0.
            step: The step in it.
        """
        for loader in self._loaders:
            loader.set_epoch(epoch, step)
        self._start_over()

    def state_dict(self) -> dict[str, Any]:
        """As a Loader's. It serves for all of them."""
        return self._loaders[-1].state_dict()  # The last is never ahead, even after an error.

    def skip(self, steps: int) -> None:
        """Calls `skip` of each Loader.

        Args:
            steps: How many steps to pass over.
        """
        for loader in self._loaders:
            loader.skip(steps)
        self._start_over()

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool | None = None) -> None:
        """Makes each Loader go on from a checkpoint.

        Args:
            state: What `state_dict` gave.
            allow_changes: As a Loader's.
        """
        for loader in self._loaders:
            loader.load_state_dict(state, allow_changes)
        self._start_over()

    @property
    def classes(self) -> list[str]:
        """The name of each label, where the source has names."""
        return self._loaders[0].classes

    def stats(self) -> list[dict[str, Any]]:
        """Gives each Loader's `stats()`."""
        return [loader.stats() for loader in self._loaders]

    def close(self) -> None:
        """Closes the Loaders."""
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


def _is_a_shard(dataset: Any, options: Options) -> bool:
    """Whether `Dataset.shard` has taken this rank's part already, as Horovod's users do."""
    while isinstance(dataset, mx.gluon.data.Dataset):
        if hasattr(dataset, "_indices") and hasattr(dataset, "_sampler"):
            rank, world_size, _ = options.resolved_rank()
            whole = mx.gluon.data.SimpleDataset(range(len(dataset._dataset)))
            return bool(dataset._indices == whole.shard(world_size, rank)._indices)
        dataset = getattr(dataset, "_data", None)  # What a transform wraps.
    return False


def _split(column: Any) -> Sequence[Any]:
    """As in Gluon's data sets, one number is NumPy's."""
    if isinstance(column, Csr):
        return [_to_mxnet(column)]
    return [_to_mxnet(row) if row.ndim else row for row in column]


def _moved(value: Any, ctx: Any) -> Any:
    if ctx is not None and isinstance(value, list | tuple):
        return type(value)(_moved(each, ctx) for each in value)
    return value.as_in_context(ctx) if ctx and isinstance(value, mx.nd.NDArray) else value


def _looked_up(levels: Levels, ctx: Any) -> Any:
    """Only the classic arrays have the same operators whether or not NumPy's form is turned on."""

    def take(table: Any, levels: Any, channels: Any, out: Any) -> None:
        mx.nd.take(table, mx.nd.broadcast_add(levels.astype(np.int32), channels), out=out)

    if not levels.levels.size:
        return _to_mxnet(levels.on_host(), ctx)
    inputs = [_to_mxnet(each, ctx).as_nd_ndarray() for each in levels.inputs]
    levels.write(out := mx.nd.empty(levels.shape, ctx, levels.dtype.type), inputs, take)
    return out.as_np_ndarray() if mx.is_np_array() else out


def _to_mxnet(value: Any, ctx: Any = None) -> Any:
    if isinstance(value, Ragged) and isinstance(levels := value.values, Levels):
        samples = Ragged(levels.levels, value.shapes)
        return [_to_mxnet(replace(levels, levels=each, shapes=None), ctx) for each in samples]
    if isinstance(value, Levels):
        return _looked_up(value, ctx)
    if isinstance(value, Ragged):
        return [_to_mxnet(sample, ctx) for sample in value]
    if isinstance(value, Csr):
        parts = (value.data, value.indices, value.indptr)
        return mx.nd.sparse.csr_matrix(parts, value.shape, ctx, value.data.dtype)
    if value.dtype == bool:  # MXNet's operators take masks as numbers.
        value = value.astype(np.float32)
    elif value.dtype in (np.uint16, np.int16):  # MXNet has no 16-bit whole numbers.
        value = value.astype(np.int32)
    elif value.dtype in (np.uint32, np.uint64):
        if int(value.max(initial=0)) >> 63:
            raise SpecError("MXNet has no type for a whole number of over 63 bits; Map it to less")
        value = value.astype(np.int64)
    if value.ndim == 0:  # MXNet has no scalars.
        value = np.array([value])
    if value.size:
        array = mx.nd.from_dlpack(_dlpack.lend(value)).as_in_context(ctx or mx.cpu())
    else:
        with mx.np_shape(True):  # Otherwise a 0 in a shape means "unknown".
            array = mx.nd.empty(value.shape, ctx or mx.cpu(), value.dtype)
    return array.as_np_ndarray() if mx.is_np_array() else array
