"""Brings a sample's columns, in any of their usual forms, to the messages that a template takes."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline_server.codecs.chat.columns import SIDES
from feedline_server.codecs.chat.template import Message

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bot", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
    "system": "system",
    "function_call": "function_call",
}
_OTHER_ROLES = ("developer", "ipython", "function", "environment", "tool_results")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_IMAGE = re.compile(r"\n?<image>\n?")


class BadConversationError(Exception):
    pass


class Conversation(NamedTuple):
    messages: list[Message]
    # How many of them are only the prompt.
    prompt: int
    # For the template.
    variables: dict[str, Any]


class Completion(NamedTuple):
    """Plain text, which TRL gives no template."""

    prompt: str
    answer: str


def conversations_in(
    row: Mapping[str, Any], is_pair: bool, shows_calls: bool
) -> list[Conversation] | list[Completion]:
    """One, or the chosen and the rejected. `shows_calls` is whether the template writes those."""
    if _has_others_keys(row):
        row = _without_any_nulls(row)
    names = SIDES if is_pair else ("completion",) * (row.get("completion") is not None)
    start = ("prompt", "conversations", "messages") if names else ("messages", "conversations")
    start = start[:2] if is_pair else start
    name = next((each for each in start if row.get(each) is not None), start[0])
    given = {each: _parsed_if_messages(row.get(each)) for each in (name, *names)}
    if names and all(isinstance(each, str) for each in given.values()):
        return [Completion(given[name], given[each]) for each in names]
    if is_pair and given[name] is None and all(isinstance(given[each], str) for each in names):
        return _parted(*(given[each] for each in names))
    answers = [_messages(each, given[each], "assistant", shows_calls) for each in names]
    if is_pair and all(each[0]["role"] != "assistant" for each in answers):
        # Each has the whole conversation, and any `prompt` only repeats its start.
        count = next((n for n, (a, b) in enumerate(zip(*answers, strict=False)) if a != b), None)
        count = min(map(len, answers)) - 1 if count is None else count
        prompt, answers = answers[0][:count], [each[count:] for each in answers]
    else:
        prompt = _messages(name, given[name], "user" if names else "", shows_calls)
    if (system := row.get("system")) and not (prompt and prompt[0]["role"] == "system"):
        prompt = [*_messages("system", system, "system", shows_calls), *prompt]
    variables = _variables(row, is_share_gpt=name == "conversations")
    return [Conversation(prompt + each, len(prompt), variables) for each in answers] or [
        Conversation(prompt, 0, variables)
    ]


def with_images(messages: list[Message], count: int, as_parts: bool, token: str) -> list[Message]:
    """Gives each image a place: its `<image>` in the text, or before the user's first words."""
    has_parts = any(
        part.get("type") in ("image", "image_url")
        for each in messages
        if isinstance(each.get("content"), list)
        for part in each["content"]
    )
    texts = [each for each in messages if isinstance(each.get("content"), str)]
    is_placed = has_parts or any(token in each["content"] for each in texts) * (token != "<image>")
    marked = [] if is_placed else [each for each in texts if "<image>" in each["content"]]
    first = next((each for each in messages if each["role"] == "user"), None)

    def placed(message: Message) -> Message:
        parts = _as_parts(content := message.get("content", ""))
        if any(message is each for each in marked):
            if not as_parts and token == "<image>":
                return message
            pieces = (_as_parts(each) * bool(each) for each in _IMAGE.split(content))
            parts = [part for each in pieces for part in ({"type": "image"}, *each)][1:]
        elif message is first and not (is_placed or marked):
            parts = [*[{"type": "image"}] * count, *parts]
        elif not isinstance(content, list):
            return message
        if as_parts:
            return message | {"content": parts}
        return message | {"content": "".join(part.get("text", token) for part in parts)}

    return list(map(placed, messages))


