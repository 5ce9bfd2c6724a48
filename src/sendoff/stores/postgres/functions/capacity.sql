-- Queue capacity without counting jobs. A queue has one permit for each job that it can still
-- accept, spread over up to 1,024 slots of capacity_permits. A producer takes permits from unlocked
-- slots, a rollback restores them, and finish_jobs releases them. A row with a negative slot number
-- is a permit deficit: the queue is over capacity. No function here waits for a lock.

-- Adds up to `amount` permits to the slots (direction 1) or removes them (-1). Returns the number moved.
CREATE OR REPLACE FUNCTION sendoff.move_permits(
    queue_name text, capacity integer, direction integer, amount bigint
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    slot_size bigint := ceil(capacity / 1024.0);
    -- Transactions start at different slots, and each reuses the slots that it has locked.
    first_slot bigint := pg_current_xact_id()::text::bigint % 1000003 * 619 % least(capacity, 1024);
    remaining bigint := amount;
    slots bigint[];
    amounts bigint[];
BEGIN
    WHILE remaining > 0 LOOP
        SELECT array_agg(slot), array_agg(available) INTO slots, amounts FROM (
            SELECT slot, CASE direction WHEN 1 THEN slot_size - free ELSE free END AS available
            FROM sendoff.capacity_permits
            WHERE queue = queue_name AND slot >= first_slot
                AND CASE direction WHEN 1 THEN free < slot_size ELSE free > 0 END
            ORDER BY slot LIMIT (remaining + slot_size - 1) / slot_size FOR UPDATE SKIP LOCKED
        ) AS locked;
        IF slots IS NULL THEN
            EXIT WHEN first_slot = 0;
            first_slot := 0;
            CONTINUE;
        END IF;
        FOR index IN 1 .. cardinality(slots) LOOP
            amounts[index] := least(amounts[index], remaining);
            remaining := remaining - amounts[index];
        END LOOP;
        UPDATE sendoff.capacity_permits
        SET free = free + direction * amounts[array_position(slots, slot)]
        WHERE queue = queue_name AND slot = ANY (slots);
    END LOOP;
    RETURN amount - remaining;
END $$;

-- Takes up to `requested_count` permits, and returns the number taken.
CREATE OR REPLACE FUNCTION sendoff.acquire_permits(
    queue_name text, capacity integer, requested_count integer
) RETURNS integer LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
BEGIN
    IF EXISTS (SELECT FROM sendoff.capacity_permits WHERE queue = queue_name AND slot < 0) THEN
        -- A rollback may have restored enough permits to cover the deficit.
        IF (SELECT sum(free) FROM sendoff.capacity_permits WHERE queue = queue_name) > 0 THEN
            PERFORM sendoff.adjust_permits(queue_name, 0);
        END IF;
        IF EXISTS (SELECT FROM sendoff.capacity_permits WHERE queue = queue_name AND slot < 0) THEN
            RETURN 0;
        END IF;
    END IF;
    RETURN sendoff.move_permits(queue_name, capacity, -1, requested_count);
END $$;

-- Adds `delta` permits to a queue that has a capacity. A negative `delta` can leave a deficit.
CREATE OR REPLACE FUNCTION sendoff.adjust_permits(queue_name text, delta bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queue_capacity integer := capacity FROM sendoff.queues WHERE name = queue_name;
    direction integer;
BEGIN
    IF queue_capacity IS NULL THEN
        RETURN;
    END IF;
    WITH deficits AS (
        DELETE FROM sendoff.capacity_permits WHERE queue = queue_name AND slot = ANY (ARRAY(
            SELECT slot FROM sendoff.capacity_permits WHERE queue = queue_name AND slot < 0
            FOR UPDATE SKIP LOCKED))
        RETURNING free
    )
    SELECT delta + coalesce(sum(free), 0) INTO delta FROM deficits;
    direction := sign(delta);
    delta := delta
        - direction * sendoff.move_permits(queue_name, queue_capacity, direction, abs(delta));
    IF delta <> 0 THEN
        INSERT INTO sendoff.capacity_permits
        VALUES (queue_name, direction * nextval('sendoff.extra_permit_slots'), delta);
    END IF;
END $$;

-- Sets the permits from a count of the pending jobs. The caller holds the queue's 'capacity' lock.
-- Transactions that were open when the capacity was set took no permits, so maintenance repeats this.
CREATE OR REPLACE FUNCTION sendoff.recount_permits(queue_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sendoff.capacity_permits WHERE queue = queue_name AND slot = ANY (ARRAY(
        SELECT slot FROM sendoff.capacity_permits
        WHERE queue = queue_name AND slot >= 1024 AND free = 0 FOR UPDATE SKIP LOCKED));
    PERFORM sendoff.adjust_permits(name, capacity
        - (SELECT coalesce(sum(free), 0)::bigint FROM sendoff.capacity_permits WHERE queue = name)
        - (SELECT count(*) FROM sendoff.jobs WHERE queue = name AND state = 'ready')
        - (SELECT count(*) FROM sendoff.jobs WHERE queue = name AND state = 'scheduled')
        - (SELECT count(*) FROM sendoff.jobs WHERE queue = name AND state = 'waiting'))
    FROM sendoff.queues WHERE name = queue_name AND capacity IS NOT NULL;
END $$;

-- Recreates the slots for `new_capacity`, which is NULL for an unbounded queue.
CREATE OR REPLACE FUNCTION sendoff.reset_permits(queue_name text, new_capacity integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sendoff.capacity_permits WHERE queue = queue_name AND slot = ANY (ARRAY(
        SELECT slot FROM sendoff.capacity_permits WHERE queue = queue_name FOR UPDATE SKIP LOCKED));
    INSERT INTO sendoff.capacity_permits
    SELECT queue_name, slot_number, 0
    FROM generate_series(0, least(coalesce(new_capacity, 0), 1024) - 1) AS slot_number
    WHERE NOT EXISTS (
        SELECT FROM sendoff.capacity_permits WHERE queue = queue_name AND slot = slot_number);
    PERFORM sendoff.recount_permits(queue_name);
END $$;
