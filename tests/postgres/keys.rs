//! Keys of an attached table are equal, and in order, as its columns say.

use bucketry::{Select, Update};
use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::ProcessCluster;
use serde_json::{Value as Json, json};

use crate::values::connect;

on_each_version!(
    a_key_finds_its_own_row_and_no_other,
    select_and_export_follow_the_columns_order,
    a_shard_key_with_several_spellings_is_refused,
    a_key_too_long_for_a_page_fails_a_backup_by_name_and_still_moves,
);

/// The schema `extensions` is on nobody's search path.
const TYPES: &str = "
    CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
    CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE DOMAIN code AS char(3); CREATE DOMAIN blind_text AS text COLLATE blind;
    CREATE TYPE size AS ENUM ('small', 'medium', 'large'); CREATE DOMAIN fit AS size;
    CREATE TYPE part AS (weight numeric(3, 1), n int);";

/// A table whose key is `tenant` and then `k0`, `k1` and so on.
fn table<'a>(name: &str, types: impl Iterator<Item = &'a str>) -> String {
    let (columns, key): (String, String) =
        types.enumerate().map(|(at, kind)| (format!(", k{at} {kind}"), format!(", k{at}"))).unzip();
    format!(
        "CREATE TABLE {name} (bucket_id int, tenant int, n int {columns}, PRIMARY KEY (bucket_id, tenant {key}));
        ALTER TABLE {name} REPLICA IDENTITY FULL;"
    )
}

fn a_key_finds_its_own_row_and_no_other(server: &'static Server) {
    let (name, longer) = ("n".repeat(63), "n".repeat(64));
    // Each type, the stored key, another spelling of it, and another key that a cast turns into it.
    let keys = [
        ("char(3)", "ab ", "ab", "ab c"),
        ("code", "abc", "abc  ", "abcd"),
        ("varchar(3)", "abc", "abc", "abc "),
        ("name", &name, &name, &longer),
        ("\"char\"", "a", "a", "ab"),
        ("bit(3)", "100", "b100", "1001"),
        ("numeric(4, 1)", "1.0", "1.00", "1.04"),
        ("timestamp(0)", "2024-01-02 03:04:05", "2024-01-02T03:04:05", "2024-01-02 03:04:05.4"),
        ("interval(0)", "1 day", "24:00:00", "1 day 0.4 s"),
        ("part", "(1.0,2)", "(1.0,2)", "(1.04,2)"),
        ("extensions.citext", "Walnut", "WALNUT", ""),
        ("blind_text", "Walnut", "WALNUT", ""),
    ];
    let schema = format!("{TYPES} {}", table("things", keys.iter().map(|key| key.0)));
    let cluster = ProcessCluster::on_postgres(server, 1, &schema);
    cluster.ok("space attach things --shard-key tenant");
    cluster.ok("view create by_tenant --from things --key tenant:int");
    let (runtime, router) = connect(&cluster);
    let space = router.space("things");
    let key = |parts: &[&str]| {
        Vec::from_iter([json!(7)].into_iter().chain(parts.iter().map(|part| json!(part))))
    };
    let row = |parts: &[&str], n: i32| {
        let mut row = json!({"tenant": 7, "n": n});
        parts.iter().enumerate().for_each(|(at, part)| row[format!("k{at}")] = json!(part));
        row
    };
    let (stored, respelled) = (keys.map(|key| key.1), keys.map(|key| key.2));
    runtime.block_on(async {
        for (at, (kind, .., other)) in keys.iter().enumerate().filter(|(_, key)| !key.3.is_empty())
        {
            let mut near = stored;
            near[at] = other;
            assert!(space.replace(row(&near, 9)).await.is_err(), "{kind} was altered to fit");
            space.insert(row(&stored, 1)).await.unwrap();
            assert_eq!(space.get::<Json>(key(&near)).await.unwrap_or(None), None, "{kind}");
            assert!(space.replace(row(&near, 9)).await.is_err(), "{kind}");
            assert!(space.update::<()>(key(&near), &Update::new().set("n", 9)).await.is_err());
            space.delete(key(&near)).await.ok();
            assert_eq!(space.get(key(&respelled)).await.unwrap(), Some(row(&stored, 1)), "{kind}");
            space.delete(key(&respelled)).await.unwrap();
        }
        space.insert(row(&stored, 1)).await.unwrap();
        assert!(space.insert(row(&respelled, 2)).await.is_err());
        space.replace(row(&respelled, 2)).await.unwrap();
        let updated: Json =
            space.update(key(&respelled), &Update::new().add("n", 1)).await.unwrap();
        assert_eq!(updated, row(&stored, 3));
    });
    cluster.ok("view wait by_tenant");
    cluster.sql(1, "UPDATE things SET k10 = 'walnut', k8 = '24:00:00'");
    cluster.ok("view wait by_tenant");
    assert_eq!(cluster.ok("view get by_tenant 7").json(), cluster.ok("export things").json());
}

