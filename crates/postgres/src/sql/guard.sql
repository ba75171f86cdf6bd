-- Decides which buckets a transaction may write, so that no write lands on a bucket that has left.
--
-- A writer holds the advisory lock (1651862388, bucket) shared, and whatever must wait for writers
-- takes it exclusively. Negative keys lock other things: -1 the lead, -2 installation, -3 the start
-- of moves, and -6 `_content`; cluster_txn.sql lists the rest. The setting `bucketry.named` holds the
-- buckets that a transaction has named, as an array or `all`. Where `bucketry.routed` is on, it can
-- name no others.
--
-- An active bucket cannot start to move while a writer holds its lock. So `bucketry.admitted` keeps
-- the last such bucket, and `bucketry.admitted_key` a shard key in it, with its type, as in `int 42`.
-- Their rows need no second look. Rolling back to a savepoint undoes the lock and both settings.
--
-- Functions that run for each transaction assign to `unused`, since PERFORM starts the executor.

-- Its one row says whether another database of the cluster may own buckets, and which type of
-- field the attached tables' shard key is, if they agree.
CREATE TABLE IF NOT EXISTS bucketry._topology (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    has_peers boolean NOT NULL,
    key_type text
);

-- Returns the bucket's record, and keeps the bucket as it is, owned or not, until the transaction ends.
CREATE OR REPLACE FUNCTION bucketry._enter(wanted integer, mover boolean)
RETURNS bucketry._bucket LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    record bucketry._bucket;
    fresh constant boolean := current_setting('transaction_isolation') LIKE 'read %';
    since timestamptz;
    unused text;
BEGIN
    IF mover THEN
        unused := set_config('bucketry.entered', 'mover', true);
    ELSIF current_setting('bucketry.entered', true) = 'mover' THEN
        RAISE 'a bucket event cannot write to a sharded table, since feeds would miss it'
            USING HINT = 'Write to a local space, or to a table that is not attached.';
    ELSIF current_setting('bucketry.entered', true) IS DISTINCT FROM wanted::text THEN
        unused := set_config('bucketry.entered', wanted::text, true);
        PERFORM pg_sleep(seconds) FROM bucketry._slowed WHERE bucket = wanted;
    END IF;
    unused := pg_advisory_xact_lock_shared(1651862388, wanted)::text;
    LOOP
        SELECT * INTO record FROM bucketry._bucket WHERE bucket = wanted;
        EXIT WHEN mover OR record.frozen IS NOT TRUE;
        PERFORM pg_sleep(0.002);
        since := coalesce(since, clock_timestamp());
        -- An old snapshot would never see the freeze end.
        IF NOT fresh OR clock_timestamp() > since + interval '10 s' THEN
            RAISE 'bucket % is being handed over', wanted
                USING ERRCODE = 'serialization_failure', HINT = 'Run the transaction again.';
        END IF;
    END LOOP;
    -- A read-only transaction cannot lock, and need not: its snapshot has the record and the rows.
    IF NOT fresh AND current_setting('transaction_read_only') = 'off' THEN
        -- Fails if a change that waits for writers, and so locks FOR UPDATE, came after the snapshot.
        PERFORM FROM bucketry._bucket WHERE bucket = wanted FOR KEY SHARE;
    END IF;
    unused := set_config('bucketry.admitted', CASE WHEN record.state = 'active' AND NOT mover THEN wanted::text ELSE '' END, true)
        || set_config('bucketry.admitted_key', '', true);
    RETURN record;
END $$;

-- Refuses a bucket that is not here. Says whether its changed keys must be recorded.
CREATE OR REPLACE FUNCTION bucketry._admit(wanted integer)
RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    named constant text := current_setting('bucketry.named', true);
    state text;
BEGIN
    IF named LIKE '{%' THEN
        IF wanted <> ALL (named::integer[]) THEN
            RAISE 'a transaction on bucket % cannot write bucket %', btrim(named, '{}'), wanted
                USING ERRCODE = 'BK002', HINT = 'Give each shard key a transaction of its own.';
        END IF;
    ELSIF named = '' AND current_setting('bucketry.routed', true) = 'on' THEN
        -- The transaction creates a tenant, and its first write tells which.
        PERFORM set_config('bucketry.named', '{' || wanted || '}', true);
    END IF;
    IF current_setting('bucketry.admitted', true) = wanted::text THEN
        RETURN false;
    END IF;
    state := (bucketry._enter(wanted, false)).state;
    IF state IS NULL OR state NOT IN ('active', 'sending') THEN
        RAISE 'bucket % is not on this server', wanted USING ERRCODE = 'BK001',
            HINT = format('Write to the replicaset that `bucketry bucket info %s` names.', wanted);
    END IF;
    RETURN state = 'sending';
END $$;

