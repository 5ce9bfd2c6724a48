-- name: due_state
-- A job that becomes due waits behind its sequence key, unless it has none or holds it already.
iif(sequence_key IS NULL OR is_head, 'ready', 'waiting')

-- name: promote_due_jobs
UPDATE sendoff_jobs SET state = {due_state} WHERE id IN (
    SELECT id FROM sendoff_jobs WHERE state = 'scheduled' AND queue = :queue AND due_at <= :now
    ORDER BY due_at, id LIMIT 2500);

-- name: is_promotable_early
-- It cannot overtake another job of its key.
state = 'scheduled' AND (sequence_key IS NULL OR is_head) AND queue = :queue

-- name: promote_by_priority
-- A loose index scan lists the priorities, highest first.
UPDATE sendoff_jobs SET state = 'ready' WHERE id IN (
    WITH RECURSIVE priorities (priority) AS (
        SELECT min(sort_priority) FROM sendoff_jobs WHERE {is_promotable_early}
        UNION ALL SELECT (
            SELECT min(sort_priority) FROM sendoff_jobs
            WHERE {is_promotable_early} AND sort_priority > priority)
        FROM priorities WHERE priority IS NOT NULL)
    SELECT id FROM priorities CROSS JOIN sendoff_jobs INDEXED BY sendoff_jobs_scheduled_priority
    WHERE {is_promotable_early} AND sort_priority = priority AND due_at <= :now LIMIT 2500);

-- name: has_nested_key
-- The children of a workflow that holds their key share a nested key. They run during that
-- workflow's turn, even in an ordered queue.
unicode(sequence_key) IS 31

-- name: pending_key_batch
SELECT sequence_key FROM sendoff_pending_keys WHERE queue = :queue ORDER BY sequence_key LIMIT 5000

-- name: promote_heads
-- A head keeps its due time, and so its position among the queue's other ready jobs.
UPDATE sendoff_jobs SET state = 'ready', is_head = 1, due_at = min(due_at, :now) WHERE id IN (
    SELECT (SELECT id FROM sendoff_jobs WHERE state = 'waiting' AND queue = :queue
            AND sequence_key = pending.sequence_key ORDER BY due_at, id LIMIT 1)
    FROM ({pending_key_batch}) AS pending
    WHERE NOT EXISTS (
            SELECT 1 FROM sendoff_jobs
            WHERE is_head AND queue = :queue AND sequence_key = pending.sequence_key)
        -- In a queue that has become ordered, the heads of the former sequences end first.
        AND NOT (:is_ordered AND NOT {has_nested_key} AND EXISTS (
            SELECT 1 FROM sendoff_jobs WHERE is_head AND queue = :queue))
) AND (order_group IS NULL OR (SELECT blocker_id FROM sendoff_blockers WHERE job_id = id) IS NULL);

-- name: delete_pending_keys
DELETE FROM sendoff_pending_keys WHERE queue = :queue AND sequence_key IN ({pending_key_batch});

-- name: merge_sequences
-- This and split_sequence give waiting jobs the sequence key that the queue's current `ordered`
-- setting implies. They were stored before it changed. A trigger marks the new keys as pending.
UPDATE sendoff_jobs SET sequence_key = '', state = 'waiting'
WHERE state = 'waiting' AND queue = :queue AND sequence_key > '' AND NOT {has_nested_key};

-- name: mark_merged_sequence_pending
-- The merged sequence waits for the heads of the former sequences, and one may have ended.
INSERT OR IGNORE INTO sendoff_pending_keys VALUES (:queue, '');

-- name: split_sequence
UPDATE sendoff_jobs SET sequence_key = order_key, state = iif(order_key IS NULL, 'ready', 'waiting')
WHERE state = 'waiting' AND queue = :queue AND sequence_key = '';

-- name: has_pending_group_keys
SELECT EXISTS (SELECT 1 FROM sendoff_pending_group_keys);

-- name: forward_pending_group_keys
-- Marks the sequence of each group key's first waiting delivery as pending. For an ordered
-- exchange's key, it also marks those of the exchange's keyed deliveries that precede that one.
INSERT OR IGNORE INTO sendoff_pending_keys
WITH pending AS MATERIALIZED (
    SELECT group_key.order_group, group_key.key, first.queue, first.sequence_key, first.due_at
    FROM sendoff_pending_group_keys AS group_key LEFT JOIN sendoff_jobs AS first ON first.id = (
        SELECT id FROM sendoff_jobs INDEXED BY sendoff_jobs_group_key
        WHERE order_group = group_key.order_group AND order_key = group_key.key
            AND (is_head OR state = 'waiting') AND is_head = 0
        ORDER BY due_at, id LIMIT 1)
)
SELECT queue, sequence_key FROM pending WHERE queue IS NOT NULL
UNION ALL SELECT job.queue, job.sequence_key
FROM pending CROSS JOIN sendoff_jobs AS job INDEXED BY sendoff_jobs_group_exchange
WHERE job.order_group = pending.order_group AND job.exchange_key = pending.key
    AND (is_head OR state = 'waiting') AND is_head = 0
    AND job.due_at <= coalesce(pending.due_at, 1e999);

-- name: delete_pending_group_keys
DELETE FROM sendoff_pending_group_keys;

-- name: copy_renamed_task_queues
INSERT OR IGNORE INTO sendoff_task_queues (task, queue)
SELECT value ->> 'task', queue FROM json_each(:subscribers) CROSS JOIN sendoff_task_queues
    ON task = value ->> 'previous_task';

-- name: rename_deliveries
UPDATE sendoff_jobs SET task = value ->> 'task' FROM json_each(:subscribers)
WHERE value ->> 'previous_task' IS NOT NULL AND task = value ->> 'previous_task'
    AND (app IS NULL OR app = value ->> 'app');

-- name: assign_order_groups
UPDATE sendoff_jobs AS job SET
    order_group = subscriber.value ->> 'order_group',
    exchange_key = nullif(
        'exchange:' || iif(json_valid(payload), payload ->> 'exchange', NULL), order_key)
FROM json_each(:subscribers) AS subscriber
WHERE EXISTS (SELECT 1 FROM sendoff_task_queues WHERE task = subscriber.value ->> 'task')
    AND task = subscriber.value ->> 'task' AND order_key IS NOT NULL AND state <> 'done'
    AND (app IS NULL OR app = subscriber.value ->> 'app')
    AND order_group IS NOT subscriber.value ->> 'order_group';

-- name: mark_grouped_sequences_pending
INSERT OR IGNORE INTO sendoff_pending_keys SELECT queue, sequence_key FROM sendoff_jobs
WHERE order_group IS NOT NULL AND (is_head OR state = 'waiting');

-- name: release_held_keys
-- No worker promotes keys in a reserved queue, so a dead message and the messages deferred behind it
-- return to the queue's single sequence.
WITH dead_message AS MATERIALIZED (
    SELECT job.id, queue, sequence_key FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job
        ON job.id = entry.value
    WHERE is_head AND instr(queue, 'sendoff:') = 1
)
UPDATE sendoff_jobs NOT INDEXED
SET sequence_key = '', is_head = 0, state = 'waiting', due_at = iif(is_head, created_at, due_at)
WHERE id IN (
    SELECT id FROM dead_message
    UNION ALL SELECT job.id FROM dead_message CROSS JOIN sendoff_jobs AS job
        ON job.state = 'waiting' AND job.queue = dead_message.queue
        AND job.sequence_key = dead_message.sequence_key);
