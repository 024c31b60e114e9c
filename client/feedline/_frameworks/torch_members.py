"""What code expects to find on torch's DataLoader: a data set, a sampler and a batch sampler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from torch.utils.data import Dataset, DistributedSampler

from feedline._frameworks.torch_form import Form
from feedline.errors import SpecError
from feedline.loader.options import Options
from feedline.loader.session import Session
from feedline.loader.stats import Stats
from feedline.loader.steps import Steps
from feedline.v1 import worker_pb2 as pb


class Samples(Dataset[Any]):
    """A loader's `dataset`. It needs no rank, so it may be used before the ranks have started."""

    def __init__(self, options: Options, form: Form) -> None:
        # All that it takes to make the loader again.
        self.options, self.form = options, form
        self.description: pb.Description | None = None

    @property
    def classes(self) -> list[str]:
        return list(self._described().classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("options", "form", "description"):
            raise SpecError(
                f"workers have a copy of the data set, which setting {name} would not change; make "
                "a new loader from the changed data set"
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return self._described().size

    def __getitem__(self, index: Any) -> Any:
        raise SpecError(
            "a Feedline loader's samples are made by its workers, and only in batches; to have "
            f"one, load source.select([{index!r:.40}])"
        )

    def _described(self) -> pb.Description:
        if self.description is None:
            alone: dict[str, Any] = {"rank": 0, "world_size": 1, "replicas": 1, "batch_size": 1}
            alone |= dict.fromkeys(
                ["job", "global_batch_size", "batch_budget", "num_shards", "max_batch_size"]
            )
            with contextlib.closing(Session(replace(self.options, **alone), Stats())) as session:
                self.description = session.description
        return self.description


class Sampler(DistributedSampler[int]):
    """A framework that finds a DistributedSampler does not shard the samples again."""

    def __init__(self, dataset: Samples, options: Options, set_epoch: Callable[[int], None]):
        self.dataset, self._set_epoch = dataset, set_epoch
        self.shuffle, self.seed = options.shuffle, options.seed
        self._options, self.drop_last = options, False

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._options.resolved_rank().world_size // self._options.replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._options.resolved_rank().rank // self._options.replicas

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch)

    def __len__(self) -> int:
        """This rank's samples. Only "pad" repeats any to even the ranks."""
        assert isinstance(self.dataset, Samples)
        each, more = divmod(len(self.dataset), self.num_replicas)
        return each + (more > (0 if self._options.last_batch == "pad" else self.rank))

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
        return count_batches(len(self.sampler.dataset), step_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        yield from self.sampler


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return Steps(samples, batch_size, 1, "drop" if drop_last else "partial").stop


class member:
    """A property that may be assigned to. Its value is not kept, so it may refer to its loader."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, loader: Any, owner: type) -> Any:
        return self if loader is None else self._make(loader)
