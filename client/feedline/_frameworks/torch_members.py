"""What code expects to find on torch's DataLoader: a data set, a sampler and a batch sampler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from torch.utils.data import Dataset, DistributedSampler

from feedline._frameworks import callers
from feedline._frameworks.torch_arguments import Inputs, dataset_of
from feedline._frameworks.torch_form import Form
from feedline.errors import SpecError
from feedline.loader.options import Options
from feedline.loader.session import Session
from feedline.loader.stats import Stats
from feedline.loader.steps import Steps
from feedline.v1 import worker_pb2 as pb


class Samples(Dataset[Any]):
    """A loader's `dataset`. It needs no rank, so it may be used before the ranks have started.

    A torch data set's attributes and samples are reached through it.
    """

    _OWN = ("_loader_options", "_loader_form", "_inputs", "_description")

    def __init__(self, options: Options, form: Form, inputs: Inputs) -> None:
        # All that it takes to make the loader again.
        self._loader_options, self._loader_form, self._inputs = options, form, inputs
        self._description: pb.Description | None = None

    @property
    def classes(self) -> list[str]:
        return list(self._described().classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._inputs.dataset is None:
            raise AttributeError(f"a Feedline loader's dataset has no attribute {name!r}")
        return getattr(self._inputs.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            super().__setattr__(name, value)
        elif self._inputs.dataset is not None:
            setattr(self._inputs.dataset, name, value)
        else:
            raise SpecError(f"a Pipeline has no {name} to set; make a loader from another Pipeline")

    def __len__(self) -> int:
        own = self._inputs.dataset
        return self._described().size if own is None else len(own)

    def __getitem__(self, index: Any) -> Any:
        if self._inputs.dataset is not None:
            return self._inputs.dataset[index]
        raise SpecError(
            "a Pipeline's samples are made by its workers, and only in batches; to have one, load "
            f"source.select([{index!r:.40}])"
        )

    def _count(self) -> int:
        """The samples of an epoch."""
        return len(self) if self._inputs.dataset is None else self._inputs.count

    def _described(self) -> pb.Description:
        if self._description is None:
            alone: dict[str, Any] = {"rank": 0, "world_size": 1, "replicas": 1, "batch_size": 1}
            alone |= dict.fromkeys(
                ["job", "global_batch_size", "batch_budget", "num_shards", "max_batch_size"]
            )
            options = replace(self._loader_options, **alone)
            with contextlib.closing(Session(options, Stats())) as session:
                self._description = session.description
        return self._description


class Sampler(DistributedSampler[int]):
    """A framework that finds a DistributedSampler does not shard the samples again."""

    def __init__(
        self,
        dataset: Samples,
        options: Callable[[], Options],
        set_epoch: Callable[[int, callers.Caller], None],
    ) -> None:
        self.dataset, self._options, self._set_epoch = dataset, options, set_epoch
        self.shuffle, self.seed = dataset._loader_options.shuffle, dataset._loader_options.seed
        self.drop_last = False

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        options = self._options()
        return options.resolved_rank().world_size // options.replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        options = self._options()
        return options.resolved_rank().rank // options.replicas

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch, callers.find())

    def __len__(self) -> int:
        """This rank's samples. Only "pad" repeats any to even the ranks."""
        assert isinstance(self.dataset, Samples)
        each, more = divmod(self.dataset._count(), self.num_replicas)
        return each + (more > (0 if self._options().last_batch == "pad" else self.rank))

    def __iter__(self) -> NoReturn:
        raise SpecError('workers choose the samples; for their indices, name "ids" in fields=')


class BatchSampler:
    """It takes the arguments of torch's, since Lightning makes it again to predict."""

    def __init__(self, sampler: Any, batch_size: int | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        if self.batch_size is None:
            raise TypeError("under a batch_budget, only len(loader) counts the batches")
        step_size = self.batch_size * self.sampler.num_replicas
        return count_batches(self.sampler.dataset._count(), step_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        yield from self.sampler


def made_again(batch_sampler: Any) -> Samples | None:
    """The `dataset` for a loader that Lightning makes from another's, to predict or to overfit."""
    batches = getattr(batch_sampler, "_batch_sampler", batch_sampler)
    if not isinstance(batches, BatchSampler):
        return None
    return in_order(dataset_of(batches.sampler), batches.drop_last)


def in_order(origin: Samples, may_drop: bool = False) -> Samples:
    options = replace(origin._loader_options, shuffle=False, shuffle_block=None, job=None)
    if not options.batch_budget:
        options = replace(options, bucket_by=None)
    if options.last_batch == "drop" and not may_drop:
        options = replace(options, last_batch="partial")
    return Samples(options, origin._loader_form, origin._inputs)


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return Steps(samples, batch_size, 1, "drop" if drop_last else "partial").stop


class member:
    """A property that may be assigned to. Its value is not kept, so it may refer to its loader."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, loader: Any, owner: type) -> Any:
        return self if loader is None else self._make(loader)
