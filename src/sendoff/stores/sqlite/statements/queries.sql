-- name: visible_state
-- The state that operators see. A scheduled job that is due has the state that it is about to get.
CASE WHEN worker_id IS NOT NULL THEN 'running'
    WHEN state <> 'scheduled' OR due_at > :now THEN state
    ELSE {due_state} END

-- name: has_compensated_ancestor
-- Whether the job descends from a dead workflow that has compensations.
EXISTS (
    WITH RECURSIVE ancestor (parent_step_id, is_compensated) AS (
        SELECT workflow_step_id, 0
        UNION ALL
        SELECT parent.workflow_step_id,
            parent.state = 'dead' AND parent.workflow_state IN ('compensable', 'compensated')
        FROM ancestor CROSS JOIN sendoff_workflow_steps ON step_id = parent_step_id
            CROSS JOIN sendoff_jobs AS parent ON parent.id = workflow_id
        WHERE parent_step_id > 0)
    SELECT 1 FROM ancestor WHERE is_compensated)

-- name: matches_owner
(:task IS NULL OR task = :task) AND (:partition_key IS NULL OR partition_key = :partition_key)
    AND (:rerun_mode IS NULL OR workflow_state IS NOT 'compensable'
        AND (:rerun_mode = 'restart' OR workflow_state IS NOT 'compensated')
        AND (workflow_step_id IS NULL OR NOT {has_compensated_ancestor}))
    AND (NOT :skips_compensations OR coalesce(workflow_step_id, 0) >= 0)
    AND (:app IS NULL OR app = :app OR app IS NULL AND (:app_tasks IS NULL
        OR task IN (SELECT value FROM json_each(:app_tasks)) OR instr(task, 'sendoff:') = 1))
    AND (:retrying IS NULL OR (attempts > 0) = :retrying)

-- name: matching_jobs
WITH matching AS NOT MATERIALIZED (
    SELECT * FROM (SELECT *, {visible_state} AS visible_state FROM sendoff_jobs)
    WHERE id > :after AND id < :before AND (:queue IS NULL OR queue = :queue)
        AND (is_head OR NOT :heads_only) AND instr(:states, visible_state) AND {matches_owner})

-- name: filter_matching_ids
{matching_jobs}
SELECT json_group_array(id) FROM (
    SELECT matching.id FROM json_each(:candidate_ids) AS entry CROSS JOIN matching
        ON matching.id = entry.value ORDER BY matching.id * :direction LIMIT :limit);

-- name: scan_matching_ids
{matching_jobs}
SELECT json_group_array(id) FROM (SELECT id FROM matching ORDER BY id LIMIT :limit);

-- name: scan_newest_matching_ids
{matching_jobs}
SELECT json_group_array(id) FROM (SELECT id FROM matching ORDER BY id DESC LIMIT :limit);

-- name: list_jobs
{matching_jobs}
SELECT json_group_array(json_object(
    'id', id, 'queue', queue, 'task', task, 'state', visible_state, 'priority', -sort_priority,
    'attempts', attempts, 'crashes', crashes, 'created_at', created_at, 'due_at', due_at,
    'expires_at', expires_at, 'order_key', order_key, 'holds_key', is_head, 'headers', headers,
    'context', context, 'line', sequence_key, 'worker', worker_id, 'app', app,
    'undecodable_since', undecodable_since, 'partition_key', nullif(partition_key, ''),
    'debounce_key', debounce_key, 'workflow_state', workflow_state, 'progress', json(progress),
    'is_cancelled', worker_id IS NOT NULL AND EXISTS (
        SELECT 1 FROM sendoff_cancellation_requests WHERE interrupts AND job_id = id),
    'blocked_by', (SELECT blocker_id FROM sendoff_blockers WHERE job_id = id),
    'payload', iif(:preview_only, substr(payload, 1, :preview_length), payload),
    'result', iif(:preview_only, NULL, result),
    'failures', json(CASE WHEN failures IS NULL THEN '[]' WHEN NOT :preview_only THEN failures
        ELSE json_array(json_set(failures -> '$[#-1]', '$.error', substr(
            failures ->> '$[#-1].error', 1,
            instr((failures ->> '$[#-1].error') || char(10), char(10)) - 1))) END)))
FROM (
    SELECT * FROM matching WHERE id IN (SELECT value FROM json_each(:candidate_ids))
    ORDER BY id * :direction);

-- name: list_sequence_ids
SELECT json_group_array(id) FROM (
    SELECT id FROM sendoff_jobs WHERE is_head AND queue = :queue AND sequence_key = :sequence_key
    UNION ALL SELECT * FROM (
        SELECT id FROM sendoff_jobs
        WHERE state = 'waiting' AND queue = :queue AND sequence_key = :sequence_key
        ORDER BY due_at, id LIMIT :limit));

-- name: get_next_id
SELECT min(id) FROM sendoff_jobs WHERE id > :after;

-- name: get_previous_id
SELECT max(id) FROM sendoff_jobs WHERE id < :before;

-- name: filter_leased_ids
SELECT json_group_array(job.id) FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job
    ON job.id = entry.value
