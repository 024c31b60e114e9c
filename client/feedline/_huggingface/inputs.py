"""From a batch of conversations, or of packed rows, to what a language model's `forward` takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from feedline._frameworks.tensors import to_torch
from feedline.errors import SpecError
from feedline.fields import NO_LOSS

UNPACK = (
    "Give each document a row of its own, with Tokenize, Truncate and PadTo. Or, to let them "
    'attend to each other, pass loader_options={"fields": {"input_ids": "tokens", "labels": '
    '"tokens"}}'
)
_SIDES = ("chosen_", "rejected_")


def model_inputs(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Gives the arguments of a Transformers model for a batch of `Chat`'s, or of packed rows.

    Ragged tokens are padded, and get an `attention_mask`. Packed rows get `position_ids`, so that
    each document attends only to itself. Pairs give the chosen rows and then the rejected. Images
    become `pixel_values`, which for Qwen-VL are cut into patches.

    Examples:
        >>> import transformers
        >>> from feedline.huggingface import model_inputs
        >>> chats = fl.sources.Table("data/chats/train.jsonl")
        >>> loader = fl.Loader(fl.Pipeline(chats, [fl.ops.Chat("data/chats/model")]), 2)
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
        >>> model(**model_inputs(next(iter(loader)), model)).loss.shape
        torch.Size([])

    Args:
        batch: One from `feedline.Loader` or from `feedline.torch.DataLoader`.
        model: The model, without a wrapper such as `DistributedDataParallel`.
    """
    values = {n: v if isinstance(v, list) else to_torch(v) for n, v in batch.items() if is_used(n)}
    inputs = inputs_of(values, model.config)
    return packed_for(model, inputs) if "position_ids" in inputs else inputs


def is_used(name: str) -> bool:
    """Whether `inputs_of` makes something of that field."""
    name = name.removeprefix(_SIDES[0]).removeprefix(_SIDES[1])
    return name.removesuffix("_lengths").removesuffix("_counts") in (
        *("tokens", "input_ids", "labels", "segments", "positions", "images", "image"),
        *("cu_seq_lens", "max_seq_len"),
    )


def inputs_of(values: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """`values` are tensors, or lists of them. Packed rows still need `packed_for`."""
    is_pair = all(f"{side}tokens" in values for side in _SIDES)
    name = next((each for each in ("tokens", "input_ids") if each in values), "tokens")
    if not (is_pair or name in values):
        raise SpecError(
            f"the model needs tokens, and the pipeline has {', '.join(values) or 'none'}; give it "
            "the op feedline.ops.Chat, or Tokenize"
        )
    if "positions" in values and "segments" in values:
        inputs = _packed(values, values[name].long())
    else:
        inputs = _padded(values, name, _SIDES if is_pair else ("",), config)
    name = "images" if "images" in values else "image"
    images = values.get(name, ())
    if (shapes := values.get(f"{name}_lengths")) is not None:
        # The tokens were counted for each image's own size, without its padding.
        images = [i[tuple(map(slice, own))] for i, own in zip(images, shapes.tolist(), strict=True)]
    if len(images):
        inputs |= _pixels([*images] * 2 if is_pair else images, config)
    if _has_patches(config):
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).int()
    return inputs


def _packed(values: Mapping[str, Any], tokens: torch.Tensor) -> dict[str, Any]:
    positions = values["positions"].long()
    labels = values.get("labels", tokens).long().masked_fill(positions == 0, NO_LOSS)
    inputs = {"input_ids": tokens, "labels": labels, "position_ids": positions}
    if "cu_seq_lens" in values:
        inputs["seq_idx"] = values["segments"] - 1
        for side in "qk":
            inputs[f"cu_seq_lens_{side}"] = values["cu_seq_lens"]
            inputs[f"max_length_{side}"] = int(values["max_seq_len"])
    return inputs


