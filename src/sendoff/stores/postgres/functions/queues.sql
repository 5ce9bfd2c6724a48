-- Queue settings.

-- Stores the settings that `request` contains, and keeps the queue's other settings.
CREATE OR REPLACE FUNCTION sendoff.upsert_queue(request json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    queue_name text := request ->> 'name';
    old_config sendoff.queues;
    new_config sendoff.queues;
BEGIN
    INSERT INTO sendoff.queues (name) VALUES (queue_name) ON CONFLICT DO NOTHING;
    PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('capacity', queue_name));
    SELECT * INTO old_config FROM sendoff.queues WHERE name = queue_name FOR UPDATE;
    new_config := json_populate_record(old_config, request);
    UPDATE sendoff.queues SET
        capacity = new_config.capacity, overflow = new_config.overflow,
        ordered = new_config.ordered, paused = new_config.paused,
        global_concurrency = new_config.global_concurrency, rate = new_config.rate,
        refill = new_config.refill, burst = new_config.burst,
        partition_concurrency = new_config.partition_concurrency,
        partition_rate = new_config.partition_rate, partition_refill = new_config.partition_refill,
        partition_burst = new_config.partition_burst
    WHERE name = queue_name;
    IF old_config.ordered <> new_config.ordered THEN
        PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('claim', queue_name));
    END IF;
    IF old_config.ordered AND NOT new_config.ordered THEN
        PERFORM sendoff.split_ordered_queue(queue_name);
    END IF;
    IF new_config.capacity IS DISTINCT FROM old_config.capacity THEN
        PERFORM sendoff.reset_permits(queue_name, new_config.capacity);
    END IF;
    PERFORM sendoff.notify_workers();
END $$;
