"""Sources of text."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._checks import (
    check_paths,
    check_patterns,
    check_token,
    token_id,
)
from feedline._parts import give_text, sources_in
from feedline._paths import PathLike, absolute
from feedline.errors import SpecError
from feedline.sources._base import Patterns, Source, patterns_of, with_one_list
from feedline.sources._choices import Derived, check_is_steady
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = ["Packed", "TextLines", "TokenFile"]


class TextLines(Source):
    """`tokens` from each line that is not blank, of a file, a pattern or a list of them.

    `tokenizer` is a Hugging Face tokenizer.json. Without one, the tokens are the words between
    white space: 0 is "<pad>", 1 is "<unk>", and the file's words follow, commonest first. For
    validation, pass the training loader's `vocabulary`, or the training text's path.

    With `text=True` the field is `text`, the line itself. `Tokenize` and `Packed(tokenizer=)`
    ask for that by themselves.
    """

    def __init__(
        self,
        path: Patterns,
        tokenizer: PathLike | None = None,
        vocabulary: PathLike | Sequence[str] | None = None,
        text: bool = False,
    ) -> None:
        words: dict[str, object] = {"vocabulary": vocabulary}
        if isinstance(vocabulary, str | os.PathLike):
            words = {"vocabulary_of": absolute(vocabulary)}
        elif not isinstance(vocabulary, Sequence | None):
            raise SpecError("vocabulary must be a list with the word of each token, or a path")
        super().__init__(
            **patterns_of(path, "path"), tokenizer=absolute(tokenizer), text=text, **words
        )

    def _written(self) -> dict[str, Any]:
        written = with_one_list(super()._written(), "path")
        return {
            key.removesuffix("_of"): value for key, value in written.items() if value is not False
        }

    @staticmethod
    def _check(source: pb.TextLines) -> None:
        check_paths(path=source.path, tokenizer=source.tokenizer, vocabulary=source.vocabulary_of)
        check_patterns(source.path, source.more_patterns)
        if sum(map(bool, (source.tokenizer, source.vocabulary, source.vocabulary_of))) > 1:
            raise SpecError("give a tokenizer or a vocabulary, not both")
        if source.text and (source.tokenizer or source.vocabulary or source.vocabulary_of):
            raise SpecError("text=True gives no tokens, so it takes no tokenizer or vocabulary")
        if source.ByteSize() > limits.SPEC_BYTES:
            raise SpecError("this vocabulary is too large to send; pass the training text's path")
        if len(set(source.vocabulary)) < len(source.vocabulary):
            raise SpecError("the vocabulary has a word twice")


class TokenFile(Source):
    """`tokens` of each document in nanoGPT's .bin, in a .npy, or in Megatron's .bin and .idx.

    Documents end where the .idx says, else after each `eos`, else with the file. `dtype` is for
    files that state no type. Without it they are uint16, and are refused if they look wider. The
    files are read in place.
    """

    def __init__(self, pattern: Patterns, dtype: Any = None, eos: int | None = None) -> None:
        with contextlib.suppress(TypeError):  # The check will name it.
            if dtype is not None:
                dtype = np.dtype(dtype).name if np.dtype(dtype).isnative else np.dtype(dtype).str
        super().__init__(**patterns_of(pattern), dtype=dtype, eos=token_id(eos))

    def _written(self) -> dict[str, Any]:
        return with_one_list(super()._written())

    @staticmethod
    def _check(source: pb.TokenFile) -> None:
        check_patterns(source.pattern, source.more_patterns)
        types = (f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))
        check_choice("dtype", source.dtype or "uint16", *types)
        check_token("eos", source.eos)


class Packed(Derived):
    """A source's documents in rows of `length`: `tokens`, `segments` and `positions`.

    A row's documents count from 1 in `segments`, where 0 is padding, and `positions` counts from 0
    in each. With a `tokenizer`, `field` holds text. `eos` is appended to each document that does
    not end in it. `split=False` keeps documents whole. They are shuffled once by `seed`, unless
    that is None.
    """

    def __init__(
        self,
        source: Source,
        length: int,
        *,
        tokenizer: PathLike | None = None,
        field: str | None = None,
        eos: int | None = None,
        split: bool = True,
        seed: int | None = 0,
    ) -> None:
        given = {
            "tokenizer": absolute(tokenizer),
            "field": field,
            "eos": token_id(eos),
            "split": split,
        }
        super().__init__([source], "source", length=length, seed=seed, **given)
        if tokenizer is not None and field in (None, "text"):
            give_text(self._message.packed.source)

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"seed": self._arguments["seed"]}

    @staticmethod
    def _check(source: pb.Packed) -> None:
        check_is_steady(source.source, "Pack each source first, and Mix the packed ones")
        if any(each.HasField("packed") for each in sources_in(source.source)):
            raise SpecError("its source is packed already; pack the documents themselves")
        check_range("length", source.length, 1, limits.ROW_TOKENS)
        if source.tokenizer:
            check_paths(tokenizer=source.tokenizer)
        check_token("eos", source.eos)
