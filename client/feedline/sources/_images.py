"""Sources of images, with their labels, boxes or masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from feedline._builder import several
from feedline._checks import (
    check_class_folder,
    check_paths,
)
from feedline._paths import PathLike, absolute
from feedline.errors import SpecError
from feedline.sources._base import Source, class_folder
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_choice, check_range

__all__ = ["Coco", "ImageFolder", "ImageList", "ImageMasks", "RecordIO"]


class ImageFolder(Source):
    """`image` and `label` from one subfolder for each class, in torchvision's order.

    Pass the training loader's `classes` to keep its labels in a folder that lacks some. `exclude`
    has patterns, such as "*.heic", of the files and folders that are no part of the data set.
    """

    def __init__(
        self,
        root: PathLike,
        classes: Sequence[str] | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(**class_folder(root, classes, exclude))

    _check = staticmethod(check_class_folder)


class ImageList(Source):
    """`image` and `label` from an im2rec list: index, labels and path on each line.

    Paths are relative to `root`, by default the list's folder. With `detection`, the labels are
    MXNet's for detection, and the fields are `image`, `boxes` and `classes`.
    """

    def __init__(
        self, lst: PathLike, root: PathLike | None = None, detection: bool = False
    ) -> None:
        super().__init__(lst=absolute(lst), root=absolute(root), detection=detection)

    @staticmethod
    def _check(source: pb.ImageList) -> None:
        check_paths(lst=source.lst, root=source.root)


class RecordIO(Source):
    """`image` and `label` from an MXNet .rec file, in the file's order.

    With `idx`, the records that it lists; without, all of them. With `detection`, the fields are
    `image`, `boxes` and `classes`. `partial` says that `idx` is meant to stop before the end.
    """

    def __init__(
        self,
        rec: PathLike,
        idx: PathLike | None = None,
        detection: bool = False,
        *,
        partial: bool = False,
    ) -> None:
        stated = {"partial": partial} if partial else {}
        super().__init__(rec=absolute(rec), idx=absolute(idx), detection=detection, **stated)

    @staticmethod
    def _check(source: pb.RecordIO) -> None:
        check_paths(rec=source.rec, idx=source.idx)


class Coco(Source):
    """`image`, `boxes`, `classes`, `iscrowd`, `image_id` and `original_size` (height and width).

    Classes count from `first_class`, in the order of the categories' ids. Pass the training
    loader's `classes` to keep its labels in a file that lacks a category. `masks` and `keypoints`
    each add a field of that name, with an entry for each box.

    `drawn_on` is "stored" or "upright": how photographs that state a turn were shown to the
    annotator, for those whose annotations do not tell. `skip_unusable` leaves out the annotations
    that have no image, or nothing to make a box of.
    """

    def __init__(
        self,
        annotations: PathLike,
        images: PathLike,
        classes: Sequence[str] | None = None,
        first_class: int = 0,
        masks: bool = False,
        keypoints: bool = False,
        drawn_on: str | None = None,
        skip_unusable: bool = False,
    ) -> None:
        super().__init__(
            annotations=absolute(annotations),
            images=absolute(images),
            classes=None if classes is None else several(classes),
            first_class=first_class,
            masks=masks,
            keypoints=keypoints,
            drawn_on=drawn_on,
            skip_unusable=skip_unusable,
        )

    def _written(self) -> dict[str, Any]:
        return {key: value for key, value in super()._written().items() if value}

    @staticmethod
    def _check(source: pb.Coco) -> None:
        check_paths(annotations=source.annotations)
        check_paths(images=source.images)
        check_range("first_class", source.first_class, 0, 1000)
        if source.drawn_on:
            check_choice("drawn_on", source.drawn_on, "stored", "upright")


class ImageMasks(Source):
    """`image` and `mask`, from two folders whose files have the same names but for the suffix.

    Padding gives a mask the class `ignore`, by default 255. `dtype` is "uint8", "int32" or "int64".
    A suffix such as "_gtFine_labelIds.png" chooses the files that end in it, and is ignored in
    pairing them. `skip_unpaired` leaves out the masks that have no image.
    """

    def __init__(
        self,
        images: PathLike,
        masks: PathLike,
        ignore: int | None = None,
        dtype: str = "uint8",
        image_suffix: str | None = None,
        mask_suffix: str | None = None,
        skip_unpaired: bool = False,
    ) -> None:
        super().__init__(
            images=absolute(images),
            masks=absolute(masks),
            ignore=255 if ignore is None else ignore,
            ignore_is_default=ignore is None,
            dtype=dtype,
            image_suffix=image_suffix,
            mask_suffix=mask_suffix,
            skip_unpaired=skip_unpaired,
        )

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        if written.pop("ignore_is_default"):
            del written["ignore"]
        return {key: value for key, value in written.items() if value is not False}

    @staticmethod
    def _check(source: pb.ImageMasks) -> None:
        check_paths(images=source.images)
        check_paths(masks=source.masks)
        check_choice("dtype", source.dtype, "uint8", "int32", "int64")
        if source.dtype == "uint8" and not 0 <= source.ignore <= 255:
            raise SpecError(f'ignore={source.ignore} does not fit uint8; pass dtype="int64"')
        check_range("ignore", source.ignore, -(1 << 31), (1 << 31) - 1)
