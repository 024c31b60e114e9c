"""Feedline for PyTorch, and for Lightning and Keras above it."""

from __future__ import annotations

from feedline._frameworks import require

require("torch", "1.13", "torch")

import copyreg
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from feedline._frameworks import torch_loader
from feedline._frameworks.folders import path_in
from feedline._frameworks.ranks import Caller, Placement, find_caller
from feedline._frameworks.samples import ABSENT, is_for_one_rank, seeded, steps_for
from feedline._frameworks.tensors import Collated, TorchUploader
from feedline._frameworks.torch_loader import (
    BatchSampler,
    Collate,
    Form,
    Sampler,
    Samples,
    member,
    own_randomness,
)
from feedline.batch import Batch, Origin
from feedline.errors import SpecError
from feedline.loader.loader import BaseLoader
from feedline.loader.options import Options, whole_number
from feedline.loader.outputs import Fields
from feedline.loader.peers import Peers
from feedline.loader.sampling import Listing
from feedline.loader.session import Session
from feedline.loader.stats import Stats
from feedline.loader.unwanted import unwanted_among
from feedline.v1.worker_pb2 import Field
from feedline.wire import limits

__all__ = ["DataLoader"]


class DataLoader(BaseLoader[Any], torch.utils.data.DataLoader[Any]):
    """A Loader that gives tensors, with no copy. It also serves Lightning, Fabric and Keras.

    A batch is a dict. A ragged field is a list of tensors, and a sparse one a sparse CSR tensor.
    Given a torch data set, it stands in for torch's DataLoader, with the same batches and
    defaults.

    Examples:
        >>> from feedline.torch import DataLoader
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> loader = DataLoader(pipeline, 16)
        >>> next(iter(loader))["image"].shape
        torch.Size([16, 32, 32, 3])

    Args:
        pipeline: A Pipeline, a source, or a map-style torch data set.
        *by_place: `batch_size` and `shuffle`, if they are not named.
        batch_size: The samples of one rank's batch.
        shuffle: By default a Pipeline is shuffled, and a torch data set is not.
        fields: The outputs, in order. They may include the batch's `ids`, `valid` and `weight`. A
            dict from an output's name to its field also renames them.
        as_tuple: Whether a batch is a tuple of the outputs.
        collate_fn: Makes the batch from a list of samples. For a torch data set it runs in the
            workers. For a Pipeline it runs in the trainer, on dicts of tensors and strings.
        pin_memory: Whether to put the tensors in pinned memory.
        dataset: torch's name for `pipeline`.
        **options: Those of `feedline.Loader`, and torch's others, such as `sampler`.
    """

    dataset: Samples
    _form: Form
    # Lightning warns of a loader with fewer than two.
    num_workers = 2
    timeout, pin_memory_device, persistent_workers = 0, "", True
    worker_init_fn = generator = prefetch_factor = multiprocessing_context = None
    # Accelerate then saves its state.
    use_stateful_dataloader = True
    # What a framework has stated, and whether it would shard a torch loader.
    _placement: Placement | None = None
    _is_sharded_by_framework = False
    _follows_sampler = True
    # The epoch that the sampler was given last.
    _named_epoch: int | None = None
    _for_predicting: DataLoader | None = None
    # With no `fields`: whether a trainer makes use of one.
    _takes: Callable[[str], bool] | None = None

    def __init__(
        self,
        pipeline: Any = None,
        # `batch_size` and `shuffle`. Lightning passes them by name as well, when it predicts.
        *by_place: Any,
        batch_size: int | None = ABSENT,
        shuffle: bool = ABSENT,
        fields: Fields = None,
        as_tuple: bool = False,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        dataset: Any = None,
        **options: Any,
    ) -> None:
        data = dataset if pipeline is None else pipeline
        again = options.get("_like", torch_loader.made_again(options.get("batch_sampler")))
        if again is not None:
            super().__init__(again._loader_options.pipeline, 1)
            self._given = self._options = again._loader_options
            self._listing = Listing.of(self._given.sampling)
            self._form, self._inputs = again._loader_form, again._inputs
            if "batch_sampler" in options:
                self.batch_sampler = options["batch_sampler"]
        else:
            if isinstance(data, Samples):  # Another loader's.
                own = data._inputs.dataset
                data = data._loader_options.pipeline if own is None else own
            self._inputs = inputs = torch_loader.Inputs(data)
            options |= torch_loader.merged(by_place, batch_size=batch_size, shuffle=shuffle)
            options, inputs.collate = torch_loader.translated(inputs, options), collate_fn
            super().__init__(inputs.pipeline(), **options)
            is_distributed = type(inputs.sampler) is torch.utils.data.DistributedSampler
            self._given.evens_ranks = is_distributed and inputs.sampler.drop_last
            is_pickled = inputs.dataset is not None
            if is_pickled and (fields is not None or as_tuple):
                raise SpecError("a torch data set has no fields; wrap it in sources.Dataset")
            pins = pin_memory and torch.cuda.is_available()
            self._form = Form(fields, as_tuple, collate_fn, is_pickled, pins, inputs.unbatched)
        self._samples = Samples(self._given, self._form, self._inputs)
        # Lightning looks for it there, and a subclass may have one of its own.
        vars(self).setdefault("dataset", self._samples)

    @member
    def sampler(self) -> Sampler:
        caller = find_caller()
        if caller.framework == "fabric" and (strategy := getattr(caller.owner, "strategy", None)):
            ranks = strategy.global_rank, strategy.world_size
            self._place(Placement.of(*ranks, strategy.distributed_sampler_kwargs))
        elif caller.framework == "keras":
            self._place_as_keras()
        return Sampler(self._samples, self._present_options, self._set_samplers_epoch)

    @member
    def batch_sampler(self) -> BatchSampler:
        sampler = Sampler(self._samples, self._present_options, self._set_samplers_epoch)
        return BatchSampler(sampler, self.batch_size, self.drop_last)

    @member
    def batch_size(self) -> int | None:
        """Of each rank. As in torch, it is None with a batch sampler, and so under a budget."""
        if (total := self._given.global_batch_size) is None:
            return self._given.batch_size
        options = self._present_options()
        return -(-total // (options.resolved_rank().world_size // options.replicas))

    @member
    def drop_last(self) -> bool:
        return self._options.last_batch == "drop" and not self._options.batch_budget

    @member
    def pin_memory(self) -> bool:
        return self._form.pins

    @property
    def collate_fn(self) -> Collate:
        """What makes a batch from a list of samples."""
        return self._form.collate or torch.utils.data.default_collate

    @collate_fn.setter
    def collate_fn(self, collate: Collate) -> None:
        if hasattr(self, "_form"):  # A subclass may set it before it calls `__init__`.
            self._collate_with(collate)

    def _collate_with(self, collate: Collate) -> None:
        self._form = self._samples._loader_form = replace(self._form, collate=collate)
        self._inputs.collate = collate
        if self._inputs.dataset is not None:
            self._follow_pipeline(self._inputs.pipeline())

    @member
    def _is_accelerate_prepared(self) -> bool:
        """Or Accelerate would take it apart, to shard it again."""
        caller = find_caller()
        if caller.framework == "accelerate" and caller.owner.num_processes > 1:
            raise SpecError(
                "on several ranks, Accelerate's schedulers and gather_for_metrics would miscount "
                "with this loader; import DataLoader from feedline.huggingface instead"
            )
        return True

    @property
    def classes(self) -> list[str]:
        """The name of each label, where the source has names. This needs no rank."""
        return self._samples.classes

    def __len__(self) -> int:
        self._given.check_has_end()
        if find_caller().method == "predict":
            return BaseLoader.__len__(self._predicting())
        is_counted = self._given.has_groups or self._given.sampling
        if self._inputs.dataset is None or not self._inputs.may_change or is_counted:
            return super().__len__()
        cursor = self._progress.cursor
        count = self._options.evened(self._inputs.count, cursor.later.steps.world_size)
        return steps_for(count, cursor)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if find_caller().method == "predict":
            return self._in_order()
        if (epoch := self._inputs.new_epoch()) is not None:
            self._announce(epoch, Caller())
        if self._indices() is not None:
            self.batch_sampler.seen_batch_indices = []
        batches = super().__iter__()
        if not self._progress.cursor.position:
            self._inputs.on_epoch(not self._stats.batches and not self.epoch)
        return batches

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        super().set_epoch(epoch, step)
        self._named_epoch = None

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool | None = None) -> None:
        if isinstance(state, Mapping) and "version" in state and "sampler" not in state:
            self._select()
        super().load_state_dict(state, allow_changes)
        self._named_epoch = None
        if self._given.sampling:
            self._inputs.new_epoch()  # The checkpoint's names no epoch.

    def origins(self, batch: Any = None) -> list[list[Origin]]:
        """As `feedline.Loader.origins`. A sample of torchvision's folders has its own file.

        That of any other torch data set has the path `"dataset"`, and its index as the row.
        """
        found, dataset = super().origins(batch), self._inputs.dataset
        for own in found if dataset is not None else ():
            if (path := path_in(dataset, own[0].row)) is not None:
                own[:] = [Origin(path, 0, None, None)]
        return found

    def close(self) -> None:
        super().close()
        if self._for_predicting is not None:
            self._for_predicting.close()

    def __reduce__(self) -> Any:
        """Until its first use, it can be sent to ranks that are spawned."""
        if self._session is not None:
            return super().__reduce__()
        return copyreg.__newobj__, (type(self),), vars(self) | {"_stats": Stats()}  # type: ignore[attr-defined]

    def _set_samplers_epoch(self, epoch: int, caller: Caller) -> None:
        self._announce(epoch, caller)
        self._tell_sampler(max(epoch, self.epoch) if caller.framework else epoch)

    def _tell_sampler(self, epoch: int) -> None:
        if self._given.sampling:
            super()._tell_sampler(epoch)
            self._inputs.new_epoch()

    def _select(self) -> None:
        """Has a list of indices read as a `select`, whose ranks need not agree on a generator."""
        inputs = self._inputs
        if inputs.has_list and self._given.sampling and not self._given.sampling.gives_batches:
            inputs.is_listed = True
            shuffles = isinstance(inputs.sampler, torch.utils.data.SubsetRandomSampler)
            changes = {"sampling": None, "shuffle": shuffles, "pipeline": inputs.pipeline()}
            self._given = self._samples._loader_options = replace(self._given, **changes)
            self._listing = None
            self._settle_again(keeps_place=False)

    def _announce(self, epoch: int, caller: Caller) -> None:
        """Fabric's and Keras's counts of loops are not epochs."""
        if self._given.is_stream:
            return
        if caller.framework == "keras":
            cursor = self._progress.cursor
            if caller.method == "fit" and (caller.epoch, 0) >= (cursor.epoch, cursor.position):
                self._progress.announce(caller.epoch)
        elif self._follows_sampler and caller.framework != "fabric":
            self._named_epoch = whole_number("epoch", epoch, 0, limits.EPOCHS)
            self._progress.announce(self._named_epoch)

    def _place(self, placement: Placement, shards: bool = True) -> None:
        self._placement, self._is_sharded_by_framework = placement, shards
        if shards and placement.world_size > placement.replicas:
            self._select()
        self._settle_again()

    def _place_as_keras(self) -> None:
        distribution = sys.modules["keras"].distribution.distribution()
        if shards := getattr(distribution, "num_data_shards", None):
            self._place(Placement(distribution.data_shard_id, shards), shards=False)

    def _in_order(self) -> Iterator[Any]:
        (loader := self._predicting()).set_epoch(0)
        return BaseLoader.__iter__(loader)

    def _predicting(self) -> DataLoader:
        """For Keras's `predict`, whose results have only their order to match them to samples."""
        self._given.check_has_end()
        if self._given.batch_budget:
            raise SpecError("a batch_budget reorders the samples; predict with a batch size")
        if self._given.asks_for_buckets:
            raise SpecError("buckets reorder the samples; predict with Resize, and no bucket_by")
        if self._for_predicting is None:
            like = torch_loader.in_order(self._samples)
            like._loader_options = replace(like._loader_options, last_batch="partial")
            self._for_predicting = DataLoader(_like=like)
        self._for_predicting._place(self._placement or Placement())
        return self._for_predicting

    def _indices(self) -> list[list[int]] | None:
        """Where Lightning's prediction writers look for each batch's ids."""
        batches = vars(self).get("batch_sampler")
        return (
            vars(batches).setdefault("seen_batch_indices", [])
            if hasattr(batches, "_batch_sampler")
            else None
        )

    def _settled(self, options: Options) -> Options:
        is_collated = self._inputs.dataset is not None and not options.pipeline.ops
        return seeded(replace(self._placed(options), is_collated=is_collated), self._inputs.seed)

    def _placed(self, options: Options) -> Options:
        inputs, placement = self._inputs, self._placement
        is_own = inputs.is_listed or is_for_one_rank(options, inputs.dataset is not None)
        if is_own and not self._is_sharded_by_framework:
            placement = Placement()
        if options.sampling and self._is_sharded_by_framework and not inputs.is_distributed:
            options = replace(options, shares_sampler=True)
        return placement.applied(options) if placement else options

    def _follow_data(self) -> None:
        if self._inputs.may_change:
            self._follow_pipeline(self._inputs.pipeline())

    def _find_peers(self, session: Session) -> Peers | None:
        is_sampled = isinstance(self._inputs.sampler, torch.utils.data.DistributedSampler)
        if is_sampled and not _shuffles_for_all_ranks(self._options):
            return None
        kind, subset = self._inputs.kind_and_subset()
        return Peers.of(self._options, session.spec, session.description, kind, subset, is_sampled)

    def _connected(self) -> Session:
        is_first, session = self._session is None, super()._connected()
        if is_first:
            self._samples._description = session.description
            try:
                self._inputs.check_covers(session.description.size)
            except SpecError:
                self.close()
                raise
        return session

    @property
    def _collates(self) -> bool:
        return self._form.collates

    def _unwanted_among(self, described: Sequence[Field]) -> list[str]:
        fields = self._form.fields
        if fields is None and self._takes is not None:
            fields = [each.name for each in described if self._takes(each.name)]
        return unwanted_among(described, fields, [self._given.padded])

    def _begin(self, batch: Batch) -> Callable[[], Any]:
        form, options, indices = self._form, self._options, self._indices()
        fields, is_on_host = self._connected().description.fields, options.device == "cpu"
        if not form.collates:
            values: Any = form.selected(batch)
        elif is_on_host:
            values = form.collated(batch, fields)
        else:
            # Replicas must get the same batch.
            with own_randomness(
                options.seed, batch.epoch, batch.step, self.rank // options.replicas
            ):
                values = Collated(form.collated(batch, fields))
        uploaded = self._upload(TorchUploader, values)

        def finish() -> Any:
            output = uploaded() if form.collates else form.of_columns(uploaded())
            output = form.pinned(output) if is_on_host else output
            if indices is not None:
                indices.append(batch.ids.tolist())
            return output

        return finish


def _shuffles_for_all_ranks(options: Options) -> bool:
    distributed = torch.distributed
    if not (options.shuffle and distributed.is_available() and distributed.is_initialized()):
        return False
    return options.resolved_rank()[:2] == (distributed.get_rank(), distributed.get_world_size())


# Lightning reads this of a loader that was made in one of its hooks.
setattr(DataLoader, "__dataset", None)
