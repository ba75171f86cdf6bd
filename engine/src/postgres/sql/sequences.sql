-- Moves a sequence past the numbers that another server's has given out, if they are in its range.
CREATE OR REPLACE FUNCTION bucketry._keep_ahead(sequence regclass, taken bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s pg_sequence;
    steps numeric;
    latest bigint := pg_sequence_last_value(sequence);
BEGIN
    SELECT * INTO s FROM pg_sequence WHERE seqrelid = sequence AND taken BETWEEN seqmin AND seqmax;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    latest := coalesce(latest, nextval(sequence));
    steps := div(taken::numeric - latest, s.seqincrement);
    -- Over a short way, setval could undo a concurrent nextval.
    IF steps > 10000 THEN
        PERFORM setval(sequence, (latest + steps * s.seqincrement)::bigint);
    ELSE
        PERFORM nextval(sequence) FROM generate_series(1, steps);
    END IF;
END $$;
