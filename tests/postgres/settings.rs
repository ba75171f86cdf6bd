//! No setting of a writer, a role or a database changes what a move records, copies or parses.

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{Process, ProcessCluster};
use bucketry_testkit::wait_for;
use serde_json::json;

on_each_version!(
    a_write_during_a_move_arrives_whatever_the_key_and_the_settings,
    a_databases_defaults_and_encoding_change_no_call,
);

const SEED: u64 = 0x5eed_0016;
const MOVES: usize = 4;
const KEY_COLUMNS: usize = 6;

/// A row of `gate` waits for an advisory lock, and so holds up the chunk that carries it.
const TYPES: &str = "
    CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
    CREATE TYPE mood AS ENUM ('sad', 'so so', 'fine'); CREATE DOMAIN feeling AS mood;
    CREATE DOMAIN day AS date; CREATE TYPE float_range AS RANGE (subtype = float8);
    CREATE TYPE visit AS (day date, weight float8, cost numeric(6, 2), tags text[], raw bytea);
    CREATE FUNCTION is_open() RETURNS boolean LANGUAGE sql
        AS 'SELECT pg_advisory_xact_lock_shared(16) IS NOT NULL';
    CREATE TABLE gate (bucket_id int, tenant int CHECK (is_open()), PRIMARY KEY (bucket_id, tenant));
    ALTER TABLE gate REPLICA IDENTITY FULL";

/// Each type, and its value in row `n`. No setting changes what these expressions give.
const KEYS: [(&str, &str); 24] = [
    ("daterange", "daterange(make_date(2024, 2, n), make_date(2024, 3, n))"),
    ("tsrange", "tsrange(make_timestamp(2024, 2, n, 1, 2, 3.5), NULL)"),
    ("tstzrange", "tstzrange(NULL, to_timestamp(1.7e9 + n * 86400))"),
    ("datemultirange", "datemultirange(daterange(make_date(2024, 1, n), make_date(2024, 4, n)))"),
    ("interval", "make_interval(days => -n, hours => -n)"),
    ("interval", "make_interval(months => -n, secs => n / 8.0)"),
    ("money", "(n * 1000.25)::money"),
    ("public.float_range", "public.float_range(n / 7::float8, n / 3::float8)"),
    ("bytea", "int4send(n) || decode('5c00ff', 'hex')"),
    ("public.visit", "(make_date(2024, 2, n), n / 7::float8, n, ARRAY[NULL, 'a b'], int4send(n))"),
    ("public.mood", "(enum_range(NULL::public.mood))[n % 3 + 1]"),
    ("public.feeling", "(enum_range(NULL::public.mood))[n % 3 + 1]"),
    ("public.day", "make_date(-44, 3, n)"),
    ("inet", "inet '10.0.0.0/8' + n"),
    ("numeric", "n * 1.50"),
    ("numeric(5, 1)", "n / 3.0"),
    ("timestamptz", "to_timestamp(1.7e9 + n * 86400.5)"),
    ("timestamp(0)", "make_timestamp(2024, 2, n, 1, 2, 3)"),
    ("timetz", "(make_time(n, 0, 0) || '+05:30')::timetz"),
    ("char(6)", "'a' || n"),
    ("text", "chr(233) || chr(92) || n"),
    ("extensions.citext", "CASE n % 2 WHEN 0 THEN 'a' ELSE 'B' END || n"),
    ("bit(5)", "n::bit(5)"),
    ("regclass", "'public.gate'"),
];

const SETTINGS: [(&str, &[&str]); 12] = [
    ("DateStyle", &["SQL, DMY", "German", "Postgres, DMY", "SQL, MDY"]),
    ("IntervalStyle", &["sql_standard", "iso_8601", "postgres_verbose"]),
    ("TimeZone", &["Asia/Kolkata", "America/St_Johns", "Australia/Sydney"]),
    ("timezone_abbreviations", &["Australia", "India"]),
    ("extra_float_digits", &["-15", "-3", "0"]),
    ("bytea_output", &["escape"]),
    ("array_nulls", &["off"]),
    ("xmloption", &["document"]),
    ("quote_all_identifiers", &["on", "off"]),
    ("standard_conforming_strings", &["off"]),
    ("client_encoding", &["LATIN1", "UTF8"]),
    ("search_path", &["public", "extensions"]),
];

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0 as usize % limit
    }

    /// A statement that starts with `command` for each setting.
    fn settings(&mut self, command: &str) -> String {
        let set = |(name, values): &(&str, &[&str])| {
            format!("{command} {name} = '{}';", values[self.below(values.len())])
        };
        SETTINGS.iter().map(set).collect()
    }
}

fn each<T>(items: impl IntoIterator<Item = T>, sql: impl FnMut(T) -> String) -> String {
    Vec::from_iter(items.into_iter().map(sql)).join(", ")
}

