"""A Hugging Face tokenizer.json, with what the files beside it add. It encodes without the GIL."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import operator
import os
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.errors import AccessError, DataError, FeedlineError, SpecError, needed
from feedline.fields import Array, Ragged, indices_in_runs, offsets_of
from feedline.wire import limits
from feedline.wire.urls import is_url, split_query
from feedline_server.codecs.word_cache import MOST_BYTES, WordCache, goes_by_words
from feedline_server.digest import digest
from feedline_server.storage.storage import Storage

Json = dict[str, Any]
Run = Callable[[list[Any]], None]
_Result = TypeVar("_Result")

_MAIN = "tokenizer.json"
_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# In the order in which Transformers numbers those that are new.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Transformers' classes that take a tokenizer.json as it is.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def files_of(storage: Storage, path: str) -> list[str]:
    """The tokenizer.json, for which a model's folder may stand, and then its companions."""
    if split_query(path)[1]:
        raise SpecError(
            f"{path} has a query, so the files beside it cannot be found, and they may change its "
            "tokens; download the tokenizer's folder, or give a URL with no query"
        )
    main = os.path.join(path, _MAIN) if storage.is_folder(path) else path
    if not is_url(main) and not storage.exists(main):
        raise DataError(
            f"cannot read {main}, as there is no such file. Feedline downloads nothing: for a "
            "model's name, pass huggingface_hub.snapshot_download(name, "
            'allow_patterns=["*.json", "*.jinja"])'
        )
    folder, name = os.path.split(main)
    others = [os.path.join(folder, each) for each in (_CONFIG, _MAP, _ADDED)]
    # Under another name, it may be one of several in the folder.
    if name != _MAIN and exists(storage, os.path.join(folder, _MAIN)):
        return [main]
    return [main, *(each for each in others if exists(storage, each))]


def exists(storage: Storage, path: str) -> bool:
    if not is_url(path):
        return storage.exists(path)
    # With no right to list, a store denies the right to read what is not there.
    with contextlib.suppress(FileNotFoundError, AccessError):
        return storage.version(path).size >= 0
    return False


def read(storage: Storage, path: str) -> Json:
    with storage.stream(path) as file:
        data = file.read()
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError) as error:
        name = os.path.basename(path)
        is_known = name in (_MAP, _ADDED) or name.endswith(("config.json", "template.json"))
        name = name if is_known else _MAIN
        raise DataError(f"{path} is not a Hugging Face {name}: {error}") from None


def config_in(storage: Storage, companions: list[str]) -> Json:
    """The tokenizer_config.json. The two older files count if it lists no tokens itself."""
    found = {os.path.basename(path): read(storage, path) for path in companions}
    config = found.get(_CONFIG, {})
    if "added_tokens_decoder" in config:
        return config
    config |= found.get(_MAP, {})
    special = {each["content"] for each in _special_tokens(config)}
    older = {
        number: {"content": word, "special": word in special}
        for word, number in found.get(_ADDED, {}).items()
    }
    return config | {"older_tokens": older}


def apply(config: Json, document: Json) -> list[str]:
    """Makes the document of a tokenizer.json what the config says. Gives the words it adds."""
    if config.get("tokenizer_class") not in _GENERIC_CLASSES:
        for stage, kind, key, stated in (
            ("normalizer", "BertNormalizer", "lowercase", "do_lower_case"),
            ("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space"),
        ):
            if (document.get(stage) or {}).get("type") == kind and config.get(stated) is not None:
                document[stage][key] = config[stated]
    words = document["model"]["vocab"]
    ids = dict(words) if isinstance(words, dict) else {w: n for n, (w, _) in enumerate(words)}
    added = {each["content"]: each for each in document.get("added_tokens") or ()}
    ids |= {word: each["id"] for word, each in added.items()}
    count, new = max(ids.values(), default=-1) + 1, list[str]()
    stated_anew = _by_number(config.get("added_tokens_decoder", {}))
    for token in stated_anew:
        added.get(token["content"], {}).update({f: token[f] for f in _FLAGS if f in token})
    for token in (
        *stated_anew,
        *_by_number(config.get("older_tokens", {})),
        *_special_tokens(config),
    ):
        if (word := token["content"]) not in ids:
            ids[word] = count + len(new)
            new.append(word)
        flags = dict.fromkeys(_FLAGS, False) | {"normalized": not token.get("special")}
        flags |= {flag: token[flag] for flag in _FLAGS if flag in token}
        added.setdefault(word, {"id": ids[word], "content": word, **flags})
    document["added_tokens"] = list(added.values())
    return new


