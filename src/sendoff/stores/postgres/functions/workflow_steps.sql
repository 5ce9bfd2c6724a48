-- The requests of running workflows, of signals' senders and of operators. core/workflows.py
-- describes the stored form. A writer takes a KEY SHARE lock on the workflow's job, which keeps the
-- claim from being released, and lets concurrent steps commit independently.

-- Stores an array of Checkpoints, and returns the indexes of the rejected ones.
CREATE OR REPLACE FUNCTION sendoff.store_checkpoints(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    now float8 := sendoff.to_epoch(sendoff.now());
    checkpoints sendoff.checkpoint[] := ARRAY(
        SELECT entry FROM json_populate_recordset(NULL::sendoff.checkpoint, request) AS entry);
    stored_keys text[];
    has_side_effects boolean;
    rejected_indexes integer[] := '{}';
    entry sendoff.checkpoint;
BEGIN
    WITH stored AS (
        INSERT INTO sendoff.workflow_steps AS step (
            workflow_id, key, kind, state, position, attempts, result, error, step_id, started_at,
            finished_at, wake_at)
        SELECT workflow_id, key, kind, state, position, attempts, result, error, step_id,
            now - coalesce(elapsed, 0), CASE WHEN state IN ('done', 'failed') THEN now END,
            now + wake_in
        FROM unnest(checkpoints) AS new, LATERAL (
            SELECT FROM sendoff.jobs
            WHERE id = new.workflow_id AND worker_id = new.worker_id AND claim_token = new.claim_token
            FOR KEY SHARE) AS job
        ON CONFLICT (workflow_id, key) DO UPDATE SET
            attempts = excluded.attempts, state = excluded.state, result = excluded.result,
            error = excluded.error, finished_at = excluded.finished_at, wake_at = excluded.wake_at
        WHERE step.state NOT IN ('done', 'failed')
        RETURNING workflow_id::text || ' ' || key AS stored_key
    )
    SELECT ARRAY(SELECT stored_key FROM stored), EXISTS (
        SELECT FROM unnest(checkpoints)
        WHERE signal_id IS NOT NULL OR resets_crashes OR kind = 'compensation')
    INTO stored_keys, has_side_effects;
    IF cardinality(stored_keys) = cardinality(checkpoints) AND NOT has_side_effects THEN
        RETURN '[]';
    END IF;
    FOR index IN 1 .. cardinality(checkpoints) LOOP
        entry := checkpoints[index];
        IF cardinality(stored_keys) < cardinality(checkpoints) THEN
            IF entry.workflow_id::text || ' ' || entry.key <> ALL (stored_keys) OR NOT EXISTS (
                SELECT FROM sendoff.jobs WHERE id = entry.workflow_id
                    AND worker_id = entry.worker_id AND claim_token = entry.claim_token)
            THEN
                rejected_indexes := rejected_indexes || index - 1;
                CONTINUE;
            END IF;
        END IF;
        IF entry.signal_id IS NOT NULL THEN
            DELETE FROM sendoff.workflow_signals WHERE id = entry.signal_id;
        END IF;
        IF entry.kind = 'compensation' THEN
            UPDATE sendoff.jobs SET workflow_state = 'compensable'
            WHERE id = entry.workflow_id AND workflow_state <> 'compensable';
        END IF;
        IF entry.resets_crashes THEN
            -- A concurrent step's open transaction may have reset them already.
            UPDATE sendoff.jobs SET crashes = 0 WHERE id = (
                SELECT id FROM sendoff.jobs WHERE id = entry.workflow_id
                FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
    END LOOP;
    RETURN to_json(rejected_indexes);
END $$;

-- Marks a claimed workflow as started, and returns its WorkflowSnapshot, or NULL if the claim is lost.
CREATE OR REPLACE FUNCTION sendoff.start_workflow(job_id bigint, claimant_id bigint, token bigint)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    held_key text;
    steps json;
BEGIN
    UPDATE sendoff.jobs SET workflow_state = 'resumable', expires_at = NULL
    WHERE id = job_id AND worker_id = claimant_id AND claim_token = token
        AND coalesce(workflow_state, 'signalled') = 'signalled'
    RETURNING sequence_key INTO held_key;
    IF FOUND THEN
        RETURN json_build_object('steps', '[]'::json, 'sequence_key', held_key);
    END IF;
    SELECT sequence_key INTO held_key FROM sendoff.jobs
    WHERE id = job_id AND worker_id = claimant_id AND claim_token = token FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    WITH cleared AS (
        UPDATE sendoff.workflow_steps SET result = NULL, error = NULL
        WHERE workflow_id = job_id AND key = ''
    ), started AS (
        UPDATE sendoff.jobs SET expires_at = NULL WHERE id = job_id AND expires_at IS NOT NULL
    )
    SELECT coalesce(json_agg(json_build_array(
        key, kind, state, position, attempts, result, error, wake_at, step_id, child_count,
        failed_count)), '[]')
    INTO steps FROM sendoff.workflow_steps WHERE workflow_id = job_id;
    RETURN json_build_object('steps', steps, 'sequence_key', held_key);
END $$;

-- Returns a CheckpointResponse. `starts` is a JSON array of WorkflowClaims.
CREATE OR REPLACE FUNCTION sendoff.write_checkpoints(checkpoints json, starts text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    rejected_indexes text := '[]';
    snapshots text := '[]';
BEGIN
    IF checkpoints::text <> '[]' THEN
        rejected_indexes := sendoff.store_checkpoints(checkpoints);
    END IF;
    IF starts <> '[]' THEN
        SELECT json_agg(sendoff.start_workflow(workflow_id, worker_id, claim_token)) INTO snapshots
        FROM json_to_recordset(starts::json)
            AS (workflow_id bigint, worker_id bigint, claim_token bigint);
    END IF;
    RETURN concat('{"now":', sendoff.to_epoch(sendoff.now()), ',"snapshots":', snapshots,
        ',"rejected_indexes":', rejected_indexes, '}');
END $$;

CREATE OR REPLACE FUNCTION sendoff.is_step_done(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint := request ->> 'workflow_id';
    step_key text COLLATE "C" := request ->> 'key';
BEGIN
    RETURN to_json(EXISTS (
        SELECT FROM sendoff.workflow_steps
        WHERE workflow_id = job_id AND key = step_key AND state = 'done'));
END $$;

-- Inserts children of a step, and returns the InsertResults and all of their ids.
CREATE OR REPLACE FUNCTION sendoff.insert_child_jobs(
    parent_step_id bigint, batches json, payloads text, OUT results json, OUT job_ids bigint[]
) LANGUAGE plpgsql AS $$
BEGIN
    results := sendoff.insert_jobs(batches, payloads, 5);
    IF json_typeof(results) <> 'array' THEN
        RAISE serialization_failure USING MESSAGE = 'a lock delayed the insertion of child jobs';
    END IF;
    job_ids := ARRAY(
        SELECT json_array_elements_text(result -> 'ids')::bigint
        FROM json_array_elements(results) AS result);
    UPDATE sendoff.workflow_steps SET pending_count = pending_count + cardinality(job_ids)
    WHERE step_id = parent_step_id;
END $$;

-- Applies a ChildInsert, and returns its InsertResults, or null if its checkpoint is rejected.
CREATE OR REPLACE FUNCTION sendoff.insert_children(request json, payloads text) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    fields json := request -> 'insert';
    parent_step_id bigint := fields -> 'checkpoint' ->> 'step_id';
    start_index integer := fields ->> 'first_index';
    inserted record;
    chunk sendoff.workflow_children;
    replaced record;
BEGIN
    IF sendoff.store_checkpoints(json_build_array(fields -> 'checkpoint'))::text <> '[]' THEN
        RETURN 'null';
    END IF;
    inserted := sendoff.insert_child_jobs(parent_step_id, request -> 'batches', payloads);
    IF fields ->> 'replaced_indexes' IS NULL THEN
        INSERT INTO sendoff.workflow_children
        VALUES (parent_step_id, start_index, fields ->> 'task_runs', inserted.job_ids);
        UPDATE sendoff.workflow_steps SET child_count = start_index + cardinality(inserted.job_ids)
        WHERE step_id = parent_step_id;
        RETURN inserted.results;
    END IF;
    SELECT * INTO chunk FROM sendoff.workflow_children
    WHERE step_id = parent_step_id AND first_index = start_index;
    FOR replaced IN
        SELECT value::integer - start_index + 1 AS subscript, ordinality
        FROM json_array_elements_text(fields -> 'replaced_indexes') WITH ORDINALITY
    LOOP
        DELETE FROM sendoff.workflow_results
        WHERE step_id = parent_step_id AND job_id = chunk.job_ids[replaced.subscript];
        chunk.job_ids[replaced.subscript] := inserted.job_ids[replaced.ordinality];
    END LOOP;
    UPDATE sendoff.workflow_children SET job_ids = chunk.job_ids
    WHERE step_id = parent_step_id AND first_index = start_index;
    RETURN inserted.results;
END $$;

-- Returns a ChildPage, or null.
CREATE OR REPLACE FUNCTION sendoff.read_children(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    parent_step_id bigint := request ->> 'step_id';
    start_index integer := request ->> 'start_index';
    chunk sendoff.workflow_children;
    page_ids bigint[];
BEGIN
    SELECT * INTO chunk FROM sendoff.workflow_children
    WHERE step_id = parent_step_id AND first_index <= start_index ORDER BY first_index DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN 'null';
    END IF;
    page_ids := chunk.job_ids[start_index - chunk.first_index + 1
        : start_index - chunk.first_index + (request ->> 'limit')::integer];
    RETURN json_build_object(
        'first_index', chunk.first_index, 'task_runs', chunk.task_runs::json, 'job_ids', page_ids,
        'outcomes', coalesce(json_agg(json_build_array(job_id, result, error, final_error)), '[]'))
    FROM sendoff.workflow_results WHERE step_id = parent_step_id AND job_id = ANY (page_ids);
END $$;

-- Returns a SignalTarget, or null. The result of a pending wait is the name of its type.
CREATE OR REPLACE FUNCTION sendoff.find_signal_target(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint := request ->> 'workflow_id';
    signal_name text COLLATE "C" := request ->> 'name';
BEGIN
    RETURN coalesce((
        SELECT json_build_object('task', task, 'app', app, 'type_name', (
            SELECT step.result FROM sendoff.workflow_steps AS step
            WHERE workflow_id = job_id AND key > signal_name || chr(31)
                AND key < signal_name || chr(32) AND kind = 'signal' AND step.state = 'pending'
            LIMIT 1))
        FROM sendoff.jobs WHERE id = job_id AND state <> 'done'), 'null');
END $$;

CREATE OR REPLACE FUNCTION sendoff.insert_signal(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint := request ->> 'workflow_id';
BEGIN
    INSERT INTO sendoff.workflow_signals (workflow_id, name, value, sent_at)
    VALUES (job_id, request ->> 'name', request ->> 'value', sendoff.to_epoch(sendoff.now()));
    INSERT INTO sendoff.workflow_events (workflow_id, is_signal) VALUES (job_id, true);
    PERFORM sendoff.notify_workers();
    RETURN 'null';
END $$;

-- Returns a SignalRecord, or null.
CREATE OR REPLACE FUNCTION sendoff.read_signal(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint := request ->> 'workflow_id';
    signal_name text COLLATE "C" := request ->> 'name';
    after_id bigint := request ->> 'after_id';
BEGIN
    RETURN coalesce((
        SELECT to_json(signal) FROM sendoff.workflow_signals AS signal
        WHERE (workflow_id, name, id) > (job_id, signal_name, after_id)
            AND (workflow_id, name) <= (job_id, signal_name)
        ORDER BY workflow_id, name, id LIMIT 1), 'null');
END $$;

CREATE OR REPLACE FUNCTION sendoff.reject_signal(request json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sendoff.workflow_signals SET error = request ->> 'error'
    WHERE id = (request ->> 'id')::bigint;
END $$;

-- Returns the number of a step's children that have ended, including unprocessed events.
CREATE OR REPLACE FUNCTION sendoff.count_ended_children(step sendoff.workflow_steps) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN step.finished_at IS NOT NULL THEN step.child_count
        ELSE step.child_count - step.pending_count - coalesce((
            SELECT sum(pending_delta) FROM sendoff.workflow_events
            WHERE workflow_id = step.workflow_id AND step_id = step.step_id), 0) END
$$;

-- Returns `step` as a StepRecord.
CREATE OR REPLACE FUNCTION sendoff.describe_step(step sendoff.workflow_steps, result_length integer)
RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'name', split_part(step.key, chr(31), 1), 'kind', step.kind, 'state', step.state,
        'position', step.position, 'attempts', step.attempts, 'started_at', step.started_at,
        'finished_at', step.finished_at, 'wake_at', step.wake_at,
        'result', CASE WHEN step.state = 'done' AND step.kind <> 'compensation' THEN
            left(coalesce(step.result, (
                SELECT result FROM sendoff.workflow_results
                WHERE step_id = step.step_id AND step.kind = 'job' LIMIT 1)), result_length) END,
        'error', coalesce(step.error, (
            SELECT error FROM sendoff.workflow_results
            WHERE step_id = step.step_id AND error IS NOT NULL LIMIT 1)),
        'job_id', (
            SELECT job_ids[1] FROM sendoff.workflow_children
            WHERE step_id = step.step_id AND first_index = 0),
        'child_count', step.child_count, 'ended_count', sendoff.count_ended_children(step),
        'failed_count', CASE WHEN step.finished_at IS NOT NULL THEN step.failed_count ELSE (
            SELECT count(*) FROM sendoff.workflow_results
            WHERE step_id = step.step_id AND error IS NOT NULL) END)
$$;

-- Returns a WorkflowStatus, or null. STABLE gives all of its statements one snapshot.
CREATE OR REPLACE FUNCTION sendoff.read_workflow_status(request json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    job sendoff.jobs;
    job_id bigint := request ->> 'id';
    after_position integer := request ->> 'after';
    max_count integer := request ->> 'limit';
    result_length integer := request ->> 'length';
    awaited_keys json := result FROM sendoff.workflow_steps WHERE workflow_id = job_id AND key = '';
BEGIN
    SELECT * INTO job FROM sendoff.jobs WHERE id = job_id;
    IF NOT FOUND THEN
        RETURN 'null';
    END IF;
    RETURN json_build_object(
        'rerun_state', job.workflow_state, 'step_count', count(*),
        'child_count', coalesce(sum(child_count) FILTER (WHERE kind = 'jobs'), 0),
        'ended_count', coalesce(sum(sendoff.count_ended_children(total))
            FILTER (WHERE kind = 'jobs'), 0),
        'steps', ARRAY(
            SELECT sendoff.describe_step(step, result_length) FROM sendoff.workflow_steps AS step
            WHERE workflow_id = job_id AND position > after_position
            ORDER BY position LIMIT max_count),
        'awaited_steps', ARRAY(
            SELECT sendoff.describe_step(step, result_length) FROM sendoff.workflow_steps AS step
            WHERE workflow_id = job_id AND job.state = 'scheduled'
                AND key = ANY (ARRAY(SELECT json_array_elements_text(awaited_keys)))
            ORDER BY position LIMIT max_count),
        'compensations', ARRAY(
            SELECT sendoff.describe_step(step, result_length) FROM sendoff.workflow_steps AS step
            WHERE workflow_id = job_id AND kind = 'compensation'
            ORDER BY position DESC LIMIT max_count),
        'signals', ARRAY(
            SELECT json_build_object('id', id, 'name', name, 'value', left(value, result_length),
                'sent_at', sent_at, 'error', error)
            FROM sendoff.workflow_signals WHERE workflow_id = job_id ORDER BY id + 0 LIMIT max_count))
    FROM sendoff.workflow_steps AS total WHERE workflow_id = job_id AND key <> '';
END $$;
