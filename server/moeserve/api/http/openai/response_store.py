"""Responses kept for `previous_response_id`, in a SQLite file that the API processes share."""

import contextlib
import hashlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from moeserve.config.api import Limits
from moeserve.frontend.errors import InvalidRequest

logger = logging.getLogger(__name__)

# A row holds only its own turn and names the one before, so a conversation's size grows linearly.
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS responses (
    id TEXT PRIMARY KEY, owner BLOB, previous TEXT, used REAL, turn BLOB, response BLOB
);
CREATE INDEX IF NOT EXISTS by_use ON responses (used);
"""
_CHAIN = """
WITH RECURSIVE chain(id, previous, size, age) AS (
    SELECT id, previous, length(turn), 0 FROM responses WHERE id = :id AND owner = :owner
    UNION ALL
    SELECT r.id, r.previous, length(r.turn), age + 1 FROM responses r JOIN chain ON r.id = chain.previous
)
SELECT id, previous, size FROM chain ORDER BY age DESC
"""
_BYTES_IN_USE = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_LOCK_SECONDS = 30


class ResponseStore:
    """One API key's view of the store. Its methods block, so call them off the event loop."""

    def __init__(self, run_dir: Path, limits: Limits, api_key: str) -> None:
        self._file = run_dir / "responses.sqlite"
        self._limits = limits
        self._owner = hashlib.sha256(api_key.encode()).digest()

    def save(self, response_id: str, previous: str | None, turn: bytes, response: bytes) -> bool:
        """Whether it was kept. Those that were used longest ago make room for it."""
        most = self._limits.max_stored_response_bytes
        if len(turn) + len(response) > most:
            return False
        row = (response_id, self._owner, previous, time.time(), turn, response)
        try:
            with self._transaction() as db:
                db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
                while db.execute(_BYTES_IN_USE).fetchone()[0] > most:
                    oldest = db.execute("SELECT id FROM responses ORDER BY used LIMIT 1").fetchone()
                    db.execute("DELETE FROM responses WHERE id = ?", oldest)
                    if oldest[0] == response_id:
                        return False
        except sqlite3.OperationalError as error:  # a full disk must not cost the caller its reply
            logger.warning("A response could not be stored: %s.", error)
            return False
        return True

    def turns(self, response_id: str) -> list[bytes]:
        """The conversation up to this response, oldest first. Reading it keeps all of it for longer."""
        field = "previous_response_id"
        with self._transaction() as db:
            chain = db.execute(_CHAIN, {"id": response_id, "owner": self._owner}).fetchall()
            if not chain or chain[0][1] is not None:
                message = (
                    f"Previous response with id '{response_id[:200]}' not found, or a part of it has expired."
                )
                raise InvalidRequest(message, field)
            if sum(size for _, _, size in chain) > self._limits.max_request_bytes:
                raise InvalidRequest("The stored conversation has outgrown --max-request-bytes.", field)
            touch = "UPDATE responses SET used = ? WHERE id = ? RETURNING turn"
            return [db.execute(touch, (time.time(), each)).fetchone()[0] for each, _, _ in chain]

    def response(self, response_id: str) -> bytes | None:
        with self._transaction() as db:
            query = "UPDATE responses SET used = ? WHERE id = ? AND owner = ? RETURNING response"
            rows = db.execute(query, (time.time(), response_id, self._owner)).fetchall()
        return rows[0][0] if rows else None

    def delete(self, response_id: str) -> bool:
        with self._transaction() as db:
            query = "DELETE FROM responses WHERE id = ? AND owner = ?"
            return db.execute(query, (response_id, self._owner)).rowcount > 0

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(
            sqlite3.connect(self._file, _LOCK_SECONDS, isolation_level="IMMEDIATE")
        ) as db:
            db.executescript(_SCHEMA)
            with db:
                expired = time.time() - self._limits.max_stored_response_seconds
                db.execute("DELETE FROM responses WHERE used < ?", (expired,))
                yield db
