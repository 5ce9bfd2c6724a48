-- name: holds_workflow_claim
id = :workflow_id AND worker_id = :worker_id AND claim_token = :claim_token

-- name: store_checkpoint
INSERT INTO sendoff_workflow_steps (
    workflow_id, key, kind, state, position, attempts, result, error, step_id, started_at,
    finished_at, wake_at)
SELECT :workflow_id, :key, :kind, :state, :position, :attempts, :result, :error, :step_id,
    :now - coalesce(:elapsed, 0), iif(:state IN ('done', 'failed'), :now, NULL), :now + :wake_in
WHERE EXISTS (SELECT 1 FROM sendoff_jobs WHERE {holds_workflow_claim})
ON CONFLICT (workflow_id, key) DO UPDATE SET
    state = excluded.state, attempts = excluded.attempts, result = excluded.result,
    error = excluded.error, finished_at = excluded.finished_at, wake_at = excluded.wake_at
WHERE state NOT IN ('done', 'failed');

-- name: delete_signal
DELETE FROM sendoff_workflow_signals WHERE id = :signal_id;

-- name: mark_workflow_compensable
UPDATE sendoff_jobs SET workflow_state = 'compensable' WHERE id = :workflow_id;

-- name: reset_workflow_crashes
UPDATE sendoff_jobs SET crashes = 0 WHERE id = :workflow_id;

-- name: start_workflow
UPDATE sendoff_jobs SET
    workflow_state = coalesce(nullif(workflow_state, 'signalled'), 'resumable'), expires_at = NULL
WHERE {holds_workflow_claim};

-- name: read_workflow_snapshot
SELECT json_object(
    'sequence_key', (SELECT sequence_key FROM sendoff_jobs WHERE id = :workflow_id),
    'steps', json_group_array(json_array(
        key, kind, state, position, attempts, result, error, wake_at, step_id, child_count,
        failed_count)))
FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id;

-- name: clear_workflow_root
UPDATE sendoff_workflow_steps SET result = NULL, error = NULL
WHERE workflow_id = :workflow_id AND key = '';

-- name: is_step_done
SELECT EXISTS (
    SELECT 1 FROM sendoff_workflow_steps
    WHERE workflow_id = :workflow_id AND key = :key AND state = 'done');

-- name: upsert_child_chunk
INSERT INTO sendoff_workflow_children VALUES (:step_id, :first_index, :task_runs, :job_ids)
ON CONFLICT DO UPDATE SET job_ids = excluded.job_ids;

-- name: count_inserted_children
UPDATE sendoff_workflow_steps
SET pending_count = pending_count + :job_count, child_count = max(child_count, :child_count)
WHERE step_id = :step_id;

-- name: read_child_chunk
SELECT (
    SELECT json_object(
        'first_index', first_index, 'task_runs', json(task_runs), 'job_ids', json(job_ids),
        'outcomes', json_array())
    FROM sendoff_workflow_children WHERE step_id = :step_id AND first_index <= :start_index
    ORDER BY first_index DESC LIMIT 1);

-- name: read_child_outcomes
SELECT json_group_array(json_array(job_id, result, error, final_error)) FROM sendoff_workflow_results
WHERE step_id = :step_id AND job_id IN (SELECT value FROM json_each(:ids));

-- name: delete_child_outcomes
DELETE FROM sendoff_workflow_results
WHERE step_id = :step_id AND job_id IN (SELECT value FROM json_each(:ids));

-- name: find_signal_target
-- The result of a pending wait is the name of its type.
SELECT coalesce((
    SELECT json_object('task', task, 'app', app, 'type_name', (
        SELECT step.result FROM sendoff_workflow_steps AS step
        WHERE workflow_id = :workflow_id AND key > :name || char(31) AND key < :name || char(32)
            AND kind = 'signal' AND step.state = 'pending'))
    FROM sendoff_jobs WHERE id = :workflow_id AND state <> 'done'), 'null');