fn select_and_export_follow_the_columns_order(server: &'static Server) {
    // Each type, and five values in its order, which is not that of their bytes.
    let keys = [
        ("numeric", ["-5", "9", "10", "100", "200.5"]),
        (
            "timestamptz",
            [
                "-infinity",
                "0044-03-15 00:00+00 BC",
                "2024-01-01 12:00+05",
                "2024-01-01 08:00Z",
                "10000-01-01",
            ],
        ),
        ("interval", ["-1 day", "9 hours", "2 days", "10 days", "1 mon"]),
        ("text COLLATE \"und-x-icu\"", ["a", "B", "c", "é", "F"]),
        ("extensions.citext", ["a", "B", "c", "D", "e"]),
    ];
    let name = |at| format!("t{at}");
    let tables =
        keys.iter().enumerate().map(|(at, key)| table(&name(at), [key.0, "fit"].into_iter()));
    let cluster =
        ProcessCluster::on_postgres(server, 1, &format!("{TYPES} {}", String::from_iter(tables)));
    let (runtime, router) = connect(&cluster);
    for (at, (kind, values)) in keys.into_iter().enumerate() {
        let name = name(at);
        cluster.ok(&format!("space attach {name} --shard-key tenant"));
        // Rows are numbered in order, three for each value.
        let rows =
            values.iter().flat_map(|value| ["small", "medium", "large"].map(|fit| (value, fit)));
        let rows =
            rows.enumerate().map(|(n, (value, fit))| format!("(NULL, 7, {n}, '{value}', '{fit}')"));
        cluster.sql(1, &format!("INSERT INTO {name} VALUES {}", Vec::from_iter(rows).join(", ")));
        let number = |row: &Json| row["n"].as_u64().unwrap();
        let space = router.space(&name);
        let pages = |select: Select| {
            let (mut found, mut next) = (Vec::new(), Some(select.clone().limit(2)));
            while let Some(page) = next {
                let page = runtime.block_on(space.select::<Json>(7, &page)).unwrap();
                found.extend(page.rows.iter().map(number));
                next = page.next.map(|after| select.clone().limit(2).after(&after));
            }
            found
        };
        let between = Select::new().ge(values[1]).le(values[3]);
        assert_eq!(pages(between.clone()), Vec::from_iter(3..12), "{kind}");
        let narrower = between.gt((values[2], "small")).lt(values[4]).descending();
        assert_eq!(pages(narrower), [11, 10, 9, 8, 7], "{kind}");
        assert_eq!(pages(Select::new().eq(values[2])), [6, 7, 8], "{kind}");

        let (mut found, mut after) = (Vec::new(), None::<String>);
        loop {
            let page = runtime.block_on(space.page::<Json>(after.as_deref(), 4)).unwrap();
            found.extend(page.rows.iter().map(number));
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        assert_eq!(found, Vec::from_iter(0..15), "{kind}");
    }
}

fn a_shard_key_with_several_spellings_is_refused(server: &'static Server) {
    let schema = format!(
        "{TYPES} CREATE TABLE names (bucket_id int, collated text COLLATE blind, wrapped blind_text,
            folded extensions.citext, padded char(3), indexed text, classed varchar, plain text COLLATE \"und-x-icu\",
            PRIMARY KEY (bucket_id, plain));
        CREATE UNIQUE INDEX blind_index ON names (bucket_id, indexed COLLATE blind);
        CREATE UNIQUE INDEX padded_index ON names (bucket_id, classed bpchar_ops);
        ALTER TABLE names REPLICA IDENTITY FULL"
    );
    let cluster = ProcessCluster::on_postgres(server, 1, &schema);
    for (column, cause) in [
        ("collated", "collation public.blind"),
        ("wrapped", "collation public.blind"),
        ("folded", "citext"),
        ("padded", "character(3)"),
        ("indexed", "index public.blind_index"),
        ("classed", "index public.padded_index"),
    ] {
        let attach = cluster.run(&format!("space attach names --shard-key {column}"));
        attach.fails(1, &[column, "cannot be a shard key", cause]);
    }
    cluster.ok("space attach names --shard-key plain");
}

fn a_key_too_long_for_a_page_fails_a_backup_by_name_and_still_moves(server: &'static Server) {
    let cluster = ProcessCluster::on_postgres(server, 2, &table("things", ["text"].into_iter()));
    cluster.ok("space attach things --shard-key tenant");
    let tenant = cluster.tenant_in(1);
    cluster.sql(1, &format!("INSERT INTO things VALUES (1, {tenant}, 0, repeat('a', 70000))"));
    for command in ["export things", "backup saved"] {
        cluster.run(command).fails(1, &["things", "the key is 700"]);
    }
    cluster.ok("bucket move 1 rs2");
    assert_eq!(cluster.sql(2, "SELECT length(k0) FROM things"), "70000");
}
