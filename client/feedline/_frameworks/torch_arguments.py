"""The arguments of torch's DataLoader, as their nearest among a Loader's."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from feedline._frameworks.samples import ABSENT, pipeline_of
from feedline.errors import SpecError
from feedline.pipeline import Pipeline
from feedline.sources import Source

# Workers are sized, kept and seeded by Feedline, and batches always come in order.
_NEEDLESS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn"),
    *("multiprocessing_context", "in_order", "pin_memory_device"),
)
_LISTS = (data.SubsetRandomSampler, list, range)
_INSTEAD = (
    "use source.balance() or Mix for weights, source.select() for a subset, and bucket_by= for "
    "batches of like lengths"
)


class _Seen(int):
    """A sampler's epoch that the loader has gone to. Any `set_epoch` replaces it."""


class Inputs:
    """The user's data and sampler, which may change between epochs."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self.sampler: Any = None
        # The torch data set, if that is what was given.
        self.dataset = None if isinstance(given, Pipeline | Source) else given
        # As with torch's persistent workers, which keep the data set that they began with.
        self.is_frozen = False
        # Drawn from torch's generator.
        self.seed: int | None = None
        self._epoch = 0

    @property
    def is_listed(self) -> bool:
        """Whether the sampler has ids, which are this rank's own."""
        return type(self.sampler) in _LISTS

    @property
    def may_change(self) -> bool:
        return self.is_listed or (self.dataset is not None and not self.is_frozen)

    def pipeline(self) -> Pipeline:
        pipeline, _ = pipeline_of(self._given)
        source = pipeline.source
        if self.is_listed:
            source = source.select([*map(int, getattr(self.sampler, "indices", self.sampler))])
        elif self.dataset is not None and self.count != len(self.dataset):
            source = source.take(self.count)
        return Pipeline(source, pipeline.ops, pipeline.exif, pipeline.geometry)

    @property
    def count(self) -> int:
        """Of a torch data set. A sampler made for a shorter one gives its first samples."""
        sampled = self.sampler if self.is_listed else dataset_of(self.sampler)
        return len(self.dataset if sampled is None else sampled)  # type: ignore[arg-type]

    def new_epoch(self) -> int | None:
        """The sampler's, if it has been given one since the last call."""
        epoch = getattr(self.sampler, "epoch", None)
        if epoch is None or (type(epoch) is _Seen and epoch == self._epoch):
            return None
        self.sampler.epoch = self._epoch = _Seen(epoch)
        return int(epoch)

    def kind_and_subset(self) -> tuple[str, str]:
        """The data set's class, and a digest of the samples that any `Subset` has chosen of it."""
        dataset, chosen = self.dataset, hashlib.sha256()
        while isinstance(dataset, data.Subset):
            chosen.update(np.asarray(dataset.indices, np.int64).tobytes())
            dataset = dataset.dataset
        return type(dataset).__qualname__, chosen.hexdigest()


def merged(by_place: Sequence[Any], **by_name: Any) -> dict[str, Any]:
    given = {name: value for name, value in by_name.items() if value is not ABSENT}
    placed = dict(zip(by_name, by_place, strict=False))
    if len(by_place) > len(by_name) or given.keys() & placed.keys():
        raise TypeError("give batch_size and shuffle once each, and any other argument by name")
    return given | placed


def translated(inputs: Inputs, given: dict[str, Any]) -> dict[str, Any]:
    """Also completes `inputs`. A torch data set has torch's defaults."""
    inputs.is_frozen = bool(given.get("persistent_workers") and given.get("num_workers"))
    options = {name: value for name, value in given.items() if name not in _NEEDLESS}
    if inputs.dataset is not None:
        options = {
            "shuffle": False,
            **({} if given.keys() & {"global_batch_size", "batch_budget"} else {"batch_size": 1}),
            **options,
        }
    if options.get("timeout") == 0:
        del options["timeout"]
    drops = options.pop("drop_last", False)
    sampler, batches = options.pop("sampler", None), options.pop("batch_sampler", None)
    if type(batches) is data.BatchSampler:
        sampler, drops, options["batch_size"] = (
            batches.sampler,
            batches.drop_last,
            batches.batch_size,
        )
    elif batches is not None:
        raise SpecError(f"a {type(batches).__name__} cannot make the batches; {_INSTEAD}")
    if drops and options.setdefault("last_batch", "drop") != "drop":
        raise SpecError(f"drop_last=True cannot go with last_batch={options['last_batch']!r}")
    inputs.sampler = sampler
    if type(sampler) is data.DistributedSampler:
        sampler.epoch = sampler.epoch or _Seen(0)
        options = {
            "rank": sampler.rank,
            "world_size": sampler.num_replicas,
            "seed": sampler.seed,
        } | options
        options["shuffle"] = sampler.shuffle
    elif inputs.is_listed:
        options["shuffle"] = isinstance(sampler, data.SubsetRandomSampler)
    elif type(sampler) is data.SequentialSampler or _is_a_shuffle(sampler):
        options["shuffle"] = type(sampler) is data.RandomSampler
    elif sampler is not None:
        raise SpecError(f"a {type(sampler).__name__} cannot choose the samples; {_INSTEAD}")
    generator = options.pop("generator", None) or getattr(sampler, "generator", None)
    # As with torch's, each new loader has another order, which `manual_seed` decides.
    if "seed" not in options and (generator is not None or inputs.dataset is not None):
        inputs.seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
    return options


def dataset_of(sampler: Any) -> Any:
    return getattr(sampler, "data_source", getattr(sampler, "dataset", None))


def _is_a_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)
