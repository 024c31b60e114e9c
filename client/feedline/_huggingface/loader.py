"""A loader that Accelerate takes as its own."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from accelerate.state import AcceleratorState, GradientState, PartialState

import feedline.torch
from feedline._frameworks.tensors import moved
from feedline._frameworks.torch_members import BatchSampler, Samples, count_batches, member
from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.loader.options import Options
from feedline.loader.progress import Resume


class DataLoader(feedline.torch.DataLoader, DataLoaderShard):  # type: ignore[misc]
    """`feedline.torch.DataLoader`, for `accelerator.prepare`, which does not shard it again.

    On several ranks `last_batch` is "pad" by default, as `gather_for_metrics` needs.
    """

    use_stateful_dataloader = True
    # Whether its user leaves out the rows that are not valid, and so needs no warning of them.
    _is_masked = False
    # For the loader that `skip_first_batches` makes from these.
    num_workers, persistent_workers, pin_memory, _non_blocking = 0, False, False, False
    rng_types = synchronized_generator = torch_device_mesh = None
    # DataLoaderShard passes for the loader that it wraps, and this wraps none.
    __class__ = property(type)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"sharding": "blocked", **options})
        self._pads_if_distributed = "last_batch" not in options and not self.drop_last
        self._is_prepared, self._places_batches = False, "device" not in options
        self.dataset = self._samples = _Steps(self._options, self._form)
        # Holds the batch that was given last, for a user that masks it.
        self._last: list[Batch] = []

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` tells a loader nothing, and asks it only this."""
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        if isinstance(caller, Accelerator):
            self._prepare_for(caller)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        self._is_prepared = True

    @property
    def gradient_state(self) -> GradientState:
        return GradientState()

    @property
    def device(self) -> torch.device:
        is_known = self._places_batches and PartialState._shared_state
        return PartialState().device if is_known else torch.device(self._options.device)

    @property
    def iteration(self) -> int:
        return self.epoch

    @property
    def total_batch_size(self) -> int:
        return self._progress.cursor.current.steps.global_batch_size

    @property
    def _drop_last(self) -> bool:
        """Whether no gathered row is to be left out."""
        steps = self._progress.cursor.current.steps
        is_uneven = steps.last_batch == "partial" and steps.world_size > 1
        return is_uneven or steps.last_batch == "drop" or bool(self._options.batch_budget)

    @member
    def generator(self) -> torch.Generator:
        """Or a resumed epoch would draw from the trainer's random numbers."""
        return torch.Generator()

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return _unchanged

    @collate_fn.setter
    def collate_fn(self, collate: Callable[[Any], Any]) -> None:
        self._form = replace(self._form, collate=collate)

    @member
    def batch_sampler(self) -> BatchSampler:
        return _Tickets(self)

    def __len__(self) -> int:
        """As with torch's loader, this counts all the ranks' batches until it is prepared."""
        if self._is_prepared:
            return super().__len__()
        groups = self.sampler.num_replicas
        if self._options.batch_budget:
            return super().__len__() * int(groups)
        step_size = self._options.global_batch_size or self.batch_size * groups
        return count_batches(len(self._samples) * groups, step_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._is_prepared = True
        batches, steps = super().__iter__(), self._progress.cursor.current.steps
        self.reset()
        self.remainder = 0 if self._drop_last else steps.size - steps.start_of(steps.stop - 1)
        self.gradient_state._add_dataloader(self)
        return _Pass(self, batches)

    def stream(self) -> Iterator[Any]:
        self._is_prepared = True
        return super().stream()

    def _prepare_for(self, accelerator: Accelerator) -> None:
        self._places_batches &= accelerator.device_placement
        if accelerator.split_batches and accelerator.num_processes > 1 and self._options.batch_size:
            if self._session is not None:
                raise SpecError("with split_batches=True, prepare the loader before you use it")
            self._options = replace(
                self._options, batch_size=None, global_batch_size=self.batch_size
            )
        self._is_prepared = True

    def _settled(self, options: Options) -> Options:
        parallelism = AcceleratorState._shared_state.get("parallelism_config")
        if parallelism is not None and options.replicas == 1:
            options = replace(options, replicas=parallelism.non_data_parallel_size)
        ranks = options.resolved_rank().world_size
        if self._pads_if_distributed and ranks > options.replicas:
            options = replace(options, last_batch="pad")
            if (options.global_batch_size or 0) % (ranks // options.replicas):
                warnings.warn(
                    f"the {ranks} ranks do not divide global_batch_size, so their batches differ "
                    "in size and cannot be gathered",
                    stacklevel=1,
                )
        if self.device.type == "cuda":
            options = replace(options, device=str(self.device))
        return super()._settled(options)

    def _begin(self, batch: Batch) -> Callable[[], Any]:
        finish, last, session = super()._begin(batch), self._last, self._connected()
        device = None if self.device.type in ("cpu", "cuda") else self.device
        steps = self._progress.cursor.current.steps
        is_last = not self._drop_last and steps.last_batch == "pad" and batch.step == steps.stop - 1
        if not self._is_masked and (is_last or not batch.valid.all()):
            first = steps.start_of(batch.step) + session.rank // self._options.replicas * len(
                batch.ids
            )
            if not np.array_equal(batch.valid, first + np.arange(len(batch.ids)) < steps.size):
                warnings.warn(_MISCOUNTED, stacklevel=1)
        keeps = self._is_masked

        def placed() -> Any:
            if keeps:
                last[:] = [batch]
            return finish() if device is None else moved(finish(), device)

        return placed

    def _without_padding(self) -> Any:
        """The valid rows of the last batch. A rank that has none keeps one row."""
        (batch,), fields = self._last, self._connected().description.fields
        return self._form.collated(batch, fields, np.flatnonzero(batch.valid).tolist() or [0])

    def _step(self, epoch: int, step: int) -> Any:
        if (self.epoch, self._progress.cursor.step) != (epoch, step):
            self._progress.load(self._progress.cursor.at(epoch, step))
        return next(self.stream())


_MISCOUNTED = (
    "some rows that are not valid are not at the end of the last step, where gather_for_metrics "
    'leaves them out: samples were skipped, or shards were moved. Name "valid" in fields=, and '
    "count only those rows"
)


class _Pass(Iterator[Any]):
    """Tells Accelerate of an epoch's last batch, which ends an accumulation and may be padded."""

    def __init__(self, loader: DataLoader, batches: Iterator[Any]) -> None:
        self._loader, self._batches, self._has_ended = loader, batches, False

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            if not self._has_ended:
                self._has_ended = True
                self._loader.end()
            raise
        self._loader.end_of_dataloader = getattr(self._batches, "finished", False)
        return batch


# `skip_first_batches` makes Accelerate's own loader from a loader's `dataset` and `batch_sampler`,
# and that reads one batch ahead. So they give it tickets, and a batch is taken only when its ticket
# is sent to the device. No skipped batch is made, and a checkpoint has no batch that was not seen.


class _Ticket(NamedTuple):
    redeem: Callable[[], Any]

    def to(self, *_: Any, **__: Any) -> Any:
        return self.redeem()


class _Steps(Samples):
    def __getitems__(self, ticket: _Ticket) -> _Ticket:
        return ticket


class _Tickets(BatchSampler):
    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader.sampler, loader.batch_size, loader.drop_last)
        self._loader = loader

    @property
    def num_processes(self) -> int:
        return int(self.sampler.num_replicas)

    def __iter__(self) -> Iterator[_Ticket]:
        loader, progress = self._loader, self._loader._progress
        start = progress.cursor
        # A checkpoint from an epoch's last batch leaves nothing of that epoch.
        if loader._epochs.named not in (None, start.epoch):
            return
        taken = loader._stats.batches
        for step in range(start.current.steps.stop):
            yield _Ticket(partial(loader._step, start.epoch, step))
        if loader._stats.batches > taken:
            return
        if progress.resume is Resume.LOADED and not start.position:
            warnings.warn(
                f"skip_first_batches leaves nothing of epoch {start.epoch}, at whose start the "
                "checkpoint is. If the count is of the epoch before, skip count % len(loader)",
                stacklevel=1,
            )
        else:
            loader.set_epoch(start.epoch + 1)


def _unchanged(ticket: _Ticket) -> _Ticket:
    return ticket
