"""What torch's DataLoader takes and offers: its arguments, its form of batch, and its members."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import multiprocessing
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import Dataset, DistributedSampler, default_collate, default_convert

from feedline._frameworks import ranks
from feedline._frameworks.folders import FIELDS, as_files_and_ops
from feedline._frameworks.ranks import find_caller
from feedline._frameworks.samples import ABSENT, check_is_data_set, pipeline_of, rows_of, source_of
from feedline._frameworks.tensors import to_torch, with_each
from feedline.batch import Batch
from feedline.errors import SpecError, needed
from feedline.loader.cursor import Steps
from feedline.loader.device import on_host
from feedline.loader.options import Options
from feedline.loader.outputs import Fields, select
from feedline.loader.sampler_state import nested
from feedline.loader.sampling import sampling_of
from feedline.loader.session import Session
from feedline.loader.stats import Stats
from feedline.pipeline import Pipeline
from feedline.sources import Source
from feedline.spec.code import Signature, signature_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline.wire.child import MAY_FORK

# Workers are sized, kept and seeded by Feedline, and batches always come in order.
_NEEDLESS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn"),
    *("multiprocessing_context", "in_order", "pin_memory_device"),
)
_LISTS = (data.SubsetRandomSampler, list, range)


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
        # Whether torch would fork its workers, so that the data set is known to stand that.
        self.may_fork = False
        self.collate: Collate | None = None
        self.workers = 0
        self.worker_init: Callable[[int], object] | None = None
        # With `batch_size=None`: whether the data set is indexed by a "list" or by a "number".
        self.unbatched = ""
        # Called as each epoch begins, with whether it is the first.
        self.on_epoch: Callable[[bool], object] = bool
        # The last that was made of the data set, and the signature of what that holds.
        self._made: tuple[Pipeline, Signature | None] | None = None
        # Drawn from torch's generator.
        self.seed: int | None = None
        # Whether a list of indices has become a `select`, in Feedline's order.
        self.is_listed = False
        self._epoch = 0

    @property
    def has_list(self) -> bool:
        return type(self.sampler) in _LISTS

    @property
    def is_distributed(self) -> bool:
        """Whether the sampler takes one rank's share by itself."""
        return any(isinstance(each, DistributedSampler) for each in nested(self.sampler))

    @property
    def may_change(self) -> bool:
        is_shared = bool(self._made and self._made[1] and self._made[1].is_shared)
        return self.is_listed or (self.dataset is not None and (is_shared or not self.is_frozen))

    def pipeline(self) -> Pipeline:
        pipeline = pipeline_of(self._given)[0] if self.dataset is None else self._of_data_set()
        source = pipeline.source
        if self.is_listed:
            source = source.select([*map(int, getattr(self.sampler, "indices", self.sampler))])
        elif self.dataset is not None and self.count != len(self.dataset):
            source = source.take(self.count)
        return Pipeline(source, pipeline.ops, pipeline.exif, pipeline.geometry)

    def _of_data_set(self) -> Pipeline:
        check_is_data_set(dataset := self.dataset)
        if not self.unbatched and (found := as_files_and_ops(dataset)):
            return Pipeline(source_of(found[0]), found[1], exif=False)
        # This needs cloudpickle, which a trainer that has only Pipelines may lack.
        needed("cloudpickle", "server", "a torch data set, which runs on a private server,")
        from feedline._frameworks.collated import Collator

        given = self.unbatched, self.workers, self.worker_init
        usual = default_convert if self.unbatched else default_collate
        collator = Collator(dataset, self.collate or usual, *given)
        if (signature := signature_of(collator)) is None:
            # The trainer then collates. If the data set is at fault, pickling it will say so.
            signature = signature_of(collator := Collator(dataset, None, *given))
        if self._made is None or self._made[1] != signature or signature is None:
            source = source_of(dataset, collator)
            if self.may_fork:
                marks = {name + MAY_FORK: b"" for name in source._attached}
                source._attached = {**source._attached, **marks}
            self._made = Pipeline(source), signature
        return self._made[0]

    @property
    def count(self) -> int:
        """Of a torch data set. A sampler made for a shorter one gives its first samples."""
        is_whole = type(self.sampler) is DistributedSampler or _is_in_one_order(self.sampler)
        sampled = self.sampler if self.is_listed else dataset_of(self.sampler) if is_whole else None
        return len(self.dataset if sampled is None else sampled)  # type: ignore[arg-type]

    def check_covers(self, size: int) -> None:
        """Feedline's own order stands for such a sampler, and has all of a Pipeline's samples."""
        if self.dataset is None and _is_in_one_order(self.sampler) and len(self.sampler) < size:
            raise SpecError(
                f"the sampler is for {len(self.sampler)} samples, and the pipeline has {size}; "
                f"give it source.take({len(self.sampler)})"
            )

    def new_epoch(self) -> int | None:
        """The sampler's, if it has been given one since the last call."""
        epoch = (
            getattr(self.sampler, "__dict__", {}).get("epoch")
            if hasattr(self.sampler, "set_epoch")
            else None
        )
        if (
            not isinstance(epoch, int)
            or epoch < 0
            or (type(epoch) is _Seen and epoch == self._epoch)
        ):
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
    context = given.get("multiprocessing_context") or multiprocessing
    method = context if isinstance(context, str) else context.get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    inputs.workers = given.get("num_workers") or 0
    inputs.may_fork = bool(inputs.workers) and method == "fork"
    inputs.worker_init = given.get("worker_init_fn") if inputs.workers else None
    for name in ("batch_budget", "bucket_by", "padded") if inputs.dataset is not None else ():
        if given.get(name):
            raise SpecError(
                f"a torch data set has no fields for {name}; wrap it in sources.Dataset"
            )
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
    is_sized = options.get("batch_size", 1) or given.keys() & {"global_batch_size"}
    if inputs.dataset is not None and batches is None and not is_sized:
        first = sampler[0] if isinstance(sampler, list) and sampler else None
        if isinstance(sampler, data.BatchSampler) or hasattr(first, "__len__"):
            inputs.unbatched, sampler, batches = "list", None, sampler
        else:
            inputs.unbatched, options["batch_size"] = "number", 1
    elif type(batches) is data.BatchSampler:
        sampler, drops, options["batch_size"] = (
            batches.sampler,
            batches.drop_last,
            batches.batch_size,
        )
        batches = None
    elif batches is not None and "batch_size" not in given:
        options.pop("batch_size", None)
    if drops and options.setdefault("last_batch", "drop") != "drop":
        raise SpecError(f"drop_last=True cannot go with last_batch={options['last_batch']!r}")
    generator = options.pop("generator", None)
    on_pass = partial(_draw_as_torch_does, generator, inputs.is_frozen)
    inputs.sampler = sampler if batches is None else batches
    if batches is None and type(sampler) is data.DistributedSampler:
        sampler.epoch = sampler.epoch or _Seen(0)
        options = {
            "rank": sampler.rank,
            "world_size": sampler.num_replicas,
            "seed": sampler.seed,
        } | options
        options["shuffle"] = sampler.shuffle
    elif batches is None and _is_in_one_order(sampler):
        options["shuffle"] = type(sampler) is data.RandomSampler
    elif sampling := sampling_of(sampler, batches):
        if given.get("shuffle") and not inputs.has_list:
            raise SpecError(f"{sampling.name} chooses the order, so leave out shuffle=True")
        options["sampler"] = replace(sampling, on_pass=on_pass)
    # A sampler, also another loader's, must find the generator as it would under torch.
    is_as_torch = "sampler" in options or not options.get("shuffle", True)
    if is_as_torch and "sampler" not in options and inputs.dataset is not None:
        inputs.on_epoch = on_pass
    generator = generator or getattr(sampler, "generator", None)
    generator = generator if isinstance(generator, torch.Generator) else None
    # As with torch's, each new loader has another order, which `manual_seed` decides.
    if "seed" not in options and (generator is not None or inputs.dataset is not None):
        if is_as_torch and ("sampler" in options or inputs.dataset is not None):
            origin = generator or torch.default_generator
            generator = torch.Generator(origin.device).set_state(origin.get_state())
        inputs.seed = seed_from(generator)
    return options


