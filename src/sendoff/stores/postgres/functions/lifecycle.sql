-- Progress, and the changes to jobs that an application can make in its own transaction.

-- Skips a job that its handler's complete(tx=...) has locked.
CREATE OR REPLACE FUNCTION sendoff.write_progress(request json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    claimant_id bigint := request ->> 'worker_id';
BEGIN
    UPDATE sendoff.jobs AS job SET progress = locked.progress FROM (
        SELECT report.id, report.progress FROM json_to_recordset(request -> 'updates')
            AS report (id bigint, claim_token bigint, progress text, is_completed boolean),
        LATERAL (
            SELECT FROM sendoff.jobs WHERE id = report.id AND (
                worker_id = claimant_id AND claim_token = report.claim_token
                OR state::text = 'done' AND report.is_completed)
            FOR UPDATE SKIP LOCKED) AS claimed
    ) AS locked WHERE job.id = locked.id;
END $$;

-- Applies a JobAction to the jobs that match a JobFilter, and returns their ids. It locks no claimed
-- job and takes no advisory lock, because the caller's transaction may stay open.
CREATE OR REPLACE FUNCTION sendoff.change_jobs(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_filter sendoff.job_filter :=
        json_populate_record(NULL::sendoff.job_filter, request -> 'job_filter');
    now timestamptz := sendoff.now();
    matched_ids bigint[];
    locked_ids bigint[];
    claimed_ids bigint[];
BEGIN
    LOOP
        matched_ids := sendoff.find_job_ids(job_filter, now);
        locked_ids := ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE id = ANY (matched_ids) AND sendoff.matches_filter(jobs, job_filter, now)
                AND worker_id IS NULL AND NOT (state = 'waiting' AND starts_with(queue, 'sendoff:'))
            ORDER BY id FOR UPDATE);
        claimed_ids := ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE id = ANY (matched_ids) AND sendoff.matches_filter(jobs, job_filter, now)
                AND NOT starts_with(queue, 'sendoff:')
            EXCEPT SELECT unnest(locked_ids));
        EXIT WHEN locked_ids || claimed_ids <> '{}' OR matched_ids = '{}';
        job_filter.after := matched_ids[cardinality(matched_ids)];
    END LOOP;
    IF request ->> 'action' = 'run_now' THEN
        UPDATE sendoff.jobs SET due_at = sendoff.now() WHERE id = ANY (locked_ids);
        PERFORM sendoff.send_notification();
        RETURN to_json(locked_ids);
    END IF;
    PERFORM sendoff.delete_locked_jobs(locked_ids);
    PERFORM sendoff.interrupt_jobs(claimed_ids);
    RETURN to_json(locked_ids || claimed_ids);
END $$;
