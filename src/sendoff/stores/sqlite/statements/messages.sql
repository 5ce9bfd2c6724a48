-- name: get_message_queue_state
SELECT json_object(
    'is_paused', (SELECT settings ->> 'paused' FROM sendoff_queues WHERE name = :queue) IS TRUE,
    'due_in', (SELECT min(due_at) FROM sendoff_jobs WHERE state = 'scheduled' AND queue = :queue)
        - :now,
    'has_messages', EXISTS (
        SELECT 1 FROM sendoff_jobs WHERE state = 'waiting' AND queue = :queue AND sequence_key = ''
            AND id NOT IN (SELECT value FROM json_each(:skip_ids))));

-- name: list_message_sizes
SELECT json_group_array(size) FROM (
    SELECT size FROM sendoff_jobs WHERE state = 'waiting' AND queue = :queue AND sequence_key = ''
        AND id NOT IN (SELECT value FROM json_each(:skip_ids))
    ORDER BY due_at, id LIMIT :limit);

-- name: select_message_batch
-- One statement, so that all parts of the batch come from one snapshot.
SELECT json_object(
    'now', 0,
    'overflow_queues', json((
        SELECT json_group_array(queue) FROM (
            SELECT DISTINCT queue FROM sendoff_task_queues
            WHERE task >= 'sendoff:' AND task < 'sendoff;' AND instr(queue, :overflow_prefix) = 1
        ) AS overflow WHERE EXISTS (
            SELECT 1 FROM sendoff_jobs WHERE state = 'waiting' AND queue = overflow.queue))),
    'held_keys', json((
        SELECT json_group_array(sequence_key) FROM sendoff_jobs WHERE is_head AND queue = :queue)),
    'jobs', json_group_array(json_array(id, payload, created_at, expires_at)))
FROM (
    SELECT id, payload, created_at, expires_at FROM sendoff_jobs
    WHERE state = 'waiting' AND queue = :queue AND sequence_key = ''
        AND id NOT IN (SELECT value FROM json_each(:skip_ids))
    ORDER BY due_at, id LIMIT :limit);

-- name: count_waiting_messages
SELECT count(*) FROM json_each(:ids) AS requested CROSS JOIN sendoff_jobs AS job
    ON job.id = requested.value WHERE state = 'waiting';

-- name: insert_rejected_messages
-- transitions.end_jobs makes them dead in the same transaction.
INSERT INTO sendoff_jobs (
    state, queue, task, size, sort_priority, due_at, created_at, sequence_key, attachment_prefix,
    payload, app)
SELECT 'scheduled', :queue, value ->> 'task', length(value ->> 'payload'), 0, :now, :now, '',
    value ->> 'attachment_prefix', value ->> 'payload', :app
FROM json_each(:rejected_messages);

-- name: find_dedup_keys
SELECT json_group_object(stored.key, fingerprint)
FROM json_each(:keys) AS requested CROSS JOIN sendoff_inbox_dedup_keys AS stored
    ON scope = :scope AND stored.key = requested.key;

-- name: insert_dedup_keys
INSERT INTO sendoff_inbox_dedup_keys (scope, key, at, fingerprint)
SELECT :scope, key, :stored_at, value FROM json_each(:keys);

-- name: count_duplicates
INSERT INTO sendoff_metadata VALUES ('duplicates', :scope, :count)
ON CONFLICT DO UPDATE SET value = value + :count;

-- name: prune_dedup_keys
DELETE FROM sendoff_inbox_dedup_keys WHERE scope = :scope AND key IN (
    SELECT key FROM sendoff_inbox_dedup_keys WHERE scope = :scope AND at < :before
    ORDER BY at LIMIT :batch_size);

-- name: count_delivery_attempt
UPDATE sendoff_jobs SET attempts = attempts + 1 WHERE id = :id;

-- name: get_attempts
SELECT coalesce((SELECT attempts FROM sendoff_jobs WHERE id = :id), 0);

-- name: defer_messages
UPDATE sendoff_jobs AS job NOT INDEXED SET sequence_key = value, order_key = value, attempts = 0
FROM json_each(:order_keys)
WHERE job.id = CAST(key AS INTEGER) AND job.queue = :queue AND job.state = 'waiting'
    AND EXISTS (SELECT 1 FROM sendoff_jobs WHERE is_head AND queue = :queue AND sequence_key = value);

-- name: get_lease_holder
SELECT (
    SELECT holder_id FROM sendoff_leases
    WHERE queue = :name AND :now BETWEEN acquired_at AND expires_at);

-- name: upsert_lease
INSERT OR REPLACE INTO sendoff_leases VALUES (:name, :holder_id, :now - 1, :now + :duration);

-- name: delete_lease
DELETE FROM sendoff_leases WHERE queue = :name AND holder_id = :holder_id;

-- name: hold_message_key
-- Changes nothing if the message is no longer waiting, or if another job holds its order key.
UPDATE sendoff_jobs NOT INDEXED SET
    is_head = :order_key IS NOT NULL, sequence_key = coalesce(:order_key, ''), order_key = :order_key
WHERE id = :id AND queue = :queue AND state = 'waiting' AND NOT EXISTS (
    SELECT 1 FROM sendoff_jobs WHERE is_head AND queue = :queue AND sequence_key = :order_key);
