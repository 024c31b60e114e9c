"""Sources of text."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from feedline._checks import (
    check_paths,
    check_patterns,
)
from feedline.errors import SpecError
from feedline.sources._base import PathLike, Patterns, Source, absolute, patterns_of, with_one_list
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits

__all__ = ["TextLines"]


class TextLines(Source):
    """`tokens` from each line that is not blank, of a file, a pattern or a list of them.

    `tokenizer` is a Hugging Face tokenizer.json. Without one, the tokens are the words between
    white space: 0 is "<pad>", 1 is "<unk>", and the file's words follow, commonest first. For
    validation, pass the training loader's `vocabulary`, or the training text's path.
    """

    def __init__(
        self,
        path: Patterns,
        tokenizer: PathLike | None = None,
        vocabulary: PathLike | Sequence[str] | None = None,
    ) -> None:
        words: dict[str, object] = {"vocabulary": vocabulary}
        if isinstance(vocabulary, str | os.PathLike):
            words = {"vocabulary_of": absolute(vocabulary)}
        elif not isinstance(vocabulary, Sequence | None):
            raise SpecError("vocabulary must be a list with the word of each token, or a path")
        super().__init__(**patterns_of(path, "path"), tokenizer=absolute(tokenizer), **words)

    def _written(self) -> dict[str, Any]:
        written = with_one_list(super()._written(), "path")
        return {key.removesuffix("_of"): value for key, value in written.items()}

    @staticmethod
    def _check(source: pb.TextLines) -> None:
        check_paths(path=source.path, tokenizer=source.tokenizer, vocabulary=source.vocabulary_of)
        check_patterns(source.path, source.more_patterns)
        if sum(map(bool, (source.tokenizer, source.vocabulary, source.vocabulary_of))) > 1:
            raise SpecError("give a tokenizer or a vocabulary, not both")
        if source.ByteSize() > limits.SPEC_BYTES:
            raise SpecError("this vocabulary is too large to send; pass the training text's path")
        if len(set(source.vocabulary)) < len(source.vocabulary):
            raise SpecError("the vocabulary has a word twice")
