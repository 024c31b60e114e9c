"""The arguments of `declare` and of `Map(kinds=)`, to and from their messages."""

from __future__ import annotations

import copy
import difflib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.spec.arguments import check_field_names
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb

# Each kind as users spell it.
KIND_NAMES = {
    number: name.removeprefix("KIND_").lower().replace("_", "-")
    for name, number in pb.Kind.items()
    if number != pb.KIND_UNSPECIFIED
}
# Of `declare`, as a pipeline file spells them.
ARGUMENTS = ["kinds", "classes", "flip_pairs", "follows", "ignore", "channels"]
_OF_BOXES = (pb.KIND_PER_BOX, pb.KIND_INSTANCE_MASKS, pb.KIND_KEYPOINTS, pb.KIND_CLASS)


def declarations(
    earlier: Iterable[pb.Declaration],
    kinds: Mapping[str, str] | None,
    classes: Mapping[str, Sequence[str]] | None = None,
    flip_pairs: Mapping[str, Sequence[Sequence[int]]] | None = None,
    follows: Mapping[str, str] | None = None,
    ignore: Mapping[str, int] | None = None,
    channels: Mapping[str, int] | None = None,
) -> list[pb.Declaration]:
    """Adds to the earlier ones. A field that is named only by an option gets that option's kind."""
    found = {each.field: copy.deepcopy(each) for each in earlier}
    for name, spelling in _by_field("kinds", kinds):
        entry = _declaration(name, spelling)
        if name not in found or kind_of(found[name]) != kind_of(entry):
            found[name] = entry
    for name, names in _by_field("classes", classes):
        if isinstance(names, str | set | frozenset) or not several(names) or names is None:
            raise SpecError(f"the classes of {name!r} must be a list of names, in their order")
        entry = found.setdefault(name, pb.Declaration(field=name, kind=pb.KIND_CLASS))
        entry.classes[:] = map(str, several(names))
    for name, pairs in _by_field("flip_pairs", flip_pairs):
        entry = found.setdefault(name, pb.Declaration(field=name, kind=pb.KIND_KEYPOINTS))
        try:
            entry.flip_pairs[:] = [operator.index(n) for a, b in pairs for n in (a, b)]
        except (TypeError, ValueError):
            raise SpecError(
                f"the flip_pairs of {name!r} must be pairs of keypoints' numbers, such as [(1, 2)]"
            ) from None
    for name, boxes in _by_field("follows", follows):
        entry = found.setdefault(name, pb.Declaration(field=name, kind=pb.KIND_PER_BOX))
        entry.follows = str(boxes)
    for option, given, kind in (
        ("ignore", ignore, pb.KIND_MASK),
        ("channels", channels, pb.KIND_RASTER),
    ):
        for name, number in _by_field(option, given):
            entry = found.setdefault(name, pb.Declaration(field=name, kind=kind))
            try:
                setattr(entry, option, operator.index(number))
            except (TypeError, ValueError):
                raise SpecError(f"{option} of {name!r} cannot be {number!r:.60}") from None
    check_declarations(declared := list(found.values()))
    return declared


def check_declarations(declared: Sequence[pb.Declaration]) -> None:
    check_field_names([each.field for each in declared])
    for each in declared:
        if each.kind not in KIND_NAMES:
            raise SpecError(f"this server does not know the kind of {each.field!r}; upgrade it")
        for option, is_given, kinds in (
            ("classes", each.classes, [pb.KIND_CLASS]),
            ("flip_pairs", each.flip_pairs, [pb.KIND_KEYPOINTS]),
            ("follows", each.follows, _OF_BOXES),
            ("ignore", each.HasField("ignore"), [pb.KIND_MASK]),
            ("channels", each.HasField("channels"), [pb.KIND_RASTER]),
        ):
            if is_given and each.kind not in kinds:
                raise SpecError(
                    f"{option} names {each.field!r}, which is declared as "
                    f"{kind_of(each)}, not as {KIND_NAMES[kinds[0]]}"
                )
        if len(set(each.classes)) < len(each.classes):
            raise SpecError(f"the classes of {each.field!r} name a class twice")
        if len(set(each.flip_pairs)) < len(each.flip_pairs) or len(each.flip_pairs) % 2:
            raise SpecError(f"in the flip_pairs of {each.field!r}, a keypoint can be in one pair")


def written(declared: Sequence[pb.Declaration]) -> dict[str, dict[str, Any]]:
    """The arguments of `declare` that would make these again."""
    arguments: dict[str, dict[str, Any]] = {
        "kinds": {each.field: kind_of(each) for each in declared},
        "classes": {each.field: list(each.classes) for each in declared if each.classes},
        "flip_pairs": {each.field: pairs_of(each) for each in declared if each.flip_pairs},
        "follows": {each.field: each.follows for each in declared if each.follows},
        "ignore": {each.field: each.ignore for each in declared if each.HasField("ignore")},
        "channels": {each.field: each.channels for each in declared if each.HasField("channels")},
    }
    return {key: value for key, value in arguments.items() if value}


def kind_of(declaration: pb.Declaration) -> str:
    """As users spell it."""
    name = KIND_NAMES[declaration.kind]
    return f"list[{name}]" if declaration.is_list else name


def item_kind(kind: str) -> str:
    """The "image" of "list[image]". It is empty for a kind that is no list."""
    return kind[5:-1] if kind.startswith("list[") and kind.endswith("]") else ""


def pairs_of(declaration: pb.Declaration) -> list[tuple[int, int]]:
    return list(zip(declaration.flip_pairs[::2], declaration.flip_pairs[1::2], strict=True))


def _by_field(option: str, given: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(given, Mapping | None):
        raise SpecError(f"{option} must be a dict whose keys are fields' names, not {given!r:.80}")
    check_field_names(list(given or ()))
    return (given or {}).items()


def _declaration(field: str, spelling: object) -> pb.Declaration:
    whole = str(spelling).lower().replace("_", "-").replace(" ", "")
    name = item_kind(whole) or whole
    for number, known in KIND_NAMES.items():
        if name == known:
            return pb.Declaration(field=field, kind=number, is_list=name != whole)
    nearest = difflib.get_close_matches(name, KIND_NAMES.values(), 1)
    raise SpecError(
        f"{field!r} is declared as {spelling!r:.60}, which is no kind; "
        + "".join(f"did you mean {each!r}? " for each in nearest)
        + f"the kinds are {', '.join(KIND_NAMES.values())}, and lists of one, such as list[image]"
    )
