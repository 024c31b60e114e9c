"""`Chat`: from conversations to tokens and labels."""

from __future__ import annotations

import itertools
import json
import pickle
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError, needed
from feedline.fields import NO_LOSS, Array, Ragged, offsets_of
from feedline.spec.parts import takes_images
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs.chat import columns, model
from feedline_server.codecs.chat.labels import labelled
from feedline_server.codecs.tokenizer import Conventions, joined, opened, texts_in
from feedline_server.digest import digest
from feedline_server.draws import Draws
from feedline_server.ops.base import ColumnOp, Objections
from feedline_server.ops.sequences import truncated
from feedline_server.storage.storage import Storage
from feedline_server.types.base import (
    BatchView,
    Field,
    List,
    Schema,
    as_ragged,
    field_of,
    holds_bytes,
    is_file,
    listed,
)
from feedline_server.types.image import Image, ImageColumn, Patches
from feedline_server.types.spatial import normalization_of
from feedline_server.types.text import Json
from feedline_server.types.tokens import Labels, faults_of_cut, tokenized

# The conversations that go to a process as one item.
_RENDERED_TOGETHER = 32
_NOTHING = model.Text("", [])


def fields_of_chat(op: pb.Chat, schema: Schema) -> tuple[list[str], list[str]]:
    """Those of a conversation, and those of its images."""
    images = [name for name in columns.IMAGES if name in schema and takes_images(op)]
    return [name for name in columns.COLUMNS if name in schema], images


