"""A loader that Accelerate takes as its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import DataLoaderShard
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import synchronize_rng_states

import feedline.torch
from feedline._frameworks.ranks import Caller, Placement, find_caller
from feedline._frameworks.tensors import moved
from feedline._frameworks.torch_loader import (
    BatchSampler,
    Samples,
    count_batches,
    member,
    seed_from,
)
from feedline.batch import Batch
from feedline.errors import DataError, SpecError
from feedline.loader.options import Options
from feedline.loader.progress import Resume


class DataLoader(feedline.torch.DataLoader, DataLoaderShard):  # type: ignore[misc]
    """`feedline.torch.DataLoader`, for `accelerator.prepare`.

    The ranks share the data as under Accelerate's own loader, and `save_state` saves its place.
    On several ranks, `last_batch` is `"pad"` and `sharding` is `"blocked"` by default, so that
    `gather_for_metrics` gives each sample once and in order.

    Examples:
        >>> from accelerate import Accelerator
        >>> from feedline.huggingface import DataLoader
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> loader = Accelerator(cpu=True).prepare(DataLoader(pipeline, 16))
        >>> len(next(iter(loader))["label"])
        16

    Args:
        *arguments: As for `feedline.torch.DataLoader`.
        **options: As for `feedline.torch.DataLoader`.
    """

    # Whether its user leaves out the rows that are not valid.
    _is_masked = False
    _shared_generator: torch.Generator | None = None
    # For the loader that `skip_first_batches` makes from these.
    num_workers, persistent_workers, pin_memory, _non_blocking = 0, False, False, False
    rng_types = synchronized_generator = torch_device_mesh = None
    # DataLoaderShard passes for the loader that it wraps, and this wraps none.
    __class__ = property(type)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"sharding": "blocked", **options})
        # Buckets pad several steps, and gather_for_metrics trims only the last.
        is_stated = "last_batch" in options or self.drop_last or self._given.asks_for_buckets
        self._pads_if_distributed = not is_stated
        self._is_prepared, self._places_batches = False, "device" not in options
        self.dataset = self._samples = _Steps(self._given, self._form, self._inputs)
        # Holds the batch that was given last, for a user that masks it.
        self._last: list[Batch] = []

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` tells a loader nothing, and asks it only this."""
        if (caller := find_caller()).framework == "accelerate":
            self._prepare_for(caller.owner)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        self._is_prepared = True

    @property
    def gradient_state(self) -> GradientState:
        """Accelerate's, which is told of an epoch's last batch."""
        return GradientState()

    @property
    def device(self) -> torch.device:
        """Where the batches arrive."""
        is_known = self._places_batches and PartialState._shared_state
        return PartialState().device if is_known else torch.device(self._given.device)

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch."""
        return self.epoch

    @property
    def total_batch_size(self) -> int:
        """The samples of all the ranks' batches together."""
        if (options := self._present_options()).sampling:
            return options.global_batch_size or (options.batch_size or 0) * options.cut().ranks
        return self._progress.cursor.current.steps.global_batch_size

    @property
    def _drop_last(self) -> bool:
        """Whether no gathered row is to be left out."""
        steps = self._progress.cursor.current.steps
        if self._options.sampling:
            return not self._options.cut().is_shared or self._options.last_batch != "pad"
        is_uneven = steps.last_batch == "partial" and steps.world_size > 1
        return is_uneven or steps.last_batch == "drop" or self._options.has_groups

    @member
    def generator(self) -> torch.Generator:
        """Or a resumed epoch would draw from the trainer's random numbers."""
        return torch.Generator()

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """For the loader that `skip_first_batches` makes, whose batches are collated already."""
        return _unchanged

    @collate_fn.setter
    def collate_fn(self, collate: Callable[[Any], Any]) -> None:
        self._collate_with(collate)

    @member
    def batch_sampler(self) -> BatchSampler:
        return _Tickets(self)

    def __len__(self) -> int:
        """As with torch's loader, this counts all the ranks' batches until it is prepared."""
        if self._is_prepared or self._given.is_stream or self._given.sampling:
            return super().__len__()
        groups = self.sampler.num_replicas
        if self._options.has_groups:
            return super().__len__() * int(groups)
        step_size = self._options.global_batch_size or self.batch_size * groups
        return count_batches(self._samples._count() * groups, step_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._is_prepared = True
        if self._given.sampling:
            self._ready_sampler()
        batches, steps = super().__iter__(), self._progress.cursor.current.steps
        self.reset()
        self.remainder = 0 if self._drop_last else steps.size - steps.start_of(steps.stop - 1)
        self.gradient_state._add_dataloader(self)
        return _Pass(self, batches)

    def stream(self) -> Iterator[Any]:
        self._is_prepared = True
        return super().stream()

    def _ready_sampler(self) -> None:
        """As Accelerate's loader does before each epoch."""
        if (epoch := self._inputs.new_epoch()) is not None and epoch > self.epoch:
            self._announce(epoch, Caller())
        if not (cursor := self._progress.cursor).step:
            self._tell_sampler(cursor.epoch)
            if self._shared_generator is not None:
                synchronize_rng_states(["generator"], self._shared_generator)

    def _prepare_for(self, accelerator: Accelerator) -> None:
        sampling, sampler = self._given.sampling, self._inputs.sampler
        if sampling and accelerator.num_processes > 1:
            if sampling.gives_batches and accelerator.split_batches:
                raise SpecError(f"split_batches cannot divide the batches of {sampling.name}")
            sampler = getattr(sampler, "sampler", sampler) if sampling.gives_batches else sampler
            # The ranks share one sequence of ids only if they draw alike.
            if hasattr(sampler, "generator") and not self._inputs.has_list:
                if sampler.generator is None:
                    sampler.generator = torch.Generator().manual_seed(seed_from(None))
                if isinstance(sampler.generator, torch.Generator):
                    self._shared_generator = sampler.generator
        self._places_batches &= accelerator.device_placement
        if accelerator.split_batches and accelerator.num_processes > 1 and self._given.batch_size:
            self._given = replace(self._given, batch_size=None, global_batch_size=self.batch_size)
        self._is_prepared = True
        self._place(Placement(accelerator.process_index, accelerator.num_processes, _replicas()))

    def _settled(self, options: Options) -> Options:
        options = self._placed(options)
        if (options.rank, options.world_size, options.replicas) == (None, None, 1):
            options = replace(options, replicas=_replicas())
        groups = options.resolved_rank().world_size // options.replicas
        if self._pads_if_distributed and groups > 1:
            options = replace(options, last_batch="pad")
            if (options.global_batch_size or 0) % groups:
                raise SpecError(
                    f"{groups} ranks do not divide a global batch of {options.global_batch_size}, "
                    'so theirs could not be gathered; change it, or pass last_batch="partial"'
                )
        if self.device.type == "cuda":
            options = replace(options, device=str(self.device))
        return super()._settled(options)

    def _begin(self, batch: Batch) -> Callable[[], Any]:
        if self._pads_if_distributed and not self._is_masked:
            self._check_invalid_rows(batch)
        finish, last, keeps = super()._begin(batch), self._last, self._is_masked
        device = None if self.device.type in ("cpu", "cuda") else self.device

        def placed() -> Any:
            if keeps:
                last[:] = [batch]
            return finish() if device is None else moved(finish(), device)

        return placed

    def _check_invalid_rows(self, batch: Batch) -> None:
        """`gather_for_metrics` leaves out only the rows at the end of the last step."""
        steps = self._progress.cursor.current.steps
        if self._listing is not None:
            cursor = self._progress.cursor.at(batch.epoch, batch.step)
            if self._listing.valid_at(cursor) == np.count_nonzero(batch.valid):
                return
        is_last = not self._drop_last and steps.last_batch == "pad" and batch.step == steps.stop - 1
        if batch.valid.all() and not is_last:
            return
        first = steps.start_of(batch.step) + self.rank // self._options.replicas * len(batch.ids)
        is_as_planned = np.array_equal(batch.valid, first + np.arange(len(batch.ids)) < steps.size)
        if is_as_planned and self._listing is None:
            return
        if not any(each is batch.valid for each in self._form.selected(batch).values()):
            raise DataError(
                f"step {batch.step} has rows that are not valid, and that would be trained on and "
                "counted by gather_for_metrics: samples were skipped, or the ranks do not have "
                'blocks of the step. Name "valid" in fields= and use only those rows, or pass '
                'last_batch="partial"'
            )

    def _without_padding(self) -> Any:
        """The valid rows of the last batch. A rank that has none keeps one row."""
        (batch,), fields = self._last, self._connected().description.fields
        return self._form.collated(batch, fields, np.flatnonzero(batch.valid).tolist() or [0])

    def _step(self, epoch: int, step: int, is_first: bool) -> Any:
        if (self.epoch, self._progress.cursor.step) != (epoch, step):
            if not is_first:
                raise SpecError("this loader's steps were sharded again; use accelerator.prepare")
            self._progress.load(self._progress.place(epoch, step))
        return next(self.stream())


def _replicas() -> int:
    """How many consecutive ranks Accelerate's own loader gives the same batches.

    Those of a sequence-parallel group each get their own, which DeepSpeed then passes around.
    """
    state = AcceleratorState._shared_state
    if state.get("distributed_type") == DistributedType.MEGATRON_LM:
        raise SpecError(
            "Accelerate makes Megatron-LM's loaders anew. Do not prepare this one: use "
            "feedline.torch.DataLoader, with Megatron's data-parallel rank= and world_size="
        )
    if (mesh := state.get("ds_device_mesh")) is not None:
        return int(mesh["tp"].size())
    parallelism = state.get("parallelism_config")
    tensor, context = (parallelism.tp_size, parallelism.cp_size) if parallelism else (1, 1)
    if state.get("distributed_type") != DistributedType.DEEPSPEED:
        return int(tensor * context)
    # AutoTP's mesh is made only with the model.
    plugin = AcceleratorState().deepspeed_plugin if state.get("deepspeed_plugins") else None
    config = plugin.deepspeed_config if plugin else {}
    return int(max(tensor, config.get("tensor_parallel", {}).get("autotp_size", 0)))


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
        loader = self._loader
        loader.end_of_dataloader = getattr(self._batches, "finished", False)
        if loader.end_of_dataloader and loader._listing is not None:
            loader.remainder = loader._listing.last_samples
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
        if loader._listing is not None:
            loader._ready_sampler()
        start = progress.cursor
        # A checkpoint from an epoch's last batch leaves nothing of that epoch.
        if loader._named_epoch not in (None, start.epoch):
            return
        taken = loader._stats.batches

        def redeem(step: int) -> Any:
            return loader._step(start.epoch, step, loader._stats.batches == taken)

        for step in range(len(self) if loader._listing else start.current.steps.stop):
            yield _Ticket(partial(redeem, step))
        # All were skipped. At a checkpoint from an epoch's end, they were the epoch before's.
        is_at_checkpoint = progress.resume is Resume.LOADED and not start.position
        if loader._stats.batches == taken and not is_at_checkpoint:
            loader.set_epoch(start.epoch + 1)


def _unchanged(ticket: _Ticket) -> _Ticket:
    return ticket
