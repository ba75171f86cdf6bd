-- Describes columns' types: how their values map to rows, compare as keys, and pass between
-- servers. The functions fix their search path, so that names come out qualified.

-- Returns how values of a type map to MessagePack.
CREATE OR REPLACE FUNCTION bucketry._field_kind(type oid)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN CASE
        WHEN t.typtype = 'd' THEN bucketry._field_kind(t.typbasetype)
        WHEN t.typoutput = 'array_out'::regproc AND t.typdelim = ','
            THEN bucketry._field_kind(t.typelem) || '[]'
        WHEN type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'int'
        WHEN type IN ('float4'::regtype, 'float8'::regtype) THEN 'float'
        WHEN type IN ('text'::regtype, 'varchar'::regtype) THEN 'text'
        WHEN type IN ('bool'::regtype, 'bytea'::regtype, 'uuid'::regtype, 'json'::regtype, 'jsonb'::regtype)
            THEN t.typname::text
        WHEN t.typcategory = 'S' THEN 'textual'
        ELSE 'other'
    END;
END $$;

-- Returns a text that is equal on two servers if rows can pass between them, in any column order.
CREATE OR REPLACE FUNCTION bucketry._shape(relation regclass)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog CATALOG_PLANS AS $$
BEGIN
    RETURN (
        SELECT string_agg(
            format('%I %s', attname, format_type(atttypid, atttypmod))
                || CASE WHEN attgenerated <> '' THEN ' generated' ELSE '' END
                || CASE WHEN atttypid >= 16384 THEN bucketry._definition(atttypid) ELSE '' END
                -- Rows that differ on one server must not be duplicates on the other.
                || CASE WHEN attcollation >= 16384 THEN coalesce((
                    SELECT format(' collate %I', collname) FROM pg_collation
                    WHERE oid = attcollation AND NOT collisdeterministic), '') ELSE '' END,
            ', ' ORDER BY attname)
        FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped);
END $$;

CREATE OR REPLACE FUNCTION bucketry._definition(type oid)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN coalesce(CASE
        WHEN t.typtype = 'd' THEN ' over ' || format_type(t.typbasetype, t.typtypmod)
            || bucketry._definition(t.typbasetype)
        WHEN t.typtype = 'e' THEN (
            SELECT ' (' || string_agg(enumlabel, ' ' ORDER BY enumlabel) || ')'
            FROM pg_enum WHERE enumtypid = type)
        WHEN t.typtype = 'c' THEN (
            SELECT ' (' || string_agg(
                format_type(atttypid, atttypmod) || bucketry._definition(atttypid), '; ' ORDER BY attnum) || ')'
            FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)
        WHEN t.typelem <> 0 THEN bucketry._definition(t.typelem)
    END, '');
END $$;

-- Returns false if a type has no binary form, or one that means something else on another server.
CREATE OR REPLACE FUNCTION bucketry._portable(type oid)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN CASE
        WHEN t.typsend = 0 OR (type < 16384 AND t.typname LIKE 'reg%') THEN false
        WHEN t.typtype = 'd' THEN bucketry._portable(t.typbasetype)
        WHEN t.typtype = 'c' THEN (
            SELECT coalesce(bool_and(bucketry._portable(atttypid)), true)
            FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)
        WHEN t.typtype IN ('r', 'm') THEN (
            SELECT bucketry._portable(rngsubtype) FROM pg_range WHERE type IN (rngtypid, rngmultitypid))
        WHEN t.typelem <> 0 THEN bucketry._portable(t.typelem)
        ELSE true
    END;
END $$;

-- Says whether a type rounds or cuts its input in a way that no cast can avoid, as a composite does
-- for an attribute of type `char(3)`.
CREATE OR REPLACE FUNCTION bucketry._rounds(type oid)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN CASE
        WHEN type IN ('"char"'::regtype, 'name'::regtype) THEN true
        WHEN t.typtype = 'd' THEN t.typtypmod <> -1 OR bucketry._rounds(t.typbasetype)
        WHEN t.typtype = 'c' THEN EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                AND CASE WHEN NOT attisdropped THEN atttypmod <> -1 OR bucketry._rounds(atttypid) END)
        WHEN t.typtype IN ('r', 'm') THEN (
            SELECT bucketry._rounds(rngsubtype) FROM pg_range WHERE type IN (rngtypid, rngmultitypid))
        WHEN t.typelem <> 0 THEN bucketry._rounds(t.typelem)
        ELSE false
    END;
END $$;

