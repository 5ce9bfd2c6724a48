-- name: interrupts_pending_job
interrupts AND EXISTS (SELECT 1 FROM sendoff_jobs WHERE id = job_id AND state NOT IN ('dead', 'done'))

-- name: delete_expired_cancellations
DELETE FROM sendoff_cancellation_requests WHERE expires_at <= :now AND NOT ({interrupts_pending_job});

-- name: request_cancellation
INSERT OR IGNORE INTO sendoff_cancellation_requests (request_id, job_id, expires_at, interrupts)
SELECT :request_id, value, :expires_at, :interrupts FROM json_each(:job_ids);

-- name: list_cancellation_requests
SELECT json_group_array(
    json_object('request_id', request_id, 'job_id', job_id, 'interrupts', interrupts))
FROM sendoff_cancellation_requests AS request CROSS JOIN sendoff_jobs AS job ON job.id = job_id
WHERE response IS NULL AND (interrupts OR request.expires_at >= :now)
    AND state NOT IN ('dead', 'done') AND (:worker_id IS NULL OR worker_id = :worker_id);

-- name: filter_open_cancellations
-- The listed requests that are still open, and whose jobs the worker still holds.
SELECT json_group_array(json_object('request_id', request_id, 'job_id', job_id))
FROM json_each(:requests) CROSS JOIN sendoff_cancellation_requests
    ON request_id = value ->> 'request_id' AND job_id = value ->> 'job_id'
CROSS JOIN sendoff_jobs AS job ON job.id = job_id
WHERE response IS NULL AND worker_id = :worker_id;

-- name: respond_to_cancellation
UPDATE sendoff_cancellation_requests SET response = :response
WHERE response IS NULL AND (request_id, job_id) IN (
    SELECT value ->> 'request_id', value ->> 'job_id' FROM json_each(:requests));

-- name: count_accepted_cancellations
SELECT count(*) FROM sendoff_cancellation_requests
WHERE request_id = :request_id
    AND (response IN ('accepted', 'interrupted') OR {interrupts_pending_job});

-- name: close_cancellation
UPDATE sendoff_cancellation_requests SET expires_at = 0 WHERE request_id = :request_id;

-- name: list_stopped_job_ids
-- The unclaimed pending jobs that have a request to interrupt them, or NULL.
SELECT nullif(json_group_array(DISTINCT job_id), '[]')
FROM sendoff_cancellation_requests CROSS JOIN sendoff_jobs AS job ON job.id = job_id
WHERE interrupts AND worker_id IS NULL AND state NOT IN ('dead', 'done');

-- name: accept_interruptions
UPDATE sendoff_cancellation_requests SET response = 'accepted'
WHERE interrupts AND job_id IN (SELECT value FROM json_each(:ids));

-- name: delete_interruptions
DELETE FROM sendoff_cancellation_requests
WHERE interrupts AND job_id IN (SELECT value FROM json_each(:ids));
