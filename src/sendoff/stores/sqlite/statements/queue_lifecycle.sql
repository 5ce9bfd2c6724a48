-- name: list_active_queues
-- Each loose index scan takes one step for each queue that has such a row.
WITH RECURSIVE ready (name) AS (
    SELECT '' UNION ALL SELECT (
        SELECT min(queue) FROM sendoff_jobs WHERE state = 'ready' AND worker_id IS NULL AND queue > name)
    FROM ready WHERE name IS NOT NULL
), keyed (name) AS (
    SELECT '' UNION ALL SELECT (SELECT min(queue) FROM sendoff_pending_keys WHERE queue > name)
    FROM keyed WHERE name IS NOT NULL
), scheduled (name) AS (
    SELECT '' UNION ALL SELECT (
        SELECT min(queue) FROM sendoff_jobs WHERE state = 'scheduled' AND queue > name)
    FROM scheduled WHERE name IS NOT NULL
)
SELECT json_group_array(name) FROM (
    SELECT name FROM ready UNION SELECT name FROM keyed
    UNION SELECT name FROM scheduled WHERE EXISTS (
        SELECT 1 FROM sendoff_jobs WHERE state = 'scheduled' AND queue = name AND due_at <= :due_by))
WHERE name <> '';

-- name: has_jobs
-- Each condition matches one partial index.
SELECT EXISTS (SELECT 1 FROM sendoff_jobs WHERE queue = :queue AND state = 'ready' AND worker_id IS NULL)
    OR EXISTS (SELECT 1 FROM sendoff_jobs WHERE queue = :queue AND worker_id IS NOT NULL)
    OR EXISTS (SELECT 1 FROM sendoff_jobs WHERE queue = :queue AND state = 'scheduled')
    OR EXISTS (SELECT 1 FROM sendoff_jobs WHERE queue = :queue AND state = 'waiting')
    OR EXISTS (SELECT 1 FROM sendoff_jobs WHERE queue = :queue AND state = 'dead')
    OR EXISTS (SELECT 1 FROM sendoff_jobs WHERE queue = :queue AND state = 'done');

-- name: delete_queue_settings
DELETE FROM sendoff_queues WHERE name = :queue;

-- name: delete_queue_tasks
DELETE FROM sendoff_task_queues WHERE queue = :queue;

-- name: delete_queue_overrides
DELETE FROM sendoff_partition_overrides WHERE queue = :queue;

-- name: delete_queue_buckets
DELETE FROM sendoff_partition_buckets WHERE queue = :queue;

-- name: delete_queue_pending_keys
DELETE FROM sendoff_pending_keys WHERE queue = :queue;
