-- name: has_changed_debounced_jobs
SELECT EXISTS (SELECT 1 FROM sendoff_debounced_jobs WHERE has_changed);

-- name: list_changed_debounced_ids
SELECT json_group_array(job_id) FROM (
    SELECT job_id FROM sendoff_debounced_jobs INDEXED BY sendoff_debounced_jobs_changed
    WHERE has_changed ORDER BY job_id LIMIT :limit);

-- name: consume_debounce_changes
-- has_ended becomes NULL if the job was deleted.
UPDATE sendoff_debounced_jobs SET
    has_changed = 0,
    has_ended = (SELECT state IN ('dead', 'done') FROM sendoff_jobs WHERE id = job_id),
    first_at = (
        SELECT first_at FROM sendoff_jobs
        WHERE id = job_id AND attempts = 0 AND state NOT IN ('dead', 'done'))
WHERE job_id IN (SELECT value FROM json_each(:ids));

-- name: is_in_progress
-- A suspended workflow counts as running: it is not replaced, and it blocks its key.
(worker_id IS NOT NULL OR coalesce(workflow_state <> 'signalled', 0) AND state <> 'waiting')

-- name: list_debounce_keys
-- Each key has its unclaimed jobs as DebouncedJob arrays. Changes outside the batch block a key.
SELECT json_group_array(json_object(
    'jobs', json((
        SELECT json_group_array(json_array(
            id, burst_id, enqueue_count, first_at - :now, last_at - :now,
            coalesce(debounce_delay, 0), debounce_max_delay))
        FROM sendoff_debounced_jobs CROSS JOIN sendoff_jobs ON id = job_id
        WHERE key = changed.key AND has_changed = 0 AND has_ended = 0 AND NOT {is_in_progress})),
    'is_blocked', EXISTS (
        SELECT 1 FROM sendoff_debounced_jobs WHERE key = changed.key AND has_changed = 1
    ) OR EXISTS (
        SELECT 1 FROM sendoff_debounced_jobs CROSS JOIN sendoff_jobs ON id = job_id
        WHERE key = changed.key AND has_changed = 0 AND has_ended = 0 AND {is_in_progress})))
FROM (
    SELECT DISTINCT key FROM sendoff_debounced_jobs NOT INDEXED
    WHERE job_id IN (SELECT value FROM json_each(:ids))) AS changed;

-- name: record_ended_references
-- The history leads from the replaced ids to the records of their replacements.
INSERT INTO sendoff_history ({history_columns})
SELECT min(replaced.job_id), max(replaced.job_id), count(*), :now, :now, retention, json_object(
    'queue', '', 'state', 'done', 'base_time', :now, 'retention', retention, 'entries', json_array(),
    'replacements', json_group_array(json_array(replaced.job_id, entry.job_id)))
FROM sendoff_debounced_jobs AS entry NOT INDEXED
    CROSS JOIN sendoff_replaced_jobs AS replaced USING (burst_id)
    CROSS JOIN (SELECT retention FROM sendoff_history ORDER BY id DESC LIMIT 1)
WHERE entry.job_id IN (SELECT value FROM json_each(:ids)) AND has_ended IS NULL GROUP BY retention;

-- name: delete_ended_references
DELETE FROM sendoff_replaced_jobs WHERE burst_id IN (
    SELECT burst_id FROM sendoff_debounced_jobs
    WHERE job_id IN (SELECT value FROM json_each(:ids)) AND has_ended IS NULL);

-- name: delete_debounced_entries
DELETE FROM sendoff_debounced_jobs WHERE job_id IN (SELECT value FROM json_each(:ids))
    AND NOT EXISTS (SELECT 1 FROM sendoff_jobs WHERE id = job_id);

-- name: mark_superseded_jobs
UPDATE sendoff_debounced_jobs AS entry SET key = NULL
WHERE key IN (
        SELECT key FROM sendoff_debounced_jobs WHERE job_id IN (SELECT value FROM json_each(:ids)))
    AND has_changed = 0 AND has_ended = 1
    AND EXISTS (SELECT 1 FROM sendoff_debounced_jobs WHERE key = entry.key AND job_id > entry.job_id);

-- name: filter_superseded_ids
SELECT json_group_array(job_id) FROM sendoff_debounced_jobs NOT INDEXED
WHERE job_id IN (SELECT value FROM json_each(:ids)) AND key IS NULL;

-- name: move_references
UPDATE sendoff_replaced_jobs SET burst_id = :burst_id
WHERE burst_id IN (SELECT value FROM json_each(:old_burst_ids));

-- name: insert_references
INSERT INTO sendoff_replaced_jobs SELECT value, :burst_id FROM json_each(:ids);

-- name: trim_references
DELETE FROM sendoff_replaced_jobs WHERE job_id <> burst_id AND job_id IN (
    SELECT job_id FROM sendoff_replaced_jobs WHERE burst_id = :burst_id
    ORDER BY job_id DESC LIMIT -1 OFFSET :kept_count);

-- name: update_burst
UPDATE sendoff_debounced_jobs SET
    burst_id = :burst_id, enqueue_count = :enqueue_count,
    first_at = :now + :first_at, last_at = :now + :last_at
WHERE job_id = :id;

-- name: schedule_debounced_job
UPDATE sendoff_jobs NOT INDEXED SET
    state = iif(:is_blocked, state, 'scheduled'), due_at = :due_at,
    sequence_key = (SELECT '' FROM sendoff_queues WHERE name = queue AND ordered AND NOT :is_blocked)
WHERE id = :id AND state = 'waiting' AND sequence_key IS NULL;

-- name: resolve_debounced_job
WITH replacement AS (
    SELECT entry.job_id AS replacement_id FROM sendoff_replaced_jobs AS replaced
        CROSS JOIN sendoff_debounced_jobs AS entry USING (burst_id)
    WHERE replaced.job_id = :job_id
), resolved AS MATERIALIZED (
    SELECT id, key, NOT {is_in_progress} AND state NOT IN ('dead', 'done') AS is_replaceable
    FROM sendoff_debounced_jobs CROSS JOIN sendoff_jobs ON id = job_id
    WHERE job_id = coalesce((SELECT replacement_id FROM replacement), :job_id)
), member AS (
    SELECT id, 0 AS is_claimed FROM resolved
    UNION SELECT job.id, {is_in_progress}
    FROM resolved CROSS JOIN sendoff_debounced_jobs AS entry ON entry.key = resolved.key
        CROSS JOIN sendoff_jobs AS job ON job.id = job_id
    WHERE is_replaceable AND has_changed IN (0, 1) AND has_ended = 0
        AND state NOT IN ('dead', 'done')
)
SELECT json_object(
    'job_ids', json_group_array(id) FILTER (WHERE NOT is_claimed),
    'claimed_id', min(id) FILTER (WHERE is_claimed),
    'ended_id', (SELECT replacement_id FROM replacement WHERE NOT EXISTS (SELECT 1 FROM resolved)))
FROM member;
