-- name: list_unregistered_worker_ids
SELECT json_group_array(worker_id)
FROM (SELECT DISTINCT worker_id FROM sendoff_jobs WHERE worker_id IS NOT NULL)
WHERE worker_id NOT IN (SELECT id FROM sendoff_workers);

-- name: list_expired_jobs
SELECT json_group_array(json_array(id, state, queue)) FROM (
    SELECT id, state, queue FROM sendoff_jobs WHERE expires_at <= :now AND worker_id IS NULL
    ORDER BY expires_at LIMIT :limit);

-- name: list_expired_keys
-- An expired key stays in force while its job is pending. Its expires_at is then set to the negated
-- time of its next check, which is still in the past, and outside this range until that time.
SELECT json_group_array(json_array(task, key)) FROM (
    SELECT task, key FROM sendoff_idempotency_keys
    WHERE expires_at > -:now AND expires_at < :now LIMIT :limit);

-- name: prune_idempotency_keys
DELETE FROM sendoff_idempotency_keys
WHERE (task, key) IN (SELECT value ->> 0, value ->> 1 FROM json_each(:keys)) AND NOT EXISTS (
    SELECT 1 FROM sendoff_jobs WHERE id = job AND state NOT IN ('dead', 'done'));

-- name: defer_idempotency_key_checks
UPDATE sendoff_idempotency_keys
SET expires_at = -:delay - max(:now, (SELECT due_at FROM sendoff_jobs WHERE id = job))
WHERE (task, key) IN (SELECT value ->> 0, value ->> 1 FROM json_each(:keys));

-- name: list_queued_prefixes
SELECT json_group_array(attachment_prefix)
FROM (SELECT attachment_prefix FROM sendoff_attachment_gc_queue LIMIT :limit);

-- name: delete_queued_prefixes
DELETE FROM sendoff_attachment_gc_queue
WHERE attachment_prefix IN (SELECT value FROM json_each(:prefixes));

-- name: filter_unreferenced_prefixes
SELECT json_group_array(value) FROM json_each(:prefixes)
WHERE NOT EXISTS (SELECT 1 FROM sendoff_jobs WHERE attachment_prefix = value);
