-- name: upsert_worker
INSERT INTO sendoff_workers VALUES (:worker_id, :name, 0, :now)
ON CONFLICT DO UPDATE SET heartbeat_count = heartbeat_count + 1, heartbeat_at = :now;

-- name: record_heartbeat
UPDATE sendoff_workers SET heartbeat_count = heartbeat_count + 1, heartbeat_at = :now
WHERE id IN (SELECT value FROM json_each(:worker_ids));

-- name: list_workers
SELECT json_group_array(json_object(
    'id', id, 'name', name, 'heartbeat_count', heartbeat_count, 'queues', json((
        SELECT json_group_array(DISTINCT queue) FROM sendoff_jobs WHERE worker_id = worker.id))))
FROM sendoff_workers AS worker;

-- name: delete_worker
DELETE FROM sendoff_workers
WHERE id = :worker_id AND heartbeat_count = coalesce(:heartbeat_count, heartbeat_count);

-- name: delete_worker_leases
DELETE FROM sendoff_leases WHERE holder_id = :worker_id;

-- name: discover_queues
WITH used_queues AS (
    SELECT DISTINCT queue AS name FROM sendoff_task_queues
    WHERE task IN (SELECT value FROM json_each(:tasks))
)
SELECT json_object(
    'queues', json((SELECT json_group_array(name) FROM used_queues)),
    'isolated_queues', json((
        SELECT json_group_array(name) FROM used_queues LEFT JOIN sendoff_queues USING (name)
        WHERE settings ->> 'paused' IS NOT TRUE AND EXISTS (
            SELECT 1 FROM (
                SELECT task, app FROM sendoff_jobs
                WHERE state = 'ready' AND worker_id IS NULL AND queue = name AND is_isolated = 1
                UNION ALL
                SELECT task, app FROM sendoff_jobs
                WHERE worker_id IS NOT NULL AND queue = name AND is_isolated
            ) WHERE task IN (SELECT value FROM json_each(:tasks)) AND (app IS NULL OR app = :app)))),
    'unknown_tasks', json((
        SELECT json_group_array(DISTINCT task) FROM sendoff_task_queues
        WHERE task NOT IN (SELECT value FROM json_each(:tasks)))));
