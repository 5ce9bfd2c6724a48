-- State changes of jobs after they are inserted or claimed. Every job ends in finish_jobs.

-- Returns `failures` with one more entry. At `max_count` entries, it drops the second oldest. An
-- earlier copy of `error` becomes a reference to the new entry, as core/failures.py describes.
CREATE OR REPLACE FUNCTION sendoff.append_failure(
    failures jsonb, attempt integer, error text, max_count integer
) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF jsonb_array_length(failures) >= max_count THEN
        failures := failures - 1;
    END IF;
    FOR index IN REVERSE coalesce(jsonb_array_length(failures), 0) - 1 .. 1 LOOP
        CONTINUE WHEN failures -> index ->> 'error' <> error;
        failures := jsonb_set(failures, ARRAY[index::text, 'error'],
            to_jsonb(chr(31) || jsonb_array_length(failures) - index));
        EXIT;
    END LOOP;
    RETURN coalesce(failures, '[]') || jsonb_build_object(
        'attempt', attempt, 'at', sendoff.to_epoch(sendoff.now()), 'error', error);
END $$;

-- Returns whether `ids` has at least 20 elements, each of which is the previous one plus 1.
CREATE OR REPLACE FUNCTION sendoff.is_id_range(ids bigint[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    id_count integer := coalesce(cardinality(ids), 0);
BEGIN
    IF id_count < 20 OR ids[id_count] - ids[1] <> id_count - 1 THEN
        RETURN false;
    END IF;
    RETURN ids = ARRAY(SELECT generate_series(ids[1], ids[id_count]));
END $$;

-- Ends jobs of one queue and releases what they held. No other function deletes a job or updates
-- it to 'dead' or 'done', so whatever must happen in the commit that ends a job belongs here.
--
--   cause           'processed' by a worker or as a message, 'expired', 'replaced' by a
--                   debounced job, or 'deleted' by a cancellation or a purge
--   deleted_ids     the jobs to delete
--   final_states    the jobs that stay stored as 'dead' or 'done'
--   claimant_id     if not NULL, jobs that this worker does not hold under `token` are skipped
--   expected_state  if not NULL, jobs in another state are skipped
--   retains_keys    if true, the keys that `deleted_ids` held are returned instead of released
--   child_results   by job id, the results of those `deleted_ids` that are children of workflows
--
-- A caller that passes neither condition has locked the rows. `finished_count` counts the pending
-- jobs that ended, and `removed_ids` lists the deleted ones.
-- A batch of plain successes costs one DELETE and one read of the queue's settings.
CREATE OR REPLACE FUNCTION sendoff.finish_jobs(
    queue_name text, cause text,
    deleted_ids bigint[] DEFAULT NULL, final_states sendoff.final_state[] DEFAULT NULL,
    max_failure_count integer DEFAULT NULL, claimant_id bigint DEFAULT NULL,
    token bigint DEFAULT NULL, expected_state sendoff.state DEFAULT NULL,
    retains_keys boolean DEFAULT false,
    child_results jsonb DEFAULT NULL,
    OUT finished_count bigint, OUT head_keys text[], OUT leased_keys text[],
    OUT removed_ids bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz;
    released_keys text[];
    released_leases text[];
    released_group_keys sendoff.pending_group_keys[];
    released_prefixes text[];
    debounced_ids bigint[];
    workflow_endings sendoff.workflow_ending[];
BEGIN
    finished_count := 0;
    IF cause = 'deleted' THEN
        -- The same work can be enqueued again. A locked key has expired, and is being deleted.
        DELETE FROM sendoff.idempotency_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.idempotency_keys WHERE job = ANY (deleted_ids)
            FOR UPDATE SKIP LOCKED));
        PERFORM sendoff.restore_deferred_messages(deleted_ids);
        PERFORM sendoff.record_cancellations(queue_name, deleted_ids);
    END IF;

    -- The fast path, for claimed jobs that hold no key or attachment. A range takes one index
    -- descent, where ANY takes one for each id.
    IF claimant_id IS NOT NULL AND expected_state IS NULL AND sendoff.is_id_range(deleted_ids) THEN
        WITH deleted AS (
        DELETE FROM sendoff.jobs
        WHERE id BETWEEN deleted_ids[1] AND deleted_ids[cardinality(deleted_ids)]
            -- Evaluated once, so that a batch of keyed jobs is not scanned twice.
            AND (SELECT sequence_key FROM sendoff.jobs WHERE id = deleted_ids[1]) IS NULL
            AND sequence_key IS NULL AND attachment_prefix IS NULL AND debounce_key IS NULL
            AND workflow_step_id IS NULL AND workflow_state IS NULL
            AND queue = queue_name AND worker_id = claimant_id AND claim_token = token
        RETURNING id)
        SELECT array_agg(id) INTO removed_ids FROM deleted;
        finished_count := coalesce(cardinality(removed_ids), 0);
    END IF;

    IF cardinality(deleted_ids) > finished_count THEN
        WITH deleted AS (
            DELETE FROM sendoff.jobs
            WHERE id = ANY (deleted_ids) AND queue = queue_name
                AND (claimant_id IS NULL OR worker_id = claimant_id AND claim_token = token)
                AND (expected_state IS NULL OR state = expected_state)
            -- A waiting member of an order group may be first in its key, and block later jobs.
            RETURNING state, sequence_key, order_group, order_key, exchange_key, attachment_prefix,
                order_group IS NOT NULL AND (is_head OR state = 'waiting') AS was_blocking_group,
                is_head, state = 'waiting' AND worker_id IS NOT NULL AS was_leased,
                id, debounce_key, workflow_step_id, workflow_state, failures IS NOT NULL AS has_failures
        )
        SELECT finished_count + count(*) FILTER (WHERE state <> 'dead' AND state <> 'done'),
            removed_ids || array_agg(id),
            array_agg(sequence_key) FILTER (WHERE is_head AND order_group IS NULL),
            array_agg(sequence_key) FILTER (WHERE was_leased),
            array_agg(sequence_key) FILTER (WHERE was_blocking_group),
            array_agg((order_group, order_key, exchange_key)::sendoff.pending_group_keys)
                FILTER (WHERE was_blocking_group),
            array_agg(attachment_prefix) FILTER (WHERE attachment_prefix IS NOT NULL),
            array_agg(id) FILTER (WHERE debounce_key IS NOT NULL),
            array_agg((
                id, workflow_step_id, workflow_state, state <> 'dead' AND state <> 'done',
                has_failures, NULL, NULL)::sendoff.workflow_ending
            ) FILTER (WHERE workflow_step_id IS NOT NULL OR workflow_state IS NOT NULL)
        INTO finished_count, removed_ids, head_keys, leased_keys, released_keys, released_group_keys,
            released_prefixes, debounced_ids, workflow_endings
        FROM deleted;
    END IF;

    IF cardinality(final_states) > 0 THEN
        now := sendoff.now();
        WITH updated AS (
            UPDATE sendoff.jobs AS job SET
                state = final.state, task = coalesce(final.task, job.task),
                payload = coalesce(final.payload, job.payload),
                attempts = coalesce(final.attempts, job.attempts), result = final.result,
                due_at = now, expires_at = sendoff.add_seconds(now, final.retention),
                -- A nested key is released, so that the workflow learns of the failure.
                is_head = job.is_head AND final.holds_key IS TRUE
                    AND NOT starts_with(job.sequence_key, chr(31)),
                worker_id = NULL, claim_token = NULL,
                -- These describe the time since the last attempt that a worker completed.
                crashes = CASE WHEN claimant_id IS NULL THEN job.crashes ELSE 0 END,
                undecodable_since = CASE WHEN claimant_id IS NULL THEN job.undecodable_since END,
                is_isolated = false, timed_out = false,
                failures = CASE WHEN final.error IS NULL THEN job.failures
                    ELSE sendoff.append_failure(
                        job.failures, coalesce(final.failed_attempt, job.attempts + 1), final.error,
                        max_failure_count) END
            FROM unnest(final_states) AS final
            WHERE job.id = final.id AND job.queue = queue_name
                AND (claimant_id IS NULL OR job.worker_id = claimant_id AND job.claim_token = token)
                AND (expected_state IS NULL OR job.state = expected_state)
            RETURNING job.sequence_key, job.order_group, job.order_key, job.exchange_key,
                job.sequence_key IS NOT NULL AND NOT job.is_head AS releases_key,
                job.id, job.debounce_key, job.workflow_step_id, job.workflow_state,
                job.failures IS NOT NULL AS has_failures, final.result, final.error
        )
        SELECT finished_count + count(*),
            released_keys || array_agg(DISTINCT sequence_key) FILTER (WHERE releases_key),
            released_group_keys
                || array_agg((order_group, order_key, exchange_key)::sendoff.pending_group_keys)
                    FILTER (WHERE releases_key AND order_group IS NOT NULL),
            debounced_ids || array_agg(id) FILTER (WHERE debounce_key IS NOT NULL),
            workflow_endings || array_agg((
                id, workflow_step_id, workflow_state, true, has_failures, result, error
            )::sendoff.workflow_ending) FILTER (
                WHERE workflow_step_id IS NOT NULL OR workflow_state IS NOT NULL AND error IS NOT NULL)
        INTO finished_count, released_keys, released_group_keys, debounced_ids, workflow_endings
        FROM updated;
    END IF;

    IF finished_count > 0 THEN
        PERFORM sendoff.adjust_permits(name, finished_count) FROM sendoff.queues
        WHERE name = queue_name AND capacity IS NOT NULL;
    END IF;
    IF NOT retains_keys THEN
        released_keys := released_keys || head_keys;
        released_leases := leased_keys;
        head_keys := NULL; leased_keys := NULL;
    END IF;
    IF released_keys IS NOT NULL OR released_leases IS NOT NULL THEN
        PERFORM sendoff.release_keys(queue_name, released_keys, released_leases);
    END IF;
    IF released_group_keys IS NOT NULL THEN
        INSERT INTO sendoff.pending_group_keys SELECT * FROM unnest(released_group_keys);
    END IF;
    IF released_prefixes IS NOT NULL THEN
        INSERT INTO sendoff.attachment_gc_queue SELECT unnest(released_prefixes);
    END IF;
    IF workflow_endings IS NOT NULL THEN
        PERFORM sendoff.record_workflow_endings(workflow_endings, child_results, cause = 'deleted');
    END IF;
    IF debounced_ids IS NOT NULL AND cause <> 'replaced' THEN
        INSERT INTO sendoff.debounce_events (job_id) SELECT unnest(debounced_ids);
    END IF;
END $$;

-- Schedules the next attempt of claimed jobs, whose rows the caller has locked.
CREATE OR REPLACE FUNCTION sendoff.reschedule_jobs(
    outcomes sendoff.outcome[], max_failure_count integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
BEGIN
    WITH updated AS (
        UPDATE sendoff.jobs AS job SET
            state = 'scheduled', attempts = outcome.attempts,
            payload = coalesce(outcome.payload, job.payload),
            due_at = sendoff.add_seconds(now, outcome.delay),
            is_head = job.is_head AND outcome.holds_key, worker_id = NULL, claim_token = NULL,
            crashes = 0, is_isolated = false, timed_out = false,
            undecodable_since = CASE WHEN outcome.is_undecodable
                THEN coalesce(job.undecodable_since, now) END,
            failures = CASE WHEN outcome.error IS NULL THEN job.failures
                ELSE sendoff.append_failure(
                    job.failures, job.attempts + 1, outcome.error, max_failure_count) END
        FROM unnest(outcomes) AS outcome WHERE job.id = outcome.id
        RETURNING job.queue, job.sequence_key, job.order_group, job.order_key, job.exchange_key,
            job.sequence_key IS NOT NULL AND NOT job.is_head AS releases_key, job.id, job.debounce_key,
            job.workflow_state
    ), inserted_workflow_events AS (
        INSERT INTO sendoff.workflow_events (workflow_id)
        SELECT id FROM updated WHERE workflow_state IS NOT NULL
    ), inserted_events AS (
        INSERT INTO sendoff.debounce_events (job_id)
        SELECT id FROM updated WHERE debounce_key IS NOT NULL
    ), inserted_keys AS (
        INSERT INTO sendoff.pending_keys SELECT queue, sequence_key FROM updated WHERE releases_key
    )
    INSERT INTO sendoff.pending_group_keys SELECT order_group, order_key, exchange_key FROM updated
    WHERE releases_key AND order_group IS NOT NULL;
END $$;

-- Records a worker's AckBatch. `stored_ids` lists the outcomes that were stored, and `locked_ids`
-- those to send again. A handler's open complete(tx=...) locks its job, which the worker then
-- reports as an outcome, so outcomes skip locked rows and `finished_ids` need not.
-- `freed` is NULL, or has keys that the caller must pass to claim_successors.
CREATE OR REPLACE FUNCTION sendoff.ack_jobs(
    claimant_id bigint, batch sendoff.ack_batch, max_failure_count integer,
    OUT stored_ids bigint[], OUT locked_ids bigint[], OUT freed sendoff.freed_keys
) LANGUAGE plpgsql AS $$
DECLARE
    retries sendoff.outcome[];
    deaths json;
    final_states sendoff.final_state[];
    finished record;
    history sendoff.history_row := batch.history;
BEGIN
    IF cardinality(batch.outcomes) > 0 THEN
        SELECT array_agg(id), array_agg(outcome) FILTER (WHERE state = 'scheduled'),
            array_agg((
                id, state, NULL, payload, attempts, result, CASE state WHEN 'done' THEN delay END,
                error, NULL, holds_key)::sendoff.final_state) FILTER (WHERE state <> 'scheduled'),
            json_agg(outcome) FILTER (WHERE callbacks IS NOT NULL)
        INTO stored_ids, retries, final_states, deaths
        FROM unnest(batch.outcomes) AS outcome, LATERAL (
            SELECT FROM sendoff.jobs
            WHERE id = outcome.id AND worker_id = claimant_id AND claim_token = batch.claim_token
            FOR UPDATE SKIP LOCKED) AS job;
        PERFORM sendoff.convert_leased_jobs(batch.queue, stored_ids, claimant_id, batch.claim_token);
        IF deaths IS NOT NULL THEN
            PERFORM sendoff.insert_callback_jobs(deaths);
        END IF;
        IF retries IS NOT NULL THEN
            PERFORM sendoff.reschedule_jobs(retries, max_failure_count);
            PERFORM sendoff.end_interrupted_jobs(stored_ids);
        END IF;
    END IF;
    finished := sendoff.finish_jobs(
        batch.queue, 'processed', batch.finished_ids, final_states, max_failure_count,
        claimant_id, batch.claim_token, NULL, batch.successor_ids IS NOT NULL, child_results => batch.child_results);
    IF history.record_count > 0 THEN
        IF coalesce(cardinality(finished.removed_ids || stored_ids), 0)
            < cardinality(batch.finished_ids) + cardinality(batch.outcomes)
        THEN
            history := sendoff.restrict_history_row(history, finished.removed_ids || stored_ids);
        END IF;
        INSERT INTO sendoff.history (
            min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, records)
        SELECT history.* WHERE history.record_count > 0;
    END IF;
    IF finished.head_keys IS NOT NULL OR finished.leased_keys IS NOT NULL THEN
        -- The successors are valid only if every job that the worker had leased was still leased.
        freed := (batch.queue, finished.head_keys, finished.leased_keys, CASE
            WHEN cardinality(batch.successor_ids) = cardinality(finished.leased_keys)
            THEN array_remove(batch.successor_ids, 0) END);
    END IF;
    IF batch.released_ids <> '{}' THEN
        PERFORM sendoff.convert_leased_jobs(
            batch.queue, batch.released_ids, claimant_id, batch.claim_token);
        UPDATE sendoff.jobs SET worker_id = NULL, claim_token = NULL
        WHERE id = ANY (batch.released_ids)
            AND worker_id = claimant_id AND claim_token = batch.claim_token;
        PERFORM sendoff.end_interrupted_jobs(batch.released_ids), sendoff.notify_workers();
    END IF;
    IF cardinality(batch.outcomes) > coalesce(cardinality(stored_ids), 0) THEN
        locked_ids := ARRAY(
            SELECT id FROM sendoff.jobs WHERE id = ANY (ARRAY(SELECT id FROM unnest(batch.outcomes)))
                AND worker_id = claimant_id AND claim_token = batch.claim_token);
    END IF;
    IF batch.closes_claim AND coalesce(cardinality(locked_ids), 0) = 0 THEN
        DELETE FROM sendoff.claims WHERE worker_id = claimant_id AND claim_token = batch.claim_token;
    END IF;
END $$;

-- Implements complete(tx=...). Returns 'false' and changes nothing unless the worker still holds
-- every job of the batch.
CREATE OR REPLACE FUNCTION sendoff.complete_jobs(request json) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    claimant_id bigint := request ->> 'worker_id';
    batch sendoff.ack_batch := json_populate_record(NULL::sendoff.ack_batch, request -> 'ack_batch');
    job_ids bigint[] := batch.finished_ids || ARRAY(SELECT id FROM unnest(batch.outcomes));
BEGIN
    IF cardinality(job_ids) > cardinality(ARRAY(
        SELECT id FROM sendoff.jobs
        WHERE id = ANY (job_ids) AND worker_id = claimant_id AND claim_token = batch.claim_token
        FOR UPDATE
    )) THEN
        RETURN 'false';
    END IF;
    PERFORM sendoff.ack_jobs(claimant_id, batch, 0);
    RETURN 'true';
END $$;

-- Returns the jobs of a worker's claims to the ready state, except the claims in `held_tokens`.
-- A claim's row stays while any of its jobs is locked, and rescue_orphaned_jobs retries it.
CREATE OR REPLACE FUNCTION sendoff.release_claims(
    claimant_id bigint, held_tokens bigint[], has_crashed boolean, timed_out_ids bigint[],
    crashes_before_isolation integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    claim sendoff.claims;
    locked_ids bigint[];
BEGIN
    FOR claim IN
        SELECT * FROM sendoff.claims
        WHERE worker_id = claimant_id AND claim_token <> ALL (held_tokens) FOR UPDATE SKIP LOCKED
    LOOP
        locked_ids := ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE id = ANY (claim.job_ids)
                AND worker_id = claimant_id AND claim_token = claim.claim_token
            FOR UPDATE SKIP LOCKED);
        PERFORM sendoff.convert_leased_jobs(claim.queue, locked_ids, claimant_id, claim.claim_token);
        UPDATE sendoff.jobs SET
            worker_id = NULL, claim_token = NULL, timed_out = timed_out OR id = ANY (timed_out_ids),
            crashes = crashes + has_crashed::integer,
            is_isolated = is_isolated OR has_crashed AND crashes + 1 >= crashes_before_isolation
        WHERE id = ANY (locked_ids);
        PERFORM sendoff.end_interrupted_jobs(locked_ids);
        DELETE FROM sendoff.claims
        WHERE worker_id = claimant_id AND claim_token = claim.claim_token AND NOT EXISTS (
            SELECT FROM sendoff.jobs WHERE id = ANY (claim.job_ids)
                AND worker_id = claimant_id AND claim_token = claim.claim_token);
        PERFORM sendoff.notify_workers();
    END LOOP;
END $$;

-- Locks the jobs that match the JobFilter in `request`, except the waiting messages of a leased
-- queue. It waits for rows that a worker has locked briefly, so that no match is missed.
CREATE OR REPLACE FUNCTION sendoff.lock_matching_jobs(request json) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    job_filter sendoff.job_filter := json_populate_record(NULL::sendoff.job_filter, request);
    now timestamptz := sendoff.now();
    matched_ids bigint[];
    locked_ids bigint[];
BEGIN
    LOOP
        matched_ids := sendoff.find_job_ids(job_filter, now);
        PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('leases', ''));
        locked_ids := ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE id = ANY (matched_ids) AND sendoff.matches_filter(jobs, job_filter, now)
                AND NOT (state = 'waiting' AND queue = ANY (ARRAY(
                    SELECT lease.queue FROM sendoff.leases AS lease
                    WHERE sendoff.now() BETWEEN lease.acquired_at AND lease.expires_at)))
            ORDER BY id FOR UPDATE);
        EXIT WHEN locked_ids <> '{}' OR matched_ids = '{}';
        job_filter.after := matched_ids[cardinality(matched_ids)];
    END LOOP;
    RETURN locked_ids;
