-- Defines the triggers that all guarded tables share, and restores them after DDL. Each table also
-- has a function of its own, which schema/guard.rs writes.

-- Returns a table and its partitions. Unlike pg_partition_tree, it takes no lock.
CREATE OR REPLACE FUNCTION bucketry._parts(root oid) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts oid[] := '{}';
    level oid[] := ARRAY[root];
BEGIN
    WHILE level <> '{}' LOOP
        parts := parts || level;
        level := ARRAY(SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = ANY (level) ORDER BY 1);
    END LOOP;
    RETURN parts;
END $$;

-- A detached partition loses its row triggers, and keeps those on statements.
CREATE OR REPLACE FUNCTION bucketry._is_guarded(relation oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = relation AND tgname = 'bucketry_guard')
$$;

CREATE OR REPLACE FUNCTION bucketry._is_sharded(relation oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT bucketry._is_guarded(relation) AND NOT bucketry._is_shared(relation)
$$;

CREATE OR REPLACE FUNCTION bucketry._refuse_truncate()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- On one database nothing changes for an application that was adopted, so readers are told instead.
    IF (bucketry._is_shared(TG_RELID) OR (bucketry._bucket_columns(bucketry._root(TG_RELID)))[1] = 0) AND NOT bucketry._has_peers() THEN
        PERFORM pg_logical_emit_message(true, 'bucketry_altered', substring(tgfoid::regproc::text FROM '\d+$'))
        FROM pg_trigger WHERE tgrelid = TG_RELID AND tgname = 'bucketry_guard';
    ELSIF TG_TABLE_SCHEMA = 'bucketry' OR bucketry._is_guarded(TG_RELID) THEN
        RAISE 'cannot truncate %, which Bucketry shards', TG_TABLE_NAME
            USING ERRCODE = 'feature_not_supported', HINT = 'Use DELETE, which moves and feeds can see.';
    END IF;
    RETURN NULL;
END $$;

-- A row trigger never hears of the rows that have left or are elsewhere, so the statement itself is
-- checked.
CREATE OR REPLACE FUNCTION bucketry._check_statement()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stack text;
BEGIN
    IF bucketry._scope() NOT IN ('shared', 'first') THEN
        IF TG_OP <> 'INSERT' AND bucketry._has_peers() AND bucketry._is_sharded(TG_RELID) THEN
            RAISE '% is spread over several databases, so this % could miss rows', TG_TABLE_NAME, TG_OP
                USING ERRCODE = 'BK001',
                    HINT = 'Use a router, or begin the transaction with SELECT bucketry.guard_tenant(id) or bucketry.guard(bucket) or, for maintenance, SELECT bucketry.guard_all().';
        END IF;
        RETURN NULL;
    END IF;
    -- Every database carries out a cascade, and only this one runs a shared table's own triggers.
    GET DIAGNOSTICS stack = PG_CONTEXT;
    IF bucketry._is_sharded(TG_RELID) AND (bucketry._scope() = 'first' OR pg_trigger_depth() = 1 OR bucketry._has_peers() AND EXISTS (
        SELECT FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid AND NOT tgisinternal AND tgname !~ '^.?bucketry_'
        WHERE strpos(translate(stack, '.', ' '), format(' %I()', proname)) > 0
        GROUP BY p.oid HAVING bool_and(bucketry._is_shared(tgrelid))))
    THEN
        RAISE 'a transaction of the scope "%" runs on one database, so it cannot write the sharded table %', bucketry._scope(), TG_TABLE_NAME
            USING ERRCODE = 'BK003', HINT = 'Write it in a tenant''s transaction, or with `bucketry sql --all` or a migration that names no scope.';
    END IF;
    RETURN NULL;
END $$;

-- PostgreSQL does not log the whole old row of a table that refuses the full identity, or of a
-- new partition, which inherits this trigger but not the replica identity.
CREATE OR REPLACE FUNCTION bucketry._log_old_row()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    message bytea;
BEGIN
    IF (SELECT relreplident <> 'f' FROM pg_class WHERE oid = TG_RELID) THEN
        BEGIN
            SELECT convert_to(format(
                E'%s %s\n%s', bucketry._root(TG_RELID),
                to_json(array_agg(attname ORDER BY attnum)), bucketry._text(OLD)), 'UTF8')
            INTO message FROM pg_attribute WHERE attrelid = TG_RELID AND attnum > 0 AND NOT attisdropped;
        -- The write goes on, and readers are told that they lack it.
        EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN NULL;
        END;
        PERFORM pg_logical_emit_message(true, 'bucketry_old', message);
    END IF;
    IF TG_OP = 'DELETE' THEN
        RETURN OLD;
    END IF;
    RETURN NEW;
END $$;

-- Says whether these columns still have these names. A guard's plan holds the answer as a constant,
-- and PostgreSQL makes the plan anew after any DDL on a table that it names.
CREATE OR REPLACE FUNCTION bucketry._has_names(root regclass, numbers smallint[], names text[])
RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN names = ARRAY(
        SELECT (pg_identify_object_as_address('pg_class'::regclass, root, number)).object_names[3] FROM unnest(numbers) number);
END $$;

-- Returns SQL that says whether these columns, and their table, still have their present names.
CREATE OR REPLACE FUNCTION bucketry._name_check(relation oid, numbers smallint[])
RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%2$L::regclass = %1$L::regclass AND bucketry._has_names(%1$L, %3$L, %4$L)',
        relation, relation::regclass, numbers, bucketry._names(relation, numbers))
