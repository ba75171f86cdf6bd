-- Keeps each row with its tenant: a child takes its parent's shard key, and a foreign key stays
-- within one tenant. A table's own guard has this in compiled form. These functions read the
-- catalog instead, so they serve before that guard exists, after DDL has outdated it, and at commit.

-- A row here means that the table's tenants must be checked before a second database joins.
CREATE TABLE IF NOT EXISTS bucketry._unchecked (relation regclass NOT NULL, is_taken boolean NOT NULL);

-- A row waits here until the commit, if its foreign key is deferred and its parent has yet to come.
-- One that waits for its key has no image.
CREATE UNLOGGED TABLE IF NOT EXISTS bucketry._deferred (
    xid xid8 NOT NULL,
    relation regclass NOT NULL,
    image text
);

-- This holds the tables that `adopt` was told to skip, and a null once it has run.
CREATE TABLE IF NOT EXISTS bucketry._skipped (relation regclass);

CREATE OR REPLACE FUNCTION bucketry._has_peers() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bucketry._topology WHERE has_peers);
END $$;

CREATE OR REPLACE FUNCTION bucketry._root(relation oid) RETURNS oid LANGUAGE sql STABLE
RETURN coalesce(pg_catalog.pg_partition_root(relation)::oid, relation);

-- Returns the columns that a table's fill trigger names: `bucket_id` or 0, and then the shard key.
CREATE OR REPLACE FUNCTION bucketry._bucket_columns(root oid) RETURNS smallint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT bucketry._trigger_columns(tgargs) FROM pg_catalog.pg_trigger
        WHERE tgrelid = root AND tgname ~ '^.?bucketry_fill$' LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION bucketry._shard_key(root oid) RETURNS text[] LANGUAGE sql STABLE
RETURN bucketry._names(root, (bucketry._bucket_columns(root))[2:]);

-- Returns SQL for the bytes of a shard key in the row `image`.
CREATE OR REPLACE FUNCTION bucketry._key_bytes(names text[], image text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT string_agg(format('bucketry.key_part(%s.%I)', image, name), ' || ') FROM unnest(names) name);
END $$;

-- Returns a FROM clause that finds, as `p`, the row to which the row `new` refers by a foreign key.
CREATE OR REPLACE FUNCTION bucketry._parent_row(k pg_catalog.pg_constraint)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT format('FROM %s p WHERE %s', k.confrelid::regclass, string_agg(format(
            'p.%I OPERATOR(%s.%s) new.%I%s', theirs.attname, oprnamespace::regnamespace, oprname, own.attname,
            CASE WHEN theirs.attcollation NOT IN (0, own.attcollation) AND own.attcollation <> 0
                THEN ' COLLATE ' || theirs.attcollation::regcollation END), ' AND '))
        FROM unnest(k.conkey, k.confkey, k.conpfeqop) u (own_number, their_number, operator)
        JOIN pg_attribute own ON (own.attrelid, own.attnum) = (k.conrelid, own_number)
        JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (k.confrelid, their_number)
        JOIN pg_operator o ON o.oid = operator);
END $$;

-- Returns the foreign keys by which a row of this table or partition refers to a sharded table.
CREATE OR REPLACE FUNCTION bucketry._parents(relation oid)
RETURNS TABLE (name name, source text, shard_key text[], is_deferrable boolean)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT conname, bucketry._parent_row(k), key, condeferrable
    FROM pg_constraint k, bucketry._shard_key(bucketry._root(confrelid)) key
    WHERE contype = 'f' AND conparentid = 0 AND key <> '{}'
        AND conrelid = ANY (relation || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(relation)))
    ORDER BY conrelid = confrelid, conname;
END $$;

-- Returns SQL for the shard key of the first parent that the row `new` has.
CREATE OR REPLACE FUNCTION bucketry._parents_key(relation oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT format('coalesce(%s)', concat_ws(', ',
            string_agg(format('(SELECT p.%I %s)', shard_key[1], source), ', '), 'new.bucketry_key'))
        FROM bucketry._parents(relation) WHERE cardinality(shard_key) = 1);
END $$;

CREATE OR REPLACE FUNCTION bucketry._with_key(relation oid, image anyelement)
RETURNS anyelement LANGUAGE plpgsql AS $$
DECLARE
    key text;
BEGIN
    IF bucketry._shard_key(bucketry._root(relation)) <> '{bucketry_key}' THEN
        RETURN image;
    END IF;
    EXECUTE format('SELECT %s::text FROM (SELECT ($1).*) new', bucketry._parents_key(relation)) INTO key USING image;
    RETURN jsonb_populate_record(image, jsonb_build_object('bucketry_key', key));
END $$;

CREATE OR REPLACE FUNCTION bucketry._fill_key()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN bucketry._with_key(TG_RELID, NEW);
END $$;

CREATE OR REPLACE FUNCTION bucketry._refuse_reference(relation regclass, name text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'foreign key % of % refers to a row of another tenant', name, relation
        USING ERRCODE = 'foreign_key_violation', CONSTRAINT = name,
            HINT = 'Tenants may live on different databases. Keep the rows that they share in a shared table.';
END $$;

-- Says whether a write changes a column of a foreign key. An insert has a null `earlier`.
CREATE OR REPLACE FUNCTION bucketry._changes_references(relation oid, earlier anyelement, later anyelement)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    images constant jsonb[] := ARRAY[to_jsonb(earlier), to_jsonb(later)];
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
        WHERE conrelid = relation AND contype = 'f' AND images[1] -> attname IS DISTINCT FROM images[2] -> attname);