END $$;

-- Requeues the dead jobs that match the JobFilter in `request`, and returns their ids.
CREATE OR REPLACE FUNCTION sendoff.retry_jobs(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_ids bigint[] := sendoff.lock_matching_jobs(request);
    now timestamptz := sendoff.now();
    retried record;
    superseded_ids bigint[] := ARRAY(
        SELECT job_id FROM sendoff.debounced_jobs WHERE job_id = ANY (job_ids) AND key IS NULL);
BEGIN
    DELETE FROM sendoff.cancellation_requests WHERE interrupts AND job_id = ANY (job_ids);
    -- A debounced job must not run after a later job of its key.
    PERFORM sendoff.delete_locked_jobs(superseded_ids);
    FOR retried IN
        WITH updated AS (
            UPDATE sendoff.jobs SET
                -- A debounced job is held for the next merge, unless it blocks an ordered queue.
                state = CASE WHEN debounce_key IS NULL OR is_head
                    THEN sendoff.get_due_state(sequence_key, is_head) ELSE 'waiting' END,
                sequence_key = CASE WHEN debounce_key IS NULL OR is_head THEN sequence_key END,
                due_at = now, attempts = 0,
                crashes = 0, is_isolated = false, timed_out = false, undecodable_since = NULL
            WHERE id = ANY (job_ids) RETURNING id, queue, state, sequence_key, debounce_key
        ), inserted_events AS (
            INSERT INTO sendoff.debounce_events (job_id)
            SELECT id FROM updated WHERE debounce_key IS NOT NULL
        ), inserted_keys AS (
            INSERT INTO sendoff.pending_keys
            SELECT queue, sequence_key FROM updated
            WHERE state = 'waiting' AND sequence_key IS NOT NULL
        )
        SELECT queue, count(*) AS job_count FROM updated GROUP BY queue
    LOOP
        PERFORM sendoff.adjust_permits(retried.queue, -retried.job_count), sendoff.notify_workers();
    END LOOP;
    PERFORM sendoff.restore_deferred_messages(job_ids);
    PERFORM sendoff.reopen_workflows(job_ids, request ->> 'rerun_mode' = 'restart');
    RETURN to_json(job_ids);
END $$;

-- Cancels or purges `job_ids`, whose rows the caller has locked.
CREATE OR REPLACE FUNCTION sendoff.delete_locked_jobs(job_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sendoff.finish_jobs(queue, 'deleted', array_agg(id)), sendoff.notify_workers()
    FROM sendoff.jobs WHERE id = ANY (job_ids) GROUP BY queue;
END $$;

-- Deletes the jobs that match the JobFilter in `request`, and returns their ids.
CREATE OR REPLACE FUNCTION sendoff.delete_jobs(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_ids bigint[] := sendoff.lock_matching_jobs(request);
BEGIN
    PERFORM sendoff.delete_locked_jobs(job_ids);
    PERFORM sendoff.process_workflow_events();
    RETURN to_json(job_ids);
END $$;
