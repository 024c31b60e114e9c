"""Turns a batch's fields into the inputs that Transformers' own preprocessing gives a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline import ops
from feedline._frameworks.torch_form import Form
from feedline.batch import Batch
from feedline.errors import DataError, SpecError
from feedline.fields import Csr, Ragged
from feedline.pipeline import Pipeline

# What Transformers' models call Feedline's fields.
_NAMES = {"image": "pixel_values", "tokens": "input_ids"}
_NO_LOSS = -100
_ADDED_LENGTHS = "{}_unpadded_length"
_UNPACK = (
    "Give each document a row of its own, with Tokenize, Truncate and PadTo. Or, to let them "
    'attend to each other, pass loader_options={"fields": {"input_ids": "tokens", "labels": '
    '"tokens"}}'
)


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
                    f"apart. {_UNPACK}"
                )
            del named["segments"]
            named["position_ids"], self.is_packed = _as_int64(named.pop("positions")), True
        return {k: v for k, v in named.items() if k in self._taken or not self._removes}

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
        if (label := values.pop("label", None)) is not None:
            values["labels"] = label.astype("int64") if label.dtype.kind != "f" else label
        stacked: dict[str, Any] = self.inputs.after_collating(values)
        return stacked


def packed_for(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A model finds packed documents only with no cache, and flash attention only in one row."""
    config, packed = getattr(model, "config", None), dict(inputs)
    if hasattr(config, "use_cache"):
        packed["use_cache"] = False
    if "flash" in (getattr(config, "_attn_implementation", None) or ""):
        for name in {"input_ids", "position_ids", "labels"} & packed.keys():
            packed[name] = packed[name].reshape(1, -1)
    return packed


@torch.no_grad()
def check_keeps_documents_apart(call: Any, model: Any, device: torch.device) -> None:
    """Tries it, as only some models do. `call` is the model with any wrappers around it."""
    modes = {module: module.training for module in call.modules()}
    call.eval()
    try:
        # The second document's outputs must not depend on the first.
        one, other = (
            call(**packed_for(model, {"input_ids": tokens, "position_ids": positions}))
            for positions in [torch.tensor([[0, 1, 2, 0, 1]], device=device)]
            for tokens in torch.tensor([[[1, 2, 1, 1, 2]], [[3, 3, 3, 1, 2]]], device=device)
        )
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    first, second = (
        each["logits"] if isinstance(each, Mapping) else each[0] for each in (one, other)
    )
    # Experts that get other tokens beside these may round otherwise.
    tolerance = 1e-4 if next(model.parameters()).dtype == torch.float32 else 2e-2
    if first.ndim != 3 or (first - second)[:, 3:].abs().max() > tolerance * first.abs().max():
        raise SpecError(
            f"{type(model).__name__} lets a packed row's documents attend to each other. {_UNPACK}"
        )


def _below(lengths: Any, rows: Any) -> Any:
    """True for the items of each row that come before its length."""
    mask = np.arange(rows.shape[-1]) < np.asarray(lengths)[..., None]
    return torch.from_numpy(mask) if isinstance(rows, torch.Tensor) else mask


def _as_int64(values: Any) -> Any:
    return values.long() if isinstance(values, torch.Tensor) else values.astype(np.int64)


def _ignoring(labels: Any, mask: Any) -> Any:
    if isinstance(labels, torch.Tensor):
        return labels.long().masked_fill(mask, _NO_LOSS)
    return np.where(mask, _NO_LOSS, labels.astype(np.int64))


def _check_has_samples(count: int) -> None:
    if not count:
        raise DataError(
            "this rank's batch is empty, and a model cannot take that: all its samples were "
            "skipped, or there are too few. Repair the data, or raise the batch size"
        )