fn a_write_during_a_move_arrives_whatever_the_key_and_the_settings(server: &'static Server) {
    let mut random = Random(SEED + u64::from(server.binaries.version));
    let mut keys = KEYS;
    (1..keys.len()).for_each(|at| keys.swap(at, random.below(at + 1)));
    let tables = || keys.chunks(KEY_COLUMNS).enumerate();
    let key_names = each(0..KEY_COLUMNS, |at| format!("k{at}"));
    let create = String::from_iter(tables().map(|(table, key)| {
        format!(
            "CREATE TABLE t{table} (bucket_id int, tenant int, n int, writes int, part xml, tags text[], {},
                PRIMARY KEY (bucket_id, tenant, {key_names}));
            ALTER TABLE t{table} REPLICA IDENTITY FULL;",
            each(key.iter().enumerate(), |(at, (kind, _))| format!("k{at} {kind}"))
        )
    }));
    let urls = [(); 2].map(|()| {
        let url = server.database_with(&format!("{TYPES}; {create}"));
        let name = url.rsplit('/').next().unwrap();
        server.psql(&url, &random.settings(&format!("ALTER DATABASE {name} SET")));
        server.psql(&url, &random.settings(&format!("ALTER ROLE postgres IN DATABASE {name} SET")));
        format!("{url}?options=-cDateStyle%3DGerman%20-cextra_float_digits%3D-9")
    });
    let cluster = ProcessCluster::on_databases(server, urls);
    // Tables are copied in the order in which they were attached.
    for table in tables().map(|(table, _)| format!("t{table}")).chain(["gate".into()]) {
        cluster.ok(&format!("space attach public.{table} --shard-key tenant"));
    }
    let bucket = cluster.bucket_of("7");
    let mut source = cluster.owner_of(bucket);
    let values = |key: &[(&str, &str)]| each(key, |(kind, value)| format!("({value})::{kind}"));
    let insert = |table, key, rows: &str| {
        format!(
            "INSERT INTO public.t{table} SELECT {bucket}, 7, n, 0, XMLPARSE (CONTENT 'a<b/>'), ARRAY[NULL, 'NULL'], {}
            FROM generate_series({rows}) n;",
            values(key)
        )
    };
    let fill = String::from_iter(tables().map(|(table, key)| insert(table, key, "1, 12")));
    cluster.sql(source, &format!("{fill} INSERT INTO public.gate VALUES ({bucket}, 7)"));
    let plain = "SET DateStyle = ISO; SET IntervalStyle = postgres; SET TimeZone = UTC; SET bytea_output = hex;
        SET extra_float_digits = 3; SET quote_all_identifiers = off; SET search_path = pg_catalog;
        SET client_encoding = UTF8";
    let select = tables().map(|(table, _)| format!("SELECT t FROM public.t{table} t ORDER BY n;"));
    let rows = format!("{plain}; {}", String::from_iter(select));

    for round in 1..=MOVES {
        let target = 3 - source;
        let mut gate = cluster.connect(target);
        gate.sql("SELECT pg_advisory_lock(16)");
        let arguments = ["bucket", "move", &bucket.to_string(), &format!("rs{target}")];
        let mut mover = Process::spawn(&mut cluster.command(&arguments));
        let waits = "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid)) AND NOT granted";
        wait_for("the copy to reach the gate", || (gate.sql(waits) == "1").then_some(()));

        let mut writes = format!("SELECT bucketry.guard({bucket});");
        for (table, key) in tables() {
            let (rekeyed, added) = (4 + round, 12 + round);
            writes += &format!(
                "{} UPDATE public.t{table} SET writes = writes + 1 WHERE n % 2 = {round} % 2;
                {} DELETE FROM public.t{table} WHERE n = {round};
                UPDATE public.t{table} SET ({key_names}) = (SELECT {} FROM (SELECT 16 + {round} AS n) s)
                WHERE n = {rekeyed}; {}",
                random.settings("SET"),
                random.settings("SET"),
                values(key),
                insert(table, key, &format!("{added}, {added}")),
            );
        }
        cluster.sql(source, &writes);
        let expected = cluster.sql(source, &rows);
        assert_eq!(expected.lines().count(), 12 * tables().count());
        gate.sql("SELECT pg_advisory_unlock(16)");
        mover.wait().ok();
        assert_eq!(cluster.sql(target, &rows), expected, "move {round}, seed {SEED}");
        source = target;
    }
}

/// In KOI8-R, "ю" comes before "а".
fn a_databases_defaults_and_encoding_change_no_call(server: &'static Server) {
    let mut defaults = String::from(
        "CREATE TABLE words (bucket_id int, tenant int, word text, day date, tags text[],
            PRIMARY KEY (bucket_id, tenant, word),
            role text DEFAULT current_setting('session_replication_role'),
            timeout text DEFAULT coalesce(current_setting('transaction_timeout', true), '0'));
        ALTER TABLE words REPLICA IDENTITY FULL;
        ALTER DATABASE koi SET session_replication_role = replica;",
    );
    defaults += &Random(SEED).settings("ALTER DATABASE koi SET");
    if server.binaries.version >= 17 {
        defaults += "ALTER DATABASE koi SET transaction_timeout = '1h'";
    }
    let create = "CREATE DATABASE koi TEMPLATE template0 ENCODING 'KOI8R' LOCALE 'C'";
    server.psql(&server.url("postgres"), create);
    server.psql(&server.url("koi"), &defaults);
    let cluster = ProcessCluster::on_databases(server, [server.url("koi")]);
    cluster.ok("space attach public.words --shard-key tenant");
    let row = |word| json!({"tenant": 7, "word": word, "day": "2024-02-03", "tags": [null]});
    cluster.file("rows.jsonl", format!("{}\n{}", row("ю"), row("а")));
    cluster.ok("import public.words rows.jsonl");
    let stored = ["а", "ю"].map(|word| {
        let mut stored = row(word);
        (stored["role"], stored["timeout"]) = (json!("origin"), json!("0"));
        stored
    });
    // A snapshot tells which page covers a change by the order of stored keys.
    let snapshot = cluster.ok("feed --snapshot --space public.words").json_lines();
    assert_eq!(Vec::from_iter(snapshot.iter().map(|line| line["after"].clone())), stored);
}