class Chat(ColumnOp[pb.Chat]):
    takes_lazy_columns = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        names, self._images = fields_of_chat(self.arguments, schema)
        if not columns.has_conversation(names):
            raise SpecError(
                "Chat needs the field messages, or conversations, or prompt with completion, or "
                f"chosen with rejected, among {listed(schema)}. Rename a Table's columns with "
                'columns={"messages": ...}, or make the field in a Map'
            )
        for field in map(schema.__getitem__, names):
            if not holds_bytes(field) or isinstance(field.type, List):
                raise SpecError(f'Chat cannot take {field}; declare it as "json"')
        self._check_images(schema)
        self._is_pair = columns.is_pair(names)
        self._prefixes = [f"{side}_" for side in columns.SIDES] if self._is_pair else [""]
        if taken := [name for name in self.outputs if name in schema]:
            raise SpecError(
                f"Chat would replace the field {taken[0]!r}; leave it out with columns="
            )
        self.dropped, self._stored = names, {name: schema[name] for name in names}
        return [*names, *self._images]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(prefix + name for prefix in self._prefixes for name in ("tokens", "labels"))

    def open(self, storage: Storage) -> str:
        needed("jinja2", "text", "Chat")
        op = self.arguments
        # Transformers does not build SmolVLM's by its class.
        self.tokenizer = tokenizer = opened(storage, op.tokenizer, not takes_images(op))
        self.vocabulary = tokenizer.vocabulary
        self._settings = model.settings_of(op, tokenizer, storage, self._is_pair)
        self._image_token = tokenizer.added.get(self._settings.image_token)
        self._conventions = tokenizer.conventions._replace(opening=(), closing=())
        self._patches = None
        if op.image_patch:
            self._patches = Patches(op.image_patch, *model.areas_of(op, tokenizer, storage))
        stated = [tokenizer.digest, self._settings._replace(origin=""), self._patches]
        return digest(json.dumps(stated).encode())

    def fields_after(self, schema: Schema) -> list[Field]:
        fields = []
        for prefix in self._prefixes:
            tokens = field_of(f"{prefix}tokens", np.int64, (-1,), is_declared=True)
            own = Labels(Conventions((), (), False, NO_LOSS), False, tokens.name, self._image_token)
            labels = replace(tokens, name=f"{prefix}labels", type=own, fill=NO_LOSS)
            fields += [tokenized(tokens, self._conventions), labels]
        return fields

    def convert(self, batch: BatchView, draws: Draws) -> None:
        counts, per_image = self._tokens_of_images(batch)
        rendered = self._rendered(batch, counts)
        for side, prefix in enumerate(self._prefixes):
            tokens, labels = self._labelled([each[side] for each in rendered], batch)
            if self._image_token is not None:
                tokens, labels = self._expanded(tokens, labels, counts, per_image, batch.failures)
            whole, length = tokens, self.arguments.max_length or 1 << 62
            tokens, labels = truncated([tokens, labels], length, self._conventions)
            own = Labels(image_token=self._image_token)
            batch.failures |= faults_of_cut(whole, tokens, labels, own) | batch.failures
            batch.columns |= {f"{prefix}tokens": tokens, f"{prefix}labels": labels}

    def _check_images(self, schema: Schema) -> None:
        if not takes_images(self.arguments):
            if named := [name for name in columns.IMAGES if name in schema]:
                raise SpecError(
                    f"Chat would give the model no tokens for the {named[0]!r}. Pass image_tokens= "
                    "or image_patch=, or leave that field out with columns="
                )
            return
        if len(self._images) != 1 or not isinstance(schema[self._images[0]].item.type, Image):
            raise SpecError(
                "Chat needs one field named images or image, of the kind list[image] or image, "
                f"among {listed(schema)}; `declare` it, or rename it with columns=. To train on "
                "conversations with no images too, give one Table a list of all the files"
            )
        if self.arguments.image_patch and normalization_of(schema[self._images[0]].item):
            raise SpecError("Chat resizes the images for image_patch=; put it before Normalize")

    def _tokens_of_images(self, batch: BatchView) -> tuple[Array, Array]:
        """How many images each sample has, and how many tokens stand for each image."""
        size = len(batch.columns[self.dropped[0]])
        if not self._images:
            return np.zeros(size, np.int64), np.empty(0, np.int64)
        column = batch.columns[self._images[0]]
        is_one = isinstance(column, ImageColumn)
        counts = np.ones(size, np.int64) if is_one else column.counts
        images = column if is_one else column.of_items
        images.field = images.field.with_type(is_on_white=True)
        if self._patches is None:
            return counts, np.full(counts.sum(), self.arguments.image_tokens)
        return counts, images.fit(self._patches)

    def _rendered(self, batch: BatchView, images: Array) -> list[list[model.Text]]:
        """A bad sample's texts are empty."""
        values = {name: self._as_json(field, batch) for name, field in self._stored.items()}
        rows = [row for row in range(len(images)) if row not in batch.failures]
        runs = [rows[n : n + _RENDERED_TOGETHER] for n in range(0, len(rows), _RENDERED_TOGETHER)]
        rendered, counts = [[_NOTHING] * len(self._prefixes)] * len(images), images.tolist()
        if not runs:  # So that a source that is prepared already opens without Jinja.
            return rendered
        from feedline_server.codecs.chat.rendering import render_all

        given = {
            run[0]: (
                self._settings,
                [(counts[n], {k: v[n] for k, v in values.items()}) for n in run],
            )
            for run in runs
        }
        made = batch.decoders.call(render_all, "conversation", given)
        for run in runs:
            if run[0] not in made:
                name, fault = batch.name_of(run[0]), batch.failures[run[0]]
                raise DataError(f"the chat template fails at or soon after {name}: {fault}")
            for row, own in zip(run, pickle.loads(made[run[0]]["texts"].data), strict=True):
                if isinstance(own, str):
                    batch.failures[row] = own
                else:
                    rendered[row] = own
        return rendered

    def _as_json(self, field: Field, batch: BatchView) -> list[Any]:
        column = as_ragged(batch.columns[field.name])
        if not isinstance(field.type, Json):
            texts = texts_in(column, field.name, batch.failures, is_file(field))
            return list(map(json.dumps, texts))
        data = column.values.tobytes()
        return [data[start:stop] for start, stop in itertools.pairwise(column.offsets.tolist())]

    def _labelled(self, texts: list[model.Text], batch: BatchView) -> tuple[Ragged, Ragged]:
        def work(share: range) -> tuple[Ragged, Array]:
            made = labelled(
                self.tokenizer, texts[share.start : share.stop], own := dict[int, str]()
            )
            for row, reason in own.items():
                batch.failures.setdefault(share[row], reason)
            return made

        parts = self.tokenizer.in_tasks([each.text for each in texts], work, batch.context.run)
        tokens = joined([tokens for tokens, _ in parts])
        return tokens, Ragged(np.concatenate([labels for _, labels in parts]), tokens.shapes)

    def _expanded(
        self, tokens: Ragged, labels: Ragged, counts: Array, sizes: Array, failures: dict[int, str]
    ) -> tuple[Ragged, Ragged]:
        """Repeats the token of each image, of which each sample has `counts`."""
        is_image = tokens.values == self._image_token
        found = np.diff(offsets_of(is_image)[tokens.offsets])
        for row in np.flatnonzero(found != counts).tolist():
            reason = f"it has {counts[row]} images, and its text has places for {found[row]}"
            failures.setdefault(row, reason)
        repeats, agrees = np.ones_like(tokens.values), found == counts
        repeats[np.flatnonzero(is_image)[agrees.repeat(found)]] = sizes[agrees.repeat(counts)]
        shapes = np.diff(offsets_of(repeats)[tokens.offsets])[:, None]
        unlearnt = np.where(is_image, NO_LOSS, labels.values)
        return Ragged(tokens.values.repeat(repeats), shapes), Ragged(
            unlearnt.repeat(repeats), shapes
        )
