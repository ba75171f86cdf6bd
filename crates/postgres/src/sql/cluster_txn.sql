-- Keeps a transaction within its scope, and records the outcome of one that spans databases.
--
-- The setting `bucketry.writes` holds the scope: `tenant`, `shared`, `all`, `first` or `report`.
-- These keys lock, in the class 1651862388: -4 the start of outgoing moves, -7 the cluster, -8 the
-- schema against reports, and -9 a migration's statement that runs outside any transaction.

-- The decider is the database whose commit decides a cluster transaction. It adds a row here in that
-- same transaction, so a row with an `xid` proves the commit.
CREATE TABLE IF NOT EXISTS bucketry._decision (
    id text PRIMARY KEY,
    xid xid8,
    made timestamptz NOT NULL DEFAULT now()
);

-- This records the applied migrations; statement 0 is a whole file. While a statement runs outside a
-- transaction, its row has no checksum, and `indexes` lists the indexes that were there before it.
CREATE TABLE IF NOT EXISTS bucketry._migration (
    version bigint,
    statement integer,
    name text NOT NULL,
    checksum text,
    applied timestamptz NOT NULL DEFAULT now(),
    indexes oid[],
    PRIMARY KEY (version, statement)
);

-- While it has its one row, the catalog has yet to follow a migration, and no bucket leaves.
CREATE TABLE IF NOT EXISTS bucketry._space_changes (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    changes bytea NOT NULL
);

DO $$ BEGIN
    IF to_regclass('bucketry._decision_made') IS NULL THEN
        CREATE INDEX _decision_made ON bucketry._decision (made);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bucketry._scope() RETURNS text LANGUAGE sql STABLE
RETURN coalesce(pg_catalog.current_setting('bucketry.writes', true), '');

-- Returns two texts. The first changes when this session writes PostgreSQL's catalog, and the second
-- when anyone changes an object that is not temporary.
CREATE OR REPLACE FUNCTION bucketry._catalog_state()
RETURNS text[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY[(
        SELECT sum(pg_stat_get_xact_tuples_inserted(oid) + pg_stat_get_xact_tuples_updated(oid)
            + pg_stat_get_xact_tuples_deleted(oid))::text
        FROM pg_class WHERE relnamespace = 11 AND relkind = 'r' AND current_setting('track_counts')::boolean), (
        WITH lasting AS MATERIALIZED (SELECT oid, xmin FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'),
        relation AS MATERIALIZED (SELECT oid, xmin FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't')
        SELECT format('%s+%s', count(*), sum(xmin::text::bigint)) FROM (
            SELECT xmin FROM lasting
            UNION ALL SELECT xmin FROM relation
            UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid >= 16384 AND attrelid IN (SELECT oid FROM relation)
            UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM relation)
            UNION ALL SELECT xmin FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM relation)
            UNION ALL SELECT xmin FROM pg_policy WHERE polrelid IN (SELECT oid FROM relation)
            UNION ALL SELECT xmin FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM relation)
            UNION ALL SELECT xmin FROM pg_sequence WHERE seqrelid IN (SELECT oid FROM relation)
            UNION ALL SELECT xmin FROM pg_constraint WHERE oid >= 16384 AND connamespace IN (SELECT oid FROM lasting)
            UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typnamespace IN (SELECT oid FROM lasting)
            UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384 AND pronamespace IN (SELECT oid FROM lasting)
            UNION ALL SELECT xmin FROM pg_default_acl
            UNION ALL SELECT xmin FROM pg_enum) entry)];
END $$;

CREATE OR REPLACE FUNCTION bucketry._refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'this transaction cannot commit by itself, since Bucketry commits it'
        USING ERRCODE = 'invalid_transaction_termination', HINT = 'Leave out BEGIN, COMMIT and ROLLBACK.';
END $$;

-- `id` is null unless this database decides a cluster transaction.
CREATE OR REPLACE FUNCTION bucketry._begin_scope(scope text, id text)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('bucketry.writes', scope, true);
    IF scope = 'shared' OR scope = 'tenant' AND bucketry._has_peers() THEN
        PERFORM set_config('bucketry.catalog', bucketry._catalog_state()::text, true);
    END IF;
    IF scope IN ('shared', 'first') THEN
        -- So every statement on a sharded table comes to `_check_statement`.
        PERFORM set_config('bucketry.named', '', true), set_config('bucketry.routed', '', true);
    ELSIF scope = 'report' THEN
        PERFORM pg_advisory_xact_lock_shared(1651862388, -8);
    END IF;
    IF id IS NOT NULL AND NOT current_setting('transaction_read_only')::boolean THEN
        -- The caller has every database's cluster lock, so nothing is prepared that needs an old row.
        DELETE FROM bucketry._decision WHERE made < now() - interval '1 h';
        INSERT INTO bucketry._decision VALUES (id, pg_current_xact_id());
        PERFORM set_config('bucketry.decides', id, true);
    END IF;
    -- PostgreSQL runs a held cursor at COMMIT, so any commit before `_end_scope` fails. A deferred
    -- trigger would not survive SET CONSTRAINTS.
    EXECUTE 'DECLARE bucketry_scope NO SCROLL CURSOR WITH HOLD FOR SELECT bucketry._refuse_commit()';