def join_digits(config: Json, document: Json) -> None:
    """Transformers' class for GPT-2 leaves out a step that sets each digit apart, as SmolLM2's."""
    steps = (document.get("pre_tokenizer") or {}).get("pretokenizers", [])
    is_of_class = str(config.get("tokenizer_class")).startswith("GPT2Tokenizer")
    if is_of_class and [each["type"] for each in steps] == ["Digits", "ByteLevel"]:
        document["pre_tokenizer"] = steps[1]


def pad_word(config: Json) -> str:
    return _special(config.get("pad_token") or "")["content"] or ""


def special_words(config: Json, added: Collection[str]) -> dict[str, str]:
    """By role, as a template is given them. A model's own class has defaults for the first two."""
    words = {}
    if config.get("tokenizer_class") not in _GENERIC_CLASSES:
        for role, usual in ("bos_token", "<s>"), ("eos_token", "</s>"):
            words[role] = next((each for each in (usual, "<|endoftext|>") if each in added), "")
    extra = config.get("extra_special_tokens")
    for role, token in (config | (extra if isinstance(extra, dict) else {})).items():
        if role.endswith("_token") and not isinstance(token, bool):
            words[role] = _special(token)["content"] if isinstance(token, str | dict) else ""
    return {role: word for role, word in words.items() if word}


def closing_count(processor: Json | None) -> int:
    """How many tokens a post-processor puts after a text."""
    if not processor:
        return 0
    if "processors" in processor:
        return sum(map(closing_count, processor["processors"]))
    if "single" not in processor:
        return int("sep" in processor)  # BERT's and RoBERTa's own.
    count = 0
    for piece in processor["single"]:
        name = piece.get("SpecialToken", {}).get("id")
        count = 0 if name is None else count + len(processor["special_tokens"][name]["ids"])
    return count


def _by_number(tokens: dict[Any, Json]) -> list[Json]:
    return [tokens[number] for number in sorted(tokens, key=int)]


def _special_tokens(config: Json) -> Iterator[Json]:
    named = [config[key] for key in (*_ROLES, *config) if key.endswith("_token") and key in config]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    for token in *named, *(extra.values() if isinstance(extra, dict) else extra):
        if token and isinstance(token, str | dict):  # Not add_bos_token=True.
            yield _special(token)


def _special(token: str | Json) -> Json:
    return ({"content": token} if isinstance(token, str) else token) | {"special": True}


_PADS = ("[PAD]", "<pad>", "<|pad|>")
_SETTINGS_OF_A_CALL = ("padding", "truncation")
# About 20 ms of work for version 0 of the library.
_CHARACTERS_PER_TASK = 1 << 16
# A longer text is cut where a word ends, and its parts overlap by this much.
_LONG_CHARACTERS, _OVERLAP, _CUTS_TRIED = 1 << 18, 512, 32
_WORD_END = re.compile(r"(?<=\w)\W")


class Conventions(NamedTuple):
    """What a tokenizer's tokens must keep to when they are cut or padded."""

    # Those that it puts before and after each text.
    opening: Sequence[int]
    closing: Sequence[int]
    cuts_left: bool
    # None if it has no token that could pad.
    pad: int | None


