"""A Trainer whose data sets are Pipelines, and whose model gets the inputs that it expects."""

from __future__ import annotations

import inspect
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import get_last_checkpoint

from feedline import ops
from feedline._frameworks.torch_loader import Form
from feedline._huggingface.inputs import (
    UNPACK,
    check_keeps_documents_apart,
    inputs_of,
    is_used,
    packed_for,
)
from feedline._huggingface.loader import DataLoader
from feedline.batch import Batch
from feedline.errors import DataError, SpecError, StateError
from feedline.fields import NO_LOSS, Csr, Ragged
from feedline.loader.device import on_host
from feedline.pipeline import Pipeline
from feedline.sources import Source
from feedline.spec.parts import chats_in
from feedline.v1 import worker_pb2 as pb

# What Transformers' models call Feedline's fields.
_NAMES = {"image": "pixel_values", "tokens": "input_ids"}
_ADDED_LENGTHS = "{}_unpadded_length"


class ModelInputs:
    """Renames fields, adds the masks of padding and packing, and leaves out what is not wanted."""

    def __init__(
        self, taken: Iterable[str], removes: bool, is_default: bool, is_causal: bool
    ) -> None:
        self._taken, self._removes, self._is_causal = set(taken), removes, is_causal
        # A user's collator that is to get all the fields gets them under their own names.
        self._names = {
            old: new
            for old, new in _NAMES.items()
            if (removes or is_default) and new in self._taken and old not in self._taken
        }
        # For each field that an op has padded, the field with its lengths before that.
        self._lengths: dict[str, str] = {}
        self.is_packed = False

    def wants(self, name: str) -> bool:
        return name in self._taken or not self._removes

    def takes(self, field: str) -> bool:
        """Whether that field, under any name, can reach the collator or the model."""
        return is_used(field) or self.wants(field) or self.wants(self._names.get(field, field))

    def lengths_in(self, batch: Batch) -> dict[str, Any]:
        """Of the fields that an op has padded, under the names that `padded=` gives those."""
        return {f"{field}_lengths": batch[name] for field, name in self._lengths.items()}

    def with_lengths(self, pipeline: Pipeline) -> Pipeline:
        """Has each `PadTo` state the lengths, as a text may hold the token that it pads with."""
        steps = list(pipeline.ops)
        for place, op in enumerate(steps):
            if not isinstance(op, ops.PadTo):
                continue
            field, lengths = op._message.pad_to.field, op._message.pad_to.lengths
            if (
                self._names.get(field, field) in ("input_ids", "labels")
                and field not in self._lengths
            ):
                self._lengths[field] = lengths or _ADDED_LENGTHS.format(field)
                arguments: dict[str, Any] = op._arguments | {"lengths": self._lengths[field]}
                steps[place] = ops.PadTo(**arguments)
        return Pipeline(pipeline.source, steps, pipeline.exif, pipeline.geometry)

    def before_collating(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Of a batch's arrays, or of one sample's tensors."""
        named, own_names = {}, {}
        for field, value in values.items():
            name = field if self._names.get(field) in values else self._names.get(field, field)
            named[name], own_names[name] = value, field
        for name in {"input_ids", "labels"} & named.keys():
            field = own_names[name]
            lengths = values.get(self._lengths.get(field, ""), values.get(f"{field}_lengths"))
            named.pop(_ADDED_LENGTHS.format(field), None)
            if lengths is None or isinstance(named[name], Ragged):
                continue
            is_real = _below(lengths, named[name])
            if name == "labels":
                named[name] = _ignoring(named[name], ~is_real)
            elif "attention_mask" in self._taken:
                named.setdefault("attention_mask", is_real * 1)
        # A model that takes the segments keeps the documents apart by itself.
        if {"input_ids", "segments", "positions"} <= named.keys() and "segments" not in self._taken:
            if "position_ids" not in self._taken:
                raise SpecError(
                    "this model takes no position_ids, so it cannot tell a packed row's documents "
                    f"apart. {UNPACK}"
                )
            del named["segments"]
            named["position_ids"], self.is_packed = _as_int64(named.pop("positions")), True
        return {k: v for k, v in named.items() if self.wants(k)}

    def after_collating(self, batch: Any) -> Any:
        if self.is_packed and "position_ids" in batch:
            # A model looks for documents in `position_ids` only if it has no mask of padding.
            if getattr(batch.get("attention_mask"), "ndim", 0) == 2:
                del batch["attention_mask"]
            # Nothing predicts a document's first token. Padding has position 0 too.
            labels = batch.get("labels", batch["input_ids"])
            if self._is_causal and labels.shape == batch["input_ids"].shape:
                batch["labels"] = _ignoring(labels, batch["position_ids"] == 0)
        return batch

    def cannot_stack(self, name: str) -> SpecError:
        remedy = "resize it with an op, or give the Trainer a data_collator that pads"
        if name not in self._taken:
            remedy = (
                "the model does not take it, so pass remove_unused_columns=True, or write a "
                "data_collator that makes the model's inputs from the pipeline's fields"
            )
        elif name in ("input_ids", "labels"):
            remedy = (
                'pad it with the PadTo op or with loader_options={"padded": True}, or give the '
                "Trainer a data_collator that pads"
            )
        return SpecError(f"{name} differs in size from sample to sample; {remedy}")

    def collated(self, collator: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
        _check_has_samples(len(samples))
        return self.after_collating(collator([*map(self.before_collating, samples)]))


@dataclass(frozen=True)
class Stacked(Form):
    """What the default collator would make, without taking the batch apart first."""

    inputs: ModelInputs

    @property
    def collates(self) -> bool:
        return False

    def selected(self, batch: Batch) -> dict[str, Any]:
        _check_has_samples(len(batch.ids))
        values = self.inputs.before_collating(super().selected(batch))
        if ragged := [name for name, each in values.items() if isinstance(each, Ragged | Csr)]:
            raise self.inputs.cannot_stack(ragged[0])
        if (label := values.pop("label", None)) is not None and "labels" not in values:
            values["labels"] = label.astype("int64") if label.dtype.kind != "f" else label
        stacked: dict[str, Any] = self.inputs.after_collating(values)
        return stacked


@dataclass(frozen=True)
class Conversations(Form):
    """`make` gives the model's inputs for the tokens, labels and images."""

    inputs: ModelInputs
    make: Callable[[Mapping[str, Any]], dict[str, Any]]

    @property
    def collates(self) -> bool:
        return False

    def selected(self, batch: Batch) -> dict[str, Any]:
        _check_has_samples(len(batch.ids))
        values = {n: each for n, each in batch.items() if is_used(n) or self.inputs.wants(n)}
        return values | self.inputs.lengths_in(batch)

    def of_columns(self, values: dict[str, Any]) -> Any:
        tensors = super().of_columns(values)
        made = self.make(tensors)
        self.inputs.is_packed = "position_ids" in made
        added = _ADDED_LENGTHS.format("")
        others = {n: each for n, each in tensors.items() if not (is_used(n) or n.endswith(added))}
        if ragged := [name for name, each in others.items() if isinstance(each, list)]:
            raise self.inputs.cannot_stack(ragged[0])
        return others | made

    def collated(self, batch: Batch, fields: Sequence[pb.Field], chosen: Sequence[int] = ()) -> Any:
        """The other rows stay, with nothing to learn."""
        made = self.of_columns({name: on_host(each) for name, each in self.selected(batch).items()})
        made["labels"][np.setdiff1d(np.arange(len(batch.ids)), chosen)] = NO_LOSS
        return made


def _below(lengths: Any, rows: Any) -> Any:
    """True for the items of each row that come before its length."""
    mask = np.arange(rows.shape[-1]) < np.asarray(lengths)[..., None]
    return torch.from_numpy(mask) if isinstance(rows, torch.Tensor) else mask


def _as_int64(values: Any) -> Any:
    return values.long() if isinstance(values, torch.Tensor) else values.astype(np.int64)


def _ignoring(labels: Any, mask: Any) -> Any:
    if isinstance(labels, torch.Tensor):
        return labels.long().masked_fill(mask, NO_LOSS)
    return np.where(mask, NO_LOSS, labels.astype(np.int64))


def _check_has_samples(count: int) -> None:
    if not count:
        raise DataError(
            "this rank's batch is empty, and a model cannot take that: all its samples were "
            "skipped, or there are too few. Repair the data, or raise the batch size"
        )


# In each checkpoint's folder: the training loader's `state_dict()`.
_STATE_FILE = "feedline_state.json"


class Trainer(transformers.Trainer):
    """Transformers' Trainer, whose data sets may also be Pipelines or sources.

    The batch sizes, the seed and `dataloader_drop_last` come from the training arguments. The
    model gets what Transformers' own preprocessing would give it, with masks for padding and
    packing. A checkpoint resumes at the next sample, at any batch size or number of ranks.

    Examples:
        >>> import transformers
        >>> from feedline.huggingface import Trainer
        >>> documents = fl.sources.Table("data/corpus/*.jsonl")
        >>> rows = fl.sources.Packed(documents, 64, tokenizer="data/corpus/tokenizer.json", eos=0)
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
        >>> arguments = transformers.TrainingArguments("out", use_cpu=True)
        >>> loader = Trainer(model, arguments, train_dataset=rows).get_train_dataloader()
        >>> sorted(next(iter(loader)))
        ['input_ids', 'labels', 'position_ids']

    Args:
        *arguments: As for `transformers.Trainer`.
        loader_options: Arguments of `feedline.torch.DataLoader`, such as `address`. Those that
            shape an epoch, such as `bucket_by`, are for training only.
        **options: As for `transformers.Trainer`.
    """

    def __init__(
        self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        # The base class would ask it for its length.
        training = given.pop("train_dataset") if is_ours(given.get("train_dataset")) else None
        self._loader_options = dict(loader_options or {})
        self._training_loader: DataLoader | None = None
        self._resumed_from: Path | None = None
        # The epoch in which training goes on, and how many of its batches count as done.
        self._resumed_at: tuple[int, int] | None = None
        self._latest_inputs: dict[bool, ModelInputs] = {}
        self._has_tried_packing = False
        self._has_own_collator = given.get("data_collator") is not None
        self._start(given, training)
        if training is not None:
            self.train_dataset = training

    def _start(self, given: dict[str, Any], training: Any) -> None:
        super().__init__(**given)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self._resumed_from = Path(folder) if folder and not self.args.ignore_data_skip else None
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            self._training_loader = self._resumed_at = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Each checkpoint begins with this, so a whole one has the loader's state."""
        super().save_model(output_dir, _internal_call)
        loader = self._training_loader
        if _internal_call and output_dir and loader is not None and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(loader.state_dict()))

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        """Transformers finds its place from its count of steps, whose size may have changed."""
        values: Any = super().set_initial_training_values(args, dataloader, *rest)
        if not (isinstance(dataloader, DataLoader) and is_ours(self.train_dataset)):
            return values
        self._training_loader, folder = dataloader, self._resumed_from
        if folder is None or not (folder / "trainer_state.json").is_file():
            return values
        epochs, updates, *between, batches, max_steps = values
        saved = json.loads((folder / "trainer_state.json").read_text())
        step, each = saved["global_step"], args.gradient_accumulation_steps
        counted = step // updates, step % updates * each
        if not (folder / _STATE_FILE).is_file():
            if abs(counted[0] + counted[1] / batches - (saved["epoch"] or 0)) > 1e-6:
                raise _cannot_resume(folder, f"it has no {_STATE_FILE}")
            return values
        _load_state(dataloader, folder)
        if dataloader._given.is_stream:
            if not hasattr(super(), "_init_training_state"):
                raise _cannot_resume(folder, "this version of Transformers is too old for that")
            self._resumed_at = 0, 0
            return values
        cursor = dataloader._progress.cursor
        # Under sequence parallelism, DeepSpeed makes several steps of each batch.
        steps = len(dataloader) - cursor.step if dataloader._listing else cursor.remaining
        left = steps * batches // len(dataloader)
        self._resumed_at = cursor.epoch, max(0, batches - left) // each * each
        if self._resumed_at != counted and not hasattr(super(), "_init_training_state"):
            raise _cannot_resume(folder, "this version of Transformers is too old for that")
        end_of_epoch = step + math.ceil(left / each)
        if args.max_steps > 0:
            epochs = cursor.epoch + 1 + math.ceil(max(0, max_steps - end_of_epoch) / updates)
        else:
            max_steps += end_of_epoch - (cursor.epoch + 1) * updates
        return epochs, updates, *between, batches, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        counted = super()._init_training_state(*arguments, **options)
        return self._resumed_at or counted

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._resumed_at:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        inputs = self._with_packing(model, inputs, is_training=True)
        return super().training_step(model, inputs, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if not is_ours(self.train_dataset):
            return super().get_train_dataloader()
        strategy = getattr(self.args, "train_sampling_strategy", "random")
        if strategy not in ("random", "sequential") or getattr(self.args, "group_by_length", False):
            warnings.warn(
                "a Pipeline is shuffled, whatever sampling the arguments ask for. For batches of "
                'like lengths, pass loader_options={"bucket_by": field}',
                stacklevel=2,
            )
        is_sampled = self._loader_options.keys() & {"sampler", "batch_sampler"}
        options = {
            "seed": self.args.seed if self.args.data_seed is None else self.args.data_seed,
            "shuffle": strategy != "sequential" and not is_sampled,
            "last_batch": "drop" if self.args.dataloader_drop_last else "partial",
        }
        options |= self._loader_options
        loader = self._loader(self.train_dataset, self._train_batch_size, options, is_training=True)
        # A model cannot take the empty batch that some ranks would then get at an epoch's end.
        if loader.batch_size == 1 and not self.args.dataloader_drop_last:
            loader._pads_if_distributed = "last_batch" not in self._loader_options
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        datasets: Any = self.eval_dataset
        data = datasets if eval_dataset is None else eval_dataset
        data = datasets[data] if isinstance(data, str) else data
        return self._in_order(data) if is_ours(data) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if is_ours(test_dataset):
            return self._in_order(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """Rows that are not valid are left out of the loss, the predictions and the labels."""
        loader, step = self.accelerator.gradient_state.active_dataloader, super().prediction_step
        if not (isinstance(loader, DataLoader) and loader._is_masked):
            return step(model, inputs, *arguments, **options)
        valid = self.accelerator.gather(
            torch.as_tensor(loader._last[0].valid, device=self.args.device).byte()
        ).bool()
        if not self.args.eval_use_gather_object:
            self.gather_function = partial(_gather_rows, self.accelerator, valid)
        # Each rank's loss is then the mean of its own rows, which is what the loop takes it for.
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        packed = partial(self._with_packing, model, is_training=False)
        try:
            loss, *rest = step(model, packed(inputs), *arguments, **options)
            if loss is not None and not valid.all():
                loss, *_ = step(model, packed(loader._without_padding()), True)
        finally:
            self.args.average_tokens_across_devices = averages
        return loss, *rest

    def _with_packing(self, model: Any, inputs: Any, is_training: bool) -> Any:
        made_by = self._latest_inputs.get(is_training)
        if not (made_by and made_by.is_packed and "position_ids" in inputs):
            return inputs
        parallelism = self.accelerator.parallelism_config
        # A model whose rows are spread over several ranks cannot be called by itself.
        is_whole = parallelism is None or parallelism.cp_size * parallelism.sp_size == 1
        if is_whole and not self._has_tried_packing:
            check_keeps_documents_apart(model, self.model, self.args.device)
            self._has_tried_packing = True
        return packed_for(self.model, inputs)

    def _in_order(self, data: Pipeline | Source) -> DataLoader:
        kept = {k: v for k, v in self._loader_options.items() if k not in OF_TRAINING}
        kept |= {"shuffle": False, "last_batch": "pad"}
        loader = self._loader(data, self.args.eval_batch_size, kept, is_training=False)
        loader._is_masked = True
        return loader

    def _loader(
        self, data: Any, batch_size: int, options: dict[str, Any], is_training: bool
    ) -> DataLoader:
        self._set_signature_columns_if_needed()
        collator: Any = self.data_collator
        is_default = collator is transformers.default_data_collator or (
            type(collator) is transformers.DefaultDataCollator
        )
        taken, removes = self._signature_columns or (), self.args.remove_unused_columns
        is_causal = getattr(self.model, "can_generate", lambda: True)()
        inputs = ModelInputs(taken, removes, is_default, is_causal)
        self._latest_inputs[is_training] = inputs
        data = inputs.with_lengths(data if isinstance(data, Pipeline) else Pipeline(data))
        if not options.keys() & {"global_batch_size", "batch_budget", "batch_sampler"}:
            options["batch_size"] = batch_size
        loader = DataLoader(data, collate_fn=partial(inputs.collated, collator), **options)
        if "fields" not in options and not self._has_own_collator and self._pads_by_itself(data):
            loader._form = Conversations(**vars(loader._form), inputs=inputs, make=self._inputs_of)
        elif is_default:
            loader._form = Stacked(**vars(loader._form), inputs=inputs)
        loader._takes = inputs.takes
        loader._prepare_for(self.accelerator)  # `prepare` would keep each loader open for good.
        return loader

    def _pads_by_itself(self, data: Pipeline) -> bool:
        message = data.to_proto()
        return bool(
            self._loader_options.get("padding_free") or chats_in(message.source, message.ops)
        )

    def _inputs_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if "chosen_tokens" in values:
            raise SpecError("these are pairs of answers; train on them with DPOTrainer")
        return inputs_of(values, self.model.config)  # type: ignore[union-attr]


OF_TRAINING = (
    *("job", "shuffle", "shuffle_block", "last_batch", "bucket_by", "global_batch_size"),
    *("sharding", "num_shards", "max_batch_size", "batch_budget", "padding_free"),
    *("sampler", "batch_sampler"),
)


def _gather_rows(accelerator: Any, valid: torch.Tensor, values: Any) -> Any:
    def kept(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[valid.to(tensor.device)] if tensor.shape[:1] == valid.shape else tensor

    return recursively_apply(kept, accelerator.gather(values))


def _load_state(loader: DataLoader, folder: Path) -> None:
    try:
        loader.load_state_dict(json.loads((folder / _STATE_FILE).read_text()))
    except StateError as error:
        if loader._given.is_stream:
            own = 'loader_options={"allow_changes": True}'
            cause = str(error).replace("allow_changes=True", own)
            raise StateError(f"{folder} cannot be resumed: {cause}") from None
        # A Trainer's user has no loader to call `set_epoch` on.
        cause = ". ".join(each for each in str(error).split(". ") if "set_epoch()" not in each)
        raise StateError(
            f"{folder} cannot be resumed: {cause}. Resume as it was saved, or pass "
            "ignore_data_skip=True to begin an epoch"
        ) from None


def _cannot_resume(folder: Path, cause: str) -> StateError:
    return StateError(
        f"{folder} was saved with other data, another batch size or another number of ranks, and "
        f"its place cannot be found, as {cause}. Resume as it was saved, or pass "
        "ignore_data_skip=True to begin an epoch"
    )


def is_ours(data: Any) -> bool:
    return isinstance(data, Pipeline | Source)
