"""What the commands say of conversations: their marked text, and figures on their lengths."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import printable_lines
from feedline.fields import NO_LOSS, Array
from feedline.spec.parts import chats_in, parts_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import layout
from feedline_server.codecs.chat.columns import SIDES
from feedline_server.codecs.tokenizer import Tokenizer, opened
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.engine.prepare import calls_in, counted
from feedline_server.engine.source_fields import source_schema
from feedline_server.system.context import Context
from feedline_server.tools.local_pipeline import LocalPipeline

OPENING, CLOSING = "⟦", "⟧"
_PREFIXES = ("", *(f"{side}_" for side in SIDES))
# A longer run of one token, such as an image's, is written once, with its count.
_MOST_REPEATS = 3


def marked_texts(
    pipeline: pb.Pipeline, compiled: CompiledPipeline, columns: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """A heading and a text for each conversation of a batch, which cannot drive a terminal."""
    chats = chats_in(pipeline.source, pipeline.ops)
    for row, sample_id in enumerate(columns[layout.IDS] if chats else ()):
        tokenizer = opened(compiled.tools.storage, chats[0].tokenizer)
        for prefix in (each for each in _PREFIXES if f"{each}labels" in columns):
            tokens, labels = (columns[prefix + name][row] for name in ("tokens", "labels"))
            is_packed = "segments" in columns
            segments = columns["segments"][row] if is_packed else np.ones_like(tokens)
            for number in range(1, segments.max(initial=0) + 1):
                is_own = segments == number
                is_learnt = labels[is_own] != NO_LOSS
                place = f", conversation {number}" * is_packed + f", {prefix[:-1]}" * bool(prefix)
                counts = f"{len(is_learnt):,} tokens, {is_learnt[1:].sum():,} learnt"
                yield (
                    f"sample {sample_id}{place}: {counts}",
                    _marked(tokenizer, tokens[is_own], is_learnt),
                )


def _marked(tokenizer: Tokenizer, tokens: Array, is_learnt: Array) -> str:
    """Each part is decoded with what precedes it, as that may decide a space at its start."""
    shown, cuts = list[int](), [0]
    counts = dict[int, int]()
    for (token, is_in), run in itertools.groupby(
        zip(tokens.tolist(), is_learnt.tolist(), strict=True)
    ):
        if is_in != (len(cuts) % 2 == 0):
            cuts.append(len(shown))
        count = len(list(run))
        is_counted = count > _MOST_REPEATS and token in tokenizer.anchors
        shown += [token] * (1 if is_counted else count)
        counts |= {len(shown): count} if is_counted else {}
    notes = [(place, f"(x{count})") for place, count in counts.items()]
    notes += zip(
        [*cuts[1:], *[len(shown)] * (len(cuts) % 2 == 0)], itertools.cycle([OPENING, CLOSING])
    )
    text, done, parts = tokenizer.decode(shown), 0, list[str]()
    for place, note in sorted(notes, key=lambda each: each[0]):
        stop = max(done, len(tokenizer.decode(shown[:place])))
        parts, done = [*parts, _plain(text[done:stop]), note], stop
    return "".join([*parts, _plain(text[done:])])


def _plain(text: str) -> str:
    """So that a conversation cannot draw marks of its own."""
    return printable_lines(text).replace(OPENING, "\\u27e6").replace(CLOSING, "\\u27e7")


def figures_of(
    pipeline: pb.Pipeline, attached: Mapping[str, bytes], threads: int
) -> list[dict[str, Any]]:
    """For each Chat in it."""
    found = _uses_of_chat(pipeline.source, pipeline.ops, None)
    return [
        _figures(LocalPipeline(source, attached, threads), source, ops, row)
        for source, ops, row in found
    ]


def _uses_of_chat(
    source: pb.Source, ops: Sequence[pb.Op], row: int | None
) -> Iterator[tuple[pb.Source, Sequence[pb.Op], int | None]]:
    """Each is its source, the ops that it is among, and the length of any rows that it fills."""
    if any(op.HasField("chat") for op in ops):
        yield source, ops, row
    for part in parts_of(source):
        yield from _uses_of_chat(part, source.prepare.ops, source.packed.length or row)


def _figures(
    opened: LocalPipeline, source: pb.Source, ops: Sequence[pb.Op], row: int | None
) -> dict[str, Any]:
    def measured(steps: Sequence[pb.Op]) -> tuple[Array, Array]:
        """The length and the learnt tokens of each sample, by side."""
        tools = opened.tools()
        if calls := calls_in(steps):
            tools = replace(tools, runner=tools.runner.watching(calls, context))
        made = counted(reader, source_schema(source, reader, context), steps, tools, context)
        prefixes = [each for each in _PREFIXES if f"{each}labels" in made.info.schema]
        return (
            np.array([made.lengths(f"{each}tokens", records) for each in prefixes]),
            np.array([made.learnt(f"{each}labels", records) for each in prefixes]),
        )

    reader, context = opened.of_every_record().reader, Context()
    records = reader.info.ids.records_of(None)
    # Of the ops after it, only one changes what is counted.
    stop = 1 + [op.HasField("chat") for op in ops].index(True)
    ops = [*ops[:stop], *(op for op in ops[stop:] if op.HasField("truncate"))]
    uncut = [copy.deepcopy(op) for op in ops if not op.HasField("truncate")]
    for op in uncut:
        if op.HasField("chat"):
            op.chat.ClearField("max_length")
    lengths, learnt = measured(ops)
    whole = lengths if uncut == ops else measured(uncut)[0]
    sound = whole[whole > 0] if whole.any() else whole
    median, most_but_few, longest = np.percentile(sound, [50, 99, 100], method="higher").tolist()
    return {
        "conversations": len(records),
        "tokens": int(lengths.sum()),
        "learnt_share": float(learnt.sum() / max(lengths.sum(), 1)),
        "median_length": median,
        "99th_percentile_length": most_but_few,
        "longest_length": longest,
        "truncated": int((whole > lengths).any(axis=0).sum()),
        **({} if row is None else {"longer_than_a_row": int((lengths > row).sum())}),
    }


def described(figures: Mapping[str, Any]) -> str:
    lines = [
        "{conversations:,} conversations have {tokens:,} tokens, "
        "of which {learnt_share:.1%} are learnt",
        "lengths before any cut: median {median_length:,}, 99th percentile "
        "{99th_percentile_length:,}, longest {longest_length:,}",
        "truncated: {truncated:,}"
        + "; longer than a row: {longer_than_a_row:,}" * ("longer_than_a_row" in figures),
    ]
    return "\n".join(lines).format_map(figures)
