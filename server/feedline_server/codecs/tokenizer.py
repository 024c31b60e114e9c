"""A Hugging Face tokenizer.json. The library encodes without the GIL."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import joblib
import numpy as np

from feedline.errors import DataError, FeedlineError, SpecError, needed
from feedline.fields import Array, Ragged, offsets_of
from feedline_server.storage.digest import digest
from feedline_server.storage.objects import SCHEME
from feedline_server.storage.storage import Storage

_PADS = ("[PAD]", "<pad>", "<|pad|>")
# About 20 ms of work for version 0 of the library.
_CHARACTERS_PER_TASK = 1 << 16


class Tokenizer:
    def __init__(self, storage: Storage, path: str) -> None:
        library, self.path = needed("tokenizers", "text", "a tokenizer"), file_of(storage, path)
        if not self.path.startswith(SCHEME) and not storage.exists(self.path):
            raise DataError(
                f"cannot read {self.path}, as there is no such file. Feedline downloads nothing: "
                'for a model\'s name, pass huggingface_hub.hf_hub_download(name, "tokenizer.json")'
            )
        # Its own threads would be outside every job's share, so Feedline's call it side by side.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._is_compiled = hasattr(library, "set_max_threads")  # From version 1.
        with io.TextIOWrapper(storage.stream(self.path), "utf-8-sig") as file:
            try:
                document = json.load(file)
                # Either would make a sample depend on its neighbours, or on chance.
                padding, document["padding"] = document.get("padding") or {}, None
                if document["model"].get("dropout"):
                    document["model"]["dropout"] = None
                tokenizer = library.Tokenizer.from_str(written := json.dumps(document))
                if self._is_compiled:
                    library.set_max_threads(1)
                    tokenizer = tokenizer.compile()
            except FeedlineError:
                raise
            except Exception as error:  # The library raises nothing narrower.
                raise DataError(
                    f"{self.path} is not a Hugging Face tokenizer.json: {error}"
                ) from None
        self._encode = tokenizer.encode_batch if self._is_compiled else tokenizer.encode_batch_fast
        ids = tokenizer.get_vocab()
        names = [_pad_token_in(storage, path), *_PADS] if self.path != path else _PADS
        self.pad: int = padding.get("pad_id", next((ids[n] for n in names if n in ids), 0))
        count = max(ids.values(), default=0) + 1
        self.vocabulary: list[str] = [tokenizer.id_to_token(n) or "" for n in range(count)]
        # The length at which it truncates, if it does.
        self.longest: int | None = (document.get("truncation") or {}).get("max_length")
        self.digest = digest(written.encode(), np.array(self.pad))
        # A template may add tokens that are not in the vocabulary.
        self.largest = int(self.encode([""], range(1), {}).values.max(initial=count - 1))

    def check_eos(self, eos: int) -> None:
        if eos >= len(self.vocabulary):
            raise SpecError(
                f"eos={eos} is not among the {len(self.vocabulary)} tokens of {self.path}"
            )

    def encode(self, texts: list[str], share: range, failures: dict[int, str]) -> Ragged:
        """The int64 tokens of these rows. One that cannot be encoded fails, and has none."""
        try:
            encodings = self._encode(texts[share.start : share.stop])
        except MemoryError:
            raise
        except Exception as error:
            if len(share) > 1:
                return joined([self.encode(texts, range(n, n + 1), failures) for n in share])
            failures.setdefault(share.start, f"{self.path} cannot encode its text: {error}")
            return Ragged(np.empty(0, np.int64), np.zeros((1, 1), np.int64))
        if self._is_compiled:
            rows = [np.from_dlpack(each.ids_dlpack) for each in encodings]
            values = np.concatenate([np.empty(0, np.int64), *rows])
        else:
            rows = [each.ids for each in encodings]
            values = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        return Ragged(values, np.fromiter(map(len, rows), np.int64)[:, None])

    def shares_of(self, texts: list[str]) -> list[range]:
        """Runs of them, each a short task for one thread."""
        size = _CHARACTERS_PER_TASK * (8 if self._is_compiled else 1)
        tasks = offsets_of(np.fromiter(map(len, texts), np.int64))[:-1] // size
        cuts = [0, *(np.flatnonzero(np.diff(tasks)) + 1).tolist(), len(texts)]
        return [range(first, stop) for first, stop in itertools.pairwise(cuts)]

    def encode_on_all_cores(self, texts: list[str], failures: dict[int, str]) -> Ragged:
        """For an index."""
        encode = partial(self.encode, texts, failures=failures)
        with ThreadPoolExecutor(joblib.cpu_count(), "tokenizing") as pool:
            return joined(list(pool.map(encode, self.shares_of(texts))))

    def warning_of(self, count: int | str) -> str:
        return (
            f"{self.path} truncates at {self.longest} tokens, which {count} reach. To keep them "
            'whole, set its "truncation" to null'
        )


def file_of(storage: Storage, path: str) -> str:
    """A model's folder stands for the tokenizer.json in it."""
    return os.path.join(path, "tokenizer.json") if storage.is_folder(path) else path


def _pad_token_in(storage: Storage, folder: str) -> str:
    """As Transformers saves it."""
    path = os.path.join(folder, "tokenizer_config.json")
    with contextlib.suppress(DataError, OSError, ValueError), storage.stream(path) as file:
        token = json.load(file).get("pad_token") or ""
        return str(token["content"] if isinstance(token, dict) else token)
    return ""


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


def with_eos(tokens: Ragged, eos: int) -> Ragged:
    values: Array = np.insert(tokens.values, tokens.offsets[1:], eos)
    return Ragged(values, tokens.shapes + 1)
