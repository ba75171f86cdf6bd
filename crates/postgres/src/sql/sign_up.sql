-- Lets any database create a tenant whose id it generates, by drawing ids until one belongs to a
-- bucket that is here. An id that the application has given is never replaced.
--
-- A number is known to be generated if its sequence gave it out during the statement, so triggers
-- are enough. Any other default leaves no such trace, and is wrapped in `_own_key` for as long as
-- the cluster has several databases.

-- Returns how a table generates its shard key, if that alone identifies a row.
-- A trigger cannot choose a row's partition, so there a default is wrapped even if it is a sequence.
CREATE OR REPLACE FUNCTION bucketry._key_default(root oid)
RETURNS TABLE (name name, type text, expression text, of_type text, sequence regclass)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT attname, format_type(atttypid, atttypmod), coalesce(own, domain), domain, CASE
        WHEN attidentity <> '' THEN pg_get_serial_sequence(root::regclass::text, attname)::regclass
        WHEN own ~ '^\(?nextval\(''' AND pg_partition_root(root) IS NULL THEN (
            SELECT min(refobjid)::regclass FROM pg_depend JOIN pg_sequence ON seqrelid = refobjid
            WHERE (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_class'::regclass)) END
    FROM bucketry._bucket_columns(root) numbers
    JOIN pg_attribute ON attrelid = root AND attnum = numbers[2] AND cardinality(numbers) = 2
    JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
    CROSS JOIN LATERAL (SELECT bucketry._default(d), pg_get_expr(typdefaultbin, 0)) e (own, domain)
    WHERE (SELECT format > 1 FROM bucketry._member) AND EXISTS (
        SELECT FROM pg_index WHERE indrelid = root AND indisunique AND (indkey::smallint[])[0 : indnkeyatts - 1] <@ numbers
            AND indexprs IS NULL AND indpred IS NULL);
END $$;

-- Says whether this transaction can write the bucket, and if so keeps it here.
CREATE OR REPLACE FUNCTION bucketry._can_write(wanted integer)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    named constant text := current_setting('bucketry.named', true);
BEGIN
    IF named LIKE '{%' THEN
        RETURN wanted = ANY (named::integer[]);
    ELSIF EXISTS (SELECT FROM bucketry._bucket WHERE bucket = wanted AND state IN ('active', 'sending')) THEN
        RETURN (bucketry._enter(wanted, false)).state IN ('active', 'sending');
    ELSIF NOT EXISTS (SELECT FROM bucketry._bucket WHERE bucket > 0 AND state IN ('active', 'sending')) THEN
        RAISE 'this database owns no bucket, so it cannot take a new tenant'
            USING ERRCODE = 'BK001', HINT = 'Use another database, or a router.';
    END IF;
    RETURN false;
END $$;

-- A router picks the database for a new tenant by one of its buckets. This keeps that bucket here, so
-- that drawing ids will find one that the database owns.
CREATE OR REPLACE FUNCTION bucketry._check_owned(wanted integer)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT bucketry._can_write(wanted) THEN
        RAISE 'bucket % is not on this server', wanted USING ERRCODE = 'BK001';
    END IF;
END $$;

-- `expression` is the default that gave `drawn`, in hexadecimal. It runs with the caller's rights.
CREATE OR REPLACE FUNCTION bucketry._own_key(drawn anyelement, expression text)
RETURNS anyelement LANGUAGE plpgsql AS $$
DECLARE
    count constant integer := bucketry.bucket_count();
    first constant text := drawn;
BEGIN
    IF current_setting('bucketry.writes', true) = 'all' THEN
        IF bucketry._has_peers() THEN
            RAISE 'this SQL runs on every database, so each would create a tenant of its own'
                USING ERRCODE = 'BK003', HINT = 'Give the tenant an id, and insert it with `bucketry sql --key`.';
        END IF;
    END IF;
    FOR attempt IN 1 .. 40 * count LOOP
        EXIT WHEN drawn IS NULL OR bucketry._can_write(bucketry._row_bucket(drawn, count));
        EXECUTE 'SELECT ' || convert_from(decode(expression, 'hex'), 'UTF8') INTO drawn;
        -- A default that reads a setting gives the same id again.
        EXIT WHEN drawn::text = first;
    END LOOP;
    RETURN drawn;
END $$;

CREATE OR REPLACE FUNCTION bucketry._draw_number()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    root constant oid := bucketry._root(TG_RELID);
    setting constant text := 'bucketry.drawn_' || root;
    key record;
    latest text := 'none';
BEGIN
    IF coalesce(current_setting('bucketry.named', true), '') = '' AND NOT bucketry._has_peers() THEN
        RETURN NEW;
    END IF;
    SELECT * INTO key FROM bucketry._key_default(root);
    BEGIN
        latest := coalesce(currval(key.sequence)::text, latest);
    EXCEPTION WHEN object_not_in_prerequisite_state THEN NULL;
    END;
    IF TG_LEVEL = 'ROW' AND latest = to_jsonb(NEW) ->> key.name AND latest <> nullif(current_setting(setting, true), '') THEN
        latest := bucketry._own_key(latest::bigint, encode(convert_to(format('nextval(%s)', key.sequence::oid), 'UTF8'), 'hex'));
        NEW := jsonb_populate_record(NEW, jsonb_build_object(key.name, latest));
    END IF;
    PERFORM set_config(setting, latest, true);
    RETURN NEW;
END $$;

-- Returns the statements that give a table what its shard key's default needs.
CREATE OR REPLACE FUNCTION bucketry._sign_up_repairs(root regclass, is_wanted boolean)
RETURNS SETOF text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key record;
    original text;
BEGIN
    SELECT * INTO key FROM bucketry._key_default(root);
    original := convert_from(decode(
        substring(key.expression FROM '^bucketry\._own_key\(.*''([0-9a-f]+)''::text\)$'), 'hex'), 'UTF8');
    IF is_wanted AND key.sequence IS NOT NULL THEN
        -- The application's triggers must see the final id, so this one's name sorts first.
        RETURN QUERY
        SELECT format('CREATE TRIGGER %I BEFORE INSERT ON %s FOR EACH %s EXECUTE FUNCTION bucketry._draw_number()', name, root, level)
        FROM (VALUES ('!bucketry_draw', 'ROW'), ('bucketry_drawn', 'STATEMENT')) wanted (name, level)
        WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = root AND tgname = name::name);
    ELSIF is_wanted AND bucketry._has_peers() THEN
        RETURN QUERY
        SELECT format('ALTER TABLE %s ALTER %I SET DEFAULT bucketry._own_key((%s)::%s, %L)',
            root, key.name, key.expression, key.type, encode(convert_to(key.expression, 'UTF8'), 'hex'))
        WHERE key.expression IS NOT NULL AND strpos(key.expression, 'bucketry._own_key(') = 0;
    ELSIF original IS NOT NULL THEN
        RETURN NEXT format('ALTER TABLE %s ALTER %I %s', root, key.name,
            CASE original WHEN key.of_type THEN 'DROP DEFAULT' ELSE 'SET DEFAULT ' || original END);
    END IF;
END $$;