$$;

-- Returns the present names of a guard's columns. A column is followed through a rename, unless it
-- has been dropped, or has handed both its name and its NOT NULL to another.
CREATE OR REPLACE FUNCTION bucketry._present_names(root oid, numbers smallint[], names text[])
RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT ARRAY(
            SELECT coalesce(CASE WHEN own.attnotnull OR other.attnotnull IS NOT TRUE THEN own.attname::text END, name)
            FROM unnest(numbers, names) WITH ORDINALITY g (number, name, place)
            LEFT JOIN pg_attribute own ON (own.attrelid, own.attnum) = (root, number) AND NOT own.attisdropped
            LEFT JOIN pg_attribute other ON (other.attrelid, other.attname) = (root, name::name)
            ORDER BY place));
END $$;

-- Returns what a table's guard reads of a row, for the moments after DDL in which its own code is
-- out of date. The columns are `bucket_id`, or number 0 if there is none, and the shard key.
CREATE OR REPLACE FUNCTION bucketry._read_buckets(
    relation oid, numbers smallint[], names text[], image anyelement,
    OUT name text, OUT given integer, OUT key bytea)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    names := bucketry._present_names(bucketry._root(relation), numbers, names);
    name := names[1];
    EXECUTE format('SELECT %s, %s', CASE numbers[1] WHEN 0 THEN 'NULL' ELSE format('($1).%I', name) END,
        bucketry._key_bytes(names[2:], '($1)'))
    INTO given, key USING image;
END $$;

-- Only a wait longer than `deadlock_timeout` makes autovacuum give way, and this lock holds up no
-- writer. So it comes before any lock that does.
CREATE OR REPLACE FUNCTION bucketry._outwait_autovacuum(root regclass)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
BEGIN
    PERFORM set_config('lock_timeout', (extract(epoch FROM current_setting('deadlock_timeout')::interval) + 1) || 's', true);
    EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', root);
END $$;

-- Under REPLICA IDENTITY FULL, PostgreSQL refuses updates unless every publication has every column.
-- From version 18 on a virtual column may be added at any time, and only an event trigger can
-- answer that at once. So without one, a table that had the default identity keeps it.
CREATE OR REPLACE FUNCTION bucketry._refuses_full_identity(root oid)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    generated constant "char"[] := ARRAY(
        SELECT attgenerated FROM pg_attribute WHERE attrelid = root AND attgenerated <> '' AND NOT attisdropped);
