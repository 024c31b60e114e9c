"""Renders conversations in a child process, as a template is code from outside.

Jinja's sandbox keeps it from files and from Python's objects. A timer and a limit on the process's
memory end one that goes on or grows.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import resource
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.exceptions import SecurityError

from feedline.errors import SpecError, printable
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs.chat import forms
from feedline_server.codecs.chat.forms import BadConversationError, Completion, Conversation
from feedline_server.codecs.chat.model import Settings, Text
from feedline_server.codecs.chat.template import FAULTS, TooLongError
from feedline_server.codecs.chat.turns import Turns, UnclearError
from feedline_server.system.refusing import Unsuited

_OTHER_TEMPLATE = "pass another as template="
_MARKS = (
    "Pass a template= that has {% generation %} and {% endgeneration %} around the assistant's "
    'part, or train_on="all"'
)


class _OverdueError(BaseException):
    """No `except Exception` in Jinja can hold it back."""


def render_all(
    settings: Settings, rows: Sequence[tuple[int, dict[str, bytes]]]
) -> dict[str, Array]:
    """Each row is its count of images, and its columns' JSON.

    It gives a pickled list, with each one's Texts or else why it is bad.
    """
    made: list[list[Text] | str] = []
    with _limited(settings.origin):
        for count, row in rows:
            signal.setitimer(signal.ITIMER_PROF, limits.TEMPLATE_SECONDS)
            try:
                made.append(_texts_of(settings, count, {n: json.loads(v) for n, v in row.items()}))
            except BadConversationError as error:
                made.append(error.args[0])
            except TooLongError:
                made.append(f"its text is over {limits.CONVERSATION_CHARACTERS} characters long")
            except UnclearError as error:
                reason = f"the assistant's part of it cannot be told, as the template {error}"
                made.append(Unsuited(f"{reason}. {_MARKS}"))
            except (SecurityError, SpecError):
                raise
            except FAULTS as error:
                made.append(Unsuited(f"the chat template cannot take it: {str(error)[:500]}"))
    return {"texts": np.frombuffer(pickle.dumps(made), np.uint8)}


@contextlib.contextmanager
def _limited(origin: str) -> Iterator[None]:
    """Another host might not reach these limits, so they stop the job, and fail no sample."""

    def interrupt(*_: object) -> NoReturn:
        raise _OverdueError

    before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    most = _address_space() + limits.TEMPLATE_BYTES
    signal.signal(signal.SIGPROF, interrupt)
    try:
        try:
            resource.setrlimit(resource.RLIMIT_AS, (min(most, soft) if soft > 0 else most, hard))
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, before)
    except _OverdueError:
        fault = f"takes over {limits.TEMPLATE_SECONDS} s for one conversation"
    except MemoryError:
        fault = f"takes over {limits.TEMPLATE_BYTES} bytes of memory"
    except SecurityError as error:
        fault = f"does what the sandbox forbids ({printable(str(error)[:200])})"
    else:
        return
    raise SpecError(f"{_called(origin)} {fault}; {_OTHER_TEMPLATE}")


def _address_space() -> int:
    """psutil would open the file each time, which takes as long as a few conversations do."""
    return int(os.pread(_memory_file(), 64, 0).split()[0]) * resource.getpagesize()


@functools.cache
def _memory_file() -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def _called(origin: str) -> str:
    return f"the chat template of {origin}" if origin else "the chat template"


@functools.lru_cache(16)
def _turns_of(settings: Settings, source: str) -> Turns:
    called = _called(settings.origin)
    try:
        turns = Turns(source, json.loads(settings.variables))
        if settings.train_on != "all":
            turns.check()
    except jinja2.TemplateSyntaxError as error:
        fault = f"line {error.lineno}: {printable(str(error.message)).rstrip('.')}"
        raise SpecError(f"{called} cannot be compiled, at {fault}; {_OTHER_TEMPLATE}") from None
    except TooLongError:
        fault = f"writes over {limits.CONVERSATION_CHARACTERS} characters for a short dialogue"
        raise SpecError(f"{called} {fault}; {_OTHER_TEMPLATE}") from None
    except UnclearError as error:
        raise SpecError(f"{called} {error}, so no labels can be made. {_MARKS}") from None
    except SecurityError:
        raise
    except (*FAULTS, SyntaxError) as error:
        fault = f"fails on a plain dialogue ({printable(str(error)[:200])})"
        raise SpecError(f"{called} {fault}; {_OTHER_TEMPLATE}") from None
    if "eos_token" in turns.names and not settings.eos:
        raise SpecError(f'{called} needs an eos_token; pass variables={{"eos_token": ...}}')
    return turns


def _texts_of(settings: Settings, images: int, row: dict[str, Any]) -> list[Text]:
    has_tools = row.get("tools") not in (None, "", "[]", [])
    source = (has_tools and settings.template_for_tools) or settings.template
    turns = _turns_of(settings, source) if source else None
    if settings.control_tokens:
        written = json.dumps(row, ensure_ascii=False)
        if found := [each for each in settings.control_tokens if each in written]:
            raise BadConversationError(
                f"it holds the token {found[0]}, which this model asks to be taken as plain text"
            )
    texts = []
    for each in forms.conversations_in(row, settings.is_pair, bool(turns and turns.shows_calls)):
        if isinstance(each, Completion):
            text = (each.prompt + each.answer).removesuffix(settings.eos) + settings.eos
            start = 0 if settings.train_on == "all" else len(each.prompt)
            texts.append(Text(text, [(start, len(text))], is_plain=True))
        elif turns is None:
            raise SpecError(
                f"{settings.origin} has no chat template. Download its chat_template.jinja too, or "
                "pass one as template="
            )
        else:
            texts.append(_text_of(settings, turns, each, images))
    return texts


def _text_of(settings: Settings, turns: Turns, conversation: Conversation, images: int) -> Text:
    messages, prompt, variables = conversation
    if images:
        messages = forms.with_images(messages, images, turns.shows_images, settings.image_token)
    _check_parts(messages, settings, images)
    messages = forms.as_template_takes(messages, turns.takes_parts, turns.needs_parts)
    if not turns.shows_calls and any("tool_calls" in each for each in messages):
        raise BadConversationError(
            Unsuited(f"the chat template would leave out its tool calls; {_OTHER_TEMPLATE}")
        )
    rendering = turns.render(messages, variables)
    if settings.train_on == "all":
        return Text(rendering.text, [(0, len(rendering.text))])
    found = turns.spans(messages, variables, rendering)
    numbers = sorted(number for number in found if number >= prompt)
    numbers = numbers[-1:] if settings.train_on == "last" else numbers
    return Text(rendering.text, [span for number in numbers for span in found[number]])


def _check_parts(messages: Sequence[Any], settings: Settings, images: int) -> None:
    """The model would get a token for each of these, and nothing to put in its place."""
    contents = (each["content"] for each in messages if isinstance(each.get("content"), list))
    for kind in {str(part.get("type")).removesuffix("_url") for each in contents for part in each}:
        if kind == "image" and not settings.image_token:
            reason = "it has an image; give Chat image_tokens= or image_patch="
            raise BadConversationError(Unsuited(reason))
        if kind == "image" and not images:
            raise BadConversationError("it has a place for an image, and no image")
        if kind in ("video", "audio", "input_audio"):
            raise BadConversationError(Unsuited(f"it has a part of {kind}, which Chat cannot take"))
