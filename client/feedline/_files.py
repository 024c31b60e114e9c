"""Pipeline files. YAML's parser reads JSON too, and knows the line of every key."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import inspect
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline import ops, sources, validation
from feedline.errors import SpecError, needed
from feedline.ops._base import messages_of
from feedline.spec import declarations
from feedline.spec.arguments import is_template_text
from feedline.spec.builder import BUILDERS, Builder
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.urls import URL_STARTS

FORMAT_VERSION = 1
_PATHS = {
    "root",
    "lst",
    "rec",
    "idx",
    "annotations",
    "images",
    "masks",
    "path",
    "tokenizer",
    "pattern",
    "vocabulary",
    "yaml",
}
# Lists of names, in which `no` and `007` are text.
_NAMES = {"classes", "exclude", "vocabulary", "columns", "fields", "ragged", "header"}
_MOST_NODES = 1_000_000
_MOST_IDS_WRITTEN_OUT = 1000


def _builders(base: type[Builder]) -> dict[str, Any]:
    return {key: BUILDERS[name] for name, key in base._members().items()}


def save(
    path: Path, source: Builder, steps: Collection[Builder], exif: bool, geometry: bool
) -> None:
    document: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "source": _plain(source, path),
        "ops": _plain(list(steps), path),
    }
    if not exif:
        document["exif"] = False
    if geometry:
        document["geometry"] = True
    if path.suffix.lower() == ".json":
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    else:
        yaml = needed("yaml", "yaml", "a YAML file")
        text = yaml.safe_dump(
            document, sort_keys=False, allow_unicode=True, default_flow_style=None
        )
    path.write_text(text, "utf-8")


def _plain(value: Any, path: Path) -> Any:
    if isinstance(value, Builder):
        arguments = value._written()
        if isinstance(value, sources.Select) and len(arguments["ids"]) > _MOST_IDS_WRITTEN_OUT:
            arguments["ids"] = _saved_beside(path, arguments["ids"])
        written = {value._message.WhichOneof("kind"): _plain(arguments, path)}
        if declared := declarations.written(getattr(value._message, "declared", ())):
            written["declare"] = _plain(declared, path)
        return written
    if isinstance(value, dict):
        return {key: _plain(item, path) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(item, path) for item in value] if isinstance(value, list | tuple) else value


def _saved_beside(path: Path, ids: Any) -> str:
    """It is named by its content, so that saving another pipeline never changes this one."""
    name = f"{path.stem}-ids-{hashlib.sha256(ids).hexdigest()[:12]}.npy"
    np.save(path.with_name(name), ids)
    return name


def _is_null(node: Any) -> bool:
    return bool(node.tag.endswith(":null"))


class Parser:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._yaml = needed("yaml", "yaml", "reading a pipeline file")
        self._nodes = 0

    def parse(self) -> tuple[sources.Source, list[ops.Op], bool, bool]:
        try:
            if self._path.stat().st_size > 4 * limits.SPEC_BYTES:
                raise ValueError(f"it is over {4 * limits.SPEC_BYTES} bytes")
            text = self._path.read_text("utf-8-sig")
            # JSON may be indented with tabs, and has none inside a string.
            text = text.replace("\t", " ") if text.lstrip().startswith("{") else text
            top = self._yaml.compose(text, self._yaml.SafeLoader)
            if top is None:
                raise ValueError("it is empty")
            return self._pipeline(top)
        except SpecError:
            raise
        except RecursionError:
            raise SpecError(f"{self._path} is nested too deep, or holds itself") from None
        except (OSError, ValueError, self._yaml.YAMLError) as error:
            raise SpecError(
                f"cannot read the pipeline {self._path}: {' '.join(str(error).split())}"
            ) from None

    def _pipeline(self, top: Any) -> tuple[sources.Source, list[ops.Op], bool, bool]:
        parts = self._mapping(top, ["version", "source", "ops", "exif", "geometry"])
        if "version" in parts and (version := str(parts["version"].value)) != str(FORMAT_VERSION):
            raise self._error(
                parts["version"],
                f"version {version!r:.40} is not {FORMAT_VERSION}; upgrade Feedline",
            )
        if "source" not in parts:
            raise self._error(top, "it has no source")
        source = self._source(parts["source"])
        steps = self._ops(parts["ops"]) if "ops" in parts else []
        whole = pb.Pipeline(source=source._message, ops=messages_of(steps[: limits.OPS]))
        for place, op in enumerate(whole.ops):
            with self._at(parts["ops"].value[place]):
                validation.check_units(op, whole)
        flags = {"exif": True, "geometry": False}
        for name in flags.keys() & parts.keys():
            flags[name] = self._value(parts[name])
            if not isinstance(flags[name], bool):
                raise self._error(parts[name], f"{name} must be true or false")
        return source, steps, flags["exif"], flags["geometry"]

    def _source(self, node: Any) -> sources.Source:
        builders = _builders(sources.Source)
        parts = {} if node.id == "scalar" else self._mapping(node, [*builders, "declare"])
        declare = parts.get("declare")
        source: sources.Source = self._builder(node, builders, "declare")
        if declare is None:
            return source
        if all(each.id == "scalar" for each in self._mapping(declare, None).values()):
            given = {"kinds": declare}  # The short form, which has the kinds alone.
        else:
            given = self._mapping(declare, declarations.ARGUMENTS)
        arguments = {key: self._argument(key, each, False) for key, each in given.items()}
        with self._at(declare):
            return source.declare(**arguments)

    def _ops(self, node: Any) -> list[ops.Op]:
        if node.id != "sequence" and self._value(node) is not None:
            raise self._error(node, "ops must be a list, with a dash before each op")
        return [
            self._builder(each, _builders(ops.Op)) for each in node.value if node.id == "sequence"
        ]

    def _builder(self, node: Any, builders: dict[str, Any], *beside: str) -> Any:
        if node.id == "scalar":  # An op with no arguments.
            named = {self._key(node, builders): None}
        else:
            named = self._mapping(node, [*builders, *beside])
            named = {key: each for key, each in named.items() if key not in beside}
        if len(named) != 1:
            raise self._error(node, "give one name here, with its arguments indented below it")
        ((name, given),) = named.items()
        parameters = inspect.signature(builders[name].__init__).parameters.values()
        open_ended = any(each.kind == each.VAR_KEYWORD for each in parameters)
        keys = None if open_ended else [each.name for each in parameters][1:]
        nodes: dict[str, Any] = (
            {} if given is None or _is_null(given) else self._mapping(given, keys)
        )
        is_source = issubclass(builders[name], sources.Source)
        # A switch may have the name that a path has in another source.
        switches = [each.name for each in parameters if str(each.annotation).startswith("bool")]
        plain = nodes if open_ended else switches
        arguments = {
            key: self._value(each) if key in plain else self._argument(key, each, is_source)
            for key, each in nodes.items()
        }
        with self._at(node):
            return builders[name](**arguments)

    @contextlib.contextmanager
    def _at(self, node: Any) -> Iterator[None]:
        """Adds the file and the line to a wrong argument's error."""
        try:
            yield
        except (TypeError, SpecError) as error:
            raise self._error(node, str(error).replace(".__init__()", "")) from None

    def _argument(self, key: str, node: Any, is_source: bool) -> Any:
        if key == "ops":
            return self._ops(node)
        if key == "source":
            return self._source(node)
        if key == "sources" and node.id == "sequence":
            return list(map(self._source, node.value))
        if key == "parts":
            return {name: self._source(each) for name, each in self._mapping(node, None).items()}
        if key == "ids" and node.id == "scalar" and isinstance(self._value(node), str):
            return self._ids_in(node)
        if key == "views":
            return {name: self._ops(each) for name, each in self._mapping(node, None).items()}
        if key in ("classes", "follows", "columns") and node.id == "mapping":
            by_field = self._mapping(node, None).items()
            return {name: self._argument(key, each, False) for name, each in by_field}
        if (
            key in ("follows", "columns", "by", "field", "output", "pair")
            and node.id == "scalar"
            and not _is_null(node)
        ):
            return node.value
        if key in _NAMES and node.id == "sequence" and all(n.id == "scalar" for n in node.value):
            return [each.value for each in node.value]
        value = self._value(node)
        if key == "template" and isinstance(value, str) and not is_template_text(value):
            return self._located(value)
        if (
            (is_source or key == "tokenizer")
            and key in _PATHS
            and node.id == "scalar"
            and value is not None
        ):
            return self._located(node.value)
        if is_source and key in ("pattern", "path") and node.id == "sequence":
            return [self._argument(key, each, True) for each in node.value]
        return value

    def _located(self, path: str) -> str:
        return (
            path if path.startswith((*URL_STARTS, "~")) else os.path.join(self._path.parent, path)
        )

    def _ids_in(self, node: Any) -> Any:
        try:
            return np.load(os.path.expanduser(self._located(node.value)), "r")
        except (OSError, ValueError, EOFError) as error:
            raise self._error(node, f"ids must be a list or a .npy file ({error})") from None

    def _value(self, node: Any) -> Any:
        self._count(node)
        if node.id == "sequence":
            return [self._value(each) for each in node.value]
        if node.id == "mapping":
            return {key: self._value(each) for key, each in self._mapping(node, None).items()}
        # PyYAML takes 1e-3 for text.
        if node.style is None and re.fullmatch(r"-?[\d.]+[eE][-+]?\d+", node.value):
            return float(node.value)
        return self._yaml.constructor.SafeConstructor().construct_object(node)

    def _mapping(self, node: Any, keys: Collection[str] | None) -> dict[str, Any]:
        self._count(node)
        if node.id != "mapping":
            raise self._error(
                node, f"expected keys with values, such as {next(iter(keys or ['key']))}: ..."
            )
        found = {}
        for key, value in node.value:
            if (name := self._key(key, keys)) in found:
                raise self._error(key, f"{name!r} is given twice")
            found[name] = value
        return found

    def _key(self, node: Any, keys: Collection[str] | None) -> str:
        name = str(node.value)
        if keys is None:
            return name
        # So that an op can be spelt as in Python too.
        spellings = {key.replace("_", ""): key for key in keys}
        if key := spellings.get(name.lower().replace("_", "")):
            return key
        if "source" in keys and name in ("path", "train", "val", "names", "nc"):
            remedy = f"a file that has `source: {{yolo: {{yaml: {self._path}}}}}`"
            raise self._error(node, f"this looks like a YOLO data set; its pipeline is {remedy}")
        nearest = difflib.get_close_matches(name.lower(), list(keys), 1, 0)
        raise self._error(
            node, f"unknown key {name[:60]!r}" + "".join(f"; did you mean {n!r}?" for n in nearest)
        )

    def _count(self, node: Any) -> None:
        self._nodes += 1  # Aliases can make a small file huge.
        if self._nodes > _MOST_NODES:
            raise self._error(node, f"it expands to over {_MOST_NODES} values")

    def _error(self, node: Any, problem: str) -> SpecError:
        return SpecError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")