class Tokenizer:
    def __init__(self, storage: Storage, path: str, as_its_class: bool = False) -> None:
        """Checkpoints depend on the tokens of one that is not built `as_its_class`."""
        library = needed("tokenizers", "text", "a tokenizer")
        self.path, *companions = files_of(storage, path)
        # Its own threads would be outside every job's share, so Feedline's call it side by side.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._is_compiled = hasattr(library, "set_max_threads")  # From version 1.
        document = read(storage, self.path)
        try:
            # These are left over from its last call before it was saved.
            padding, truncation = (document.pop(key, None) or {} for key in _SETTINGS_OF_A_CALL)
            if document["model"].get("dropout"):  # It would make a sample depend on chance.
                document["model"]["dropout"] = None
            alone = json.dumps({"added_tokens": []} | document, sort_keys=True)
            self.config = config = config_in(storage, companions)
            # Those that only the companions state.
            self.added_words = apply(config, document)
            if as_its_class:
                join_digits(config, document)
            is_changed = json.dumps(document, sort_keys=True) != alone
            written = json.dumps(document | dict.fromkeys(_SETTINGS_OF_A_CALL))
            tokenizer = library.Tokenizer.from_str(written)
            if self._is_compiled:
                library.set_max_threads(1)
                tokenizer = tokenizer.compile()
            closing = closing_count(document.get("post_processor"))
        except (FeedlineError, OSError):
            raise
        except Exception as error:  # The library raises nothing narrower.
            files = " with ".join([self.path, *map(os.path.basename, companions)])
            raise DataError(f"{files} is not a Hugging Face tokenizer.json: {error}") from None
        self._encode = tokenizer.encode_batch if self._is_compiled else tokenizer.encode_batch_fast
        # Those that no thread is using. Version 1 is faster without.
        self._caches: list[WordCache] = []
        self._goes_by_words = False
        self._decode, ids = tokenizer.decode, tokenizer.get_vocab()
        count = max(ids.values(), default=0) + 1
        self.vocabulary: list[str] = [tokenizer.id_to_token(n) or "" for n in range(count)]
        added, model = document["added_tokens"], document["model"]
        self.added: dict[str, int] = {each["content"]: each["id"] for each in added}
        self.control_words = [each["content"] for each in added if each["special"]]
        self.special_words = special_words(config, self.added)
        # The words of the tokens that come only from just that text, by their ids.
        self.anchors: dict[int, str] = {
            each["id"]: each["content"]
            for each in added
            if not (each["normalized"] or each["single_word"])
            and each["content"] != model.get("unk_token")
            and each["id"] != model.get("unk_id")
        }
        pads = [ids.get(pad_word(config)), padding.get("pad_id")]
        pads += [ids.get(word) for word in _PADS]
        pads += [0 for each in document["added_tokens"] if each["id"] == 0 and each["special"]]
        around = self._encode_as_it_is([""], range(1), {}).values.tolist()
        split = len(around) - closing
        side = config.get("truncation_side") or truncation.get("direction", "")
        self.conventions = Conventions(
            tuple(around[:split]),
            tuple(around[split:]),
            side.lower() == "left",
            next((each for each in pads if each is not None), None),
        )
        self.pad = self.conventions.pad or 0
        self._goes_by_words = not self._is_compiled and goes_by_words(document)
        # An index keeps `change` with the tokens, so its causes count too.
        stated = [self.conventions, bool(truncation), is_changed]
        self.digest = digest(written.encode(), json.dumps(stated).encode())
        # A template may add tokens that are not in the vocabulary.
        self.largest: int = max([count - 1, *around])
        # Why the texts so far have other lengths than in a checkpoint that has no digest of those.
        self.change = ""
        if truncation:
            self.change = f"it cut texts short by the truncation saved in {self.path}"
        elif is_changed:
            self.change = f"it took no tokens from the files beside {self.path}"

    def decode(self, tokens: list[int]) -> str:
        return str(self._decode(tokens, skip_special_tokens=False))

    def check_eos(self, eos: int) -> None:
        if eos >= len(self.vocabulary):
            raise SpecError(
                f"eos={eos} is not among the {len(self.vocabulary)} tokens of {self.path}"
            )

    def encode_bare(self, texts: list[str], failures: dict[int, str]) -> Ragged:
        """On this thread, and with none of the tokens that it puts around a text."""
        shares = shares_of(texts, 1 << 62)
        return self._bare(joined([self._encode_as_it_is(texts, each, failures) for each in shares]))

    def _bare(self, tokens: Ragged) -> Ragged:
        opening, closing = (len(each) for each in self.conventions[:2])
        if not (opening or closing):
            return tokens
        lengths = (tokens.shapes[:, 0] - opening - closing).clip(0)
        kept = indices_in_runs(tokens.offsets[:-1] + opening, lengths)
        return Ragged(tokens.values[kept], lengths[:, None])

    @functools.cached_property
    def pair_layout(self) -> list[tuple[list[int], list[int]]]:
        """The tokens and the type ids of each part of a pair.

        The parts are what stands before, between and after the texts, and a token of each text.
        """
        one, other = (len(each) for each in self.encode_bare(["a", "b"], {}))
        both, first, second, neither = self._encode([("a", "b"), ("a", ""), ("", "b"), ("", "")])
        before, between = (
            sum(itertools.takewhile(bool, map(operator.eq, each.ids, neither.ids)))
            for each in (first, second)
        )
        cuts = [0, before, before + one, between + one, between + one + other, len(both.ids)]
        ids, types = list(both.ids), list(both.type_ids)
        return [(ids[start:stop], types[start:stop]) for start, stop in itertools.pairwise(cuts)]

    def _encode_share(self, texts: list[str], share: range, failures: dict[int, str]) -> Ragged:
        """The int64 tokens of these rows. One that cannot be encoded fails, and has none.

        A text that has the tokenizer's opening or closing tokens already does not get them twice.
        """
        tokens = self._encode_as_it_is(texts, share, failures)
        opening, closing = self.conventions.opening, self.conventions.closing
        for run, is_last in (opening, False), (closing, True):
            lengths = tokens.shapes[:, 0]
            places = lengths - 2 * len(run) if is_last else np.full_like(lengths, len(run))
            has_room = lengths >= len(opening) + len(closing) + len(run)
            if run and (is_doubled := has_room & holds(tokens, places, run)).any():
                firsts = (tokens.offsets[:-1] + places)[is_doubled]
                values = np.delete(tokens.values, firsts[:, None] + np.arange(len(run)))
                tokens = Ragged(values, tokens.shapes - len(run) * is_doubled[:, None])
                self.change = self.change or "it doubled the special tokens that texts have"
        return tokens

    def _encode_as_it_is(self, texts: list[str], share: range, failures: dict[int, str]) -> Ragged:
        try:
            if len(share) == 1 and len(texts[share.start]) > _LONG_CHARACTERS:
                return Ragged(
                    long := self._encode_long(texts[share.start]), np.array([[len(long)]])
                )
            own = texts[share.start : share.stop]
            by_words = self._encode_by_words(own) if self._goes_by_words and own else None
            return self._as_arrays(self._encode(own)) if by_words is None else by_words
        except MemoryError:
            raise
        except Exception as error:
            if len(share) > 1:
                singles = (range(n, n + 1) for n in share)
                return joined([self._encode_as_it_is(texts, each, failures) for each in singles])
            failures.setdefault(share.start, f"{self.path} cannot encode its text: {error}")
            return Ragged(np.empty(0, np.int64), np.zeros((1, 1), np.int64))

    def _encode_by_words(self, texts: list[str]) -> Ragged | None:
        encoded = [each.encode() for each in texts]
        if sum(map(len, encoded)) + 4 * len(texts) > MOST_BYTES:
            return None
        try:
            cache = self._caches.pop()
        except IndexError:
            cache = WordCache()
        tokens = cache.encode(encoded, lambda new: self._bare(self._as_arrays(self._encode(new))))
        self._caches.append(cache)
        opening, closing = self.conventions[:2]
        if not (opening or closing):
            return tokens
        edges = np.column_stack([tokens.offsets[:-1], tokens.offsets[1:]])
        places = edges.repeat([len(opening), len(closing)], axis=1).ravel()
        values = np.insert(tokens.values, places, np.tile([*opening, *closing], len(texts)))
        return Ragged(values, tokens.shapes + len(opening) + len(closing))

    def _as_arrays(self, encodings: Sequence[Any]) -> Ragged:
        if self._is_compiled:
            rows = [np.from_dlpack(each.ids_dlpack) for each in encodings]
            values = np.concatenate([np.empty(0, np.int64), *rows])
        else:
            rows = [each.ids for each in encodings]
            values = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        return Ragged(values, np.fromiter(map(len, rows), np.int64)[:, None])

    def encode_all(
        self, texts: list[str], failures: dict[int, str], run: Run, is_bare: bool = False
    ) -> Ragged:
        def encode(share: range) -> Ragged:
            if not is_bare:
                return self._encode_share(texts, share, failures)
            tokens = self.encode_bare(texts[share.start : share.stop], own := dict[int, str]())
            for row, reason in own.items():
                failures.setdefault(share[row], reason)
            return tokens

        return joined(self.in_tasks(texts, encode, run))

    def in_tasks(
        self, texts: list[str], work: Callable[[range], _Result], run: Run
    ) -> list[_Result]:
        """`run` is given tasks, each of which is short and takes one thread."""

        def task(number: int) -> None:
            parts[number] = work(shares[number])

        shares = shares_of(
            texts, _CHARACTERS_PER_TASK * (8 if self._is_compiled else 1 + self._goes_by_words)
        )
        parts: list[Any] = [None] * len(shares)
        run([partial(task, number) for number in range(len(shares))])
        return parts

    def _encode_long(self, text: str) -> Array:
        """In parts, as the library takes over 100 bytes for each character of a text.

        Each part but the first begins with the end of the one before. A cut counts only if the
        tokens before it are the same with the text after it, and with the text further back.
        """

        def body(start: int, stop: int) -> Array:
            tokens = self._as_arrays(self._encode([text[start:stop]])).values
            return np.asarray(tokens[len(opening) : len(tokens) - len(closing)])

        opening, closing = (np.array(each, np.int64) for each in self.conventions[:2])
        parts, start, skipped, tried = [opening], 0, 0, 0
        while len(text) - start > _LONG_CHARACTERS and tried <= limits.UNCUT_CHARACTERS:
            tried = tried * 2 or _LONG_CHARACTERS // 2
            for edge in itertools.islice(_WORD_END.finditer(text, start + tried), _CUTS_TRIED):
                if (cut := edge.start()) - start > limits.UNCUT_CHARACTERS:
                    break
                before = body(cut - _OVERLAP, cut)
                if len(before) and np.array_equal(
                    body(cut - _OVERLAP, cut + _OVERLAP)[: len(before)], before
                ):
                    part, half = body(start, cut)[skipped:], (len(before) + 1) // 2
                    if np.array_equal(part[-half:], before[-half:]):
                        parts.append(part)
                        start, skipped, tried = cut - _OVERLAP, len(before), 0
                    break
        if len(text) - start > limits.UNCUT_CHARACTERS:
            raise ValueError(
                f"it has over {limits.UNCUT_CHARACTERS} characters in a row with no place to cut "
                "them; divide it into several texts"
            )
        return np.concatenate([*parts, body(start, len(text))[skipped:], closing])


