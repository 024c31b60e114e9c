"""Ops on tokens and other lists."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.spec.arguments import (
    LARGEST_FLOAT,
    PathLike,
    absolute,
    check_field_names,
    check_paths,
    check_token,
    is_template_text,
    token_id,
)
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = ["Chat", "PadTo", "RandomItems", "Tokenize", "Truncate"]


class Tokenize(Op):
    """Tokenizes a field of text, and adds the tokens as a new field.

    The tokenizer's special tokens are included, each only once. The workers need the `text` extra.

    Examples:
        >>> ops = [fl.ops.Tokenize("data/corpus/tokenizer.json", eos=0)]
        >>> pipeline = fl.Pipeline(fl.sources.Table("data/corpus/*.jsonl"), ops)

    Args:
        tokenizer: A Hugging Face tokenizer.json, or the folder that holds one. Nothing is
            downloaded.
        field: The field that has the text. A `list[text]` gives a list of tokens.
        output: The name of the new field. It may be `field` itself, which replaces the text.
        eos: The id of a token to append to each sample that does not already end in it.
        pair: The field of a second text, which is joined to the first as the tokenizer joins
            pairs. That adds the field `token_type_ids`, or `OUTPUT_type_ids` for another `output`.
        max_length: The most tokens to keep, special ones included. A pair loses them from its
            longer text first.
        special_tokens: With `False`, the tokenizer's special tokens are left out.
    """

    def __init__(
        self,
        tokenizer: PathLike,
        field: str = "text",
        output: str = "tokens",
        eos: int | None = None,
        pair: str | None = None,
        max_length: int | None = None,
        special_tokens: bool | None = None,
    ) -> None:
        super().__init__(
            tokenizer=absolute(tokenizer),
            field=field,
            output=output,
            eos=token_id(eos),
            pair=pair,
            max_length=max_length,
            special_tokens=special_tokens,
        )

    @staticmethod
    def _check(op: pb.Tokenize) -> None:
        check_paths(tokenizer=op.tokenizer)
        check_field_names([op.output])
        check_token("eos", op.eos)
        if op.HasField("max_length"):
            check_range("max_length", op.max_length, 1, (1 << 31) - 1)


class Chat(Op):
    """Turns a conversation into `tokens` and `labels`, by the model's own chat template.

    It finds TRL's and ShareGPT's columns by their names, and takes them out of the sample. The
    labels are the tokens, unshifted, with -100 where nothing is learnt. A pair of answers gives
    `chosen_tokens`, `chosen_labels`, `rejected_tokens` and `rejected_labels`. A sample with nothing
    to learn is bad. The workers need the `text` extra.

    Examples:
        >>> chats = fl.sources.Table("data/chats/train.jsonl")
        >>> with fl.Loader(fl.Pipeline(chats, [fl.ops.Chat("data/chats/model")]), 2) as loader:
        ...     list(next(iter(loader)))
        ['tokens', 'labels']

    Args:
        tokenizer: A model's folder, with its tokenizer and its template. Nothing is downloaded.
        train_on: `"assistant"` for all the assistant's turns, `"last"` for the last of them, or
            `"all"` for every token. The first two leave out any turn in a `prompt`.
        template: Another template: its text, or the file that holds it.
        max_length: The most tokens to keep.
        image_token: The token that the template writes for an image. By default it is the one that
            the model's folder names, or else `<|image_pad|>` or `<image>`.
        image_tokens: How many of that token stand for each image, as in LLaVA.
        image_patch: Or the side, in pixels, of the square that one token stands for, as in Qwen-VL.
            Each image is then resized to the nearest whole number of those.
        min_pixels: With `image_patch`, the least area that an image is given. The default is that
            of the folder's preprocessor_config.json, or else 4 squares.
        max_pixels: The same for the greatest area, or else 1,280 squares.
        variables: More variables for the template, such as `{"enable_thinking": False}`.
    """

    def __init__(
        self,
        tokenizer: PathLike,
        *,
        train_on: str = "assistant",
        template: PathLike | None = None,
        max_length: int | None = None,
        image_token: str | None = None,
        image_tokens: int | None = None,
        image_patch: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        is_text = is_template_text(template)
        try:
            written = json.dumps(dict(variables), sort_keys=True) if variables else None
        except (TypeError, ValueError) as error:
            raise SpecError(f"Chat: variables must be a dict of JSON's values ({error})") from None
        super().__init__(
            tokenizer=absolute(tokenizer),
            train_on=train_on,
            template=template if is_text else None,
            template_file=None if is_text else absolute(template),
            max_length=max_length,
            image_token=image_token,
            image_tokens=image_tokens,
            image_patch=image_patch,
            min_pixels=min_pixels,
            max_pixels=max_pixels,
            variables=written,
        )

    def _written(self) -> dict[str, Any]:
        return {
            key.removesuffix("_file"): json.loads(value) if key == "variables" else value
            for key, value in super()._written().items()
        }

    @staticmethod
    def _check(op: pb.Chat) -> None:
        check_paths(tokenizer=op.tokenizer, template=op.template_file)
        check_choice("train_on", op.train_on, "assistant", "last", "all")
        for name, least, most in (
            ("max_length", 2, (1 << 31) - 1),
            ("image_tokens", 1, 1 << 20),
            ("image_patch", 1, 1 << 10),
            ("min_pixels", 1, op.max_pixels or limits.PIXELS),
            ("max_pixels", op.image_patch**2, limits.PIXELS),
        ):
            if op.HasField(name):  # type: ignore[arg-type]
                check_range(name, getattr(op, name), least, most)
        if op.image_tokens and op.image_patch:
            raise SpecError("give image_tokens or image_patch, not both")
        if op.image_token and not (op.image_tokens or op.image_patch):
            raise SpecError("image_token needs image_tokens= or image_patch=, to say how many")
        if (op.min_pixels or op.max_pixels) and not op.image_patch:
            raise SpecError("min_pixels and max_pixels go with image_patch=")
        try:
            dict(json.loads(op.variables or "{}").items())
        except (AttributeError, RecursionError, ValueError):
            raise SpecError("variables must be a JSON object") from None


class RandomItems(Op):
    """Keeps a random few of the items of a list, anew in each epoch. They stay in their order.

    Examples:
        >>> rows = fl.sources.Table("data/chats/search.jsonl").declare({"negatives": "list[text]"})
        >>> with fl.Loader(fl.Pipeline(rows, [fl.ops.RandomItems(2, "negatives")]), 3) as loader:
        ...     next(iter(loader))["negatives_counts"].tolist()
        [2, 2, 2]

    Args:
        count: How many to keep. A shorter list is kept whole.
        fields: A list field, or several that have an item for each other's, such as texts and
            their scores. They keep the same items, as do lists of tokens made from them.
    """

    def __init__(self, count: int, fields: str | Sequence[str]) -> None:
        super().__init__(count=count, fields=several(fields))

    @staticmethod
    def _check(op: pb.RandomItems) -> None:
        check_range("count", op.count, 1, (1 << 31) - 1)
        check_range("the number of fields", len(op.fields), 1, limits.OPS)
        check_field_names(op.fields)


class PadTo(Op):
    """Pads a list of tokens, or a sound, at its end. Give either `length` or `multiple`.

    Examples:
        >>> ops = [fl.ops.PadTo(8, lengths="length")]
        >>> pipeline = fl.Pipeline(fl.sources.TextLines("data/formats/lines.txt"), ops)
        >>> with fl.Loader(pipeline, 2) as loader:
        ...     batch = next(iter(loader))
        ...     batch["tokens"].shape, batch["length"].tolist()
        ((2, 8), [5, 5])

    Args:
        length: The length to reach. It makes the field dense. A longer sample is bad, so put
            `Truncate` first.
        multiple: Rounds each sample's length up to a multiple of this.
        field: The field to pad.
        fill: The value to pad with. The default is the field's own, such as the tokenizer's pad
            token. If the tokenizer has none, either this or `lengths` is required.
        lengths: The name of a new field that gets each sample's length before padding.
    """

    def __init__(
        self,
        length: int | None = None,
        multiple: int | None = None,
        field: str = "tokens",
        fill: float | None = None,
        lengths: str | None = None,
    ) -> None:
        super().__init__(length=length, multiple=multiple, field=field, fill=fill, lengths=lengths)

    @staticmethod
    def _check(op: pb.PadTo) -> None:
        if op.HasField("length") == op.HasField("multiple"):
            raise SpecError("give either a length or a multiple to pad to")
        check_range("what to pad to", op.length or op.multiple, 1, limits.ROW_TOKENS)
        check_range("fill", op.fill, -LARGEST_FLOAT, LARGEST_FLOAT)
        check_field_names([op.lengths] if op.lengths else [])


class Truncate(Op):
    """Cuts a list of tokens, or a sound, to at most `length` items.

    It keeps the first items. If a tokenizer in the pipeline made the list, it is cut as
    Transformers cuts it: tokens such as `[CLS]` and `[SEP]` stay, and `truncation_side` is obeyed.

    Examples:
        >>> ops = [fl.ops.Tokenize("data/corpus/tokenizer.json"), fl.ops.Truncate(16)]
        >>> pipeline = fl.Pipeline(fl.sources.Table("data/corpus/*.jsonl"), ops)

    Args:
        length: The most items to keep, special tokens included.
        field: The field to cut, which must be a ragged list.
    """

    def __init__(self, length: int, field: str = "tokens") -> None:
        super().__init__(length=length, field=field)

    @staticmethod
    def _check(op: pb.Truncate) -> None:
        check_range("length", op.length, 1, (1 << 31) - 1)
