"""Finds what the model itself would write in each of the assistant's turns.

That is the turn's text, less the start of it that the template's generation prompt supplies. The
template is first tried on made-up conversations, in which it is known who says what.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from feedline_server.codecs.chat.template import FAULTS, Message, Rendering, Span, Template

_TAG = re.compile(r"<[^<>\s]+>")
# Two texts that part inside a tag or a word do not share its start.
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_CALL = {"id": "call00001", "type": "function", "function": {"name": "Called", "arguments": {}}}
_TOOL = {"name": "Offered", "description": "", "parameters": {"type": "object", "properties": {}}}
_OFFERING = {"tools": [{"type": "function", "function": _TOOL}]}
Variables = Mapping[str, Any]


class UnclearError(Exception):
    """The message says what the template does that hides the assistant's part."""


class Turns:
    def __init__(self, source: str, variables: Variables) -> None:
        """`variables` are the template's, apart from the conversation."""
        self._template = Template(source)
        self.names = self._template.names
        self._variables = {"tools": None, "documents": None, **variables}
        self._eos = str(variables.get("eos_token", ""))
        # Some templates take only a list of parts as a message's content, and some only text.
        parts = [{"type": "text", "text": "Asked"}]
        self.takes_parts = self._shows("Asked", [{"role": "user", "content": parts}], "'text'")
        takes_text = self._shows("Asked", [{"role": "user", "content": "Asked"}])
        self.needs_parts = self.takes_parts and not takes_text
        image = {"role": "user", "content": [{"type": "image"}, *parts]}
        self.shows_images = self.takes_parts and self._differ(image, {**image, "content": parts})
        self.shows_calls = self._shows("Called", self._with_call())
        self._prompts = functools.lru_cache(64)(self._prompt)

    def render(
        self, messages: Sequence[Message], more: Variables, prompts: bool = False
    ) -> Rendering:
        variables = {**self._variables, **more, "add_generation_prompt": prompts}
        return self._template.render(messages, variables)

    def check(self) -> None:
        """Raises UnclearError unless it finds just the assistant's part of a made-up dialogue."""
        rendering = self.render(messages := self._dialogue(), {})
        found = [
            re.findall(r"(?:Asked|Said)\d", "".join(rendering.text[slice(*span)] for span in own))
            for own in self.spans(messages, {}, rendering).values()
        ]
        # Marks say what their author means to be learnt.
        if found != [["Said0"], ["Said1"]] and not self._template.has_marks:
            raise UnclearError("does not write each message in a turn of its own")

    def spans(
        self, messages: Sequence[Message], more: Variables, rendering: Rendering
    ) -> dict[int, list[Span]]:
        """By the number of each of the assistant's messages."""
        numbers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        text, has_marks = rendering.text, self._template.has_marks
        if has_marks:
            found = _marked(numbers, rendering)
        else:
            found = {n: self._turn(messages, more, rendering, n) for n in numbers}
        settings = json.dumps({k: v for k, v in more.items() if k != "tools"}) if more else "{}"
        for number, spans in found.items():
            (start, stop), prompts = spans[0], [self._prompts(settings, False)]
            if number and messages[number - 1]["role"] == "tool":
                prompts.append(self._prompts(settings, True))
            opening = min(rendering.turns.get(number, spans[0])[0], start)
            shared = max(_shared(each, text, opening, stop) for each in prompts)
            # Two line ends are one token, which here begins in the prompt.
            is_empty = text.startswith("\n\n</", opening + shared - 1) and not has_marks
            # A block that the prompt opens, and that goes on otherwise here, is the model's own.
            block = (
                -1 if shared in map(len, prompts) else text.find("\n<", opening, opening + shared)
            )
            spans[0] = max(start, opening + shared + is_empty if block < 0 else block + 1), stop
            spans[-1] = spans[-1][0], self._end_of_turn(text, *spans[-1])
        return found

    def _turn(
        self, messages: Sequence[Message], more: Variables, rendering: Rendering, number: int
    ) -> list[Span]:
        text, turns = rendering.text, rendering.turns
        if number not in turns:
            before = self.render(messages[:number], more, prompts=True).text
            through = self.render(messages[: number + 1], more).text
            if not (through.startswith(before) and text.startswith(through)):
                raise UnclearError("writes earlier turns differently when later ones follow")
            return [(len(before), len(through))]
        start, stop = turns[number]
        following = messages[number + 1 : number + 2]
        if not following or following[0]["role"] != "tool" or number + 1 in turns:
            return [(start, stop)]
        # The tools' results may lie inside this turn, as in Gemma's, and its text after them.
        others = [each for n, each in enumerate(messages) if n <= number or n in turns]
        shared, content = 0, others[number].get("content")
        for message in others[number], others[number] | {"content": ""}:
            alone = self.render([*others[:number], message, *others[number + 1 :]], more)
            own = alone.text[slice(*alone.turns.get(number, (0, 0)))]
            shared = max(shared, _shared(own, text, start, stop))
        said = content[0].get("text", "") if content and isinstance(content, list) else content
        later = text.rfind(said.strip(), start + shared, stop) if said and said.strip() else -1
        return [(start, start + shared), *[(later, stop)] * (later >= 0)]

    def _end_of_turn(self, text: str, start: int, stop: int) -> int:
        """So that the turn takes in the token that ends it."""
        if not self._closes_turns:
            return tag.end() if (tag := _TAG.match(text, stop)) else stop
        if not self._eos or self._template.has_marks:
            return stop
        if len(text) - stop == len(self._eos) and text.endswith(self._eos):
            return len(text)
        # As in TRL, a line end counts where the template writes it as a part of that token.
        own = text[start:stop].rstrip(" \n" if "eos_token" in self.names else " ")
        return start + len(own) if own.endswith(self._eos) else stop

    @functools.cached_property
    def _closes_turns(self) -> bool:
        """GLM's turns are ended only by the tag that opens the next."""
        rendering = self.render(self._dialogue(), {})
        own = _marked([1, 3], rendering).get(1, []) or [rendering.turns.get(1, (0, 0))]
        return not rendering.text[slice(*own[-1])].rstrip().endswith("Said0")

    def _prompt(self, settings: str, follows_tool: bool) -> str:
        """What the template writes to have the model begin a turn."""
        more, messages = json.loads(settings), self._dialogue()[:1]
        if follows_tool:
            more, messages = more | _OFFERING, self._with_call()
        try:
            plain, prompted = (self.render(messages, more, prompts) for prompts in (False, True))
        except FAULTS:
            if follows_tool:
                return ""
            raise
        start = _shared(plain.text, prompted.text)
        # It may write the prompt unasked.
        return prompted.text[min(start, plain.turns.get(len(messages) - 1, (0, start))[1]) :]

    def _shows(self, word: str, messages: Sequence[Message], but_not: str = "\0") -> bool:
        text = self._text_of(messages)
        return word in text and but_not not in text

    def _differ(self, one: Message, other: Message) -> bool:
        return self._text_of([one]) not in ("", self._text_of([other]))

    def _text_of(self, messages: Sequence[Message]) -> str:
        with contextlib.suppress(*FAULTS):
            return self.render(messages, _OFFERING if messages[1:] else {}).text
        return ""

    def _message(self, role: str, text: str, **more: Any) -> Message:
        content = [{"type": "text", "text": text}] if self.needs_parts else text
        return {"role": role, "content": content, **more}

    def _dialogue(self) -> list[Message]:
        return [
            self._message(role, f"{word}{number}")
            for number in range(2)
            for role, word in (("user", "Asked"), ("assistant", "Said"))
        ]

    def _with_call(self) -> list[Message]:
        return [
            self._message("user", "Asked"),
            self._message("assistant", "", tool_calls=[_CALL]),
            self._message("tool", "Result", tool_call_id=_CALL["id"], name="Offered"),
        ]


def _marked(numbers: list[int], rendering: Rendering) -> dict[int, list[Span]]:
    """Each mark goes to the last of these turns that begins before it."""
    marked, found = [each for each in rendering.marked if each[0] < each[1]], dict[int, Any]()
    if not (marked and numbers):
        return found
    known = [number for number in numbers if number in rendering.turns]
    starts = [rendering.turns[number][0] for number in known]
    for place, span in enumerate(marked):
        if known:
            number = known[max(bisect.bisect_right(starts, span[0]) - 1, 0)]
        else:  # The template has gone through copies of the messages.
            number = numbers[max(len(numbers) - len(marked) + place, 0)]
        found.setdefault(number, []).append(span)
    return found


def _shared(prefix: str, text: str, start: int = 0, stop: int | None = None) -> int:
    """How much of `prefix` the text has from `start` on."""
    stop = len(text) if stop is None else stop
    if text.startswith(prefix, start, stop):
        return len(prefix)
    pieces = _PIECE.finditer(prefix)
    return next(p.start() for p in pieces if not text.startswith(p[0], start + p.start(), stop))