BEGIN
    IF current_setting('server_version_num')::integer >= 180000
        AND NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'bucketry_repair')
        AND EXISTS (SELECT FROM bucketry._original WHERE relation = root AND identity = 'd')
        AND EXISTS (SELECT FROM pg_index WHERE indrelid = root AND indisprimary AND indimmediate)
    THEN
        RETURN true;
    END IF;
    RETURN 'v' = ANY (generated) OR EXISTS (
        SELECT FROM pg_publication p
        LEFT JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = ANY (bucketry._parts(root))
        WHERE pubname <> 'bucketry' AND (pubupdate OR pubdelete) AND (prattrs IS NOT NULL OR (
            generated <> '{}' AND to_jsonb(p) ->> 'pubgencols' = 'n' AND (puballtables OR r.oid IS NOT NULL OR EXISTS (
                SELECT FROM pg_publication_namespace JOIN pg_class c ON relnamespace = pnnspid
                WHERE pnpubid = p.oid AND c.oid = root)))));
END $$;

-- Returns why the table can have no replica identity under which PostgreSQL takes its updates.
CREATE OR REPLACE FUNCTION bucketry._identity_conflict(root regclass)
RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s has a column that a publication leaves out, and no primary key or a deferrable one, so PostgreSQL would refuse its updates; give it a primary key that is NOT DEFERRABLE, or make the column STORED and published', root)
    WHERE NOT EXISTS (SELECT FROM pg_index WHERE indrelid = root AND indisprimary AND indimmediate)
        AND bucketry._refuses_full_identity(root)
$$;

-- The rows of a partition that has just been attached have passed no trigger.
CREATE OR REPLACE FUNCTION bucketry._admit_new_partitions(root oid)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    numbers constant smallint[] := bucketry._bucket_columns(root);
    names constant text[] := bucketry._names(root, numbers);
    own constant text := bucketry._key_bytes(names[2:], 'new');
    due constant text := format('bucketry._row_bucket(%s, $1)', own);
    part regclass;
    given integer;
    is_wrong boolean;