WHERE state = 'waiting' AND queue IN (
    SELECT queue FROM sendoff_leases AS lease WHERE :now BETWEEN acquired_at AND lease.expires_at);

-- name: count_undecodable_jobs
SELECT json_group_array(json_object(
    'queue', queue, 'task', task, 'job_count', job_count, 'first_job_id', first_job_id))
FROM (
    SELECT queue, task, count(*) AS job_count, min(id) AS first_job_id FROM sendoff_jobs
    WHERE state = 'scheduled' AND queue IN (SELECT queue FROM sendoff_task_queues)
        AND due_at <= :due_before AND undecodable_since IS NOT NULL
    GROUP BY queue, task);

-- name: get_store_summary
SELECT json_object(
    'now', :now, 'counts', json_array(), 'last_id', {last_job_id},
    'settings', json((SELECT json_group_object(name, json(settings)) FROM sendoff_queues)),
    'shed', json((SELECT json_group_object(queue, shed) FROM (
        SELECT queue, sum(shed) AS shed FROM sendoff_task_queues GROUP BY queue))),
    'tasks_by_queue', json((SELECT json_group_object(queue, json(tasks)) FROM (
        SELECT queue, json_group_array(DISTINCT task) AS tasks FROM sendoff_task_queues
        GROUP BY queue))),
    'workers', json((
        SELECT json_group_array(
            json_object('id', id, 'name', name, 'heartbeat_age', :now - heartbeat_at))
        FROM sendoff_workers)));

-- name: sample_jobs
-- Reads one id in each stride. The offset varies, since jobs may be enqueued in a regular pattern.
WITH RECURSIVE numbers (number) AS (
    SELECT 0 UNION ALL SELECT number + 1 FROM numbers LIMIT :sample_size
), id_range AS MATERIALIZED (
    SELECT min_id, ((SELECT max(id) FROM sendoff_jobs) - min_id + 1.0) / :sample_size AS stride
    FROM (SELECT min(id) AS min_id FROM sendoff_jobs))
SELECT json_object(
    'stride', (SELECT stride FROM id_range), 'hit_counts', json_group_object(name, hit_count))
FROM (
    SELECT count(*) AS hit_count, CASE
        WHEN worker_id IS NOT NULL THEN 'running'
        WHEN state = 'scheduled' AND due_at <= :now THEN 'due'
        ELSE state END || ' ' || queue AS name
    FROM id_range CROSS JOIN numbers CROSS JOIN sendoff_jobs
        ON id = min_id + CAST((number + number * number * 7919 % 1009 / 1009.0) * stride AS INTEGER)
    GROUP BY name);

-- name: list_candidate_queues
SELECT json_group_array(DISTINCT queue) FROM sendoff_task_queues
WHERE queue = coalesce(:queue, queue)
    AND (task = coalesce(:task, task) OR instr(queue, 'sendoff:') = 1);

-- name: ready_jobs
-- Each category of jobs is read through one index. queries.py passes one of these fragments as
-- `category` to the statements that follow them.
SELECT *, state AS visible_state FROM sendoff_jobs WHERE state = 'ready' AND worker_id IS NULL

-- name: running_jobs
SELECT *, 'running' AS visible_state FROM sendoff_jobs INDEXED BY sendoff_jobs_running
WHERE worker_id IS NOT NULL

-- name: due_jobs
SELECT *, {due_state} AS visible_state FROM sendoff_jobs WHERE state = 'scheduled' AND due_at <= :now

-- name: scheduled_jobs
SELECT *, state AS visible_state FROM sendoff_jobs WHERE state = 'scheduled' AND due_at > :now

-- name: waiting_jobs
SELECT *, state AS visible_state FROM sendoff_jobs WHERE state = 'waiting'

-- name: dead_jobs
SELECT *, state AS visible_state FROM sendoff_jobs WHERE state = 'dead'

-- name: done_jobs
SELECT *, state AS visible_state FROM sendoff_jobs WHERE state = 'done'

-- name: head_jobs
SELECT *, {visible_state} AS visible_state FROM sendoff_jobs WHERE is_head

-- name: count_category
SELECT count(*) FROM (SELECT 1 FROM ({category}) WHERE queue = :queue LIMIT :limit);

-- name: count_category_by_task
SELECT json_group_array(json_object(
    'queue', :queue, 'task', task, 'state', visible_state, 'job_count', job_count,
    'oldest_due_at', oldest_due_at, 'head_count', head_count, 'retrying_count', retrying_count))
FROM (
    SELECT task, visible_state, count(*) AS job_count, min(due_at) AS oldest_due_at,
        sum(is_head) AS head_count, sum(attempts > 0) AS retrying_count
    FROM (
        SELECT task, visible_state, due_at, is_head, attempts FROM ({category})
        WHERE queue = :queue LIMIT :limit)
    GROUP BY 1, 2);

-- name: list_category_ids
SELECT json_group_array(id) FROM (
    SELECT id FROM ({category})
    WHERE queue = :queue AND +id > :after AND +id < :before
        AND (:is_state OR instr(:states, visible_state)) AND {matches_owner}
    ORDER BY id * :direction LIMIT :limit);
