"""What a store of the coordinator's records must do, and the one in SQLite."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from google.protobuf.message import DecodeError

from feedline.errors import StateError
from feedline.v1.state_pb2 import Record
from feedline_server.coordinator.records import Fact

FORMAT_VERSION = 1


class Store(Protocol):
    def read(self) -> list[Record]: ...

    def write(self, facts: list[Fact]) -> None:
        """All or none. After a StateError it is unknown which; after a LimitError, none."""

    def check(self) -> None:
        """Raises StateError if another coordinator may have the records now."""

    def close(self) -> None: ...


class SqliteStore:
    """With no folder, in memory. The lock is the file's own, so a kill leaves none behind."""

    def __init__(self, folder: str | None) -> None:
        self._path = ":memory:" if folder is None else str(Path(folder, "coordinator.sqlite"))
        with self._explained():
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=2.0)
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise StateError(
                    f"{self._path} has format {version}, and this Feedline reads format "
                    f"{FORMAT_VERSION}; upgrade Feedline"
                )
            self._database.executescript(
                f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL;
                BEGIN EXCLUSIVE;
                CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value BLOB NOT NULL);
                PRAGMA user_version = {FORMAT_VERSION};
                COMMIT;
                """
            )

    def read(self) -> list[Record]:
        with self._explained():
            rows = self._database.execute("SELECT value FROM records")
            return [Record.FromString(value) for (value,) in rows]

    def write(self, facts: list[Fact]) -> None:
        with self._explained(), self._database as transaction:
            for fact in facts:
                if fact.deleted:
                    transaction.execute("DELETE FROM records WHERE key = ?", (fact.key,))
                else:
                    row = (fact.key, fact.record.SerializeToString())
                    transaction.execute("INSERT OR REPLACE INTO records VALUES (?, ?)", row)

    def check(self) -> None:
        """The file's lock lasts as long as the process."""

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, DecodeError) as error:
            raise StateError(
                f"cannot use {self._path}: {error}. Check that no other coordinator has it, and "
                "that it is writable and its disk has room; if it is damaged, move it away, and "
                "running ranks will rebuild their jobs"
            ) from None
