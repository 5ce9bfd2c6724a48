-- name: store_child_results
-- Precedes the deletion of finished children. The triggers of sendoff_jobs insert the events.
INSERT OR REPLACE INTO sendoff_workflow_results (step_id, job_id, result, final_error)
SELECT step_id, job.id, entry.value, (
    SELECT final_error FROM sendoff_workflow_results WHERE step_id = step.step_id AND job_id = job.id)
FROM json_each(:results) AS entry CROSS JOIN sendoff_jobs AS job ON job.id = CAST(entry.key AS INTEGER)
    CROSS JOIN sendoff_workflow_steps AS step ON step_id = workflow_step_id
WHERE worker_id = :worker_id AND claim_token = :claim_token;

-- name: store_child_cancellations
INSERT INTO sendoff_workflow_results (step_id, job_id, error)
SELECT step_id, job.id, :error
FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job ON job.id = entry.value
    CROSS JOIN sendoff_workflow_steps ON step_id = workflow_step_id
WHERE job.state NOT IN ('dead', 'done')
ON CONFLICT DO UPDATE SET error = excluded.error;

-- name: mark_compensations_due
UPDATE sendoff_workflow_steps SET state = 'due'
WHERE workflow_id IN (
    SELECT job.id FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job ON job.id = entry.value
    WHERE workflow_state = 'compensable' AND job.state <> 'done'
) AND state = 'registered';

-- name: filter_started_workflow_ids
SELECT json_group_array(job.id) FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job
    ON job.id = entry.value WHERE workflow_state IS NOT NULL;

-- name: reopen_failed_steps
UPDATE sendoff_workflow_steps SET
    state = iif(step_id IS NULL, 'pending', 'reopened'), attempts = 0, result = NULL, error = NULL,
    finished_at = NULL, wake_at = NULL, swept_count = 0
WHERE workflow_id = :workflow_id AND (swept_count > 0 OR key IN (
    SELECT value FROM json_each((
        SELECT error FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id AND key = ''))));

-- name: get_unused_workflow_id
SELECT min(0, coalesce(min(workflow_id), 0)) - 1 FROM sendoff_workflow_steps;

-- name: detach_steps
UPDATE sendoff_workflow_steps SET workflow_id = :detached_id WHERE workflow_id = :workflow_id;

-- name: insert_restarted_root
INSERT INTO sendoff_workflow_steps (workflow_id, key, kind, state, position, attempts, started_at)
VALUES (:workflow_id, '', 'root', 'pending', 0, 1 + coalesce((
    SELECT attempts FROM sendoff_workflow_steps WHERE workflow_id = :detached_id AND key = ''), 0), 0);

-- name: set_workflow_state
UPDATE sendoff_jobs SET workflow_state = :workflow_state WHERE id = :workflow_id;

-- name: insert_workflow_event
INSERT INTO sendoff_workflow_events (workflow_id) VALUES (:workflow_id);

-- name: has_workflow_events
SELECT EXISTS (SELECT 1 FROM sendoff_workflow_events);

-- name: list_workflows_with_events
SELECT json_group_array(json_array(workflow_id, has_new_signal)) FROM (
    SELECT workflow_id, max(is_signal) AS has_new_signal FROM sendoff_workflow_events
    GROUP BY workflow_id ORDER BY workflow_id LIMIT :limit);

-- name: apply_workflow_events
UPDATE sendoff_workflow_steps AS step SET pending_count = pending_count + delta
FROM (
    SELECT step_id, sum(pending_delta) AS delta FROM sendoff_workflow_events
    WHERE workflow_id <= :max_id AND step_id IS NOT NULL GROUP BY step_id) AS total
WHERE step.step_id = total.step_id;

-- name: delete_workflow_events
DELETE FROM sendoff_workflow_events WHERE workflow_id <= :max_id;

-- name: has_ended_children
workflow_id = :workflow_id AND step_id IS NOT NULL AND state = 'pending' AND pending_count = 0

-- name: freeze_child_errors
UPDATE sendoff_workflow_results INDEXED BY sendoff_workflow_results_failed SET final_error = error
WHERE step_id IN (SELECT step_id FROM sendoff_workflow_steps WHERE {has_ended_children})
    AND {has_child_error};

