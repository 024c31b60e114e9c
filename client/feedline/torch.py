"""Feedline for PyTorch, and for Lightning and Keras above it."""

from __future__ import annotations

from feedline._frameworks import require

require("torch", "1.13", "torch")

import copyreg
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from feedline._frameworks import torch_arguments
from feedline._frameworks.samples import ABSENT, pipeline_of, seeded
from feedline._frameworks.tensors import Collated, TorchUploader
from feedline._frameworks.torch_epochs import Epochs
from feedline._frameworks.torch_form import Collate, Form, own_randomness
from feedline._frameworks.torch_members import BatchSampler, Sampler, Samples, member
from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.loader.loader import BaseLoader
from feedline.loader.options import Options, whole_number
from feedline.loader.outputs import Fields
from feedline.loader.session import Session
from feedline.loader.stats import Stats
from feedline.wire import limits

__all__ = ["DataLoader"]


class DataLoader(BaseLoader[Any], torch.utils.data.DataLoader[Any]):
    """A Loader that gives dicts of tensors, with no copy, and stands in for torch's DataLoader.

    A ragged field is a list of tensors, and a sparse one a sparse CSR tensor.
    `fields` chooses and orders the outputs, `ids`, `valid` and `weight` among them. As a dict from
    output name to field, it also renames them. `collate_fn` gets a list of samples in that form.

    It also takes a torch data set, and torch's other arguments: see docs/from-torch.md.
    """

    dataset: Samples
    # Lightning warns of a loader with fewer than two.
    num_workers = 2
    timeout, pin_memory_device, persistent_workers = 0, "", True
    worker_init_fn = generator = prefetch_factor = multiprocessing_context = None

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
        self._epochs, self._asked = Epochs(), torch_arguments.Asked()
        if again := torch_arguments.made_again(batches := options.get("batch_sampler")):
            super().__init__(again.options.pipeline, 1)
            self._options, self._form, self.batch_sampler = again.options, again.form, batches
        else:
            data = dataset if pipeline is None else pipeline
            if isinstance(data, Samples):  # Another loader's.
                pipeline, is_pickled = data.options.pipeline, data.form.is_pickled
            else:
                pipeline, is_pickled = pipeline_of(data)
            if is_pickled and (fields is not None or as_tuple):
                raise SpecError("a torch data set has no fields; wrap it in sources.Dataset")
            options |= torch_arguments.merged(by_place, batch_size=batch_size, shuffle=shuffle)
            size = len(data) if is_pickled else None
            pipeline, options, self._asked = torch_arguments.translated(pipeline, size, options)
            super().__init__(pipeline, **options)
            pins = pin_memory and torch.cuda.is_available()
            self._form = Form(fields, as_tuple, collate_fn, is_pickled, pins)
        self._samples = Samples(self._options, self._form)
        # Lightning looks for it there, and a subclass may have one of its own.
        vars(self).setdefault("dataset", self._samples)

    @member
    def sampler(self) -> Sampler:
        return Sampler(self._samples, self._options, self._announce)

    @member
    def batch_sampler(self) -> BatchSampler:
        sampler = Sampler(self._samples, self._options, self._announce)
        return BatchSampler(sampler, self.batch_size, self.drop_last)

    @member
    def batch_size(self) -> int | None:
        """Of each rank. As with a batch sampler in torch, it is None under a budget."""
        options = self._options
        if options.global_batch_size is None:
            return options.batch_size
        groups = options.resolved_rank().world_size // options.replicas
        return -(-options.global_batch_size // groups)

    @member
    def drop_last(self) -> bool:
        return self._options.last_batch == "drop" and not self._options.batch_budget

    @member
    def pin_memory(self) -> bool:
        return self._form.pins

    @property
    def collate_fn(self) -> Collate:
        return self._form.collate or torch.utils.data.default_collate

    @collate_fn.setter
    def collate_fn(self, collate: Collate) -> None:
        if hasattr(self, "_form"):  # A subclass may set it before it calls `__init__`.
            self._form = self._samples.form = replace(self._form, collate=collate)

    @member
    def _is_accelerate_prepared(self) -> bool:
        """Or Accelerate would take it apart, to shard it again."""
        if self._options.resolved_rank().world_size > 1:
            warnings.warn(
                "Accelerate's schedulers and gather_for_metrics miscount with this loader; use "
                "feedline.huggingface.DataLoader",
                stacklevel=2,
            )
        return True

    @property
    def classes(self) -> list[str]:
        """The name of each label, where the source has names. This needs no rank."""
        return self._samples.classes

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if (epoch := self._asked.new_epoch()) is not None:
            self._announce(epoch)
        if self._indices() is not None:
            self.batch_sampler.seen_batch_indices = []
        return super().__iter__()

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        super().set_epoch(epoch, step)
        self._epochs.load({})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._epochs.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._epochs.load(state)

    def __reduce__(self) -> Any:
        """Until its first use, it can be sent to ranks that are spawned."""
        if self._session is not None:
            return super().__reduce__()
        return copyreg.__newobj__, (type(self),), vars(self) | {"_stats": Stats()}  # type: ignore[attr-defined]

    def _announce(self, epoch: int) -> None:
        """The sampler's `set_epoch`."""
        epoch = whole_number("epoch", epoch, 0, limits.EPOCHS)
        self._epochs.announce(self._progress, epoch, self._options.shuffle)

    def _indices(self) -> list[list[int]] | None:
        """Where Lightning's prediction writers look for each batch's ids."""
        batches = vars(self).get("batch_sampler")
        return (
            vars(batches).setdefault("seen_batch_indices", [])
            if hasattr(batches, "_batch_sampler")
            else None
        )

    def _settled(self, options: Options) -> Options:
        return seeded(options, self._asked.seed)

    def _connected(self) -> Session:
        is_first, session = self._session is None, super()._connected()
        if is_first:
            self._samples.description = session.description
        return session

    @property
    def _collates(self) -> bool:
        return self._form.collates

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

    def _advance(self, *cursors: Any) -> None:
        super()._advance(*cursors)
        self._epochs.advance()


# Lightning reads this of a loader that was made in one of its hooks.
setattr(DataLoader, "__dataset", None)
