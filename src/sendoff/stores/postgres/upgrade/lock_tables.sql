-- Locks every table before a migration alters any. It never waits while it holds such a lock, so
-- it cannot be part of a deadlock, in whatever order other transactions take their locks.
DO $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '2 min';
    previous_timeout text := current_setting('lock_timeout');
    busy_table text := 'sendoff.jobs';
    started_at timestamptz;
BEGIN
    -- Longer than the default deadlock_timeout, after which autovacuum yields its lock.
    SET LOCAL lock_timeout = '1500ms';
    LOOP
        started_at := clock_timestamp();
        BEGIN
            EXECUTE format('LOCK TABLE %s', busy_table);
            FOR busy_table IN
                SELECT format('sendoff.%I', tablename) FROM pg_tables WHERE schemaname = 'sendoff'
            LOOP
                EXECUTE format('LOCK TABLE %s NOWAIT', busy_table);
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            -- The rollback of this block has released its locks.
            IF clock_timestamp() > deadline THEN
                RAISE lock_not_available USING MESSAGE = format(
                    'table %s stayed in use for 2 min, so the schema was not changed: end the '
                    'transactions that use it, or stop the workers, and migrate again', busy_table);
            END IF;
        END;
        -- Statements that queued behind the lock request get at least half of the time.
        PERFORM pg_sleep(date_part('epoch', clock_timestamp() - started_at) + random() / 100);
    END LOOP;
    PERFORM set_config('lock_timeout', previous_timeout, true);
END $$;