-- name: insert_signal
INSERT INTO sendoff_workflow_signals (workflow_id, name, value, sent_at)
VALUES (:workflow_id, :name, :value, :now);

-- name: read_signal
SELECT (
    SELECT json_object('id', id, 'name', name, 'value', value, 'sent_at', sent_at, 'error', error)
    FROM sendoff_workflow_signals WHERE workflow_id = :workflow_id AND name = :name AND id > :after_id
    ORDER BY id LIMIT 1);

-- name: reject_signal
UPDATE sendoff_workflow_signals SET error = :error WHERE id = :signal_id;

-- name: ended_child_count
-- It includes the unprocessed events.
iif(finished_at IS NOT NULL, child_count, child_count - pending_count - (
    SELECT coalesce(sum(pending_delta), 0) FROM sendoff_workflow_events
    WHERE workflow_id = step.workflow_id AND step_id = step.step_id))

-- name: step_records
SELECT json_group_array(json_object(
    'name', substr(key, 1, instr(key || char(31), char(31)) - 1), 'kind', kind, 'state', state,
    'position', position, 'attempts', attempts, 'started_at', started_at,
    'finished_at', finished_at, 'wake_at', wake_at,
    'result', iif(state = 'done' AND kind <> 'compensation', substr(coalesce(result, (
        SELECT result FROM sendoff_workflow_results WHERE step_id = step.step_id AND kind = 'job'
    )), 1, :result_length), NULL),
    'error', coalesce(error, (
        SELECT error FROM sendoff_workflow_results INDEXED BY sendoff_workflow_results_failed
        WHERE step_id = step.step_id AND {has_child_error} AND error IS NOT NULL)),
    'job_id', (
        SELECT job_ids ->> 0 FROM sendoff_workflow_children
        WHERE step_id = step.step_id AND first_index = 0),
    'child_count', child_count, 'ended_count', {ended_child_count},
    'failed_count', iif(finished_at IS NOT NULL, failed_count, {failed_child_count})))

-- name: has_child_error
coalesce(error, final_error) IS NOT NULL

-- name: failed_child_count
(SELECT count(error) FROM sendoff_workflow_results INDEXED BY sendoff_workflow_results_failed
 WHERE step_id = step.step_id AND {has_child_error})

-- name: steps_of_workflow
SELECT * FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id

-- name: awaited_keys
SELECT value FROM json_each((
    SELECT result FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id AND key = ''))

-- name: read_workflow_status
SELECT (
    SELECT json_object(
        'rerun_state', workflow_state, 'step_count', step_count, 'child_count', child_count,
        'ended_count', ended_count,
        'steps', json(({step_records} FROM (
            {steps_of_workflow} AND position > :after ORDER BY position LIMIT :limit) AS step)),
        'awaited_steps', json(iif(job.state = 'scheduled', ({step_records} FROM (
            {steps_of_workflow} AND key IN ({awaited_keys}) ORDER BY position LIMIT :limit
        ) AS step), '[]')),
        'compensations', json(({step_records} FROM (
            {steps_of_workflow} AND kind = 'compensation' ORDER BY position DESC LIMIT :limit
        ) AS step)),
        'signals', json((
            SELECT json_group_array(json_object(
                'id', id, 'name', name, 'value', substr(value, 1, :result_length),
                'sent_at', sent_at, 'error', error))
            FROM (
                SELECT * FROM sendoff_workflow_signals WHERE workflow_id = :workflow_id
                ORDER BY id LIMIT :limit))))
    FROM sendoff_jobs AS job, (
        SELECT count(*) AS step_count,
            coalesce(sum(child_count) FILTER (WHERE kind = 'jobs'), 0) AS child_count,
            coalesce(sum({ended_child_count}) FILTER (WHERE kind = 'jobs'), 0) AS ended_count
        FROM sendoff_workflow_steps AS step WHERE workflow_id = :workflow_id AND key <> '')
    WHERE job.id = :workflow_id);
