-- name: get_database_path
-- A SELECT would open a snapshot, after which the transaction cannot wait for the write lock.
PRAGMA database_list;

-- name: count_version_tables
-- sendoff_move_state exists only in a store that `sendoff move` has fenced.
SELECT count(*) FROM sqlite_schema WHERE name IN ('sendoff_schema', 'sendoff_move_state');

-- name: get_refusal
SELECT (SELECT refusal FROM sendoff_move_state);

-- name: get_version
SELECT (SELECT json_object('version', version, 'oldest_code', oldest_code) FROM sendoff_schema);

-- name: acquire_write_lock
-- Changes no row. It makes the application's driver begin its transaction, and takes the write lock
-- before any read, because a transaction that has read cannot wait for the lock.
UPDATE sendoff_schema SET version = version WHERE 0;

-- name: get_data_version
PRAGMA data_version;

-- name: get_changed_row_count
SELECT changes();

-- name: get_last_rowid
SELECT last_insert_rowid();

-- name: set_last_rowid
INSERT INTO sendoff_last_rowid VALUES (:rowid);

-- name: list_data_tables
-- sendoff_jobs comes first, since its triggers write to other tables.
SELECT json_group_array(name) FROM (
    SELECT name FROM sqlite_schema
    WHERE type = 'table' AND name GLOB 'sendoff_*' AND name <> 'sendoff_schema'
    ORDER BY name <> 'sendoff_jobs');

-- name: get_store_id
SELECT (SELECT value FROM sendoff_metadata WHERE section = 'store' AND key = 'identity');

-- name: insert_store_id
INSERT OR IGNORE INTO sendoff_metadata VALUES ('store', 'identity', :store_id);
