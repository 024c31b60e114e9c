"""Reads a tokenizer.json, with what the files beside it add, as Transformers reads a folder."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from feedline.errors import AccessError, DataError
from feedline_server.storage.objects import SCHEME
from feedline_server.storage.storage import Storage

Json = dict[str, Any]

_MAIN = "tokenizer.json"
_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# In the order in which Transformers numbers those that are new.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Transformers' classes that take a tokenizer.json as it is.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def files_of(storage: Storage, path: str) -> list[str]:
    """The tokenizer.json, for which a model's folder may stand, and then its companions."""
    main = os.path.join(path, _MAIN) if storage.is_folder(path) else path
    if not main.startswith(SCHEME) and not storage.exists(main):
        raise DataError(
            f"cannot read {main}, as there is no such file. Feedline downloads nothing: for a "
            'model\'s name, pass huggingface_hub.snapshot_download(name, allow_patterns="*token*")'
        )
    folder, name = os.path.split(main)
    others = [os.path.join(folder, each) for each in (_CONFIG, _MAP, _ADDED)]
    # Under another name, it may be one of several in the folder.
    if name != _MAIN and _exists(storage, os.path.join(folder, _MAIN)):
        return [main]
    return [main, *(each for each in others if _exists(storage, each))]


def _exists(storage: Storage, path: str) -> bool:
    if not path.startswith(SCHEME):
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
        name = name if name in (_CONFIG, _MAP, _ADDED) else _MAIN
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


def pad_word(config: Json) -> str:
    return _special(config.get("pad_token") or "")["content"] or ""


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
