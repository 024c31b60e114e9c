"""The arguments of torch's DataLoader, as their nearest among a Loader's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from feedline._frameworks.samples import ABSENT
from feedline._frameworks.torch_members import BatchSampler, Samples
from feedline.errors import SpecError
from feedline.pipeline import Pipeline

# Workers are sized, kept and seeded by Feedline, and batches always come in order.
_NEEDLESS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn"),
    *("multiprocessing_context", "in_order", "pin_memory_device"),
)
_INSTEAD = (
    "use source.balance() or Mix for weights, source.select() for a subset, and bucket_by= for "
    "batches of like lengths"
)


class Asked:
    """What is left to do of the user's sampler and generator, once the loader is made."""

    def __init__(self, sampler: Any = None, seed: int | None = None) -> None:
        self._sampler, self.seed, self._epoch = sampler, seed, 0
        self._ids = _ids_in(sampler)

    def new_epoch(self) -> int | None:
        """The sampler's, if it has been given another."""
        if _ids_in(self._sampler) != self._ids:
            raise SpecError("the sampler's indices have changed; make a new loader for them")
        last, self._epoch = self._epoch, getattr(self._sampler, "epoch", 0)
        return None if last == self._epoch else self._epoch


def _ids_in(sampler: Any) -> list[int] | None:
    is_listed = type(sampler) in (data.SubsetRandomSampler, list, range)
    return [*map(int, getattr(sampler, "indices", sampler))] if is_listed else None


def merged(by_place: Sequence[Any], **by_name: Any) -> dict[str, Any]:
    given = {name: value for name, value in by_name.items() if value is not ABSENT}
    placed = dict(zip(by_name, by_place, strict=False))
    if len(by_place) > len(by_name) or given.keys() & placed.keys():
        raise TypeError("give batch_size and shuffle once each, and any other argument by name")
    return given | placed


def translated(
    pipeline: Pipeline, size: int | None, given: dict[str, Any]
) -> tuple[Pipeline, dict[str, Any], Asked]:
    """`size` is that of a torch data set, which has torch's defaults."""
    options = {name: value for name, value in given.items() if name not in _NEEDLESS}
    if size is not None:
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
    if type(sampler) is data.DistributedSampler:
        options = {
            "rank": sampler.rank,
            "world_size": sampler.num_replicas,
            "seed": sampler.seed,
        } | options
        options["shuffle"] = sampler.shuffle
    elif (ids := _ids_in(sampler)) is not None:
        pipeline = Pipeline(pipeline.source.select(ids), pipeline.ops, pipeline.exif)
        options["shuffle"] = isinstance(sampler, data.SubsetRandomSampler)
    elif type(sampler) is data.SequentialSampler or _is_a_shuffle(sampler):
        options["shuffle"] = type(sampler) is data.RandomSampler
    elif sampler is not None:
        raise SpecError(f"a {type(sampler).__name__} cannot choose the samples; {_INSTEAD}")
    # A sampler that was made for a shorter data set gives only this one's first samples.
    own = _dataset_of(sampler)
    if own is not None and size is not None and len(own) != size:
        pipeline = Pipeline(pipeline.source.take(len(own)), pipeline.ops, pipeline.exif)
    generator, seed = options.pop("generator", None) or getattr(sampler, "generator", None), None
    # As with torch's, each new loader has another order, which `manual_seed` decides.
    if "seed" not in options and (generator is not None or size is not None):
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
    return pipeline, options, Asked(sampler, seed)


def _dataset_of(sampler: Any) -> Any:
    return getattr(sampler, "data_source", getattr(sampler, "dataset", None))


def _is_a_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)


def made_again(batch_sampler: Any) -> Samples | None:
    """The `dataset` for a loader that Lightning makes from another's, to predict or to overfit."""
    batches = getattr(batch_sampler, "_batch_sampler", batch_sampler)
    if not isinstance(batches, BatchSampler):
        return None
    origin = _dataset_of(batches.sampler)
    options = replace(origin.options, shuffle=False, job=None)
    if options.last_batch == "drop" and not batches.drop_last:
        options = replace(options, last_batch="partial")
    return Samples(options, origin.form)
