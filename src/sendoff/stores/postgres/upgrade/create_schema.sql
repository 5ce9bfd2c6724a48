-- Creates the empty schema, unless an administrator has. SO002 means that the database is unsuitable.
DO $$ BEGIN
    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE SQLSTATE 'SO002' USING MESSAGE = format(
            'database %I is encoded as %s, and Sendoff needs UTF8: '
            'use a database created with ENCODING ''UTF8''',
            current_database(), current_setting('server_encoding'));
    END IF;
    -- Even with IF NOT EXISTS, CREATE SCHEMA needs the CREATE privilege on the database.
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'sendoff') THEN
        IF NOT has_database_privilege(current_database(), 'CREATE') THEN
            RAISE SQLSTATE 'SO002' USING MESSAGE = format(
                'role %1$I cannot create the schema sendoff: run `sendoff migrate` as the owner of '
                'database %2$I, or have the owner run `CREATE SCHEMA sendoff AUTHORIZATION %1$I`',
                current_user, current_database());
        END IF;
        CREATE SCHEMA sendoff;
    ELSIF NOT has_schema_privilege('sendoff', 'CREATE') THEN
        RAISE SQLSTATE 'SO002' USING MESSAGE = format(
            'role %1$I cannot create tables in the schema sendoff: run `sendoff migrate` as the '
            'owner of the schema, or have the owner run `GRANT ALL ON SCHEMA sendoff TO %1$I`',
            current_user);
    END IF;
    -- The default search_path starts with "$user". A database without tables has none to shadow.
    IF current_user = 'sendoff' AND current_schema() = 'sendoff' AND EXISTS (
        SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE nspname <> 'sendoff' AND nspname = ANY (current_schemas(false))
            AND relkind IN ('r', 'p')
    ) THEN
        RAISE SQLSTATE 'SO002' USING MESSAGE =
            'the role is named sendoff, so the schema sendoff would come first in its search_path '
            'and shadow the application''s tables: run `ALTER ROLE sendoff SET search_path = public`';
    END IF;
END $$;