-- Returns the collation or the unique index, if any, by which different bytes in a text column are
-- equal.
CREATE OR REPLACE FUNCTION bucketry._equated_by(a pg_attribute)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
BEGIN
    RETURN coalesce(
        (SELECT 'the collation ' || oid::regcollation FROM pg_collation
        WHERE oid = a.attcollation AND NOT collisdeterministic),
        (SELECT 'the index ' || min(indexrelid)::regclass
        FROM pg_index, generate_series(0, indnkeyatts - 1) n
        WHERE indrelid = a.attrelid AND indisunique AND indkey[n] = a.attnum AND (
            (SELECT NOT collisdeterministic FROM pg_collation WHERE oid = indcollation[n])
            OR (SELECT amopopr <> '=(text, text)'::regoperator
                FROM pg_opclass o JOIN pg_amop ON amopfamily = opcfamily
                WHERE o.oid = indclass[n] AND amopstrategy = 3
                    AND amoplefttype = opcintype AND amoprighttype = opcintype))));
END $$;

-- Returns a column's default without locking its table, or null if the column is generated.
CREATE OR REPLACE FUNCTION bucketry._default(d pg_attrdef) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN d.adbin::text !~ '\{VAR ' THEN pg_catalog.pg_get_expr(d.adbin, 0) END
$$;

-- Says whether a column's default is a number from a sequence that does not cycle, or a new uuid.
CREATE OR REPLACE FUNCTION bucketry._is_drawn(a pg_attribute)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    expression constant text := coalesce(
        (SELECT bucketry._default(d) FROM pg_attrdef d WHERE (adrelid, adnum) = (a.attrelid, a.attnum)),
        (SELECT typdefault FROM pg_type WHERE oid = a.atttypid), '');
BEGIN
    IF a.attidentity <> '' OR expression ~ 'nextval\(' THEN
        RETURN NOT EXISTS (
            SELECT FROM pg_sequence WHERE seqcycle AND (strpos(expression, quote_literal(seqrelid::regclass)) > 0
                OR seqrelid::regclass::text = pg_get_serial_sequence(a.attrelid::regclass::text, a.attname)));
    END IF;
    RETURN expression <> '' AND EXISTS (
        SELECT FROM regexp_matches(expression, '(\w*(?:uuid|ulid)\w*)\(', 'g') called
        JOIN pg_proc ON proname = called[1]::name AND provolatile = 'v');
END $$;

-- Returns a `PgColumn` as JSON.
CREATE OR REPLACE FUNCTION bucketry._column(a pg_attribute)
RETURNS json LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    kind constant text := bucketry._field_kind(a.atttypid);
    base pg_type;
    operator_schema text := 'pg_catalog';
BEGIN
    SELECT * INTO base FROM pg_type WHERE oid = a.atttypid;
    WHILE base.typtype = 'd' LOOP
        SELECT * INTO base FROM pg_type WHERE oid = base.typbasetype;
    END LOOP;
    IF base.oid >= 16384 THEN
        SELECT coalesce(min(oprnamespace)::regnamespace::text, operator_schema) INTO operator_schema
        FROM pg_opclass JOIN pg_amop ON amopfamily = opcfamily JOIN pg_operator o ON o.oid = amopopr
        WHERE opcintype = base.oid AND opcdefault AND opcmethod = 403
            AND amopstrategy = 3 AND amoplefttype = base.oid AND amoprighttype = base.oid;
    END IF;
    RETURN json_build_object(
        'name', a.attname,
        'quoted', quote_ident(a.attname),
        'type', format_type(a.atttypid, a.atttypmod),
        'base_type', format_type(base.oid, -1),
        'domain', base.oid <> a.atttypid,
        'operator_schema', operator_schema,
        'kind', kind,
        'rounds', kind = 'other' AND bucketry._rounds(base.oid),
        'equated_by', CASE kind WHEN 'text' THEN bucketry._equated_by(a) END,
        'sorts_as_utf8', getdatabaseencoding() IN ('UTF8', 'SQL_ASCII', 'LATIN1'),
        'portable', bucketry._portable(a.atttypid),
        'generated', a.attgenerated <> '',
        'nullable', NOT a.attnotnull,
        'is_drawn', bucketry._is_drawn(a),
        'fixed', a.attidentity = 'a',
        'sequence', pg_get_serial_sequence(a.attrelid::regclass::text, a.attname));
END $$;

-- Returns a value as every member reads it, whatever the caller's settings. A null stays one.
CREATE OR REPLACE FUNCTION bucketry._text(value anyelement)
RETURNS text LANGUAGE plpgsql STABLE STRICT TEXT_SETTINGS AS $$
BEGIN
    RETURN format('%s', value);
END $$;

-- Passes on a key that has been cast to its column's type, unless that has altered it.
CREATE OR REPLACE FUNCTION bucketry._exact_key(stored anyelement, exact boolean)
RETURNS anyelement LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT exact THEN
        RAISE 'a key column of type % would turn the given key into "%"', pg_typeof(stored), stored
            USING ERRCODE = 'data_exception', HINT = 'Give the key exactly as the column holds it.';
    END IF;
    RETURN stored;
END $$;