-- name: finish_child_steps
UPDATE sendoff_workflow_steps AS step SET
    state = iif({failed_child_count}, 'failed', 'done'), failed_count = {failed_child_count},
    finished_at = :now,
    -- A replay then needs no further read for a small result.
    result = iif(kind = 'job' AND NOT {failed_child_count}, (
        SELECT iif(count(result), min(result) FILTER (WHERE length(result) <= 512), 'null')
        FROM sendoff_workflow_results WHERE step_id = step.step_id), result)
WHERE {has_ended_children};

-- name: get_workflow_job
SELECT (
    SELECT json_array(state, workflow_state) FROM sendoff_jobs WHERE id = :workflow_id);

-- name: resume_workflow
-- A new signal of any name counts, because a deploy may have changed the name that it awaits.
UPDATE sendoff_jobs SET due_at = :now WHERE id = :workflow_id AND due_at > :now AND EXISTS (
    SELECT 1 FROM sendoff_workflow_steps
    WHERE workflow_id = :workflow_id AND key IN ({awaited_keys})
        AND (finished_at IS NOT NULL OR kind = 'signal' AND (:has_new_signal OR EXISTS (
            SELECT 1 FROM sendoff_workflow_signals
            WHERE workflow_id = :workflow_id AND name = substr(key, 1, instr(key, char(31)) - 1)
                AND error IS NULL))));

-- name: has_pending_children
SELECT EXISTS (
    SELECT 1 FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id AND pending_count > 0);

-- name: find_uncancelled_chunk
SELECT (
    SELECT json_array(step.step_id, json(job_ids))
    FROM sendoff_workflow_steps AS step CROSS JOIN sendoff_workflow_children AS children
        ON children.step_id = step.step_id AND first_index = swept_count
    WHERE workflow_id = :workflow_id AND kind <> 'compensation' AND pending_count > 0
        -- A child that is retried after its step has ended can serve a workflow that resumes.
        AND (finished_at IS NULL OR NOT EXISTS (
            SELECT 1 FROM sendoff_jobs WHERE id = :workflow_id AND workflow_state = 'resumable')));

-- name: advance_sweep
UPDATE sendoff_workflow_steps SET swept_count = swept_count + :job_count WHERE step_id = :step_id;

-- name: group_pending_children
SELECT json_array(
    json_group_array(job.id) FILTER (WHERE worker_id IS NULL),
    json_group_array(job.id) FILTER (WHERE worker_id IS NOT NULL))
FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job ON job.id = entry.value
WHERE state NOT IN ('dead', 'done');

-- name: was_compensated
SELECT EXISTS (
    SELECT 1 FROM sendoff_workflow_steps
    WHERE workflow_id = :workflow_id AND kind = 'compensation' AND state <> 'registered');

-- name: list_dead_descendants
WITH RECURSIVE descendant (id) AS (
    SELECT :workflow_id
    UNION ALL
    SELECT job_id FROM descendant
        CROSS JOIN sendoff_workflow_steps AS step ON workflow_id = descendant.id AND step.step_id > 0
        CROSS JOIN sendoff_workflow_results AS outcome ON outcome.step_id = step.step_id
    WHERE outcome.error IS NOT NULL)
SELECT json_group_array(id) FROM descendant CROSS JOIN sendoff_jobs USING (id)
WHERE id <> :workflow_id AND state = 'dead' AND (is_head OR NOT :heads_only);

-- name: find_due_compensation
SELECT (
    SELECT result FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id AND state = 'due'
    ORDER BY position DESC LIMIT 1);

-- name: start_compensation
UPDATE sendoff_workflow_steps SET state = 'pending', started_at = :now WHERE step_id = :step_id;

-- name: delete_workflow_steps
-- A trigger deletes their children's ids and results.
DELETE FROM sendoff_workflow_steps WHERE workflow_id = :workflow_id;

-- name: delete_workflow_signals
DELETE FROM sendoff_workflow_signals WHERE workflow_id = :workflow_id;
