-- name: has_foreign_backlog
-- Tests one job, so that the scan reads only the index. A worker's own jobs leave the front of the
-- queue, and the others accumulate there.
SELECT EXISTS (
    SELECT 1 FROM sendoff_jobs WHERE id = (
        SELECT id FROM sendoff_jobs INDEXED BY sendoff_jobs_ready
        WHERE {is_unclaimed_in_queue} LIMIT 1 OFFSET :min_backlog - 1)
    AND NOT ({has_handler}));

-- name: has_ready_backlog
SELECT EXISTS (
    SELECT 1 FROM sendoff_jobs INDEXED BY sendoff_jobs_ready
    WHERE state = 'ready' AND worker_id IS NULL LIMIT 1 OFFSET :min_backlog - 1);

-- name: has_task_index
SELECT EXISTS (SELECT 1 FROM pragma_index_info('sendoff_jobs_ready_by_task'));

-- name: create_task_index
CREATE INDEX IF NOT EXISTS sendoff_jobs_ready_by_task
ON sendoff_jobs (queue, is_isolated, task, coalesce(app, ''), partition_key, sort_priority, due_at)
WHERE state = 'ready' AND worker_id IS NULL;

-- name: drop_task_index
DROP INDEX IF EXISTS sendoff_jobs_ready_by_task;
