"""Sources of text."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.sources._base import Patterns, Source, patterns_of, with_one_list
from feedline.sources._choices import Derived, check_is_steady
from feedline.spec.arguments import (
    PathLike,
    absolute,
    check_paths,
    check_patterns,
    check_token,
    token_id,
)
from feedline.spec.parts import chats_in, give_text, sources_in
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = ["Packed", "TextLines", "TokenFile"]


class TextLines(Source):
    """Text files with one sample on each line.

    The field is `tokens`. Samples are numbered by file and then by line, and blank lines are
    skipped.

    Without a `tokenizer`, a line is split into words at white space, and is not normalised. Token 0
    is `<pad>`, token 1 is `<unk>`, and the words follow, commonest first.

    Examples:
        >>> source = fl.sources.TextLines("data/formats/lines.txt")
        >>> with fl.Loader(fl.Pipeline(source), 4) as loader:
        ...     list(loader.vocabulary[:2])
        ['<pad>', '<unk>']

    Args:
        path: A UTF-8 file, a pattern with braces or globs, or a list of those.
        tokenizer: A Hugging Face tokenizer.json, or the folder that holds one. It gets each line
            with its indent, but without the line end. The workers need the `text` extra.
        vocabulary: The word of each token, in place of the files' own words. For validation, pass
            the training Loader's `vocabulary`, or the path of the training text. It cannot be
            combined with `tokenizer`.
        text: Gives each line itself as the field `text`, in place of `tokens`. `Tokenize` and
            `Packed(tokenizer=)` turn this on by themselves.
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
    """Documents that are already tokenized: a .bin or .npy file, or Megatron's .bin and .idx.

    The field is `tokens`. Samples are numbered by file and then by document. The files are read in
    place.

    Examples:
        >>> source = fl.sources.TokenFile("data/formats/tokens.bin", dtype="uint16", eos=0)

    Args:
        pattern: A file, a pattern with braces or globs, or a list of those. For Megatron's files it
            may be their common prefix.
        dtype: The tokens' NumPy type, for files that state none. By default they are read as
            uint16, and are refused if they look wider.
        eos: The token in the files after which a document ends. Without it, each file is one
            document, or each row of a .npy that has rows. Megatron's .idx says by itself where
            documents end.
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
    """A source's documents, laid end to end and cut into rows of one length.

    A sample is a row, with the fields `tokens`, `segments` and `positions`. `segments` numbers the
    row's documents from 1, and is 0 for padding. `positions` counts from 0 in each segment.

    It also carries each of the source's fields that has a value for every token, and its lists of
    images. In `labels`, the padding and each segment's first token are -100.

    Examples:
        >>> texts = fl.sources.Table("data/corpus/*.jsonl", columns=["text"])
        >>> rows = fl.sources.Packed(texts, 128, tokenizer="data/corpus/tokenizer.json", eos=0)
        >>> with fl.Loader(fl.Pipeline(rows), 4) as loader:
        ...     next(iter(loader))["tokens"].shape
        (4, 128)

    Args:
        source: The documents. To mix corpora, pack each one and mix the results.
        length: The number of tokens in a row.
        tokenizer: A Hugging Face tokenizer.json, or the folder that holds one. With it, the
            documents are text. Without it, they are tokens.
        field: The field that has the documents. The default is `text` with a tokenizer and `tokens`
            without, or else the only field that will do.
        eos: The id of a token to append to each document that does not already end in it.
        split: Whether a document may go on in the next row, so that only the last row is padded.
            With `False`, any row may be padded. By default only conversations are kept whole.
        too_long: What becomes of a document that is kept whole, and is longer than a row:
            `"error"`, `"truncate"` or `"skip"`.
        seed: Shuffles the documents once, before they are packed. `None` keeps their order. The
            Loader shuffles the rows anew in each epoch.
        by_blocks: Whether the documents are shuffled by blocks of about a million tokens, and
            within each, so that no host needs a list of them all. By default they are if their
            files state a size of over 4 GiB.
        online: Whether to tokenize as training goes, with no pass over the documents first. It
            then has no epochs: it is a part of a `Stream`, or by itself a `Stream` of one part.
    """

    def __init__(
        self,
        source: Source,
        length: int,
        *,
        tokenizer: PathLike | None = None,
        field: str | None = None,
        eos: int | None = None,
        split: bool | None = None,
        too_long: str = "error",
        seed: int | None = 0,
        by_blocks: bool | None = None,
        online: bool = False,
    ) -> None:
        if split is None:
            has_chat = isinstance(source, Source) and chats_in(source._message)
            split = too_long == "error" and not has_chat
        given = {
            "tokenizer": absolute(tokenizer),
            "field": field,
            "eos": token_id(eos),
            "split": split,
            "too_long": None if too_long == "error" else too_long,
            "by_blocks": by_blocks,
            **({"online": online} if online else {}),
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
        if source.online and source.HasField("by_blocks") and not source.by_blocks:
            raise SpecError("with online=True the documents come by blocks; leave out by_blocks=")
        if source.online and any(each.HasField("dataset") for each in sources_in(source.source)):
            raise SpecError("online=True cannot read a Dataset; leave it out, or use files")
        if source.online and (source.too_long or chats_in(source.source)):
            raise SpecError("online=True takes neither Chat nor too_long=; leave it out")
        check_choice("too_long", source.too_long or "error", "error", "truncate", "skip")
        if source.too_long and source.split:
            raise SpecError("with split=True no document is too long; leave out too_long=")
        check_range("length", source.length, 1, limits.ROW_TOKENS)
        if source.tokenizer:
            check_paths(tokenizer=source.tokenizer)
        check_token("eos", source.eos)
