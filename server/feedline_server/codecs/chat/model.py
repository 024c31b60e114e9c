"""What a model's folder says of its conversations."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from feedline.errors import DataError, SpecError
from feedline.spec.parts import takes_images
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.codecs.tokenizer import Json, Tokenizer, exists, read
from feedline_server.storage.storage import Storage

_IMAGE_TOKENS = ("<|image_pad|>", "<image>")
# Qwen-VL's defaults, in tokens for an image.
_FEWEST_PATCHES, _MOST_PATCHES = 4, 1280


class Settings(NamedTuple):
    """All that rendering depends on, besides the sample."""

    # Where the template is from, for messages. It is empty for one that was given as text.
    origin: str
    # Either may be empty.
    template: str
    template_for_tools: str
    # A JSON object.
    variables: str
    eos: str
    # Empty if there are no images.
    image_token: str
    # Those that no sample may hold.
    control_tokens: tuple[str, ...]
    train_on: str
    is_pair: bool


class Text(NamedTuple):
    text: str
    # The first character of each part that is learnt, and the one after its last.
    spans: list[tuple[int, int]]
    # Whether no template has written it, so that it needs the tokenizer's special tokens.
    is_plain: bool = False


def settings_of(op: pb.Chat, tokenizer: Tokenizer, storage: Storage, is_pair: bool) -> Settings:
    folder = os.path.dirname(tokenizer.path)
    if op.template or op.template_file:
        origin = op.template_file
        templates = {"default": op.template or _text_of(storage, op.template_file)}
    else:
        origin, templates = folder, _templates_in(storage, folder, tokenizer, takes_images(op))
    if max(map(len, templates.values()), default=0) > limits.TEMPLATE_CHARACTERS:
        raise SpecError(f"the chat template is over {limits.TEMPLATE_CHARACTERS} characters long")
    variables = tokenizer.special_words | json.loads(op.variables or "{}")
    is_strict = tokenizer.config.get("sanitize_control_tokens")
    return Settings(
        origin,
        templates.get("default", ""),
        templates.get("tool_use", ""),
        json.dumps(variables),
        str(variables.get("eos_token", "")),
        _image_token_of(op, tokenizer, storage) if takes_images(op) else "",
        tuple(sorted(tokenizer.control_words)) if is_strict else (),
        op.train_on,
        is_pair,
    )


def areas_of(op: pb.Chat, tokenizer: Tokenizer, storage: Storage) -> tuple[int, int]:
    """The least and the greatest that an image is given, in pixels."""
    stated = _json_beside(storage, tokenizer, "processor_config.json").get("image_processor")
    stated = stated or _json_beside(storage, tokenizer, "preprocessor_config.json")
    size = stated["size"] if isinstance(stated.get("size"), dict) else {}
    # Another kind of processor has a short side under the first of these names, and not an area.
    size = size if size.keys() >= {"shortest_edge", "longest_edge"} else {}
    least = op.min_pixels or stated.get("min_pixels") or size.get("shortest_edge")
    most = op.max_pixels or stated.get("max_pixels") or size.get("longest_edge")
    square = op.image_patch**2
    return int(least or _FEWEST_PATCHES * square), int(most or _MOST_PATCHES * square)


def _templates_in(
    storage: Storage, folder: str, tokenizer: Tokenizer, is_for_images: bool
) -> dict[str, str]:
    """By name, from the files that Transformers prefers. Its processors have one of their own."""
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    paths = {name: os.path.join(folder, file) for name, file in files.items()}
    if found := {n: _text_of(storage, path) for n, path in paths.items() if exists(storage, path)}:
        return found
    configs = [tokenizer.config, _json_beside(storage, tokenizer, "chat_template.json")]
    given = [each.get("chat_template") for each in configs[:: -1 if is_for_images else 1]]
    stated: Any = next(filter(None, given), {})
    try:
        if isinstance(stated, list):
            stated = {each["name"]: each["template"] for each in stated}
        return {"default": stated} if isinstance(stated, str) else dict(stated)
    except (LookupError, TypeError, ValueError):
        raise DataError(f"the chat_template in {folder} is not text; pass template=") from None


def _image_token_of(op: pb.Chat, tokenizer: Tokenizer, storage: Storage) -> str:
    configs = _json_beside(storage, tokenizer, "processor_config.json"), tokenizer.config
    named = [op.image_token] if op.image_token else [each.get("image_token") for each in configs]
    words = (
        each for each in (*named, *_IMAGE_TOKENS * (not op.image_token)) if isinstance(each, str)
    )
    if (word := next(filter(tokenizer.added.__contains__, words), None)) is None:
        raise SpecError(
            f"{op.image_token or 'an image token'} is not among the added tokens of "
            f"{tokenizer.path}; pass the one that the model has as image_token="
        )
    return word


def _json_beside(storage: Storage, tokenizer: Tokenizer, name: str) -> Json:
    path = os.path.join(os.path.dirname(tokenizer.path), name)
    return read(storage, path) if exists(storage, path) else {}


def _text_of(storage: Storage, path: str) -> str:
    with storage.stream(path) as file:
        data = file.read(4 * limits.TEMPLATE_CHARACTERS + 4)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
