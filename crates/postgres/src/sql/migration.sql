-- What a migration needs to keep the databases alike.

-- Returns the application's objects other than tables and sequences. The version changes with each one's definition.
CREATE OR REPLACE FUNCTION bucketry._objects()
RETURNS TABLE (name text, version text) LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s %s', o.type, o.identity), written FROM (
        SELECT tableoid, oid, xmin::text FROM pg_proc
        UNION ALL SELECT tableoid, oid, concat(xmin, (SELECT sum(xmin::text::bigint) FROM pg_enum WHERE enumtypid = t.oid))
        FROM pg_type t WHERE typtype IN ('d', 'e', 'r')
        UNION ALL SELECT tableoid, oid, concat(xmin, (SELECT sum(xmin::text::bigint) FROM pg_rewrite WHERE ev_class = c.oid))
        FROM pg_class c WHERE relkind IN ('c', 'i', 'I', 'm', 'v') AND NOT relispartition
        UNION ALL SELECT tableoid, oid, xmin::text FROM pg_constraint WHERE contype <> 'n' AND conparentid = 0
        UNION ALL SELECT tableoid, oid, xmin::text FROM pg_trigger WHERE NOT tgisinternal
        UNION ALL SELECT tableoid, oid, xmin::text FROM pg_policy
    ) entry (catalog, id, written), pg_identify_object(catalog, id, 0) o
    WHERE id >= 16384 AND o.identity !~ 'bucketry[._]|pg_t(emp|oast)'
$$;

-- Returns the tables of which this transaction may have read or written a row.
CREATE OR REPLACE FUNCTION bucketry._used_tables() RETURNS SETOF oid LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT bucketry._root(coalesce(indrelid, c.oid)) FROM pg_class c LEFT JOIN pg_index ON indexrelid = c.oid
    WHERE c.oid >= 16384 AND relkind IN ('r', 'i') AND (NOT current_setting('track_counts')::boolean
        OR pg_stat_get_xact_tuples_returned(c.oid) + pg_stat_get_xact_tuples_fetched(c.oid) + pg_stat_get_xact_tuples_inserted(c.oid) > 0)
$$;

-- Prepares to copy a shared table whole. The source records all its rows as the transaction's changes,
-- and every other database empties the table to take them.
CREATE OR REPLACE FUNCTION bucketry._recopy_shared(root regclass, is_source boolean)
RETURNS void LANGUAGE plpgsql TEXT_SETTINGS AS $$
DECLARE
    part regclass;
BEGIN
    PERFORM bucketry.mend_shared() WHERE NOT is_source;
    FOR part IN SELECT oid FROM pg_class WHERE relkind = 'r' AND (oid = root OR oid IN (SELECT relid FROM pg_partition_tree(root))) LOOP
        EXECUTE format(CASE WHEN is_source THEN 'SELECT count(bucketry._add_change(%1$L, NULL, (t.*)::text)::text) FROM ONLY %1$s t'
            ELSE 'DELETE FROM ONLY %s' END, part);
    END LOOP;
END $$;
