"""The arguments of torch's DataLoader, as their nearest among a Loader's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils import data

from feedline._frameworks.torch_members import BatchSampler, Samples
from feedline.errors import SpecError
from feedline.loader.launcher import resolve_rank
from feedline.loader.options import Options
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


def merged(by_place: Sequence[Any], *by_name: Any) -> list[Any]:
    if len(by_place) > len(by_name) or any(each is not None for each in by_name[: len(by_place)]):
        raise TypeError("give batch_size and shuffle once each, and any other argument by name")
    return [*by_place, *by_name[len(by_place) :]]


def translated(pipeline: Pipeline, given: dict[str, Any]) -> tuple[Pipeline, dict[str, Any], Any]:
    """Also gives the user's own sampler, if there is one."""
    options = {name: value for name, value in given.items() if name not in _NEEDLESS}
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
    elif type(sampler) in (data.SubsetRandomSampler, list, range):
        source = pipeline.source.select([*map(int, getattr(sampler, "indices", sampler))])
        pipeline = Pipeline(source, pipeline.ops, pipeline.exif)
        options["shuffle"] = isinstance(sampler, data.SubsetRandomSampler)
    elif type(sampler) is data.SequentialSampler or _is_a_shuffle(sampler):
        options["shuffle"] = type(sampler) is data.RandomSampler
    elif sampler is not None:
        raise SpecError(f"a {type(sampler).__name__} cannot choose the samples; {_INSTEAD}")
    return pipeline, options, sampler


def _is_a_shuffle(sampler: Any) -> bool:
    is_random = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source)


def seeded(options: Options, seed: int | None) -> Options:
    """By a generator's seed. Ranks often have different ones, which would lose samples."""
    if seed is None or resolve_rank(options.rank, options.world_size).world_size > 1:
        return options
    return replace(options, seed=seed)


def made_again(batch_sampler: Any) -> Samples | None:
    """The `dataset` for a loader that Lightning makes from another's, to predict or to overfit."""
    batches = getattr(batch_sampler, "_batch_sampler", batch_sampler)
    if not isinstance(batches, BatchSampler):
        return None
    origin = (
        batches.sampler.data_source
        if hasattr(batches.sampler, "data_source")
        else batches.sampler.dataset
    )
    options = replace(origin.options, shuffle=False, job=None)
    if options.last_batch == "drop" and not batches.drop_last:
        options = replace(options, last_batch="partial")
    return Samples(options, origin.form)