END $$;

-- Returns the tables on which this transaction has locks, with a partition's root in its place.
CREATE OR REPLACE FUNCTION bucketry._locked()
RETURNS TABLE (root oid, mode text) LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT bucketry._root(c.oid), mode FROM pg_locks JOIN pg_class c ON c.oid = relation
    WHERE pid = pg_backend_pid() AND relation >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't'
        AND relnamespace <> 'bucketry'::regnamespace
$$;

-- A transaction that runs on one database of several would see only some tenants' rows.
CREATE OR REPLACE FUNCTION bucketry._check_unread() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    read regclass;
BEGIN
    -- Once a shared row has changed, a RowShareLock may come from a foreign key's check, and is no read.
    SELECT root INTO read FROM bucketry._locked() WHERE bucketry._is_sharded(root) AND (mode = 'AccessShareLock'
        OR mode = 'RowShareLock' AND coalesce(current_setting('bucketry.changes', true), '') = '');
    IF FOUND AND bucketry._has_peers() THEN
        RAISE 'a transaction of the scope "%" runs on one database, so it cannot read the sharded table %', bucketry._scope(), read
            USING ERRCODE = 'BK003', HINT = 'Read it first with `bucketry sql --all`. A statement that cascades must be the last.';
    END IF;
END $$;

-- Fails if the transaction has left its scope. Deferred triggers must have run.
CREATE OR REPLACE FUNCTION bucketry._check_scope()
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    earlier constant text[] := nullif(current_setting('bucketry.catalog', true), '');
    later text[];
    stray regclass;
BEGIN
    IF bucketry._scope() = '' THEN
        RAISE 'the SQL has ended its transaction or reset its settings, and Bucketry needs both'
            USING ERRCODE = 'invalid_transaction_termination', HINT = 'Leave out ROLLBACK, RESET ALL and DISCARD.';
    END IF;
    IF earlier IS NOT NULL THEN
        later := bucketry._catalog_state();
        IF (earlier[1] = later[1]) IS NOT TRUE AND earlier[2] <> later[2] THEN
            RAISE 'a transaction of the scope "%" cannot change the schema, which must be alike on every database', bucketry._scope()
                USING ERRCODE = 'BK003', HINT = 'Use `bucketry migrate`, with a file that names no scope.';
        END IF;
    END IF;
    -- The triggers that a cascade fires read their own tenants' rows.
    IF bucketry._scope() IN ('shared', 'first') AND NOT EXISTS (
        SELECT FROM bucketry._locked() JOIN pg_trigger ON tgrelid = ANY (bucketry._parts(root))
        WHERE mode = 'RowExclusiveLock' AND bucketry._is_sharded(root) AND NOT tgisinternal AND tgname !~ '^.?bucketry_')
    THEN
        PERFORM bucketry._check_unread();
    END IF;
    SELECT root INTO stray FROM bucketry._locked()
    WHERE bucketry._scope() = 'shared' AND bucketry._has_peers() AND mode = 'RowExclusiveLock'
        AND NOT bucketry._is_guarded(root) AND NOT bucketry._is_shared(root)
        AND NOT EXISTS (SELECT FROM bucketry._skipped WHERE relation = root);
    IF FOUND THEN
        RAISE '% is not a shared table, so only one database would get this write', stray
            USING ERRCODE = 'BK003', HINT = 'Run `bucketry adopt`, which shares it.';
    END IF;
END $$;

-- Lets the transaction commit or be prepared.
CREATE OR REPLACE FUNCTION bucketry._end_scope()
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_cursors WHERE name = 'bucketry_scope') THEN
        EXECUTE 'CLOSE bucketry_scope';
    END IF;
    -- Other databases act on this one's outcome, so a crash or a promotion must not undo it.
    PERFORM set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') <> 'remote_apply';
END $$;

-- Says whether a transaction has committed, and returns null while it is open. It writes either way,
-- so that its own commit waits for the standbys, and so that a late decider finds its id taken.
CREATE OR REPLACE FUNCTION bucketry._has_committed(wanted text)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
DECLARE
    has_committed boolean;
BEGIN
    INSERT INTO bucketry._decision VALUES (wanted) ON CONFLICT (id) DO UPDATE SET made = now()
    RETURNING xid IS NOT NULL INTO has_committed;
    RETURN has_committed;
EXCEPTION WHEN lock_not_available THEN
    RETURN NULL;
END $$;