END $$;

-- Says whether the row must be looked at again, since it lacks its key or a parent that is deferred.
CREATE OR REPLACE FUNCTION bucketry._check_references(relation oid, image anyelement)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    own constant text := bucketry._key_bytes(bucketry._shard_key(bucketry._root(relation)), 'new');
    parent record;
    differs boolean;
    is_waiting boolean := false;
BEGIN
    FOR parent IN SELECT * FROM bucketry._parents(relation) LOOP
        EXECUTE format('SELECT (SELECT %s IS DISTINCT FROM %s %s) FROM (SELECT ($1).*) new',
            bucketry._key_bytes(parent.shard_key, 'p'), own, parent.source) INTO differs USING image;
        IF differs AND to_jsonb(image) -> 'bucketry_key' IS DISTINCT FROM 'null' THEN
            PERFORM bucketry._refuse_reference(relation, parent.name);
        END IF;
        is_waiting := is_waiting OR coalesce(differs, parent.is_deferrable);
    END LOOP;
    RETURN is_waiting;
END $$;

CREATE OR REPLACE FUNCTION bucketry._mark_unchecked(relation oid) RETURNS void LANGUAGE sql AS $$
    INSERT INTO bucketry._unchecked SELECT root, false FROM bucketry._root($1) root
    WHERE NOT EXISTS (SELECT FROM bucketry._unchecked u WHERE u.relation = root AND NOT is_taken)
$$;

-- Runs an update that the application's triggers must not see.
CREATE OR REPLACE FUNCTION bucketry._update_keys(statement text, image anyelement)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    role constant text := current_setting('session_replication_role');
BEGIN
    PERFORM set_config('session_replication_role', 'replica', true);
    EXECUTE statement USING image;
    PERFORM set_config('session_replication_role', role, true);
END $$;

-- On one database a row may change its tenant, and takes along the children that only have its id.
CREATE OR REPLACE FUNCTION bucketry._change_tenant(relation oid, image anyelement)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    root constant oid := bucketry._root(relation);
    k pg_constraint;
BEGIN
    IF bucketry._has_peers() THEN
        RAISE 'cannot change the tenant of a row of %, since tenants live on several databases', root::regclass
            USING ERRCODE = 'BK002', HINT = 'Insert the row for its new tenant, and delete the old one.';
    END IF;
    PERFORM bucketry._mark_unchecked(root);
    FOR k IN
        SELECT * FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 AND confrelid IN (root, relation)
            AND bucketry._shard_key(bucketry._root(conrelid)) = '{bucketry_key}'
    LOOP
        PERFORM bucketry._update_keys(format(
            'UPDATE %1$s new SET bucketry_key = p.%2$I FROM (SELECT ($1).*) p %3$s AND new.bucketry_key IS DISTINCT FROM p.%2$I',
            k.conrelid::regclass, (bucketry._shard_key(root))[1],
            substr(bucketry._parent_row(k), length(format('FROM %s p ', k.confrelid::regclass)))), image);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION bucketry._admit_null_tenant(relation oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF bucketry._has_peers() THEN
        RAISE 'a row of % has no tenant, so no database is its own', bucketry._root(relation)::regclass
            USING ERRCODE = 'not_null_violation',
                HINT = 'Give it one, begin with bucketry.guard_tenant(id) if it takes its parent''s, or let such rows form one tenant with `bucketry adopt --null-tenant`.';
    END IF;
    PERFORM bucketry._mark_unchecked(relation);
END $$;

-- Gives their keys to the rows that were stored before their parents could be seen.
CREATE OR REPLACE FUNCTION bucketry._fill_late(relation regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bucketry._update_keys(format(
        'UPDATE %1$s new SET bucketry_key = %2$s WHERE bucketry_key IS NULL AND %2$s IS NOT NULL
            AND bucketry._row_bucket(bucketry_key, %3$s) = bucketry._bucket_of('''', %3$s) AND num_nulls(bucketry_key) < 2',
        relation, bucketry._parents_key(relation), bucketry.bucket_count()), 0)
    WHERE bucketry._shard_key(bucketry._root(relation)) = '{bucketry_key}';
END $$;

-- Fills and checks a row of `_deferred` at the commit. Its image still fits the table, since PostgreSQL
-- allows no DDL while its own check of the row is pending.
CREATE OR REPLACE FUNCTION bucketry._finish_deferred()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER TEXT_SETTINGS SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM bucketry._deferred WHERE xid = NEW.xid AND relation = NEW.relation;
    IF FOUND THEN
        PERFORM bucketry._fill_late(NEW.relation);
    END IF;
    IF NEW.image IS NOT NULL THEN
        EXECUTE format('SELECT bucketry._check_references($1, $2::%s)', NEW.relation) USING NEW.relation, NEW.image;
    END IF;
    RETURN NULL;
END $$;

DO $$ BEGIN
    CREATE CONSTRAINT TRIGGER finish AFTER INSERT ON bucketry._deferred INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION bucketry._finish_deferred();
    ALTER TABLE bucketry._deferred ENABLE ALWAYS TRIGGER finish, REPLICA IDENTITY FULL;
    ALTER TABLE bucketry._unchecked REPLICA IDENTITY FULL;
    ALTER TABLE bucketry._skipped REPLICA IDENTITY FULL;
    CREATE INDEX ON bucketry._deferred (xid, relation);
EXCEPTION WHEN duplicate_object THEN NULL;
END $$;
