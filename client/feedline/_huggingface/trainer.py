"""A Trainer whose data sets are Pipelines."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply

from feedline._frameworks.torch_form import Form
from feedline._huggingface.loader import DataLoader
from feedline.batch import Batch
from feedline.errors import DataError, SpecError
from feedline.fields import Csr, Ragged
from feedline.pipeline import Pipeline
from feedline.sources import Source

# What transformers' models call Feedline's fields.
_INPUTS = {"image": "pixel_values", "tokens": "input_ids"}


class Trainer(transformers.Trainer):
    """`loader_options` go to each loader. Those that shape an epoch are for training only."""

    def __init__(
        self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        # The base class would ask it for its length.
        training = given.pop("train_dataset") if _is_ours(given.get("train_dataset")) else None
        self._loader_options = dict(loader_options or {})
        super().__init__(**given)
        if training is not None:
            self.train_dataset = training

    def get_train_dataloader(self) -> Any:
        if not _is_ours(self.train_dataset):
            return super().get_train_dataloader()
        strategy = getattr(self.args, "train_sampling_strategy", "random")
        if strategy not in ("random", "sequential") or getattr(self.args, "group_by_length", False):
            warnings.warn(
                "a Pipeline is shuffled, whatever sampling the arguments ask for. For batches of "
                'like lengths, pass loader_options={"bucket_by": field}',
                stacklevel=2,
            )
        options = {
            "seed": self.args.seed if self.args.data_seed is None else self.args.data_seed,
            "shuffle": strategy != "sequential",
            "last_batch": "drop" if self.args.dataloader_drop_last else "partial",
        }
        loader = self._loader(
            self.train_dataset, self._train_batch_size, options | self._loader_options
        )
        # A model cannot take the empty batch that some ranks would then get at an epoch's end.
        if loader.batch_size == 1 and options["last_batch"] == "partial":
            loader._pads_if_distributed = "last_batch" not in self._loader_options
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        datasets: Any = self.eval_dataset
        data = datasets if eval_dataset is None else eval_dataset
        data = datasets[data] if isinstance(data, str) else data
        return self._in_order(data) if _is_ours(data) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_ours = _is_ours(test_dataset)
        return (
            self._in_order(test_dataset) if is_ours else super().get_test_dataloader(test_dataset)
        )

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
        try:
            loss, *rest = step(model, inputs, *arguments, **options)
            if loss is not None and not valid.all():
                loss, *_ = step(model, loader._without_padding(), True)
        finally:
            self.args.average_tokens_across_devices = averages
        return loss, *rest

    def _in_order(self, data: Pipeline | Source) -> DataLoader:
        kept = {k: v for k, v in self._loader_options.items() if k not in _OF_TRAINING}
        kept |= {"shuffle": False, "last_batch": "pad"}
        loader = self._loader(data, self.args.eval_batch_size, kept)
        loader._is_masked = True
        return loader

    def _loader(self, data: Any, batch_size: int, options: dict[str, Any]) -> DataLoader:
        self._set_signature_columns_if_needed()
        collator: Any = self.data_collator
        is_default = collator is transformers.default_data_collator or (
            type(collator) is transformers.DefaultDataCollator
        )
        inputs = _Inputs(self._signature_columns or (), self.args.remove_unused_columns, is_default)
        if not options.keys() & {"global_batch_size", "batch_budget"}:
            options["batch_size"] = batch_size
        loader = DataLoader(data, collate_fn=partial(_collate, inputs, collator), **options)
        if is_default:
            loader._form = _Stacked(**vars(loader._form), inputs=inputs)
        loader._prepare_for(self.accelerator)  # `prepare` would keep each loader open for good.
        return loader


_OF_TRAINING = (
    *("job", "shuffle", "shuffle_block", "last_batch", "bucket_by", "global_batch_size"),
    *("sharding", "num_shards", "max_batch_size", "batch_budget"),
)


def _gather_rows(accelerator: Any, valid: torch.Tensor, values: Any) -> Any:
    def kept(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[valid.to(tensor.device)] if tensor.shape[:1] == valid.shape else tensor

    return recursively_apply(kept, accelerator.gather(values))


def _check_has_samples(count: int) -> None:
    if not count:
        raise DataError(
            "this rank's batch is empty, and a model cannot take that: all its samples were "
            "skipped, or there are too few. Repair the data, or raise the batch size"
        )


def _is_ours(data: Any) -> bool:
    return isinstance(data, Pipeline | Source)


class _Inputs:
    """Gives fields the names that the model takes, and leaves out the rest if that is asked for."""

    def __init__(self, taken: Any, removes: bool, is_default: bool) -> None:
        self._taken, self._removes = set(taken), removes
        # A user's collator that is to get all the fields gets them under their own names.
        may_rename = removes or is_default
        self._names = {
            old: new
            for old, new in _INPUTS.items()
            if may_rename and new in taken and old not in taken
        }

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        named = {
            k if self._names.get(k) in values else self._names.get(k, k): v
            for k, v in values.items()
        }
        return {k: v for k, v in named.items() if k in self._taken or not self._removes}


def _collate(inputs: _Inputs, collator: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    _check_has_samples(len(samples))
    return collator([*map(inputs, samples)])


@dataclass(frozen=True)
class _Stacked(Form):
    """What the default collator would make, without taking the batch apart first."""

    inputs: _Inputs

    @property
    def collates(self) -> bool:
        return False

    def selected(self, batch: Batch) -> dict[str, Any]:
        _check_has_samples(len(batch.ids))
        values = self.inputs(super().selected(batch))
        if ragged := [name for name, each in values.items() if isinstance(each, Ragged | Csr)]:
            raise SpecError(
                f"{ragged[0]} differs in size from sample to sample; resize it with an op, or "
                "give the Trainer a data_collator that pads"
            )
        if (label := values.pop("label", None)) is not None:
            is_whole = label.dtype.kind != "f"
            values["labels"] = label.astype("int64") if is_whole else label
        return values