def seed_from(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def _draw_as_torch_does(generator: Any, is_persistent: bool, is_first: bool) -> None:
    """torch draws its workers' seed before a sampler draws, perhaps from the same generator."""
    if is_first or not is_persistent:
        seed_from(generator)


def dataset_of(sampler: Any) -> Any:
    return getattr(sampler, "data_source", getattr(sampler, "dataset", None))


def _is_in_one_order(sampler: Any) -> bool:
    """Whether it gives each sample once, as Feedline's own orders do."""
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is data.SequentialSampler


Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Form:
    fields: Fields
    as_tuple: bool
    collate: Collate | None
    # Whether the samples are those of a torch data set.
    is_pickled: bool
    pins: bool
    # As in Inputs.
    unbatched: str

    @property
    def collates(self) -> bool:
        return self.is_pickled or self.collate is not None

    def selected(self, batch: Batch) -> dict[str, Any]:
        return select(batch, self.fields)

    def of_columns(self, values: dict[str, Any]) -> Any:
        return self._shaped({name: to_torch(value) for name, value in values.items()})

    def collated(self, batch: Batch, fields: Sequence[pb.Field], chosen: Sequence[int] = ()) -> Any:
        """Of the chosen rows, or else of all."""
        if self.is_pickled and "is_sample" in batch:
            images, labels, kept = (to_torch(on_host(batch[name])) for name in FIELDS)
            is_whole = isinstance(images, torch.Tensor) and kept.any() and kept.all() and not chosen
            if is_whole and self.collate in (None, default_collate):
                return [images, labels]
            samples: list[Any] = [
                *itertools.compress(zip(images, labels.tolist(), strict=True), kept)
            ]
        elif self.is_pickled:
            from feedline._frameworks.collated import loaded

            data = batch[layout.COLLATED].values
            is_collated, samples = loaded(data) if len(data) else (False, [])
            if is_collated:
                return samples
            if self.unbatched and len(data):
                return (self.collate or default_convert)(samples)
        else:
            rows = rows_of(select(batch, self.fields), batch, fields, to_torch)
            samples = [*map(self._shaped, rows)]
        if isinstance(samples, list) and not samples and self.collate in (None, default_collate):
            raise SpecError(
                "this rank has no sample in this step, and torch makes no batch of none. If the "
                'ranks outnumber the last samples, pass last_batch="pad" or drop_last=True'
            )
        return (self.collate or default_collate)([samples[row] for row in chosen] or samples)

    def pinned(self, output: Any) -> Any:
        pin = operator.methodcaller("pin_memory")
        return with_each(output, "pin_memory", pin) if self.pins else output

    def _shaped(self, values: dict[str, Any]) -> Any:
        return tuple(values.values()) if self.as_tuple else values


@contextlib.contextmanager
def own_randomness(*coordinates: int) -> Iterator[None]:
    """For a `collate_fn` that may be called a step early, or not, as the batch arrives.

    Neither its draws nor the trainer's may depend on that.
    """
    seeds = np.random.SeedSequence(list(coordinates)).generate_state(3).tolist()
    generator = torch.default_generator
    states = random.getstate(), np.random.get_state(), generator.get_state()
    try:
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        generator.manual_seed(seeds[2])
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        generator.set_state(states[2])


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
        self._loader_options.check_has_end()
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
        if self._loader_options.sampling or self._inputs.is_listed:
            return len(self._inputs.sampler)
        return len(self) if self._inputs.dataset is None else self._inputs.count

    def _described(self) -> pb.Description:
        if self._description is None:
            alone: dict[str, Any] = {"rank": 0, "world_size": 1, "replicas": 1, "batch_size": 1}
            alone |= dict.fromkeys(
                ["job", "global_batch_size", "batch_budget", "num_shards", "max_batch_size"]
            )
            options = replace(self._loader_options, sampling=None, **alone)
            with contextlib.closing(Session(options, Stats(), only_describes=True)) as session:
                self._description = session.description
        return self._description


class Sampler(DistributedSampler[int]):
    """A framework that finds a DistributedSampler does not shard the samples again.

    The attributes and the ids of a user's sampler are reached through it.
    """

    def __init__(
        self,
        dataset: Samples,
        options: Callable[[], Options],
        set_epoch: Callable[[int, ranks.Caller], None],
    ) -> None:
        self.dataset, self._options, self._set_epoch = dataset, options, set_epoch
        self.shuffle, self.seed = dataset._loader_options.shuffle, dataset._loader_options.seed
        self.drop_last = False

    @property
    def _users(self) -> Any:
        """The sampler that chooses the samples, if one does."""
        assert isinstance(self.dataset, Samples)
        sampling = self.dataset._loader_options.sampling
        if sampling is None or not sampling.gives_batches:
            return sampling and sampling.sampler
        return getattr(sampling.sampler, "sampler", None)

    def __getattr__(self, name: str) -> Any:
        return _attribute_of(None if name == "dataset" or name[0] == "_" else self._users, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in ("dataset", "shuffle", "seed", "drop_last") and name not in vars(self)
        if is_own or name[0] == "_" or self._users is None:
            super().__setattr__(name, value)
        else:
            setattr(self._users, name, value)

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        options = self._options()
        return options.resolved_rank().world_size // options.replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        options = self._options()
        return options.resolved_rank().rank // options.replicas

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch, find_caller())

    def __len__(self) -> int:
        """This rank's samples. Only "pad" repeats any to even the ranks."""
        assert isinstance(self.dataset, Samples)
        if (options := self._options()).sampling and not options.cut().is_shared:
            return len(self.dataset if self._users is None else self._users)
        each, more = divmod(
            options.evened(self.dataset._count(), ranks := self.num_replicas), ranks
        )
        return each + (more > (0 if self._options().last_batch == "pad" else self.rank))

    def __iter__(self) -> Iterator[int]:
        if self._users is not None:
            ids: Iterator[int] = iter(self._users)
            return ids
        raise SpecError('workers choose the samples; for their indices, name "ids" in fields=')


class BatchSampler:
    """It takes the arguments of torch's, since Lightning makes it again to predict."""

    def __init__(self, sampler: Any, batch_size: int | None, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    @property
    def _users(self) -> Any:
        sampling = dataset_of(self.sampler)._loader_options.sampling
        return sampling.sampler if sampling and sampling.gives_batches else None

    def __getattr__(self, name: str) -> Any:
        return _attribute_of(None if name == "sampler" or name[0] == "_" else self._users, name)

    def __len__(self) -> int:
        if isinstance(self.sampler, Sampler) and (options := self.sampler._options()).sampling:
            return options.cut().count(options.sampling)
        if self.batch_size is None:
            raise TypeError("under a batch_budget, only len(loader) counts the batches")
        step_size = self.batch_size * self.sampler.num_replicas
        dataset = self.sampler.dataset
        count = dataset._loader_options.evened(dataset._count(), self.sampler.num_replicas)
        return count_batches(count, step_size, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._users is not None:
            yield from self._users
        else:
            yield from data.BatchSampler(self.sampler, self.batch_size or 1, self.drop_last)


def _attribute_of(sampler: Any, name: str) -> Any:
    if sampler is None:
        raise AttributeError(f"a Feedline loader's sampler has no attribute {name!r}")
    return getattr(sampler, name)


def made_again(batch_sampler: Any) -> Samples | None:
    """The `dataset` for a loader that Lightning makes from another's, to predict or to overfit."""
    batches = getattr(batch_sampler, "_batch_sampler", batch_sampler)
    if not isinstance(batches, BatchSampler):
        return None
    return in_order(dataset_of(batches.sampler), batches.drop_last)


def in_order(origin: Samples, may_drop: bool = False) -> Samples:
    options = replace(origin._loader_options, shuffle=False, shuffle_block=None, job=None)
    if not options.has_groups:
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