-- An application calls this first, and the bucket stays here until the transaction ends.
CREATE OR REPLACE FUNCTION bucketry.guard(bucket_id integer)
RETURNS void LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    named constant text := coalesce(nullif(current_setting('bucketry.named', true), ''), '{}');
BEGIN
    IF bucketry._scope() IN ('shared', 'first') THEN
        RAISE 'a transaction of the scope "%" has no tenant', bucketry._scope()
            USING ERRCODE = 'BK002', HINT = 'Give the tenant a transaction of its own.';
    ELSIF named <> 'all' AND current_setting('bucketry.routed', true) IS DISTINCT FROM 'on' THEN
        PERFORM set_config(
            'bucketry.named', (array_remove(named::integer[], bucket_id) || bucket_id)::text, true);
    END IF;
    PERFORM bucketry._admit(bucket_id);
END $$;

-- The same by a tenant's id. PostgreSQL would hash a quoted number or uuid as text, so this reads it
-- as the shard key's type.
CREATE OR REPLACE FUNCTION bucketry.guard_tenant(tenant text)
RETURNS void LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    kind constant text := (SELECT key_type FROM bucketry._topology);
    key bytea;
    bucket integer;
BEGIN
    CASE kind
        WHEN 'string' THEN key := bucketry.key_part(tenant);
        WHEN 'int' THEN key := bucketry.key_part(tenant::bigint);
        WHEN 'uuid' THEN key := bucketry.key_part(tenant::uuid);
        WHEN 'bytes' THEN key := tenant::bytea;
        WHEN 'bool' THEN key := bucketry.key_part(tenant::boolean);
        ELSE RAISE 'the attached tables have no shard key of one column and one type in common'
            USING HINT = 'Use bucketry.guard(bucketry.bucket_id(key)), with a key of its column''s type.';
    END CASE;
    bucket := bucketry._row_bucket(key, bucketry.bucket_count());
    PERFORM bucketry.guard(bucket), set_config('bucketry.key', tenant, true);
    PERFORM set_config('bucketry.admitted_key', kind || ' ' || tenant, true)
    WHERE current_setting('bucketry.admitted', true) = bucket::text;
END $$;

CREATE OR REPLACE FUNCTION bucketry.guard_tenant(tenant anyelement) RETURNS void LANGUAGE sql VOLATILE AS $$
    SELECT bucketry.guard_tenant(tenant::text)
$$;

-- Maintenance calls this: until the transaction ends, the database holds only its own buckets.
CREATE OR REPLACE FUNCTION bucketry.guard_all()
RETURNS void LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    fresh constant boolean := current_setting('transaction_isolation') LIKE 'read %';
    since constant timestamptz := clock_timestamp();
    moving integer;
BEGIN
    IF current_setting('bucketry.routed', true) = 'on' OR bucketry._scope() IN ('shared', 'first') THEN
        RAISE 'a routed transaction cannot name every bucket'
            USING ERRCODE = 'BK002', HINT = 'Run maintenance on a connection of its own.';
    END IF;
    PERFORM pg_advisory_xact_lock_shared(1651862388, -3);
    LOOP
        moving := (SELECT min(bucket) FROM bucketry._bucket WHERE state NOT IN ('active', 'gone', 'stale'));
        EXIT WHEN moving IS NULL;
        -- An old snapshot would never see the move end.
        IF NOT fresh OR clock_timestamp() > since + interval '60 s' THEN
            RAISE 'bucket % is being moved or cleaned up', moving USING ERRCODE = 'serialization_failure',
                HINT = 'Run the transaction again; `bucketry status` shows what a move waits for.';
        END IF;
        PERFORM pg_sleep(0.02);
    END LOOP;
    IF NOT fresh THEN
        -- Fails if a move began after the snapshot.
        PERFORM FROM bucketry._bucket FOR KEY SHARE;
    END IF;
    PERFORM set_config('bucketry.named', 'all', true);
END $$;

-- The guard for routers. It also checks the cluster, since they know a database only by its address.
-- The column `enrolment` holds the identity as MessagePack, and its first field is the cluster's id.
-- The bucket is null for a transaction that creates a tenant. `tenant` is a shard key of the bucket,
-- of the type `kind`.
CREATE OR REPLACE FUNCTION bucketry._guard_in(cluster text, bucket_id integer, kind text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unused text;
BEGIN
    -- A standby may be behind, and its locks hold no move back.
    IF pg_is_in_recovery() THEN
        RAISE 'this server is a standby' USING ERRCODE = 'BK000', HINT = 'Connect to the primary.';
    END IF;
    PERFORM set_config('bucketry.named', coalesce('{' || bucket_id || '}', ''), true), set_config('bucketry.routed', 'on', true)
    FROM bucketry._member WHERE substring(enrolment FROM 12 FOR 36) = convert_to(cluster, 'UTF8');
    IF NOT FOUND THEN
        RAISE 'this database belongs to another cluster' USING ERRCODE = 'BK001',
            HINT = 'Put the replicaset''s own database back at this address.';
    END IF;
    IF bucket_id IS NULL THEN
        RETURN;
    ELSIF NOT bucketry._admit(bucket_id) AND tenant IS NOT NULL THEN
        unused := set_config('bucketry.admitted_key', kind || ' ' || tenant, true);
    END IF;
    -- A child row that comes before its parent, or has none, takes this.
    IF tenant IS NOT NULL THEN
        unused := set_config('bucketry.key', tenant, true);
    END IF;
END $$;
