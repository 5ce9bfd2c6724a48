-- name: get_revision
SELECT coalesce((SELECT revision FROM sendoff_metadata_revisions WHERE section = :section), 0);

-- name: read_entries
SELECT json_object(
    'now', :now,
    'revision', coalesce(
        (SELECT revision FROM sendoff_metadata_revisions WHERE section = :section), 0),
    'entries', json_group_object(key, value))
FROM sendoff_metadata WHERE section = :section AND key >= :start AND key < :stop;

-- name: increment_revision
INSERT INTO sendoff_metadata_revisions VALUES (:section, 1)
ON CONFLICT DO UPDATE SET revision = revision + 1;

-- name: delete_entries
DELETE FROM sendoff_metadata
WHERE section = :section AND key IN (SELECT key FROM json_each(:entries));

-- name: insert_entries
INSERT OR IGNORE INTO sendoff_metadata
SELECT :section, key, value FROM json_each(:entries) WHERE value IS NOT NULL;