def as_template_takes(messages: list[Message], takes: bool, needs: bool) -> list[Message]:
    """Those say whether it takes a list of parts as a message's content, and whether only that."""

    def converted(message: Message) -> Message:
        content = message.get("content")
        if needs and isinstance(content, str):
            return message | {"content": _as_parts(content)}
        if takes or not isinstance(content, list):
            return message
        if other := [part.get("type") for part in content if not isinstance(part.get("text"), str)]:
            raise BadConversationError(
                f"it has a part of the type {other[0]!r:.40}, and the template takes only text"
            )
        return message | {"content": "".join(part["text"] for part in content)}

    return list(map(converted, messages))


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _parted(chosen: str, rejected: str) -> list[Completion]:
    """Their common start is the prompt, but for a space at its end."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    count = next(
        (n for n, (one, other) in pairs if one != other), min(map(len, (chosen, rejected)))
    )
    count -= chosen[:count].endswith(" ")
    return [Completion(each[:count], each[count:]) for each in (chosen, rejected)]


def _parsed_if_messages(value: Any) -> Any:
    """A spreadsheet holds them as a string of JSON."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', value):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _messages(name: str, value: Any, role: str, shows_calls: bool) -> list[Message]:
    """`role` is that of a text that stands in their place."""
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, dict):
        # Hugging Face's Sequence stores a list for each key.
        is_by_key = isinstance(value.get("role", value.get("from")), list)
        rows = zip(*value.values(), strict=False) if is_by_key else [value.values()]
        value = [dict(zip(value, each, strict=True)) for each in rows]
    if not (value and isinstance(value, list)):
        raise BadConversationError(f"its {name} is {value!r:.40}, and not a list of messages")
    return [
        _message(each, f"message {n} of its {name}", shows_calls) for n, each in enumerate(value, 1)
    ]


def _message(given: Any, called: str, shows_calls: bool) -> Message:
    if not isinstance(given, dict):
        raise BadConversationError(f"{called} is {given!r:.40}, and not an object")
    message = _without_nulls(given)
    if "from" in message and "role" not in message:
        message["role"] = message.pop("from")
        message |= {"content": message.pop("value")} if "value" in message else {}
    role, content = message.get("role"), message.get("content")
    if role not in _OTHER_ROLES:
        if (role := _ROLES.get(str(role).strip().lower())) is None:
            raise BadConversationError(
                f"{called} has the role {message.get('role')!r:.40}, which is none of system, "
                "user, assistant and tool"
            )
        message["role"] = role
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        message["content"] = list(map(_without_nulls, content))
    elif not (isinstance(content, str) or role == "tool" or message.get("tool_calls")):
        raise BadConversationError(f"{called} has {content!r:.40} as its content, and not text")
    if role == "function_call":
        message["role"] = "assistant"
        if shows_calls:
            message |= {"content": "", "tool_calls": _calls_in(content, called)}
    elif calls := message.get("tool_calls"):
        message["tool_calls"] = _json_in(calls, f"the tool_calls of {called}")
    else:
        message.pop("tool_calls", None)  # Some templates only look whether the key is there.
    if len(message) > 2 and (keys := [key for key in _REASONING if key in message]):
        # Transformers does this too, as templates read it under one name or another.
        return {"thinking": message[keys[0]], **message, "reasoning_content": message[keys[0]]}
    return message


def _calls_in(content: Any, called: str) -> list[dict[str, Any]]:
    calls = _json_in(content, called)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(each, dict) and "name" in each for each in calls):
        raise BadConversationError(f"{called} is a function_call that names no function")
    return [{"type": "function", "function": each} for each in calls]


def _variables(row: Mapping[str, Any], is_share_gpt: bool) -> dict[str, Any]:
    variables = _json_in(row.get("chat_template_kwargs") or {}, "its chat_template_kwargs")
    tools = _json_in(row.get("tools") or [], "its tools") or []
    if not isinstance(variables, dict):
        raise BadConversationError("its chat_template_kwargs are not an object")
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise BadConversationError("its tools are not a list of objects")
    if is_share_gpt:
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return _without_nulls(variables) | ({"tools": tools} if tools else {})


def _json_in(value: Any, called: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadConversationError(f"{called} cannot be read as JSON: {error}") from None


def _has_others_keys(row: Mapping[str, Any]) -> bool:
    """Whether it was exported from Arrow, which gives an object the keys of all others as nulls.

    Nothing else gives the user's turn a null for its `tool_calls`.
    """
    lists = (each for each in row.values() if isinstance(each, list))
    return any(
        isinstance(each, dict) and each.get("tool_calls", 0) is None and each.get("role") == "user"
        for messages in lists
        for each in messages
    )


def _without_any_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_any_nulls(each) for key, each in _without_nulls(value).items()}
    return list(map(_without_any_nulls, value)) if isinstance(value, list) else value


def _without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}
