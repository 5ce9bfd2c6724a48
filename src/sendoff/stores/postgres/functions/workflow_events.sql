-- Records and processes the events that resume and terminate workflows. An application's
-- transaction only inserts events, so it holds no lock that a worker needs.

-- Called by finish_jobs with the pending jobs that it has ended, or the ended ones that it has
-- deleted, if they are workflows or children. `child_results` has the results of deleted children.
CREATE OR REPLACE FUNCTION sendoff.record_workflow_endings(
    endings sendoff.workflow_ending[], child_results jsonb, is_cancellation boolean
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH ending AS MATERIALIZED (
        SELECT id, step_id, was_pending, workflow_state, has_failures, result IS NOT NULL AS is_done,
            coalesce(result, child_results ->> id::text) AS result,
            coalesce(error, CASE WHEN is_cancellation AND was_pending
                THEN 'Cancelled: the job was cancelled before it finished' END) AS error
        FROM unnest(endings)
    ), parent AS MATERIALIZED (
        SELECT step.workflow_id, step.step_id, ended_count
        FROM (SELECT step_id, count(*) AS ended_count FROM ending WHERE was_pending GROUP BY 1) AS ended
            JOIN sendoff.workflow_steps AS step USING (step_id)
    ), stored_results AS (
        -- A child that has failures may be a retried one, whose stored error must be cleared.
        INSERT INTO sendoff.workflow_results (step_id, job_id, result, error)
        SELECT step_id, id, nullif(result, 'null'), error FROM ending
        WHERE was_pending AND step_id = ANY (ARRAY(SELECT step_id FROM parent))
            AND (result <> 'null' OR error IS NOT NULL OR has_failures)
        ON CONFLICT (step_id, job_id) DO UPDATE SET result = excluded.result, error = excluded.error
    ), due_compensations AS (
        UPDATE sendoff.workflow_steps SET state = 'due'
        WHERE state = 'registered' AND workflow_id = ANY (ARRAY(
            SELECT id FROM ending WHERE workflow_state = 'compensable' AND error IS NOT NULL))
    )
    INSERT INTO sendoff.workflow_events (workflow_id, step_id, pending_delta)
    SELECT workflow_id, step_id, -ended_count FROM parent
    UNION ALL SELECT id, NULL, 0 FROM ending
    WHERE workflow_state IS NOT NULL AND NOT is_done;
    IF FOUND THEN
        PERFORM sendoff.notify_workers();
    END IF;
END $$;

-- Called by retry_jobs with the dead jobs that it has requeued. Children are pending again, and
-- workflows resume at their failed steps, or start again with `restarts`.
CREATE OR REPLACE FUNCTION sendoff.reopen_workflows(job_ids bigint[], restarts boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    root sendoff.workflow_steps;
    job_id bigint;
    detached_id bigint;
BEGIN
    INSERT INTO sendoff.workflow_events (workflow_id, step_id, pending_delta)
    SELECT workflow_id, step_id, 1
    FROM sendoff.jobs JOIN sendoff.workflow_steps ON step_id = workflow_step_id
    WHERE id = ANY (job_ids);
    FOR job_id IN SELECT id FROM sendoff.jobs WHERE id = ANY (job_ids) AND workflow_state IS NOT NULL
    LOOP
        SELECT * INTO root FROM sendoff.workflow_steps WHERE workflow_id = job_id AND key = '';
        IF restarts THEN
            -- The old steps move to an id that no job has, and are cleaned up as a deleted workflow.
            detached_id := -nextval('sendoff.jobs_id_seq');
            UPDATE sendoff.workflow_steps SET workflow_id = detached_id WHERE workflow_id = job_id;
            INSERT INTO sendoff.workflow_events (workflow_id) VALUES (detached_id);
            INSERT INTO sendoff.workflow_steps (
                workflow_id, key, kind, state, position, attempts, started_at)
            VALUES (job_id, '', 'root', 'pending', 0, coalesce(root.attempts, 0) + 1, 0);
            UPDATE sendoff.jobs SET workflow_state = 'resumable' WHERE id = job_id;
        ELSE
            UPDATE sendoff.workflow_steps SET
                state = CASE WHEN step_id IS NULL THEN 'pending' ELSE 'reopened' END, attempts = 0,
                result = NULL, error = NULL, finished_at = NULL, wake_at = NULL, swept_count = 0
            WHERE workflow_id = job_id AND (swept_count > 0
                OR key = ANY (ARRAY(SELECT json_array_elements_text(root.error::json))));
        END IF;
    END LOOP;
END $$;

-- Cancels one chunk of a terminated workflow's pending children. Returns whether there was one.
CREATE OR REPLACE FUNCTION sendoff.cancel_child_chunk(job_id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    chunk sendoff.workflow_children;
BEGIN
    SELECT children.* INTO chunk
    FROM sendoff.workflow_steps AS step JOIN sendoff.workflow_children AS children
        ON children.step_id = step.step_id AND first_index = swept_count
    WHERE workflow_id = job_id AND kind <> 'compensation' AND pending_count > 0
        -- A child that is retried after its step has ended can serve a workflow that resumes.
        AND (finished_at IS NULL OR NOT EXISTS (
            SELECT FROM sendoff.jobs WHERE id = job_id AND workflow_state = 'resumable'))
    LIMIT 1;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE sendoff.workflow_steps SET swept_count = swept_count + cardinality(chunk.job_ids)
    WHERE step_id = chunk.step_id;
    PERFORM sendoff.delete_locked_jobs(ARRAY(
        SELECT id FROM sendoff.jobs
        WHERE id = ANY (chunk.job_ids) AND worker_id IS NULL AND state NOT IN ('dead', 'done')
        FOR UPDATE SKIP LOCKED));
    PERFORM sendoff.interrupt_jobs(ARRAY(
        SELECT id FROM sendoff.jobs WHERE id = ANY (chunk.job_ids) AND state NOT IN ('dead', 'done')));
    RETURN true;
END $$;

-- Purges the dead descendants of a workflow, or with `heads_only`, those that hold an order key.
CREATE OR REPLACE FUNCTION sendoff.purge_dead_descendants(ancestor_id bigint, heads_only boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sendoff.delete_locked_jobs(ARRAY(
        WITH RECURSIVE descendant (id) AS (
            SELECT ancestor_id
            UNION ALL
            SELECT outcome.job_id FROM descendant
                JOIN sendoff.workflow_steps ON workflow_id = descendant.id AND step_id > 0
                JOIN sendoff.workflow_results AS outcome USING (step_id)
            WHERE outcome.error IS NOT NULL)
        SELECT id FROM sendoff.jobs
        WHERE id = ANY (ARRAY(SELECT id FROM descendant WHERE id <> ancestor_id))
            AND state = 'dead' AND (is_head OR NOT heads_only)
        FOR UPDATE SKIP LOCKED));
END $$;

-- Takes the next action for a workflow that is dead or deleted: cancels children, waits for them,
-- runs each compensation, and finally deletes the rows of a deleted one.
CREATE OR REPLACE FUNCTION sendoff.terminate_workflow(job_id bigint, is_deleted boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    step sendoff.workflow_steps;
    step_ids bigint[];
    has_pending_children boolean;
    has_due_compensations boolean;
    was_compensated boolean;
    inserted record;
BEGIN
    SELECT array_agg(step_id) FILTER (WHERE step_id IS NOT NULL), bool_or(pending_count > 0),
        bool_or(state = 'due'), bool_or(kind = 'compensation' AND state <> 'registered')
    INTO step_ids, has_pending_children, has_due_compensations, was_compensated
    FROM sendoff.workflow_steps WHERE workflow_id = job_id;
    IF has_pending_children THEN
        IF sendoff.cancel_child_chunk(job_id) THEN
            INSERT INTO sendoff.workflow_events (workflow_id) VALUES (job_id);
        END IF;
    ELSIF has_due_compensations THEN
        -- They can no longer be retried, and the compensation may need one of their keys.
        PERFORM sendoff.purge_dead_descendants(job_id, true);
        SELECT * INTO step FROM sendoff.workflow_steps WHERE workflow_id = job_id AND state = 'due'
        ORDER BY position DESC LIMIT 1;
        inserted := sendoff.insert_child_jobs(
            step.step_id, json_build_array(step.result::jsonb -> 'attributes' || '{"job_count": 1}'),
            step.result::json -> 'payloads' ->> 0);
        INSERT INTO sendoff.workflow_children VALUES (step.step_id, 0, '[]', inserted.job_ids);
        UPDATE sendoff.workflow_steps
        SET state = 'pending', child_count = 1, started_at = sendoff.to_epoch(sendoff.now())
        WHERE step_id = step.step_id;
    ELSIF is_deleted THEN
        -- Without the steps, nothing would prevent a retry of work that was undone or restarted.
        IF job_id < 0 OR was_compensated THEN
            PERFORM sendoff.purge_dead_descendants(job_id, false);
        END IF;
        DELETE FROM sendoff.workflow_steps WHERE workflow_id = job_id;
        DELETE FROM sendoff.workflow_signals WHERE workflow_id = job_id;
        IF step_ids IS NOT NULL THEN
            DELETE FROM sendoff.workflow_children WHERE step_id = ANY (step_ids);
            DELETE FROM sendoff.workflow_results WHERE step_id = ANY (step_ids);
        END IF;
    ELSE
        UPDATE sendoff.jobs SET workflow_state = 'compensated'
        WHERE id = job_id AND workflow_state = 'compensable';
    END IF;
END $$;

-- Finishes each step of a workflow whose children have all ended.
CREATE OR REPLACE FUNCTION sendoff.finish_child_steps(job_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ended_step_id bigint;
    error_count integer;
BEGIN
    FOR ended_step_id IN
        SELECT step_id FROM sendoff.workflow_steps
        WHERE workflow_id = job_id AND step_id IS NOT NULL AND state = 'pending' AND pending_count = 0
    LOOP
        WITH frozen AS (
            UPDATE sendoff.workflow_results SET final_error = error
            WHERE step_id = ended_step_id AND (error IS NOT NULL OR final_error IS NOT NULL)
            RETURNING error
        )
        SELECT count(error) INTO error_count FROM frozen;
        UPDATE sendoff.workflow_steps SET
            state = CASE WHEN error_count > 0 THEN 'failed' ELSE 'done' END,
            failed_count = error_count, finished_at = sendoff.to_epoch(sendoff.now()),
            -- A replay then needs no further read for a small result.
            result = CASE WHEN kind = 'job' AND error_count = 0 THEN (
                SELECT CASE WHEN count(result) = 0 THEN 'null'
                    ELSE min(result) FILTER (WHERE octet_length(result) <= 512) END
                FROM sendoff.workflow_results WHERE step_id = ended_step_id) ELSE result END
        WHERE step_id = ended_step_id;
    END LOOP;
END $$;

-- Returns whether a step that a suspended workflow awaits has its signal or its children's results.
-- A new signal of any name counts, because a deploy may have changed the name that it awaits.
CREATE OR REPLACE FUNCTION sendoff.can_resume_workflow(job_id bigint, has_new_signal boolean)
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    awaited_keys json := result FROM sendoff.workflow_steps WHERE workflow_id = job_id AND key = '';
BEGIN
    RETURN EXISTS (
        SELECT FROM sendoff.workflow_steps
        WHERE workflow_id = job_id AND key = ANY (ARRAY(SELECT json_array_elements_text(awaited_keys)))
            AND (finished_at IS NOT NULL OR kind = 'signal' AND (has_new_signal OR EXISTS (
                SELECT FROM sendoff.workflow_signals
                WHERE workflow_id = job_id AND name = split_part(key, chr(31), 1) AND error IS NULL))));
END $$;

-- Acts on the stored state of one workflow. Returns false if another transaction has locked its job.
CREATE OR REPLACE FUNCTION sendoff.advance_workflow(job_id bigint, has_new_signal boolean)
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    job record;
BEGIN
    PERFORM sendoff.finish_child_steps(job_id);
    SELECT state, worker_id, workflow_state, due_at INTO job FROM sendoff.jobs WHERE id = job_id;
    IF NOT FOUND THEN
        PERFORM sendoff.terminate_workflow(job_id, true);
        RETURN true;
    END IF;
    -- A running workflow inserts another event when it suspends.
    IF job.worker_id IS NOT NULL THEN
        RETURN true;
    ELSIF job.workflow_state IS NOT NULL AND job.state <> 'dead' THEN
        IF job.state <> 'scheduled' OR job.due_at <= now
            OR NOT sendoff.can_resume_workflow(job_id, has_new_signal) THEN
            RETURN true;
        END IF;
    END IF;
    PERFORM FROM sendoff.jobs WHERE id = job_id AND state = job.state AND worker_id IS NULL
    FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF job.workflow_state IS NULL THEN
        -- It has a signal before its start. The mark makes its deletion remove that signal.
        UPDATE sendoff.jobs SET workflow_state = 'signalled' WHERE id = job_id;
    ELSIF job.state = 'dead' THEN
        PERFORM sendoff.terminate_workflow(job_id, false);
    ELSE
        UPDATE sendoff.jobs SET due_at = now WHERE id = job_id;
        PERFORM sendoff.notify_workers();
    END IF;
    RETURN true;
END $$;

-- The condition lets the planner use the index, which skips dead rows faster than a table scan.
CREATE OR REPLACE FUNCTION sendoff.has_workflow_events() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM sendoff.workflow_events WHERE workflow_id IS NOT NULL);
END $$;

-- Consumes the events of up to 500 workflows. Returns whether the caller should poll again, because
-- a workflow may have become due or more events may remain. It never waits for a concurrent call.
CREATE OR REPLACE FUNCTION sendoff.process_workflow_events() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    workflow_ids bigint[];
    signalled_ids bigint[];
    job_id bigint;
    has_progress boolean := false;
BEGIN
    IF NOT sendoff.has_workflow_events() THEN
        RETURN false;
    ELSIF NOT pg_try_advisory_xact_lock(sendoff.get_lock_key('workflows', '')) THEN
        RETURN true;
    END IF;
    workflow_ids := ARRAY(
        SELECT DISTINCT workflow_id FROM sendoff.workflow_events ORDER BY workflow_id LIMIT 500);
    WITH consumed AS (
        DELETE FROM sendoff.workflow_events WHERE workflow_id = ANY (workflow_ids)
        RETURNING workflow_id, step_id, pending_delta, is_signal
    ), counted AS (
        UPDATE sendoff.workflow_steps AS step SET pending_count = pending_count + delta
        FROM (SELECT step_id, sum(pending_delta) AS delta FROM consumed GROUP BY step_id) AS total
        WHERE step.step_id = total.step_id
    )
    SELECT ARRAY(SELECT DISTINCT workflow_id FROM consumed WHERE is_signal) INTO signalled_ids;
    FOREACH job_id IN ARRAY workflow_ids LOOP
        IF sendoff.advance_workflow(job_id, job_id = ANY (signalled_ids)) THEN
            has_progress := true;
        ELSE
            INSERT INTO sendoff.workflow_events (workflow_id, is_signal)
            VALUES (job_id, job_id = ANY (signalled_ids));
        END IF;
    END LOOP;
    RETURN has_progress;
END $$;

CREATE OR REPLACE FUNCTION sendoff.run_workflow_maintenance(request json) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(sendoff.process_workflow_events());
END $$;
