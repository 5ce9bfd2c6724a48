-- Requests to cancel claimed jobs, and the workers' responses. core/cancellation.py describes them.

CREATE OR REPLACE FUNCTION sendoff.delete_expired_cancellations() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sendoff.cancellation_requests WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM sendoff.cancellation_requests
        WHERE expires_at <= sendoff.now() AND NOT (interrupts AND sendoff.is_pending(job_id))
        FOR UPDATE SKIP LOCKED));
END $$;

-- Takes no lock on the jobs, which a handler's open complete(tx=...) may hold.
CREATE OR REPLACE FUNCTION sendoff.request_cancellation(request json) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sendoff.delete_expired_cancellations();
    INSERT INTO sendoff.cancellation_requests (request_id, job_id, expires_at, interrupts)
    SELECT (request ->> 'request_id')::bigint, job_id::bigint,
        sendoff.add_seconds(sendoff.now(), (request ->> 'retention')::float8),
        (request ->> 'interrupts')::boolean
    FROM json_array_elements_text(request -> 'job_ids') AS job_id
    ON CONFLICT DO NOTHING;
    -- Not sendoff.notify_workers(), which drops a notification that closely follows another.
    PERFORM sendoff.send_notification();
END $$;

-- Deletes those of `job_ids` that are unclaimed, not locked by another transaction, and have a
-- request to interrupt them. NULL selects every such job.
CREATE OR REPLACE FUNCTION sendoff.end_interrupted_jobs(job_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stopped_ids bigint[] := ARRAY(
        SELECT id FROM sendoff.jobs
        WHERE id = ANY (ARRAY(
            SELECT job_id FROM sendoff.cancellation_requests
            WHERE interrupts AND (job_ids IS NULL OR job_id = ANY (job_ids))))
            AND worker_id IS NULL AND state::text NOT IN ('dead', 'done')
        FOR UPDATE SKIP LOCKED);
BEGIN
    IF stopped_ids <> '{}' THEN
        PERFORM sendoff.delete_locked_jobs(stopped_ids);
        UPDATE sendoff.cancellation_requests SET response = 'accepted' WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.cancellation_requests
            WHERE interrupts AND job_id = ANY (stopped_ids) FOR UPDATE SKIP LOCKED));
    END IF;
END $$;

-- Cancels `job_ids` without waiting for a lock: unclaimed jobs now, and the others once they stop.
CREATE OR REPLACE FUNCTION sendoff.interrupt_jobs(job_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF job_ids <> '{}' THEN
        -- Clients use no negative id, and no other transaction uses this one.
        INSERT INTO sendoff.cancellation_requests (request_id, job_id, expires_at, interrupts)
        SELECT -txid_current(), unnest(job_ids), '-infinity', true ON CONFLICT DO NOTHING;
        PERFORM sendoff.end_interrupted_jobs(job_ids);
        PERFORM sendoff.send_notification();
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sendoff.list_cancellation_requests(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    claimant_id bigint := request ->> 'worker_id';
BEGIN
    RETURN coalesce(json_agg(pending), '[]') FROM (
        SELECT request_id, job_id, interrupts FROM sendoff.cancellation_requests
        WHERE response IS NULL AND (interrupts OR expires_at >= sendoff.now()) AND (
            SELECT claimant_id IS NULL OR worker_id = claimant_id FROM sendoff.jobs
            WHERE id = job_id AND state NOT IN ('dead', 'done'))) AS pending;
END $$;

CREATE OR REPLACE FUNCTION sendoff.respond_to_cancellation(request json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    claimant_id bigint := request ->> 'worker_id';
    job_ids bigint[];
BEGIN
    -- Locks in one order, as close_cancellation does, so that the two cannot deadlock.
    WITH locked AS MATERIALIZED (
        SELECT request_id, job_id, kind
        FROM unnest('{accepted,declined,interrupted}'::text[]) AS kind,
            json_to_recordset(request -> kind) AS listed (request_id bigint, job_id bigint)
            JOIN sendoff.cancellation_requests AS stored USING (request_id, job_id)
        WHERE response IS NULL ORDER BY request_id, job_id FOR UPDATE OF stored
    ), answered AS (
        UPDATE sendoff.cancellation_requests AS stored SET response = kind FROM locked
        WHERE (stored.request_id, stored.job_id) = (locked.request_id, locked.job_id)
            AND CASE WHEN kind <> 'accepted' THEN true ELSE (
                SELECT worker_id = claimant_id FROM sendoff.jobs WHERE id = locked.job_id FOR UPDATE
            ) END
        RETURNING stored.job_id, kind
    )
    SELECT array_agg(job_id) INTO job_ids FROM answered WHERE kind = 'accepted';
    PERFORM sendoff.delete_locked_jobs(job_ids);
END $$;

CREATE OR REPLACE FUNCTION sendoff.close_cancellation(request json) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    closed_request_id bigint := request ->> 'request_id';
    cancelled_count bigint;
BEGIN
    PERFORM FROM sendoff.cancellation_requests WHERE request_id = closed_request_id
    ORDER BY job_id FOR UPDATE;
    WITH closed AS (
        UPDATE sendoff.cancellation_requests SET expires_at = '-infinity'
        WHERE request_id = closed_request_id RETURNING job_id, response, interrupts
    )
    SELECT count(*) INTO cancelled_count FROM closed
    WHERE response IN ('accepted', 'interrupted') OR interrupts AND sendoff.is_pending(job_id);
    PERFORM sendoff.delete_expired_cancellations();
    RETURN cancelled_count;
END $$;
