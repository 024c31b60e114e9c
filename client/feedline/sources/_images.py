"""Sources of images, with their labels, boxes or masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.sources._base import Patterns, Source, class_folder, patterns_of, with_one_list
from feedline.spec.arguments import (
    PathLike,
    absolute,
    check_class_folder,
    check_paths,
    check_patterns,
)
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_choice, check_name, check_range

__all__ = ["Coco", "ImageFolder", "ImageList", "ImageMasks", "Images", "RecordIO", "Yolo"]


class ImageFolder(Source):
    """Images in a folder that has one subfolder for each class.

    The fields are `image` and `label`. Samples are numbered by sorted class and then by path, as in
    torchvision. A folder is refused if files that look like data would be left out.

    Examples:
        >>> source = fl.sources.ImageFolder("data/shapes", exclude="/square")
        >>> with fl.Loader(fl.Pipeline(source), 4) as loader:
        ...     list(loader.classes)
        ['hexagon', 'triangle']

    Args:
        root: The folder. A class's files may be at any depth in its subfolder.
        classes: The subfolders' names, in the order of their labels. The default is all of them,
            sorted. For a validation folder, which may lack a class, pass the training Loader's
            `classes`.
        exclude: Patterns of the files and folders to leave out, such as `"*.heic"`. A pattern
            matches at any depth, or only from `root` if it begins with `/`. `*` and `?` match
            within one name, and case is ignored.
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


class Images(Source):
    """Images with no labels, as for prediction or self-supervised training.

    The one field is `image`. Samples are numbered by pattern, and then by sorted folder and name
    for a folder, or by sorted path for a glob. It is refused if a file is named twice, or if files
    that look like data would be left out.

    Examples:
        >>> source = fl.sources.Images("data/shapes/square/*")
        >>> with fl.Loader(fl.Pipeline(source), 4) as loader:
        ...     list(next(iter(loader)))
        ['image']

    Args:
        pattern: A folder, whose images may be at any depth; a file; a pattern with globs or braces,
            such as `"photos/**/*.jpg"`; or a list of those.
    """

    def __init__(self, pattern: Patterns) -> None:
        super().__init__(**patterns_of(pattern))

    def _written(self) -> dict[str, Any]:
        return with_one_list(super()._written())

    @staticmethod
    def _check(source: pb.Images) -> None:
        check_patterns(source.pattern, source.more_patterns)


class ImageList(Source):
    """Images that are named in a .lst file, as MXNet's im2rec writes it.

    The fields are `image` and `label`. Samples are numbered by line.

    Examples:
        >>> source = fl.sources.ImageList("data/formats/train.lst")

    Args:
        lst: The list. Each line has an index, the labels and a path, with tabs between them.
        root: The folder that the paths start from. The default is the list's own folder.
        detection: Whether the labels are in MXNet's form for detection. The fields are then
            `image`, `boxes` and `classes`. Such a label has the header's length, each box's length,
            the rest of the header, and then a class and four corners from 0 to 1 for each box.
    """

    def __init__(
        self, lst: PathLike, root: PathLike | None = None, detection: bool = False
    ) -> None:
        super().__init__(lst=absolute(lst), root=absolute(root), detection=detection)

    @staticmethod
    def _check(source: pb.ImageList) -> None:
        check_paths(lst=source.lst, root=source.root)


class RecordIO(Source):
    """Images in an MXNet .rec file.

    The fields are `image` and `label`. Samples are numbered by their place in the file. If records
    have different numbers of labels, `label` is ragged. In an InsightFace file, each image's label
    is its person's id.

    Examples:
        >>> source = fl.sources.RecordIO("data/formats/train.rec")

    Args:
        rec: The .rec file.
        idx: An .idx file that lists the records to read. By default all are read.
        detection: Whether the labels are in MXNet's form for detection, as in `ImageList`. The
            fields are then `image`, `boxes` and `classes`.
        partial: Accepts an `idx` that lists every record up to some point and then stops. By
            default that is refused, because the file may have been cut off.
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
    """Images with annotations in COCO's format. Any file that pycocotools opens works, LVIS too.

    The fields are `image`, `boxes`, `classes`, `iscrowd`, `image_id` and `original_size` (height
    and width). Boxes are `x0, y0, x1, y1` in pixels. Crowd boxes are kept, and marked in `iscrowd`.
    Samples are numbered by the file's `images` list.

    An image is a bad sample if one of its annotations is malformed. It is also bad if its size is
    not the stated one, because its boxes would be misplaced.

    Examples:
        >>> source = fl.sources.Coco("data/scenes/instances.json", "data/scenes/images", masks=True)

    Args:
        annotations: The JSON file.
        images: The folder that its file names start from.
        classes: The categories' names, in the order of their labels. The default is the file's
            categories, sorted by id. For a validation file, which may lack a category, pass the
            training Loader's `classes`.
        first_class: The label of the first category. Pass 1 if the model keeps 0 for the
            background.
        masks: Adds the field `masks`, with an instance mask for each box.
        keypoints: Adds the field `keypoints`, with the x, y and visibility of each box's points.
        drawn_on: For photographs that state a turn in their EXIF data, whether the annotations were
            drawn on the `"stored"` pixels or on the `"upright"` picture. It is needed only if the
            annotations do not show which.
        skip_unusable: Leaves out the annotations that have no image, or nothing to make a box of.
            By default they are refused.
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


class Yolo(Source):
    """A data set in YOLO's format, as Ultralytics' tools and Roboflow save it.

    The fields are `image`, `boxes` and `classes`. Labels with polygons add `masks`, and a
    `kpt_shape` adds `keypoints`. Boxes are `x0, y0, x1, y1` in pixels. Samples are numbered by
    sorted path within a folder, and in order within a list.

    An image with no label file has no objects. An image is a bad sample if a line of its label file
    is malformed or out of range.

    Examples:
        >>> source = fl.sources.Yolo("data/yolo/data.yaml", split="val")

    Args:
        yaml: The file that names the classes and the splits, which is often `data.yaml`.
        split: Its key for the images to read, such as `"train"`, `"val"` or `"test"`.
        masks: Whether to give `masks`. By default it does if the split has any polygon. Pass
            `False` to train a detector on such labels, as masks take time to draw.
    """

    def __init__(self, yaml: PathLike, split: str = "train", masks: bool | None = None) -> None:
        super().__init__(yaml=absolute(yaml), split=split, masks=masks)

    @staticmethod
    def _check(source: pb.Yolo) -> None:
        check_paths(yaml=source.yaml)
        check_name("split", source.split)


class ImageMasks(Source):
    """Images and their segmentation masks, in two folders.

    The fields are `image` and `mask`. An image and its mask have the same path within their
    folders, apart from the suffix. Samples are numbered by sorted path, and images that have no
    mask are left out.

    A mask is a palette, grey or 16-bit image of its image's size. It is a bad sample if it is in
    colour, is a JPEG, or has classes that differ only in alpha.

    Examples:
        >>> source = fl.sources.ImageMasks("data/formats/images", "data/formats/masks")

    Args:
        images: The folder of images.
        masks: The folder of masks.
        ignore: The class of the pixels that padding adds to a mask. The default is 255.
        dtype: The masks' type in a batch: `"uint8"`, `"int32"` or `"int64"`.
        image_suffix: Reads only the images whose names end in this, and pairs them without it. For
            Cityscapes it is `"_leftImg8bit.png"`.
        mask_suffix: The same for the masks. For Cityscapes it is `"_gtFine_labelIds.png"`.
        skip_unpaired: Leaves out the masks that have no image, and the files among the masks that
            are in no known format. By default they are refused.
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
