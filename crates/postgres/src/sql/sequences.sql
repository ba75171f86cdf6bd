-- Keeps the application's sequences from colliding between databases. Each database draws only
-- numbers with its own residue of a common increment, which is called its stride. The coordinator
-- chooses the strides; these functions report and apply them.

-- This holds a `Stride` for each sequence that is divided between databases.
CREATE TABLE IF NOT EXISTS bucketry._stride (
    sequence regclass PRIMARY KEY,
    step bigint NOT NULL,
    increment bigint NOT NULL,
    residue bigint NOT NULL,
    wrap bigint,
    is_settled boolean NOT NULL
);

-- Its one row says which of how many databases this is, for the first stride of a new sequence.
-- `is_shared` says that several of them have joined, and so take writes.
CREATE TABLE IF NOT EXISTS bucketry._place (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    place bigint NOT NULL,
    count bigint NOT NULL,
    is_shared boolean NOT NULL
);

-- This holds the furthest number that each divided sequence was seen to give out.
CREATE TABLE IF NOT EXISTS bucketry._reach (
    sequence regclass PRIMARY KEY,
    reached bigint
);

-- This holds the numbers that a sequence may have repeated, until the coordinator has found that no
-- rows share one. Each new risk of a sequence changes its id.
CREATE TABLE IF NOT EXISTS bucketry._risk (
    sequence regclass PRIMARY KEY,
    low bigint NOT NULL,
    high bigint NOT NULL,
    id uuid NOT NULL DEFAULT gen_random_uuid()
);

