-- Worker registration, heartbeats and queue discovery.

CREATE OR REPLACE FUNCTION sendoff.register_worker(request json) RETURNS void LANGUAGE sql AS $$
    INSERT INTO sendoff.workers
    VALUES ((request ->> 'worker_id')::bigint, request ->> 'name', 0, sendoff.now())
    ON CONFLICT (id) DO UPDATE
    SET heartbeat_count = workers.heartbeat_count + 1, heartbeat_at = excluded.heartbeat_at
$$;

CREATE OR REPLACE FUNCTION sendoff.list_workers(request json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(json_agg(worker), '[]') FROM (
        SELECT id, name, heartbeat_count,
            ARRAY(SELECT DISTINCT queue FROM sendoff.claims WHERE worker_id = workers.id) AS queues
        FROM sendoff.workers) AS worker;
END $$;

-- `request` is an array of worker ids. Returns all workers.
CREATE OR REPLACE FUNCTION sendoff.send_heartbeat(request json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    UPDATE sendoff.workers SET heartbeat_count = heartbeat_count + 1, heartbeat_at = sendoff.now()
    WHERE id = ANY (ARRAY(SELECT json_array_elements_text(request)::bigint));
    RETURN sendoff.list_workers(NULL);
END $$;

-- Returns false and changes nothing if the request has a heartbeat_count that is not the stored one.
CREATE OR REPLACE FUNCTION sendoff.deregister_worker(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    parameters record;
BEGIN
    SELECT * INTO parameters FROM json_to_record(request) AS (
        worker_id bigint, crashed boolean, timed_out_ids bigint[], heartbeat_count bigint,
        crashes_before_isolation integer);
    DELETE FROM sendoff.workers WHERE id = parameters.worker_id
        AND heartbeat_count = coalesce(parameters.heartbeat_count, heartbeat_count);
    IF NOT FOUND AND parameters.heartbeat_count IS NOT NULL THEN
        RETURN 'false';
    END IF;
    DELETE FROM sendoff.leases WHERE holder_id = parameters.worker_id;
    PERFORM sendoff.release_claims(
        parameters.worker_id, '{}', parameters.crashed, parameters.timed_out_ids,
        parameters.crashes_before_isolation);
    RETURN 'true';
END $$;

CREATE OR REPLACE FUNCTION sendoff.discover_queues(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    tasks text[] := ARRAY(SELECT json_array_elements_text(request -> 'tasks'));
    queue_names text[] := ARRAY(
        SELECT DISTINCT queue FROM sendoff.task_queues WHERE task = ANY (tasks));
BEGIN
    RETURN json_build_object(
        'queues', queue_names,
        'isolated_queues', ARRAY(
            SELECT queue_name FROM unnest(sendoff.find_active_queues('-infinity')) AS queue_name
            WHERE EXISTS (
                SELECT FROM sendoff.jobs
                WHERE state = 'ready' AND queue = queue_name AND is_isolated AND task = ANY (tasks)
                    AND (app IS NULL OR app = request ->> 'app'))
                AND NOT EXISTS (SELECT FROM sendoff.queues WHERE name = queue_name AND paused)),
        'unknown_tasks', ARRAY(
            SELECT DISTINCT task FROM sendoff.task_queues WHERE task <> ALL (tasks)));
END $$;
