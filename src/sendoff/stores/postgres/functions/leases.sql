-- Named, expiring, exclusive leases. A queue's lease has the queue's name.

-- Acquires or renews a lease. Returns false if another holder has it.
CREATE OR REPLACE FUNCTION sendoff.upsert_lease(lease_name text, holder bigint, duration float8)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    started_at timestamptz := sendoff.now();
BEGIN
    -- Waits for a concurrent deletion of jobs, so that no deleted message is then sent.
    PERFORM pg_advisory_xact_lock_shared(sendoff.get_lock_key('leases', ''));
    INSERT INTO sendoff.leases (queue, holder_id, acquired_at, expires_at)
    VALUES (lease_name, holder, started_at - interval '1 s', sendoff.add_seconds(started_at, duration))
    ON CONFLICT (queue) DO UPDATE SET
        holder_id = excluded.holder_id, acquired_at = excluded.acquired_at,
        expires_at = excluded.expires_at
    WHERE leases.holder_id = excluded.holder_id
        OR sendoff.now() NOT BETWEEN leases.acquired_at AND leases.expires_at;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION sendoff.acquire_lease(request json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(sendoff.upsert_lease(
        request ->> 'name', (request ->> 'holder_id')::bigint, (request ->> 'duration')::float8));
END $$;

CREATE OR REPLACE FUNCTION sendoff.release_lease(request json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM sendoff.leases
    WHERE queue = request ->> 'name' AND holder_id = (request ->> 'holder_id')::bigint;
END $$;
