"""A Trainer whose data sets are Pipelines."""

from __future__ import annotations

import inspect
import json
import math
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_utils import get_last_checkpoint

from feedline._huggingface.loader import DataLoader
from feedline._huggingface.model_inputs import (
    ModelInputs,
    Stacked,
    check_keeps_documents_apart,
    packed_for,
)
from feedline.errors import StateError
from feedline.pipeline import Pipeline
from feedline.sources import Source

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
        training = given.pop("train_dataset") if _is_ours(given.get("train_dataset")) else None
        self._loader_options = dict(loader_options or {})
        self._training_loader: DataLoader | None = None
        self._resumed_from: Path | None = None
        # The epoch in which training goes on, and how many of its batches count as done.
        self._resumed_at: tuple[int, int] | None = None
        self._latest_inputs: dict[bool, ModelInputs] = {}
        self._has_tried_packing = False
        super().__init__(**given)
        if training is not None:
            self.train_dataset = training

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
        if not (isinstance(dataloader, DataLoader) and _is_ours(self.train_dataset)):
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
        cursor = dataloader._progress.cursor
        # Under sequence parallelism, DeepSpeed makes several steps of each batch.
        left = cursor.remaining * batches // len(dataloader)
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
        kept = {k: v for k, v in self._loader_options.items() if k not in _OF_TRAINING}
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
        if not options.keys() & {"global_batch_size", "batch_budget"}:
            options["batch_size"] = batch_size
        loader = DataLoader(data, collate_fn=partial(inputs.collated, collator), **options)
        if is_default:
            loader._form = Stacked(**vars(loader._form), inputs=inputs)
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


def _load_state(loader: DataLoader, folder: Path) -> None:
    try:
        loader.load_state_dict(json.loads((folder / _STATE_FILE).read_text()))
    except StateError as error:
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


def _is_ours(data: Any) -> bool:
    return isinstance(data, Pipeline | Source)