BEGIN
    FOR part IN
        SELECT oid FROM pg_class c WHERE oid = ANY (bucketry._parts(root)) AND relispartition AND relkind = 'r'
            AND bucketry._is_sharded(root) AND names <> '{}' AND (
                NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'bucketry_truncate')
                OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid AND age(xmin) <= 0))
    LOOP
        CONTINUE WHEN pg_relation_size(part) = 0;
        IF NOT bucketry._has_peers() THEN
            PERFORM bucketry._mark_unchecked(root);
            CONTINUE WHEN numbers[1] = 0;
        ELSE
            EXECUTE format('SELECT EXISTS (SELECT FROM %s new WHERE %s IS NULL %s)', part, own, (
                SELECT string_agg(format('OR EXISTS (SELECT %s AND %s IS DISTINCT FROM %s)', source, bucketry._key_bytes(shard_key, 'p'), own), ' ')
                FROM bucketry._parents(part))) INTO is_wrong;
            IF is_wrong THEN
                RAISE 'partition % has rows with no tenant, or with another than their parents''', part
                    USING ERRCODE = 'BK002', HINT = 'Keep it detached, and insert those rows through the table.';
            END IF;
        END IF;
        FOR given, is_wrong IN EXECUTE format('SELECT %1$s, bool_or(%1$s IS DISTINCT FROM %2$s) FROM %3$s new GROUP BY 1',
            CASE numbers[1] WHEN 0 THEN due ELSE quote_ident(names[1]) END, due, part) USING bucketry.bucket_count()
        LOOP
            IF is_wrong OR NOT EXISTS (SELECT FROM bucketry._bucket WHERE bucket = given AND state <> 'gone') THEN
                RAISE 'partition % has rows of bucket %, which is %', part, given,
                    CASE WHEN is_wrong THEN 'not their shard key''s' ELSE 'not on this server' END
                    USING ERRCODE = 'BK001', HINT = 'Keep it detached, and insert those rows where their buckets are.';
            END IF;
        END LOOP;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION bucketry._unless_moving() RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'current_setting(''session_replication_role'') <> ''replica''
    OR current_setting(''bucketry.entered'', true) IS DISTINCT FROM ''mover''';

-- `numbers` are as `_bucket_columns` gives them.
CREATE OR REPLACE FUNCTION bucketry._set_fill(root regclass, function regproc, numbers smallint[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp CATALOG_PLANS AS $$
DECLARE
    inherits constant boolean := bucketry._names(root, numbers[2:]) = '{bucketry_key}';
BEGIN
    EXECUTE format('CREATE OR REPLACE TRIGGER %I BEFORE INSERT %s ON %s FOR EACH ROW %s EXECUTE FUNCTION %s(%L)',
        coalesce(
            (SELECT min(tgname::text) FROM pg_trigger WHERE tgrelid = root AND tgname ~ '^.?bucketry_fill$'),
            (SELECT CASE WHEN format > 1 THEN '~' ELSE '' END || 'bucketry_fill' FROM bucketry._member)),
        CASE WHEN inherits THEN 'OR UPDATE' END, root,
        CASE WHEN inherits THEN format('WHEN (%s)', bucketry._unless_moving()) END, function, numbers);
END $$;

CREATE OR REPLACE FUNCTION bucketry._set_guard(root regclass, function regproc, key smallint[], numbers smallint[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bucketry._mark_unchecked(root) WHERE NOT bucketry._is_guarded(root) AND NOT bucketry._is_shared(root);
    PERFORM set_config('bucketry.repairing', 'on', true);
    EXECUTE format('CREATE OR REPLACE TRIGGER bucketry_guard AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW
        WHEN (%s) EXECUTE FUNCTION %s(%L)', root, bucketry._unless_moving(), function, key);
    PERFORM bucketry._set_fill(root, function, numbers) WHERE NOT bucketry._is_shared(root);
    PERFORM bucketry._repair(root);
END $$;

-- Returns the statements that a guarded table needs, as after it has gained a partition or a
-- column.
CREATE OR REPLACE FUNCTION bucketry._repairs(root regclass)
RETURNS TABLE (relation regclass, repair text) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp CATALOG_PLANS AS $$
DECLARE
    parts constant oid[] := bucketry._parts(root);
    by_key constant boolean := bucketry._refuses_full_identity(root);
    logs_old constant boolean := by_key OR (SELECT relkind = 'p' FROM pg_class WHERE oid = root);
BEGIN
    RETURN QUERY
    SELECT oid::regclass, format('ALTER TABLE %s REPLICA IDENTITY %s', oid::regclass, CASE WHEN by_key THEN 'DEFAULT' ELSE 'FULL' END)
    FROM pg_class WHERE oid = ANY (parts) AND relkind <> 'f' AND relreplident <> CASE WHEN by_key THEN 'd' ELSE 'f' END;

    RETURN QUERY
    SELECT part::regclass, format('CREATE TRIGGER %s ' || definition, name, part::regclass) FROM unnest(parts) part, (VALUES
        ('bucketry_truncate', 'BEFORE TRUNCATE ON %s EXECUTE FUNCTION bucketry._refuse_truncate()'),
        ('bucketry_statement', 'BEFORE INSERT OR UPDATE OR DELETE ON %s
            WHEN (coalesce(current_setting(''bucketry.named'', true), '''') = '''')
            EXECUTE FUNCTION bucketry._check_statement()')) wanted (name, definition)
    WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = part AND tgname = name::name)
        AND (SELECT relkind <> 'f' FROM pg_class WHERE oid = part)
        AND NOT (name = 'bucketry_statement' AND bucketry._is_shared(root));

    IF logs_old <> EXISTS (SELECT FROM pg_trigger WHERE tgrelid = root AND tgname = 'bucketry_old') THEN
        RETURN QUERY SELECT root, format(CASE WHEN logs_old
            THEN 'CREATE TRIGGER bucketry_old BEFORE UPDATE OR DELETE ON %s FOR EACH ROW WHEN (%s)
                EXECUTE FUNCTION bucketry._log_old_row()'
            ELSE 'DROP TRIGGER bucketry_old ON %s' END, root, bucketry._unless_moving());
    END IF;

    RETURN QUERY SELECT root, bucketry._sign_up_repairs(root, true);

    -- A trigger with a WHEN condition must also fire in the replica role, in which subscriptions write.
    -- A row trigger is enabled on all partitions at once.
    RETURN QUERY
    SELECT DISTINCT altered, format('ALTER TABLE %s ENABLE %s TRIGGER %I', altered, CASE WHEN always THEN 'ALWAYS' END, tgname)
    FROM pg_trigger, LATERAL (SELECT CASE WHEN tgparentid = 0 THEN tgrelid::regclass ELSE root END) a (altered), LATERAL (SELECT CASE tgname
        -- An older member would take the table for unguarded.
        WHEN 'bucketry_truncate' THEN (SELECT format > 1 FROM bucketry._member)
        ELSE tgqual IS NOT NULL END) t (always)
    WHERE tgrelid = ANY (parts) AND tgname ~ '^.?bucketry_' AND tgenabled <> CASE WHEN always THEN 'A' ELSE 'O' END;

    -- Triggers fire in the order of their names, and the fill must see what the application's have set.
    RETURN QUERY
    SELECT root, format('ALTER TRIGGER %I ON %s RENAME TO %I', own.tgname, root, chr(greatest(ascii(last) + 1, 126)) || 'bucketry_fill')
    FROM pg_trigger own, LATERAL (
        SELECT max(tgname::text COLLATE "C") FROM pg_trigger
        WHERE tgrelid = ANY (parts) AND tgtype & 3 = 3 AND tgname !~ '^.?bucketry_') l (last)
    WHERE tgrelid = root AND tgname ~ '^.?bucketry_fill$' AND tgname::text COLLATE "C" < last
        AND (SELECT format > 1 FROM bucketry._member);
END $$;

CREATE OR REPLACE FUNCTION bucketry._repair(root regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    repair text;
    has_created boolean := false;
BEGIN
    PERFORM set_config('bucketry.repairing', 'on', true);
    -- The second round enables the triggers that the first has made.
    FOR round IN 1 .. 2 LOOP
        FOREACH repair IN ARRAY ARRAY(SELECT r.repair FROM bucketry._repairs(root) r) LOOP
            EXECUTE repair;
            has_created := has_created OR starts_with(repair, 'CREATE');
        END LOOP;
        EXIT WHEN NOT has_created;
    END LOOP;
    PERFORM set_config('bucketry.repairing', '', true);
END $$;

-- Refuses DDL that cannot be made right, and makes the repairs in the DDL's own transaction. The
-- leader makes those that this cannot.
CREATE OR REPLACE FUNCTION bucketry._repair_after_ddl()
RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    root oid;
BEGIN
    IF current_setting('bucketry.repairing', true) = 'on' THEN
        RETURN;
    END IF;
    FOR root IN
        SELECT DISTINCT bucketry._root(relation)
        FROM pg_event_trigger_ddl_commands() command, LATERAL (
            SELECT objid WHERE classid = 'pg_class'::regclass
            UNION ALL SELECT tgrelid FROM pg_trigger WHERE command_tag LIKE '%PUBLICATION' AND tgname = 'bucketry_guard'
                AND tgparentid = 0 AND object_identity !~ '(^| )bucketry$') altered (relation)
    LOOP
        IF EXISTS (SELECT FROM pg_inherits WHERE inhrelid = root AND bucketry._is_guarded(inhparent)) THEN
            RAISE '% cannot inherit from a table that Bucketry shards, since moves and feeds would miss its rows', root::regclass
                USING ERRCODE = 'feature_not_supported', HINT = 'Make it a table of its own, and attach that.';
        END IF;
        CONTINUE WHEN NOT bucketry._is_guarded(root)
            OR (SELECT relnamespace = 'bucketry'::regnamespace FROM pg_class WHERE oid = root);
        IF bucketry._identity_conflict(root) IS NOT NULL THEN
            RAISE feature_not_supported USING MESSAGE = bucketry._identity_conflict(root);
        END IF;
        PERFORM bucketry._admit_new_partitions(root);
        BEGIN
            PERFORM bucketry._repair(root);
        EXCEPTION WHEN OTHERS THEN
            RAISE LOG 'Bucketry leaves a repair to its leader: %', SQLERRM;
        END;
    END LOOP;
END $$;

DO $$ BEGIN
    CREATE EVENT TRIGGER bucketry_repair ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE PUBLICATION', 'ALTER PUBLICATION')
    EXECUTE FUNCTION bucketry._repair_after_ddl();
EXCEPTION WHEN insufficient_privilege OR duplicate_object THEN NULL;
END $$;
