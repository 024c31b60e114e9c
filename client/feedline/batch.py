"""What a rank gets at one step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from feedline.errors import SpecError
from feedline.fields import Array, Ragged

__all__ = ["Batch", "Origin"]


class Origin(NamedTuple):
    """Where a sample, or one segment of a packed row, is stored. `Loader.origins` gives them.

    Examples:
        >>> documents = fl.sources.Table("data/corpus/*.jsonl")
        >>> loader = fl.Loader(fl.Pipeline(documents), 2, shuffle=False)
        >>> [origin.row for (origin,) in loader.origins(next(iter(loader)))]
        [0, 1]

    Attributes:
        path: The sample's own file, or the one that holds it.
        row: Its number among that file's samples, from 0. Blank lines and headers do not count.
        start: The first of the document's tokens that the row has. None if the source gives no
            tokens.
        stop: One past the last of them. An `eos` that `Packed` has added counts.
    """

    path: str
    row: int
    start: int | None
    stop: int | None


class Batch(Mapping[str, Any]):
    """What a rank gets at one step: a mapping from a field's name to an array, `Ragged` or `Csr`.

    The pipeline alone decides which of those a field is. A batch stays valid, and writable, for
    as long as anything refers to any part of it.

    Examples:
        >>> loader = fl.Loader(fl.Pipeline(fl.sources.ImageFolder("data/shapes")), 3, shuffle=False)
        >>> batch = next(iter(loader))
        >>> list(batch), batch.ids.tolist()
        (['image', 'label'], [0, 1, 2])

    Attributes:
        ids: Each row's sample id. In a `Stream` it is the row's place in the stream.
        valid: False for a row that only pads the batch.
        epoch: The epoch, from 0.
        step: The step in that epoch, from 0.
        weight: Multiply the mean loss over the valid rows by this, and all samples count alike
            even when the ranks' batches differ in size. It is this rank's valid samples, times
            the world size, over the step's planned samples.
    """

    __slots__ = ("_fields", "_order", "_token_weight", "epoch", "ids", "step", "valid", "weight")

    def __init__(
        self, fields: dict[str, Any], ids: Array, valid: Array, epoch: int, step: int, weight: float
    ) -> None:
        self._fields = fields
        self.ids = ids
        self.valid = valid
        self.epoch = epoch
        self.step = step
        self.weight = weight
        # Its Loader's, at its step.
        self._order: Any = None
        self._token_weight: float | None = None

    @property
    def token_weight(self) -> float:
        """Multiply the mean loss over the learnt tokens by this, and all tokens count alike.

        It is this rank's learnt tokens, times the world size, over those of all the ranks at this
        step. It needs `Loader(token_weight=True)`.
        """
        if self._token_weight is None:
            raise SpecError("a batch has a token_weight only if its Loader has token_weight=True")
        return self._token_weight

    def text(self, name: str) -> list[str]:
        """Gives a field of text or JSON as a string for each sample, or for each item of a list.

        Examples:
            >>> lines = fl.sources.TextLines("data/formats/lines.txt", text=True)
            >>> loader = fl.Loader(fl.Pipeline(lines), 2)
            >>> [type(line) for line in next(iter(loader)).text("text")]
            [<class 'str'>, <class 'str'>]

        Args:
            name: The field.
        """
        rows = list(self[name])
        if any(row.dtype != "uint8" or row.ndim != 1 for row in rows):
            raise SpecError(f'{name!r} is not text; for several strings, declare "list[text]"')
        if not isinstance(self[name], Ragged) and f"{name}_lengths" in self:
            rows = [row[:n] for row, n in zip(rows, self[f"{name}_lengths"].tolist(), strict=True)]
        try:
            return [row.tobytes().decode() for row in rows]
        except UnicodeDecodeError as error:
            raise SpecError(f"{name!r} is not text in UTF-8: {error}") from None

    def _with_fields(self, fields: dict[str, Any]) -> Batch:
        twin = copy.copy(self)
        twin._fields = fields
        return twin

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(self._fields)
        return f"Batch(epoch {self.epoch}, step {self.step}, {len(self.ids)} samples: {fields})"
