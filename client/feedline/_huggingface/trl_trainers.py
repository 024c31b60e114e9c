"""TRL's trainers, whose data sets may also be Pipelines."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import datasets
import torch
import trl

from feedline._huggingface.inputs import inputs_of
from feedline._huggingface.loader import DataLoader
from feedline._huggingface.trainer import OF_TRAINING, Trainer, is_ours
from feedline.errors import SpecError
from feedline.fields import NO_LOSS
from feedline.pipeline import Pipeline
from feedline.spec.parts import chats_in, sources_in
from feedline.v1 import pipeline_pb2 as pb

_ASKED, _SAID = ({"role": role, "content": "Hello"} for role in ("user", "assistant"))


class _OfTrl(Trainer):
    """TRL looks at a first sample as it starts, so it is shown one that is made up."""

    _SAMPLE: ClassVar[dict[str, Any]]

    def _start(self, given: dict[str, Any], training: Any) -> None:
        self._stand_in = datasets.Dataset.from_list([self._SAMPLE])
        if training is not None:
            given["train_dataset"] = self._stand_in
            self._check(given.get("args"), _message_of(training))
        super()._start(given, training)

    def _check(self, arguments: Any, pipeline: pb.Pipeline) -> None:
        """Raises if the arguments ask for what only TRL's own preparation would do."""

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if dataset is self._stand_in or is_ours(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)  # type: ignore[misc]

    def _pads_by_itself(self, data: Pipeline) -> bool:
        return True

    def _checked(self, inputs: dict[str, Any]) -> dict[str, Any]:
        most = getattr(self.args, "max_length", None)
        if most in (None, getattr(type(self.args), "max_length", None)):
            return inputs
        is_flat = "cu_seq_lens_q" in inputs
        if (length := inputs["max_length_q"] if is_flat else inputs["input_ids"].shape[1]) > most:
            raise SpecError(
                f"a row has {length} tokens, and the arguments have max_length={most}, which cuts "
                "nothing in a Pipeline; give that length to Chat, or to Packed"
            )
        return inputs

    def _in_order(self, data: Any) -> DataLoader:
        """TRL's metrics take every row of a batch, so it is padded only where TRL's own is."""
        kept = {k: v for k, v in self._loader_options.items() if k not in OF_TRAINING}
        return self._loader(data, self.args.eval_batch_size, kept | {"shuffle": False}, False)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        inputs = self._with_packing(model, inputs, is_training=False)
        return super().prediction_step(model, inputs, *arguments, **options)


class SFTTrainer(_OfTrl, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, whose data sets may also be Pipelines or sources.

    The pipeline decides the tokens, what is learnt, and any packing. The rest is as for
    `feedline.huggingface.Trainer`.

    Examples:
        >>> import transformers, trl
        >>> from feedline.huggingface import SFTTrainer
        >>> chats = fl.sources.Table("data/chats/train.jsonl")
        >>> rows = fl.sources.Packed(chats.prepare([fl.ops.Chat("data/chats/model")]), 256)
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
        >>> tokenizer = transformers.AutoTokenizer.from_pretrained("data/chats/model")
        >>> arguments = trl.SFTConfig("out", use_cpu=True)
        >>> trainer = SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        >>> sorted(next(iter(trainer.get_train_dataloader())))
        ['input_ids', 'labels', 'position_ids']

    Args:
        *arguments: As for `trl.SFTTrainer`.
        loader_options: As for `feedline.huggingface.Trainer`.
        **options: As for `trl.SFTTrainer`.
    """

    _SAMPLE: ClassVar[dict[str, Any]] = {"messages": [_ASKED, _SAID]}

    def _start(self, given: dict[str, Any], training: Any) -> None:
        if training is not None and given.get("formatting_func"):
            raise SpecError("a formatting_func does nothing to a Pipeline; put it in a Map")
        super()._start(given, training)
        if getattr(self, "padding_free", False):
            self._loader_options.setdefault("padding_free", True)

    def _check(self, arguments: Any, pipeline: pb.Pipeline) -> None:
        chats = chats_in(pipeline.source, pipeline.ops)
        is_packed = any(each.HasField("packed") for each in sources_in(pipeline.source))
        if getattr(arguments, "packing", False) and not is_packed:
            raise SpecError(
                "packing=True packs nothing in a Pipeline; give the trainer "
                "feedline.sources.Packed(source.prepare([chat]), length)"
            )
        is_masked = any(
            getattr(arguments, f"{n}_only_loss", False) for n in ("assistant", "completion")
        )
        if is_masked and any(each.train_on == "all" for each in chats):
            raise SpecError(
                'the arguments ask for a loss on answers only, and Chat has train_on="all"'
            )
        has_template = all(each.template or each.template_file for each in chats)
        if getattr(arguments, "chat_template_path", None) and not has_template:
            raise SpecError(
                "chat_template_path does not reach a Pipeline; give it to Chat as template= too"
            )

    def _inputs_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._checked(super()._inputs_of(values))


class DPOTrainer(_OfTrl, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, whose data sets may also be Pipelines or sources of `Chat`'s pairs.

    The rest is as for `feedline.huggingface.Trainer`.

    Examples:
        >>> import copy, transformers, trl
        >>> from feedline.huggingface import DPOTrainer
        >>> pairs = fl.sources.Table("data/chats/pairs.jsonl")
        >>> pipeline = fl.Pipeline(pairs, [fl.ops.Chat("data/chats/model")])
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
        >>> trainer = DPOTrainer(
        ...     model,
        ...     copy.deepcopy(model),
        ...     trl.DPOConfig("out", use_cpu=True),
        ...     train_dataset=pipeline,
        ...     processing_class=transformers.AutoTokenizer.from_pretrained("data/chats/model"),
        ... )
        >>> sorted(next(iter(trainer.get_train_dataloader())))
        ['attention_mask', 'completion_mask', 'input_ids']

    Args:
        *arguments: As for `trl.DPOTrainer`.
        loader_options: As for `feedline.huggingface.Trainer`.
        **options: As for `trl.DPOTrainer`.
    """

    _SAMPLE: ClassVar[dict[str, Any]] = {"prompt": [_ASKED], "chosen": [_SAID], "rejected": [_SAID]}

    def _check(self, arguments: Any, pipeline: pb.Pipeline) -> None:
        if getattr(arguments, "precompute_ref_log_probs", False):
            raise SpecError("precompute_ref_log_probs=True cannot add to a Pipeline; leave it out")

    def _inputs_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if "chosen_labels" not in values:
            raise SpecError(
                "DPOTrainer needs pairs: give the pipeline feedline.ops.Chat, and its source the "
                "columns chosen and rejected"
            )
        inputs = self._checked(inputs_of(values, self.model.config))  # type: ignore[union-attr]
        inputs["completion_mask"] = (inputs.pop("labels") != NO_LOSS).long()
        return inputs

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        """TRL gathers a number for each pair, and the ranks may have different counts of pairs."""

        def gather(values: Any) -> Any:
            if not (isinstance(values, torch.Tensor) and values.ndim == 1):
                return plain(values)
            marks = (values, torch.ones_like(values))
            values, is_real = plain(accelerator.pad_across_processes(marks))
            return values[is_real > 0]

        accelerator = self.accelerator
        plain, accelerator.gather = accelerator.gather, gather
        try:
            return super().compute_loss(*arguments, **options)
        finally:
            del accelerator.gather


def _message_of(data: Any) -> pb.Pipeline:
    return (data if isinstance(data, Pipeline) else Pipeline(data)).to_proto()
