-- Changes of subscriptions, which also update the stored deliveries.

-- Stores subscriptions, and moves their subscribers' pending deliveries to their new order groups.
CREATE OR REPLACE FUNCTION sendoff.update_subscriptions(request json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    renamed record;
BEGIN
    -- A move that was planned from the previous subscriptions commits first, or is refused.
    PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('section', request ->> 'section'));
    PERFORM sendoff.write_entries(request);
    FOR renamed IN
        SELECT * FROM json_to_recordset(request -> 'subscribers')
            AS subscriber (app text, task text, previous_task text)
        WHERE previous_task IS NOT NULL
    LOOP
        INSERT INTO sendoff.task_queues (queue, task)
        SELECT DISTINCT queue, renamed.task FROM sendoff.task_queues
        WHERE task = renamed.previous_task;
        UPDATE sendoff.jobs SET task = renamed.task
        WHERE task = renamed.previous_task AND (app IS NULL OR app = renamed.app);
    END LOOP;
    UPDATE sendoff.jobs AS job SET
        order_group = subscriber.order_group,
        exchange_key = nullif(
            'exchange:' || substring(payload FROM '"exchange":"([^"]*)"'), job.order_key)
    FROM json_to_recordset(request -> 'subscribers')
        AS subscriber (app text, task text, order_group text),
    LATERAL (SELECT DISTINCT queue FROM sendoff.task_queues WHERE task = subscriber.task) AS route
    WHERE job.id = ANY (ARRAY(
        SELECT delivery.id FROM unnest('{ready,waiting,dead,due,scheduled}'::text[]) AS category,
            sendoff.scan_jobs(route.queue, category, sendoff.now()) AS delivery
        WHERE delivery.task = subscriber.task AND delivery.order_key IS NOT NULL
            AND (delivery.app IS NULL OR delivery.app = subscriber.app)
            AND delivery.order_group IS DISTINCT FROM subscriber.order_group));
    IF FOUND THEN
        INSERT INTO sendoff.pending_keys SELECT DISTINCT queue, sequence_key FROM sendoff.jobs
        WHERE order_group IS NOT NULL AND (is_head OR state = 'waiting');
    END IF;
END $$;
