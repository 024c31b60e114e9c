"""Renders a chat template as Transformers does, and notes which message each part came from."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from feedline.wire import limits

Message = dict[str, Any]
# The first character of a part of a text, and the one after its last.
Span = tuple[int, int]
# Today's date would change a sample from day to day. Llama's templates fall back on this one.
_DATE = datetime.datetime(2024, 7, 26)
_OF_DICTS = frozenset(dir(dict))
# What a template raises for a conversation that does not suit it.
FAULTS = (
    *(jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
    RecursionError,
)


class TooLongError(Exception):
    pass


class Rendering(NamedTuple):
    text: str
    # By a message's number: what the template wrote while its loop was at that message.
    turns: dict[int, Span]
    # What it wrote between `generation` tags.
    marked: list[Span]


class Template:
    """For one thread at a time."""

    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        # These two draw at random.
        del environment.filters["random"], environment.globals["lipsum"]
        environment.globals |= {"raise_exception": _raise, "strftime_now": _DATE.strftime}
        environment.filters |= {"tojson": _to_json, "_at": self._at, "_after": self._after}
        environment.on_mark = self._mark
        tree = environment.parse(source)
        self.has_marks = any(tree.find_all(nodes.ExtensionAttribute))
        self.names = {each.name for each in tree.find_all(nodes.Name)}
        self._template = environment.from_string(_Watching().visit(tree))
        self._start(())

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendering:
        self._start(messages)
        parts = []
        for part in self._template.generate(variables, messages=messages):
            parts.append(part)
            self._size += len(part)
            if self._size > limits.CONVERSATION_CHARACTERS:
                raise TooLongError
        return Rendering("".join(parts), self._turns, self._marked)

    def _start(self, messages: Sequence[Message]) -> None:
        self._numbers = {id(each): number for number, each in enumerate(messages)}
        self._size, self._turns, self._marked = 0, dict[int, Span](), list[Span]()
        # The outermost loop that is at a message, that message, and where its text began.
        self._open: tuple[int, int, int] | None = None

    def _at(self, item: Any, loop: int) -> None:
        if self._open and self._open[0] != loop:
            return
        self._after(None, loop)
        if (number := self._numbers.get(id(item))) is not None:
            self._open = loop, number, self._size

    def _after(self, _: Any, loop: int) -> None:
        if self._open and self._open[0] == loop:
            (_, number, start), self._open = self._open, None
            if start < self._size:
                self._turns[number] = start, self._size

    def _mark(self, text: str) -> None:
        self._marked.append((self._size, self._size + len(text)))


class _Environment(ImmutableSandboxedEnvironment):
    on_mark: Any

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox would first fail to find `message.role` as an attribute, which is slow."""
        if type(obj) is dict and attribute in obj and attribute not in _OF_DICTS:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _Generation(ext.Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]
    environment: _Environment

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Any) -> str:
        self.environment.on_mark(text := str(caller()))
        return text


class _Watching(NodeTransformer):
    """Has each loop say which item it is at, and when it has ended. That writes nothing."""

    _count = 0

    def visit_For(self, node: nodes.For) -> Any:
        def call(name: str, value: nodes.Expr) -> nodes.Node:
            told = nodes.Filter(value, name, [nodes.Const(self._count)], [], None, None)
            return nodes.ExprStmt(told).set_lineno(node.lineno)

        self.generic_visit(node)
        if not isinstance(node.target, nodes.Name):
            return node
        self._count += 1
        node.body.insert(0, call("_at", nodes.Name(node.target.name, "load")))
        return [node, call("_after", nodes.ContextReference())]


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