def _padded(
    values: Mapping[str, Any], name: str, sides: tuple[str, ...], config: Any
) -> dict[str, Any]:
    tokens, labels = [], []
    for side in sides:
        rows = values[side + name]
        lengths = values.get(f"{side}{name}_lengths")
        for number, own in enumerate(values.get(f"{side}labels", rows)):
            length = None if lengths is None else int(lengths[number])
            tokens.append(rows[number][:length].long())
            labels.append(own[:length].long())
    pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
    return {
        "input_ids": pad_sequence(tokens, batch_first=True, padding_value=pad),
        "attention_mask": pad_sequence([*map(torch.ones_like, tokens)], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=NO_LOSS),
    }


def _has_patches(config: Any) -> bool:
    """As Qwen-VL's models have."""
    return hasattr(getattr(config, "vision_config", None), "temporal_patch_size")


def _pixels(images: Any, config: Any) -> dict[str, Any]:
    if not images[0].is_floating_point() or images[0].shape[0] != 3:
        raise SpecError("the model needs its images normalized; end the ops with Normalize")
    if not _has_patches(config):
        if len({each.shape for each in images}) > 1:
            raise SpecError("the model needs its images in one size; give the ops a CenterCrop")
        return {"pixel_values": torch.stack(images) if isinstance(images, list) else images}
    vision = config.vision_config
    side, merged, frames = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
    grids = [(1, each.shape[1] // side, each.shape[2] // side) for each in images]
    if any(length % (side * merged) for each in images for length in each.shape[1:]):
        raise SpecError(f"this model needs Chat(image_patch={side * merged})")
    counts = [down * across for _, down, across in grids]
    shape, first = (sum(counts), 3 * frames * side * side), images[0]
    # NumPy asks for huge pages, which halves the time of the first writes.
    is_on_host = first.device.type == "cpu"
    values = (
        torch.from_numpy(np.empty(shape, first.numpy().dtype))
        if is_on_host
        else first.new_empty(shape)
    )
    for image, (_, down, across), out in zip(images, grids, values.split(counts), strict=True):
        # The patches that make one token lie together, and each is repeated as a still clip.
        cut = image.view(3, 1, down // merged, merged, side, across // merged, merged, side)
        cut = cut.permute(2, 5, 3, 6, 0, 1, 4, 7)
        out.view(*cut.shape[:5], frames, side, side).copy_(cut)
    return {"pixel_values": values, "image_grid_thw": torch.tensor(grids, device=values.device)}


def packed_for(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A model finds packed documents only with no cache, and flash attention only in one row."""
    config, packed = getattr(model, "config", None), dict(inputs)
    if hasattr(config, "use_cache") or hasattr(config, "text_config"):
        packed["use_cache"] = False
    if "flash" in (getattr(config, "_attn_implementation", None) or ""):
        for name in {"input_ids", "position_ids", "labels", "mm_token_type_ids"} & packed.keys():
            packed[name] = packed[name].reshape(1, -1)
    if _has_patches(config) and packed["position_ids"].ndim == 2:
        packed["position_ids"] = _with_places_in_images(model, packed)
    return packed


def _with_places_in_images(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Each token's position in its text, and then its three in the model's own scheme."""
    tokens, positions = inputs["input_ids"], inputs["position_ids"]
    # Each token of padding has the position 0, and needs no others.
    is_real = (positions > 0) | (positions.roll(-1, 1) > 0)
    starts = (positions[is_real] == 0).nonzero()[1:, 0].tolist()
    documents = pad_sequence(tokens[is_real].tensor_split(starts), True, -1)
    owner = next(each for each in model.modules() if hasattr(each, "get_rope_index"))
    places, _ = owner.get_rope_index(
        documents.clamp(min=0),
        mm_token_type_ids=(documents == model.config.image_token_id).int(),
        image_grid_thw=inputs.get("image_grid_thw"),
        attention_mask=documents >= 0,
    )
    whole: torch.Tensor = positions.repeat(4, 1, 1)
    whole[1:, is_real] = places[:, documents >= 0]
    return whole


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
            f"{type(model).__name__} lets a packed row's documents attend to each other. {UNPACK}"
        )
