-- name: write_progress
UPDATE sendoff_jobs AS job NOT INDEXED SET progress = value ->> 'progress'
FROM json_each(:updates) WHERE job.id = value ->> 'id' AND (
    worker_id = :worker_id AND claim_token = value ->> 'claim_token'
    OR state = 'done' AND value ->> 'is_completed');

-- name: run_jobs_now
UPDATE sendoff_jobs NOT INDEXED SET due_at = :now WHERE id IN (SELECT value FROM json_each(:ids));

-- name: changeable_jobs
SELECT id FROM matching WHERE NOT (state = 'waiting' AND instr(queue, 'sendoff:') = 1)

-- name: scan_changeable_ids
{matching_jobs}
SELECT json_group_array(id) FROM ({changeable_jobs} ORDER BY id LIMIT :limit);

-- name: filter_changeable_ids
{matching_jobs}
SELECT json_group_array(id) FROM (
    {changeable_jobs} AND id IN (SELECT value FROM json_each(:candidate_ids))
    ORDER BY id LIMIT :limit);
