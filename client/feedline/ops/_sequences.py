"""Ops on tokens and other lists."""

from __future__ import annotations

from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.spec.arguments import (
    LARGEST_FLOAT,
    PathLike,
    absolute,
    check_field_names,
    check_paths,
    check_token,
    token_id,
)
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range

__all__ = ["PadTo", "Tokenize", "Truncate"]


class Tokenize(Op):
    """Tokenizes a field of text, and adds the tokens as a new field.

    The tokenizer's special tokens are included, each only once. The workers need the `text` extra.

    Examples:
        >>> ops = [fl.ops.Tokenize("data/corpus/tokenizer.json", eos=0)]
        >>> pipeline = fl.Pipeline(fl.sources.Table("data/corpus/*.jsonl"), ops)

    Args:
        tokenizer: A Hugging Face tokenizer.json, or the folder that holds one. Nothing is
            downloaded.
        field: The field that has the text.
        output: The name of the new field. It may be `field` itself, which replaces the text.
        eos: The id of a token to append to each sample that does not already end in it.
    """

    def __init__(
        self,
        tokenizer: PathLike,
        field: str = "text",
        output: str = "tokens",
        eos: int | None = None,
    ) -> None:
        super().__init__(
            tokenizer=absolute(tokenizer), field=field, output=output, eos=token_id(eos)
        )

    @staticmethod
    def _check(op: pb.Tokenize) -> None:
        check_paths(tokenizer=op.tokenizer)
        check_field_names([op.output])
        check_token("eos", op.eos)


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
