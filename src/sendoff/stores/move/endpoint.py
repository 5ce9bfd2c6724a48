"""The base class of the source and the target of `sendoff move`, on either engine.

While a store has a `MoveState`, it is fenced: triggers refuse every write but the move's own, even
from a process that connected earlier, and a new process refuses it when it checks the schema.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, json

from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError, StoreError
from sendoff.stores.move.tables import Row, Table, list_moved_tables

# The sections of metadata that a store has before it is used.
_INITIAL_SECTIONS = "('uid', 'store')"


class MoveState(Struct, frozen=True):
    """A store's part in a move: it is "outgoing" and then "moved", or it is "incoming"."""

    phase: Literal["outgoing", "moved", "incoming"]
    # Random, and equal on both sides.
    move_id: str
    # The display name of the other store.
    peer_name: str
    # The uid namespace and the store id of the source, which the target takes over.
    namespace: str
    store_id: str
    # The metadata that the target stores last, as (section, key, value).
    final_entries: list[tuple[str, str, str]] = []
    # For the target: the number of rows that it has stored, by table.
    row_counts: dict[str, int] = {}

    def describe_refusal(self, store_name: str) -> str:
        """Return the error message with which the store `store_name` refuses work."""
        peer_name = escape_control_characters(self.peer_name)
        return {
            "outgoing": f"the store at {store_name} is being moved to {peer_name}: use that store "
            "when `sendoff move` has finished. If it was interrupted, run it again",
            "moved": f"the store at {store_name} has moved to {peer_name}: use that store's URL",
            "incoming": f"the store at {store_name} is being copied from {peer_name}: wait for "
            "`sendoff move` to finish. If it was interrupted, run it again",
        }[self.phase]


