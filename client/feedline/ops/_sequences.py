"""Ops on tokens and other lists."""

from __future__ import annotations

from feedline._checks import LARGEST_FLOAT, check_field_names, check_paths, check_token, token_id
from feedline._paths import PathLike, absolute
from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range

__all__ = ["PadTo", "Tokenize", "Truncate"]


class Tokenize(Op):
    """Adds the field `output`: the tokens of the text in `field`.

    `tokenizer` is a Hugging Face tokenizer.json, or the folder that holds one. `eos` is appended
    to tokens that do not end in it.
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
    """Pads a list at its end, to `length` or to the next `multiple`.

    A length makes the field dense, and a longer sample fails. `fill` is by default the field's
    own, such as the tokenizer's pad token. `lengths` names a new field for the lengths before.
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
    """Keeps the first `length` items of a list.

    A tokenizer's tokens are cut as Transformers cuts them, so closing ones such as [SEP] stay.
    """

    def __init__(self, length: int, field: str = "tokens") -> None:
        super().__init__(length=length, field=field)

    @staticmethod
    def _check(op: pb.Truncate) -> None:
        check_range("length", op.length, 1, (1 << 31) - 1)