-- Returns the columns that draw on sequences. A plain one takes the numbers as they are.
CREATE OR REPLACE FUNCTION bucketry._sequence_uses(tables text[])
RETURNS TABLE (sequence oid, root regclass, attribute name, plain boolean, is_number boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET join_collapse_limit = 1 AS $$
    -- The joins are written in the best order, and searching for it would take most of the time.
    WITH RECURSIVE part (root, oid) AS (
        SELECT to_regclass(t), to_regclass(t)::oid FROM unnest(tables) t
        UNION SELECT root, inhrelid FROM part JOIN pg_inherits ON inhparent = part.oid)
    SELECT DISTINCT seqrelid, root, attname,
        coalesce(expression ~ '^\(?nextval\(''([^'']|'''')*''::regclass\)(\)::\w+)?$', true),
        typcategory = 'N'
    FROM part
    JOIN pg_attribute ON attrelid = part.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_attrdef d ON adrelid = attrelid AND adnum = attnum
    CROSS JOIN LATERAL (
        SELECT objid FROM pg_depend
        WHERE (refclassid, refobjid, refobjsubid, classid) = ('pg_class'::regclass, attrelid, attnum, 'pg_class'::regclass)
        UNION ALL SELECT refobjid FROM pg_depend
        WHERE (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_class'::regclass)
        UNION ALL SELECT refobjid FROM pg_depend
        WHERE typdefault IS NOT NULL AND (classid, objid, refclassid) = ('pg_type'::regclass, t.oid, 'pg_class'::regclass)
    ) drawn (oid)
    JOIN pg_sequence ON seqrelid = drawn.oid
    CROSS JOIN LATERAL (SELECT pg_get_expr(coalesce(adbin, typdefaultbin), 0)) e (expression)
$$;

CREATE OR REPLACE FUNCTION bucketry._guarded_tables()
RETURNS text[] LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT oid::regclass::text FROM pg_class
        WHERE oid >= 16384 AND relkind IN ('r', 'p') AND NOT relispartition AND bucketry._is_sharded(oid))
$$;

-- Under format 1 a number held only within its bucket, so those given out so far are no risk.
INSERT INTO bucketry._reach
SELECT DISTINCT sequence FROM bucketry._member, bucketry._sequence_uses(bucketry._guarded_tables()) WHERE format = 1
ON CONFLICT DO NOTHING;

-- Unlike pg_sequence_last_value, it knows where a sequence that has been restarted stands.
CREATE OR REPLACE FUNCTION bucketry._sequence_position(sequence regclass, OUT last bigint, OUT is_called boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF has_sequence_privilege(sequence, 'SELECT, USAGE') THEN
        last := pg_sequence_last_value(sequence);
    END IF;
    is_called := last IS NOT NULL;
    IF NOT is_called AND has_sequence_privilege(sequence, 'SELECT')
        AND (SELECT has_schema_privilege(relnamespace, 'USAGE') FROM pg_class WHERE oid = sequence)
    THEN
        EXECUTE format('SELECT last_value, is_called FROM %s', sequence) INTO last, is_called;
    END IF;
END $$;

-- Nothing tells where setval put a sequence, so every number up to the furthest is at risk.
CREATE OR REPLACE FUNCTION bucketry._add_risk(risky regclass, furthest bigint)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO bucketry._risk AS old
    SELECT risky, CASE WHEN seqincrement > 0 THEN seqmin ELSE furthest END,
        CASE WHEN seqincrement > 0 THEN furthest ELSE seqmax END
    FROM pg_sequence WHERE seqrelid = risky
    ON CONFLICT (sequence) DO UPDATE
    SET (low, high, id) = (least(old.low, excluded.low), greatest(old.high, excluded.high), excluded.id)
$$;

-- Records how far a divided sequence has got. If it has left its stride or gone back, it is put at
-- risk and unsettled, so that the coordinator divides it again. The caller has locked it.
CREATE OR REPLACE FUNCTION bucketry._track(tracked regclass, OUT has_left boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    furthest bigint;
BEGIN
    SELECT way * greatest(given * way, reached * way, -9223372036854775807),
        seqincrement <> increment OR mod(last::numeric - residue, increment) <> 0 OR (given - reached) * way < 0
    INTO furthest, has_left
    FROM bucketry._stride
    JOIN pg_sequence ON seqrelid = tracked AND NOT seqcycle
    LEFT JOIN bucketry._reach r ON r.sequence = tracked AND reached BETWEEN seqmin AND seqmax
    CROSS JOIN sign(step::numeric) way
    CROSS JOIN bucketry._sequence_position(tracked)
    CROSS JOIN LATERAL (SELECT last - (NOT is_called)::int * way) g (given)
    WHERE _stride.sequence = tracked;
    IF furthest IS NOT NULL THEN
        INSERT INTO bucketry._reach VALUES (tracked, furthest) ON CONFLICT (sequence) DO UPDATE SET reached = furthest;
    END IF;
    IF has_left THEN
        PERFORM bucketry._add_risk(tracked, furthest);
        UPDATE bucketry._stride SET is_settled = false WHERE sequence = tracked AND is_settled;
    END IF;
END $$;

-- Forgets the risks of columns that have been compared, whichever database had them. A sequence that
-- was set back may have got further than was seen, which only the rows show, so one that has yet to
-- pass its rows is at risk anew. A number over a million draws ahead counts as the application's own.
CREATE OR REPLACE FUNCTION bucketry._clear_risks(ids text[], roots oid[], attributes text[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    it record;
BEGIN
    FOR it IN
        SELECT s.sequence, (way * max(held * way))::bigint AS furthest
        FROM bucketry._sequence_uses(roots::regclass[]::text[]) u
        JOIN unnest(roots, attributes) c (oid, name) ON (c.oid, c.name) = (root, attribute) AND plain AND is_number
        JOIN bucketry._stride s ON s.sequence = u.sequence
        JOIN pg_sequence ON seqrelid = u.sequence AND NOT seqcycle
        LEFT JOIN bucketry._reach r ON r.sequence = s.sequence
        CROSS JOIN coalesce(reached, seqstart) seen
        CROSS JOIN sign(step::numeric) way
        CROSS JOIN greatest(seqmin, least(seqmax, seen + 1e6 * increment)) horizon
        CROSS JOIN bucketry._furthest(root, attribute, increment,
            json_build_array(ARRAY[least(seen, horizon), greatest(seen, horizon)]::bigint[])) held
        GROUP BY 1, way ORDER BY 1
    LOOP
        PERFORM bucketry._sequence_position(it.sequence);
        INSERT INTO bucketry._reach VALUES (it.sequence, it.furthest) ON CONFLICT (sequence) DO UPDATE SET reached = it.furthest;
        PERFORM bucketry._track(it.sequence);
    END LOOP;
    DELETE FROM bucketry._risk WHERE id::text = ANY (ids);
END $$;

-- Forgets the risks that concern no attached column, and lists the columns of the remaining ones.
CREATE OR REPLACE FUNCTION bucketry._risks()
RETURNS TABLE (id text, root oid, attribute text, is_integer boolean, low bigint, high bigint, is_settled boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM bucketry._risk) THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH used AS MATERIALIZED (SELECT * FROM bucketry._sequence_uses(bucketry._guarded_tables())),
    unused AS (DELETE FROM bucketry._risk WHERE sequence NOT IN (SELECT sequence FROM used))
    SELECT r.id::text, u.root::oid, u.attribute::text,
        plain AND atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype), r.low, r.high, s.is_settled IS NOT FALSE
    FROM bucketry._risk r JOIN used u ON u.sequence = r.sequence
    JOIN pg_attribute ON (attrelid, attname) = (u.root, u.attribute)
    LEFT JOIN bucketry._stride s ON s.sequence = r.sequence;
END $$;

-- Returns, for each range, the furthest number within it that a column holds.
CREATE OR REPLACE FUNCTION bucketry._furthest(relation regclass, attribute name, increment bigint, ranges json)
RETURNS SETOF bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT n FROM (SELECT ARRAY[%s] FROM %s) f (a), unnest(a) n WHERE n IS NOT NULL', (
        SELECT string_agg(format('(%s(%2$I::numeric) FILTER (WHERE %2$I::numeric BETWEEN %3$s AND %4$s))::bigint',
            CASE WHEN increment > 0 THEN 'max' ELSE 'min' END, attribute, (r ->> 0)::bigint, (r ->> 1)::bigint), ', ')
        FROM json_array_elements(ranges) r), relation);
END $$;

-- Lists each `Sequence`. Nothing tells who uses a free-standing one, so all of those are relevant.
-- One that numbers a table which is not attached is left alone, so that a lookup table which is
-- filled alike on every database gets the same ids, unless a function, a default or a trigger names
-- it.
CREATE OR REPLACE FUNCTION bucketry._sequences(tables text[], newcomer text, only_these text[], ranges json)
RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
    WITH used AS MATERIALIZED (
        SELECT sequence, bool_or(root = to_regclass(newcomer)) AS is_of_table,
            array_agg(DISTINCT format('%s.%I', root, attribute)) FILTER (WHERE plain) AS columns,
            array_agg(n) FILTER (WHERE n IS NOT NULL) AS in_rows
        FROM bucketry._sequence_uses(tables || newcomer)
        JOIN pg_sequence ON seqrelid = sequence
        LEFT JOIN LATERAL (SELECT bucketry._furthest(root, attribute, seqincrement, ranges)
            WHERE plain AND is_number AND NOT seqcycle AND json_array_length(ranges) > 0) f (n) ON true
        GROUP BY sequence),
    code AS MATERIALIZED (
        SELECT lower(string_agg(source, ' ')) AS source FROM (
            SELECT coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc
            WHERE oid >= 16384 AND pronamespace <> 'bucketry'::regnamespace
                AND (prosrc ILIKE '%nextval%' OR prosqlbody IS NOT NULL)
            -- A name that is given as text leaves no dependency.
            UNION ALL SELECT e FROM pg_attrdef d, bucketry._default(d) e WHERE e LIKE '%nextval((%'
            UNION ALL SELECT encode(tgargs, 'escape') FROM pg_trigger WHERE tgnargs > 0 AND NOT starts_with(tgname, 'bucketry_')
        ) s (source)),
    found AS MATERIALIZED (
        SELECT c.oid, relnamespace, relowner, used.*, used.sequence IS NOT NULL OR coalesce((
            SELECT bool_and(deptype <> 'e' AND (strpos(coalesce(source, ''), lower(relname)) > 0
                OR coalesce(source, '') LIKE '%pg\_get\_serial\_sequence(''%'
                    || (SELECT lower(o.relname) FROM pg_class o WHERE o.oid = refobjid) || '''%'))
            FROM pg_depend
            WHERE (classid, objid) = ('pg_class'::regclass, c.oid) AND deptype IN ('a', 'i', 'e')), true) AS is_relevant
        FROM pg_class c LEFT JOIN used ON used.sequence = c.oid CROSS JOIN code
        WHERE relkind = 'S' AND relpersistence <> 't' AND relnamespace <> 'bucketry'::regnamespace)
    SELECT coalesce(json_agg(json_build_object(
        'name', c.oid::regclass::text,
        'columns', coalesce(columns, '{}'),
        'is_of_table', is_of_table IS TRUE,
        'is_relevant', is_relevant OR s.sequence IS NOT NULL,
        'remedy', CASE
            WHEN NOT has_schema_privilege(relnamespace, 'USAGE')
            THEN format('GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, current_user)
            WHEN NOT pg_has_role(relowner, 'USAGE') THEN format('ALTER %s OWNER TO %I', coalesce((
                SELECT 'TABLE ' || refobjid::regclass FROM pg_depend
                WHERE (classid, objid) = ('pg_class'::regclass, c.oid) AND deptype IN ('a', 'i')),
                'SEQUENCE ' || c.oid::regclass), current_user) END,
        'increment', seqincrement, 'min', seqmin, 'max', seqmax, 'cycles', seqcycle,
        'last', coalesce(last, seqstart), 'is_called', is_called,
        'stride', to_json(s),
        'reached', (SELECT reached FROM bucketry._reach r
            WHERE r.sequence = c.oid AND reached BETWEEN seqmin AND seqmax AND NOT seqcycle),
        'in_rows', coalesce(in_rows, '{}')) ORDER BY c.oid), '[]')::text
    FROM found c
    JOIN pg_sequence ON seqrelid = c.oid
    LEFT JOIN bucketry._stride s ON s.sequence = c.oid
    CROSS JOIN bucketry._sequence_position(c.oid::regclass)
    WHERE only_these IS NULL OR is_relevant OR c.oid::regclass::text = ANY (only_these)
$$;

-- The digest changes when a sequence, a default or a function is made or altered, and when setval
-- or RESTART takes a sequence out of its stride or back. It has the version of each stride's row, so
-- that a stride which is unsettled anew never looks like the one that the coordinator last settled.
CREATE OR REPLACE FUNCTION bucketry._sequence_digest()
RETURNS bigint LANGUAGE sql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
    -- `_track` writes, and that commit must not wait for a standby that is down.
    SELECT set_config('synchronous_commit', 'off', true);
    SELECT bucketry._track(sequence) FROM bucketry._stride LEFT JOIN bucketry._reach USING (sequence)
    WHERE CASE WHEN has_sequence_privilege(sequence, 'SELECT, USAGE')
        THEN nullif(pg_sequence_last_value(sequence), reached) IS NOT NULL END;
    SELECT coalesce(sum(hashtext(part)), 0) FROM (
        SELECT concat_ws(' ', q.xmin, c.xmin, c.oid, s.xmin, CASE
            WHEN s.sequence IS NOT NULL AND has_sequence_privilege(c.oid, 'SELECT, USAGE')
            THEN (pg_sequence_last_value(c.oid)::numeric - residue) % increment = 0 END)
        FROM pg_sequence q
        JOIN pg_class c ON c.oid = seqrelid AND relpersistence <> 't'
        LEFT JOIN bucketry._stride s ON s.sequence = c.oid
        UNION ALL SELECT oid::text FROM pg_attrdef
        UNION ALL SELECT xmin::text FROM pg_proc WHERE oid >= 16384
    ) parts (part)
$$;

-- Returns the first number with this residue that lies beyond `past`.
CREATE OR REPLACE FUNCTION bucketry._next_in_stride(past numeric, increment numeric, residue numeric)
RETURNS numeric LANGUAGE sql IMMUTABLE AS $$
    SELECT past + increment - mod(mod(past - residue, increment) + increment, increment)
$$;

CREATE OR REPLACE FUNCTION bucketry._set_stride(wish bucketry._stride, past numeric)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    whole constant boolean := wish.increment = wish.step;
    way constant numeric := sign(wish.step::numeric);
    first numeric := CASE WHEN whole THEN wish.wrap
        ELSE bucketry._next_in_stride(wish.wrap - way, wish.increment, wish.residue) END;
    s pg_sequence;
    old_first numeric;
    final numeric;
    mark numeric;
    next numeric;
BEGIN
    SELECT * INTO s FROM pg_sequence WHERE seqrelid = wish.sequence;
    old_first := CASE WHEN way > 0 THEN s.seqmin ELSE s.seqmax END;
    final := CASE WHEN way > 0 THEN s.seqmax ELSE s.seqmin END;
    first := coalesce(first, old_first);
    SELECT last::numeric + is_called::int * s.seqincrement INTO next FROM bucketry._sequence_position(wish.sequence);
    -- The lock also waits for the transactions that drew numbers, so a settled stride's rows can be compared.
    IF NOT wish.is_settled OR s.seqincrement <> wish.increment OR first <> old_first
        OR mod(next - wish.residue, wish.increment) <> 0 OR (next - past) * way <= 0
    THEN
        PERFORM set_config('bucketry.dividing', 'on', true);
        -- This takes the lock that keeps nextval out, and makes all that follows part of the transaction.
        EXECUTE format('ALTER SEQUENCE %s CACHE %s', wish.sequence, s.seqcache);
        IF bucketry._track(wish.sequence) THEN
            wish.is_settled := false;
        ELSIF NOT (whole OR s.seqcycle) AND (SELECT is_shared FROM bucketry._place)
            AND NOT EXISTS (SELECT FROM bucketry._stride WHERE sequence = wish.sequence)
            AND NOT EXISTS (SELECT FROM bucketry._reach WHERE sequence = wish.sequence)
        THEN
            PERFORM bucketry._add_risk(wish.sequence, last) FROM bucketry._sequence_position(wish.sequence)
            WHERE CASE WHEN is_called
                THEN wish.sequence IN (SELECT sequence FROM bucketry._sequence_uses(bucketry._guarded_tables())) END;
        END IF;
        past := way * greatest(past * way, (SELECT reached * way FROM bucketry._reach
            WHERE sequence = wish.sequence AND reached BETWEEN s.seqmin AND s.seqmax AND NOT s.seqcycle));
        EXECUTE format('ALTER SEQUENCE %s INCREMENT %s', wish.sequence, wish.increment);
        SELECT last - (NOT is_called)::int * way INTO mark FROM bucketry._sequence_position(wish.sequence)
        WHERE is_called OR NOT s.seqcycle OR last <> s.seqstart;
        next := bucketry._next_in_stride(way * greatest(mark * way, past * way), wish.increment, wish.residue);
        IF (next - final) * way > 0 AND s.seqcycle OR (next - first) * way < 0 THEN
            next := bucketry._next_in_stride(first - way, wish.increment, wish.residue);
        END IF;
        IF (next - final) * way > 0 AND whole THEN
            PERFORM setval(wish.sequence, final::bigint);
        ELSIF (next - final) * way > 0 OR (first - final) * way >= 0 THEN
            RAISE 'it has too few numbers left; give it a wider type or range on every database';
        ELSE
            EXECUTE format('ALTER SEQUENCE %s %s %s START %s RESTART %s', wish.sequence,
                CASE WHEN way > 0 THEN 'MINVALUE' ELSE 'MAXVALUE' END, first,
                CASE WHEN s.seqstart = old_first OR (s.seqstart - first) * way < 0 THEN first ELSE s.seqstart END,
                next);
        END IF;
        PERFORM set_config('bucketry.dividing', '', true);
    END IF;
    DELETE FROM bucketry._stride WHERE sequence = wish.sequence;
    IF whole AND wish.is_settled THEN
        DELETE FROM bucketry._reach WHERE sequence = wish.sequence;
    ELSE
        INSERT INTO bucketry._stride SELECT wish.*;
    END IF;
END $$;

-- Makes the first few changes, and gives a row for each: null, or why it failed. It ends soon, since
-- it keeps nextval waiting, and before any change whose sequence is in use for `wait_ms`.
CREATE OR REPLACE FUNCTION bucketry._set_strides(term bigint, changes json, wait_ms integer)
RETURNS SETOF text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
DECLARE
    until constant timestamptz := clock_timestamp() + interval '50 ms';
    change json;
    wish bucketry._stride;
BEGIN
    PERFORM set_config('lock_timeout', wait_ms::text, true);
    FOR change IN SELECT json_array_elements(changes) LOOP
        BEGIN
            wish := json_populate_record(NULL::bucketry._stride, change -> 'stride');
            wish.sequence := to_regclass(change ->> 'name');
            IF wish.sequence IS NOT NULL THEN
                PERFORM bucketry._set_stride(wish, (change ->> 'past')::numeric);
            END IF;
            RETURN NEXT NULL;
        EXCEPTION
            WHEN lock_not_available OR deadlock_detected THEN EXIT;
            WHEN OTHERS THEN RETURN NEXT SQLERRM;
        END;
        EXIT WHEN clock_timestamp() > until;
    END LOOP;
    SET LOCAL lock_timeout = '500ms';
    PERFORM bucketry._lead(term);
    DELETE FROM bucketry._stride WHERE NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = sequence);
    DELETE FROM bucketry._reach WHERE NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = sequence);