class MoveEndpoint(ABC):
    """A database with a current schema. Each method that writes makes one commit.

    Such a method takes the `expected` state, and raises StoreError if the stored one differs.
    """

    # Precedes a table's name.
    _prefix: str

    def __init__(self, display_name: str) -> None:
        self.display_name = display_name

    def read_state(self) -> MoveState | None:
        """Return the stored state, or None if the store is not fenced."""
        return self._run_transaction(self._read_state, writes=False)

    def read_namespace(self) -> str:
        """Return the uid namespace, which a move carries to the target."""
        query = (
            f"SELECT value FROM {self._prefix}metadata WHERE section = 'uid' AND key = 'namespace'"
        )
        return str(self._run_transaction(lambda: self._execute(query)[0][0], writes=False))

    def freeze(self, expected: MoveState | None, state: MoveState) -> None:
        """Fence a source that no worker is registered in."""

        def freeze() -> None:
            if self._has_rows("workers") or self._has_rows("jobs", "worker_id IS NOT NULL"):
                raise ConfigurationError(
                    f"a worker has started on {self.display_name}, so nothing was moved: "
                    "stop every worker, and run this command again"
                )
            if expected is None:
                self._merge_debounced_jobs()
            self._install_fence(state)

        self._change_state(expected, freeze, locks_tables=True)

    def set_state(self, expected: MoveState, state: MoveState | None) -> None:
        """Replace the state of a frozen source. None makes it accept work again."""
        self._change_state(
            expected,
            lambda: self._install_fence(state) if state else self._remove_fence(),
            locks_tables=True,
        )

    def start_import(self, expected: MoveState | None, state: MoveState) -> None:
        """Empty and fence a target. Unless it is fenced already, it must be unused."""

        def start_import() -> None:
            names = ["workers", *(table.name for table in list_moved_tables())]
            for name in names if expected is None else ():
                is_metadata = name.startswith("metadata")
                if self._has_rows(
                    name, f"section NOT IN {_INITIAL_SECTIONS}" if is_metadata else "true"
                ):
                    raise ConfigurationError(
                        f"the store at {self.display_name} is not empty (it has rows in "
                        f"{self._prefix}{name}): "
                        "pass a database with no store or an unused one as --to"
                    )
            self._delete_all_rows()
            self._install_fence(state)

        self._change_state(expected, start_import, locks_tables=True)

    def import_rows(
        self, expected: MoveState, state: MoveState, table: Table, rows: Sequence[Row]
    ) -> None:
        """Insert `rows` into `table`, together with the `state` that counts them."""

        def import_rows() -> None:
            self._insert_rows(table, rows)
            self._write_state(state)

        self._change_state(expected, import_rows)

    def finish_import(self, expected: MoveState, last_ids: Mapping[str, int]) -> None:
        """Rebuild the derived data, continue the id sequences, and remove the fence."""

        def finish_import() -> None:
            for section, key, value in expected.final_entries:
                self._execute(
                    f"INSERT INTO {self._prefix}metadata (section, key, value) VALUES (?, ?, ?) "
                    "ON CONFLICT (section, key) DO UPDATE SET value = excluded.value",
                    section,
                    key,
                    value,
                )
            self._execute(
                f"INSERT INTO {self._prefix}pending_keys (queue, sequence_key) "
                f"SELECT DISTINCT queue, sequence_key FROM {self._prefix}jobs "
                "WHERE state = 'waiting' AND sequence_key IS NOT NULL"
            )
            self._recount_capacity()
            self._set_last_ids(last_ids)
            self._remove_fence()

        self._change_state(expected, finish_import, locks_tables=True)

    def count_rows(self, table: Table) -> int:
        """Return the number of rows that `read_rows` yields for `table`."""
        query = f"SELECT count(*) FROM {self._get_relation(table)}"
        return int(self._run_transaction(lambda: self._execute(query)[0][0], writes=False))

    @abstractmethod
    def read_rows(self, table: Table, offset: int) -> Generator[Row]:
        """Stream the rows of a frozen source in order of key, without the first `offset`."""

    @abstractmethod
    def read_last_ids(self) -> dict[str, int]:
        """Return the last id that each table's sequence has issued, by table name."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections."""

    def _change_state(
        self, expected: MoveState | None, change: Callable[[], None], *, locks_tables: bool = False
    ) -> None:
        def check_and_change() -> None:
            if locks_tables:
                self._lock_tables()
            if self._read_state() != expected:
                raise StoreError(
                    f"another `sendoff move` is using {self.display_name}: wait for it to finish"
                )
            change()

        self._run_transaction(check_and_change, writes=True)

    def _read_state(self) -> MoveState | None:
        if not self._has_state_table():
            return None
        [(state,)] = self._execute(f"SELECT state FROM {self._prefix}move_state")
        return json.decode(state, type=MoveState)

    def _write_state(self, state: MoveState) -> None:
        self._execute(f"UPDATE {self._prefix}move_state SET state = ?", json.encode(state).decode())

    def _install_fence(self, state: MoveState) -> None:
        refusal, table = state.describe_refusal(self.display_name), f"{self._prefix}move_state"
        self._remove_fence()
        self._execute(f"CREATE TABLE {table} (refusal text PRIMARY KEY, state text NOT NULL)")
        self._execute(f"INSERT INTO {table} VALUES (?, ?)", refusal, json.encode(state).decode())
        self._create_triggers(refusal)

    def _remove_fence(self) -> None:
        self._drop_triggers()
        self._execute(f"DROP TABLE IF EXISTS {self._prefix}move_state")

    def _has_rows(self, table_name: str, condition: str = "true") -> bool:
        query = f"SELECT 1 FROM {self._prefix}{table_name} WHERE {condition} LIMIT 1"
        return bool(self._execute(query))

    def _get_relation(self, table: Table) -> str:
        """Return the FROM item that has one row for each key of `table`."""
        return f"{self._prefix}{table.name}"

    @abstractmethod
    def _run_transaction[T](self, function: Callable[[], T], *, writes: bool) -> T:
        """Call `function` in a transaction. With `writes`, it is exclusive and passes the fence."""

    @abstractmethod
    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        """Run `sql`, whose placeholders are `?`, in the open transaction. Returns its rows."""

    @abstractmethod
    def _lock_tables(self) -> None:
        """Wait for the transactions that write to the store, and block new ones."""

    @abstractmethod
    def _has_state_table(self) -> bool: ...

    @abstractmethod
    def _create_triggers(self, refusal: str) -> None: ...

    @abstractmethod
    def _drop_triggers(self) -> None: ...

    @abstractmethod
    def _merge_debounced_jobs(self) -> None: ...

    @abstractmethod
    def _delete_all_rows(self) -> None: ...

    @abstractmethod
    def _insert_rows(self, table: Table, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def _recount_capacity(self) -> None: ...

    @abstractmethod
    def _set_last_ids(self, last_ids: Mapping[str, int]) -> None: ...
