"""What all sources share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from feedline.errors import SpecError
from feedline.spec.arguments import PathLike, absolute
from feedline.spec.builder import BUILDERS, Builder, several
from feedline.spec.declarations import declarations, written
from feedline.v1 import pipeline_pb2 as pb

Patterns = PathLike | Iterable[PathLike]
_Source = TypeVar("_Source", bound="Source")


class Source(Builder):
    """The base of all sources. A source says where the samples are, and reads nothing by itself.

    Each sample has an id, counted from 0, and named fields. The methods return new sources and
    leave this one as it is. A source that chooses among another's samples numbers them from 0
    again.
    """

    _wrapper = pb.Source

    def declare(
        self: _Source,
        kinds: Mapping[str, str] | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        flip_pairs: Mapping[str, Sequence[Sequence[int]]] | None = None,
        follows: Mapping[str, str] | None = None,
        ignore: Mapping[str, int] | None = None,
        channels: Mapping[str, int] | None = None,
    ) -> _Source:
        """Returns a source whose fields have the given kinds.

        A field's kind decides how it is decoded, and what a crop, a resize or a flip does to it.
        Each argument is a dict whose keys are names of fields. A field that is not in `kinds` gets
        the kind that its option implies: for example, one in `classes` is a `"class"`.

        Examples:
            >>> table = fl.sources.Table("data/formats/labels.csv")
            >>> source = table.declare({"path": "image", "label": "class"})
            >>> with fl.Loader(fl.Pipeline(source), 4) as loader:
            ...     list(loader.classes)
            ['hexagon', 'square', 'triangle']

        Args:
            kinds: Each field's kind: `"image"`, `"raster"`, `"mask"`, `"boxes"`, `"per-box"`,
                `"instance-masks"`, `"keypoints"`, `"video"`, `"audio"`, `"class"`, `"text"`,
                `"json"`, `"tokens"` or `"plain"`, or a list of one, such as `"list[image]"`.
            classes: For a class field, the names in the order of their labels. A sample of any
                other class is bad. By default they are the field's own names, sorted. For a
                validation set, pass the training Loader's `classes`.
            flip_pairs: For keypoints, the pairs of points that change places in a flip, such as
                `{"joints": [(1, 2), (3, 4)]}`.
            follows: For a field with an entry for each box, the name of that field of boxes. It is
                needed only if a sample has several fields of boxes.
            ignore: For a mask, the class of the pixels that padding adds. The default is 255, but 0
                for a mask of floats or bools and -1 for one of int8.
            channels: For a raster, how many channels it has. By default it has as many as the first
                samples.
        """
        options = classes, flip_pairs, follows, ignore, channels
        declared = declarations(self._message.declared, kinds, *options)
        twin = copy.copy(self)
        twin._message = copy.deepcopy(self._message)
        twin._message.ClearField("declared")
        twin._message.declared.extend(declared)
        return twin

    def select(self, ids: Iterable[int]) -> Source:
        """Returns a source of the samples with the given ids, in that order.

        Examples:
            >>> three = fl.sources.ImageFolder("data/shapes").select([200, 0, 100])

        Args:
            ids: A list, range or array of this source's ids. An id may come more than once. For a
                boolean mask, pass `np.flatnonzero(mask)`.
        """
        return _derived("Select", self, ids)

    def take(self, n: int) -> Source:
        """Returns a source of the first `n` samples.

        Examples:
            >>> first = fl.sources.ImageFolder("data/shapes").take(10)

        Args:
            n: How many to keep. A shorter source is kept whole.
        """
        return _derived("Take", self, n)

    def split(
        self, fractions: Sequence[float], seed: int = 0, by: str | None = None
    ) -> list[Source]:
        """Divides the samples at random, and returns a source for each part.

        Every sample is in exactly one part, and each part keeps this source's order. Every rank and
        every run gets the same split, as long as the samples stay the same.

        Examples:
            >>> photos = fl.sources.ImageFolder("data/shapes")
            >>> training, held_out = photos.split([0.9, 0.1], by="label")

        Args:
            fractions: Each part's share of the samples. They must add up to 1.
            seed: Decides the split. The Loader's seed has no effect on it.
            by: A field with one whole number or name for each sample, for a stratified split. Each
                class's count in a part is then within 1 of its fraction.
        """
        fractions = several(fractions)
        parts = range(max(len(fractions), 1))
        return [_derived("Split", self, fractions, part, seed, by) for part in parts]

    def filter(self, function: str | Callable[..., Any], fields: Sequence[str]) -> Source:
        """Returns a source of the samples for which `function(sample)` is true.

        Examples:
            >>> photos = fl.sources.ImageFolder("data/shapes")
            >>> two_classes = photos.filter(lambda sample: sample["label"] < 2, fields=["label"])

        Args:
            function: Takes a dict of one sample's `fields`, and must give the same answer each
                time. It runs once on every sample, and the index keeps its answers. Give it as for
                `feedline.ops.Map`.
            fields: The fields that the function needs. It gets them as a `Map` would: a class as
                its number, text as a string, and an image decoded.
        """
        return _derived("Filter", self, function, fields)

    def prepare(self, ops: Iterable[Any]) -> Source:
        """Returns a source whose samples have been through `ops`, once for all epochs and hosts.

        What the ops make is kept in the index, in a piece for each file. The other fields, such as
        images, are read from where they are.

        Examples:
            >>> texts = fl.sources.Table("data/corpus/*.jsonl", columns=["text"])
            >>> source = texts.prepare([fl.ops.Tokenize("data/corpus/tokenizer.json")])
            >>> with fl.Loader(fl.Pipeline(source), 4) as loader:
            ...     list(next(iter(loader)).keys())
            ['text', 'tokens']

        Args:
            ops: Any of `Tokenize`, `Chat`, `Truncate`, `PadTo` and `Map`. They must draw nothing,
                and give no media.
        """
        return _derived("Prepare", self, ops)

    def spans(
        self,
        field: str | Sequence[str],
        start: str | None,
        end: str | None = None,
        duration: str | None = None,
    ) -> Source:
        """Returns a source in which each sample is a part of its sound or video.

        The part is read by seeking, and equals that part of a decode from the start. A span that
        lies outside its recording makes a bad sample.

        Examples:
            >>> manifest = fl.sources.Table("data/recordings/speech.json")
            >>> source = manifest.spans("audio_filepath", "offset", duration="duration")
            >>> with fl.Loader(fl.Pipeline(source), 4, shuffle=False) as loader:
            ...     next(iter(loader))["audio_filepath"][0].shape
            (16000,)

        Args:
            field: The field of sound or video, or a list of several. It needs no `declare` if its
                name has the word "audio" or "video".
            start: The field that has each part's start: seconds, or text such as `1:02.5`. With
                None each begins at 0.
            end: The field that has its end.
            duration: In place of `end`, the field that has its duration. With neither, each part
                reaches to the end of its recording.
        """
        return _derived("Spans", self, field, start, end, duration)

    def repeat(self, n: int) -> Source:
        """Returns a source that has each sample `n` times in an epoch.

        Random ops draw anew for each repeat.

        Examples:
            >>> thrice = fl.sources.ImageFolder("data/shapes").repeat(3)

        Args:
            n: How many times each sample comes. For no end, use `Loader.stream`.
        """
        return _derived("Repeat", self, n)

    def balance(self, by: str = "label") -> Source:
        """Returns a mixture in which all the classes come equally often.

        An epoch is as long as this source. As with `Mix`, split, select or filter first, and
        balance the result.

        Examples:
            >>> balanced = fl.sources.ImageFolder("data/shapes").take(120).balance()

        Args:
            by: The field that has each sample's class.
        """
        return _derived("Balance", self, by)

    def column(self, name: str, **options: Any) -> Any:
        """Gives one small field of every sample, in the order of their ids. Nothing is decoded.

        Numbers and classes are an array, text and JSON an array of Python's values, and a field
        whose length varies a `Ragged`. It needs no rank.

        Examples:
            >>> import numpy as np
            >>> np.bincount(fl.sources.ImageFolder("data/shapes").column("label")).tolist()
            [100, 100, 100]

        Args:
            name: The field. It cannot be media or a list.
            **options: How a `Loader` reaches its server: `address`, `token`, `tls` and `timeout`.
        """
        # Sources are only data, and this is the one method that reads.
        from feedline.loader.column import column_of

        if unknown := options.keys() - {"address", "token", "tls", "timeout"}:
            raise SpecError(f"column takes no {min(unknown)}")
        return column_of(self, name, **options)

    def __repr__(self) -> str:
        given = written(self._message.declared).items()
        arguments = ", ".join(f"{key}={value!r}" for key, value in given)
        return super().__repr__() + (f".declare({arguments})" if arguments else "")


def _derived(name: str, *arguments: Any) -> Source:
    """By name, as those classes derive from Source."""
    builder: Callable[..., Any] = BUILDERS[name]
    source: Source = builder(*arguments)
    return source


def class_folder(
    root: PathLike, classes: Sequence[str] | None, exclude: str | Sequence[str] | None
) -> dict[str, Any]:
    """The arguments of a message for a folder with one subfolder for each class."""
    lists = {"classes": classes, "exclude": exclude}
    given = {key: several(each) for key, each in lists.items() if each is not None}
    return {"root": absolute(root), **given}


def patterns_of(given: Patterns, key: str = "pattern") -> dict[str, Any]:
    """The arguments of a message for one pattern, or for a list of them."""
    patterns = [absolute(each) for each in several(given)]
    if not patterns:
        raise SpecError("the list of files is empty")
    return {key: patterns[0], "more_patterns": patterns[1:] or None}


def with_one_list(arguments: dict[str, Any], key: str = "pattern") -> dict[str, Any]:
    """Undoes `patterns_of`."""
    if more := arguments.pop("more_patterns", None):
        arguments[key] = [arguments[key], *more]
    return arguments