END $$;

-- Keeps a sequence within its numbers after RESTART or a new INCREMENT. The new stride is a part of
-- the old one, so it meets no other database's, whether that has been altered yet or not.
CREATE OR REPLACE FUNCTION bucketry._keep_stride(altered regclass)
RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT bucketry._set_stride(
        ROW(sequence, new_step, way::bigint * lcm(increment, new_step * (increment / step)), residue, NULL, false),
        last - (NOT is_called)::int * way)
    FROM bucketry._stride
    JOIN pg_sequence ON seqrelid = sequence
    CROSS JOIN sign(step::numeric) way
    CROSS JOIN coalesce(nullif(seqincrement, increment), step) new_step
    CROSS JOIN bucketry._sequence_position(altered)
    WHERE sequence = altered AND seqincrement * way > 0
$$;

-- Gives this database's stride to sequences that have just been made. One with a larger increment may
-- be from a dump of a divided one, and is left to the coordinator.
CREATE OR REPLACE FUNCTION bucketry._divide_new(made oid[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bucketry._set_stride(
        ROW(seqrelid, seqincrement, seqincrement * count, place,
            CASE WHEN seqcycle AND seqincrement > 0 THEN seqmin WHEN seqcycle THEN seqmax END, false),
        seqstart::numeric - seqincrement)
    FROM bucketry._place, pg_sequence JOIN pg_class c ON c.oid = seqrelid AND relpersistence <> 't'
    WHERE seqrelid = ANY (made) AND seqincrement IN (1, -1)
        AND NOT EXISTS (SELECT FROM bucketry._stride WHERE sequence = seqrelid);
END $$;

-- Divides a sequence in the statement that makes it, before it numbers a new column's rows.
CREATE OR REPLACE FUNCTION bucketry._divide_after_ddl()
RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    made oid[];
BEGIN
    IF TG_TAG NOT IN ('CREATE SEQUENCE', 'ALTER SEQUENCE', 'ALTER TABLE') OR current_setting('bucketry.dividing', true) = 'on'
        OR NOT EXISTS (SELECT FROM bucketry._place WHERE count > 1)
    THEN
        RETURN;
    ELSIF TG_EVENT = 'ddl_command_end' THEN
        PERFORM CASE WHEN bucketry._track(altered) THEN bucketry._keep_stride(altered) END FROM unnest(ARRAY(
            SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'ALTER SEQUENCE')) altered;
        made := ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'CREATE SEQUENCE');
    ELSIF bucketry._is_sharded(pg_event_trigger_table_rewrite_oid()) THEN
        -- The new column does not own its sequence yet.
        made := ARRAY(SELECT seqrelid FROM pg_sequence WHERE age(xmin) <= 0);
    END IF;
    PERFORM bucketry._divide_new(ARRAY(
        SELECT sequence FROM unnest(made) sequence WHERE NOT EXISTS (
            SELECT FROM pg_depend WHERE (classid, objid) = ('pg_class'::regclass, sequence)
                AND deptype IN ('a', 'i', 'e') AND NOT bucketry._is_sharded(refobjid)
                AND (deptype = 'e' OR TG_EVENT = 'ddl_command_end'))));
EXCEPTION WHEN OTHERS THEN
    RAISE LOG 'Bucketry leaves a sequence to its coordinator: %', SQLERRM;
END $$;

DO $$ BEGIN
    CREATE EVENT TRIGGER bucketry_divide ON ddl_command_end EXECUTE FUNCTION bucketry._divide_after_ddl();
    CREATE EVENT TRIGGER bucketry_divide_first ON table_rewrite EXECUTE FUNCTION bucketry._divide_after_ddl();
EXCEPTION WHEN insufficient_privilege OR duplicate_object THEN NULL;
END $$;

-- Moves a sequence, within its stride, past a number that another database's has given out. So the
-- numbers of a bucket's rows keep rising when it moves.
CREATE OR REPLACE FUNCTION bucketry._keep_ahead(sequence regclass, taken bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s record;
    steps numeric;
    latest bigint := pg_sequence_last_value(sequence);
BEGIN
    -- The mover's snapshot of pg_sequence may be older than the stride.
    SELECT * INTO s FROM pg_sequence_parameters(sequence) WHERE taken BETWEEN minimum_value AND maximum_value;
    IF NOT FOUND OR s.cycle_option THEN
        RETURN;
    END IF;
    -- Numbers that this session has cached would not move the sequence.
    DISCARD SEQUENCES;
    latest := coalesce(latest, nextval(sequence));
    steps := div(taken::numeric - latest, s.increment);
    -- Over a short way, setval could undo a concurrent nextval.
    IF steps > 10000 + 10 * least(s.cache_size, 100000) THEN
        PERFORM setval(sequence, (latest + steps * s.increment)::bigint);
    ELSE
        PERFORM nextval(sequence) FROM generate_series(1, steps);
    END IF;
END $$;