# By the Storage of an opening, which may need one for each of many files.
_opened: weakref.WeakKeyDictionary[Storage, dict[tuple[str, bool], Tokenizer]] = (
    weakref.WeakKeyDictionary()
)


def opened(storage: Storage, path: str, as_its_class: bool = False) -> Tokenizer:
    if (path, as_its_class) not in (known := _opened.setdefault(storage, {})):
        known[path, as_its_class] = Tokenizer(storage, path, as_its_class)
    return known[path, as_its_class]


def shares_of(texts: Sequence[str], size: int) -> list[range]:
    """Runs of about this many characters. A very long text has one to itself."""
    lengths = np.fromiter(map(len, texts), np.int64)
    is_long, tasks = lengths > _LONG_CHARACTERS, offsets_of(lengths)[:-1] // size
    is_cut = (np.diff(tasks) > 0) | is_long[1:] | is_long[:-1]
    cuts = [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(texts)]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def joined(parts: Sequence[Ragged]) -> Ragged:
    if len(parts) == 1:
        return parts[0]
    return Ragged(
        *(np.concatenate([getattr(p, name) for p in parts]) for name in ("values", "shapes"))
    )


def texts_in(column: Ragged, name: str, failures: dict[int, str], is_file: bool) -> list[str]:
    """A sample that is not UTF-8 fails, and is left empty. A file loses its byte-order mark."""
    data, encoding = column.values.tobytes(), "utf-8-sig" if is_file else "utf-8"
    texts = []
    for row, (start, stop) in enumerate(itertools.pairwise(column.offsets.tolist())):
        try:
            texts.append(data[start:stop].decode(encoding))
        except UnicodeDecodeError as error:
            failures.setdefault(
                row, f"its {name} is not UTF-8 at byte {error.start}; save it as UTF-8"
            )
            texts.append("")
    return texts


def holds(tokens: Ragged, places: Array, run: Sequence[int]) -> Array:
    """Whether each row has this run of tokens at its place."""
    found: Array = (places >= 0) & (places + len(run) <= tokens.shapes[:, 0])
    firsts = (tokens.offsets[:-1] + places)[found]
    found[found] = (tokens.values[firsts[:, None] + np.arange(len(run))] == run).all(axis=1)
    return found


def with_eos(tokens: Ragged, eos: int) -> Ragged:
    """Appends it to each row that does not end in it."""
    lacks = ~holds(tokens, tokens.shapes[:, 0] - 1, [eos])
    values: Array = np.insert(tokens.values, tokens.offsets[1:][lacks], eos)
    return Ragged(values, tokens.shapes + lacks[:, None])
