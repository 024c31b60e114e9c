"""torchvision's ImageFolder as a list of files and ops, which is several times as fast."""

from __future__ import annotations

import bisect
import functools
import io
import logging
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedline.ops import Normalize, Op
from feedline.ops._transforms import called, converted

_log = logging.getLogger(__name__)
# The last is 0 in a row that stands for no sample.
FIELDS = ("image", "label", "is_sample")
_FOLDERS = "torchvision.datasets.folder"
_END_OF_PNG = b"IEND\xaeB`\x82"


@dataclass(frozen=True)
class Files:
    """It needs no torch, so the processes that read it start at once."""

    paths: list[str]
    labels: list[int]
    classes: Sequence[str]
    # Pillow's setting in the trainer.
    takes_truncated: bool

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        data = Path(self.paths[index]).read_bytes()
        image = data if _is_usual(data) else self._by_pillow(self.paths[index])
        return dict(zip(FIELDS, (image, self.labels[index], 1), strict=True))

    def _by_pillow(self, path: str) -> bytes:
        from PIL import Image, ImageFile

        ImageFile.LOAD_TRUNCATED_IMAGES = self.takes_truncated
        pixels = Image.open(path).convert("RGB")
        pixels.save(file := io.BytesIO(), "PNG", compress_level=0, icc_profile=None)
        return file.getvalue()


def _is_usual(data: bytes) -> bool:
    """Feedline would scale deep values where Pillow clips them, and refuses a file that is cut."""
    if data.startswith(b"\x89PNG"):
        return data.endswith(_END_OF_PNG) and data[24] <= 8
    return data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")


class _OwnCodeError(Exception):
    pass


def as_files_and_ops(dataset: Any) -> tuple[Files, list[Op]] | None:
    """None unless they do exactly the work of this folder, or of these subsets or joins of some."""
    if _FOLDERS not in sys.modules or not (folders := _folders_in(dataset)):
        return None
    try:
        ops, *others = map(_ops_of, folders)
        if any(each != ops for each in others):
            raise _OwnCodeError("its parts have different transforms")
        samples = _samples_of(dataset)
        if not samples or any(type(label) is not int for _, label in samples):
            raise _OwnCodeError("its labels are not whole numbers")
    except _OwnCodeError as cause:
        _say_once(logging.WARNING, f"runs as Python code, which is slower than ops, as {cause}")
        return None
    _say_once(logging.INFO, f"runs as the ops {', '.join(type(op).__name__ for op in ops)}")
    paths, labels = [str(path) for path, _ in samples], [label for _, label in samples]
    takes_truncated = getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False)
    return Files(paths, labels, getattr(dataset, "classes", ()), takes_truncated), ops


@functools.cache
def _say_once(level: int, text: str) -> None:
    """A data set is looked at again in each epoch."""
    _log.log(level, "the ImageFolder %s", text, extra={"event": "image_folder"})


def _folders_in(dataset: Any) -> list[Any]:
    """None of them if there is any other data set among them."""
    data = sys.modules["torch.utils.data"]
    if type(dataset) is data.Subset:
        return _folders_in(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        parts = [*map(_folders_in, dataset.datasets)]
        return [folder for each in parts for folder in each] if all(parts) else []
    return [dataset] if type(dataset) is sys.modules[_FOLDERS].ImageFolder else []


def path_in(dataset: Any, index: int) -> str | None:
    """The file of a sample of torchvision's folders, or of subsets or joins of them."""
    data, module = sys.modules["torch.utils.data"], sys.modules.get(_FOLDERS)
    if type(dataset) is data.Subset:
        return path_in(dataset.dataset, dataset.indices[index])
    if type(dataset) is data.ConcatDataset:
        index, ends = operator.index(index) % len(dataset), dataset.cumulative_sizes
        part = bisect.bisect_right(ends, index)
        return path_in(dataset.datasets[part], index - (ends[part - 1] if part else 0))
    # A subclass with its own `__getitem__` may number its samples in any way.
    if module and type(dataset).__getitem__ is module.DatasetFolder.__getitem__:
        return str(dataset.samples[index][0])
    return None


def _ops_of(folder: Any) -> list[Op]:
    module = sys.modules[_FOLDERS]
    if folder.loader not in (module.default_loader, module.pil_loader):
        raise _OwnCodeError("it has a loader of its own")
    if folder.target_transform is not None:
        raise _OwnCodeError("it has a target_transform")
    ops, rest = ([], []) if folder.transform is None else converted(folder.transform)
    if rest:
        raise _OwnCodeError(f"these steps have no ops: {called(rest)}")
    if not any(isinstance(op, Normalize) for op in ops):
        raise _OwnCodeError("it gives PIL images")
    return ops


def _samples_of(dataset: Any) -> Sequence[tuple[Any, Any]]:
    """From `samples`, which users edit, and not from the folder itself."""
    data = sys.modules["torch.utils.data"]
    if type(dataset) is data.Subset:
        every = _samples_of(dataset.dataset)
        try:
            return [every[operator.index(each)] for each in dataset.indices]
        except (IndexError, TypeError):
            raise _OwnCodeError("a Subset has an index that is no sample's") from None
    if type(dataset) is data.ConcatDataset:
        return [each for part in dataset.datasets for each in _samples_of(part)]
    samples: Sequence[tuple[Any, Any]] = dataset.samples
    return samples
