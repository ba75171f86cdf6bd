//! Every value of every type survives every path unchanged.

use bucketry::{Batch, Router, Update, Value};
use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{ProcessCluster, run};
use serde_json::{Value as Json, json};
use tokio::runtime::Runtime;

on_each_version!(every_value_survives_every_path, a_write_changes_only_what_it_names);

const TYPES: &str = "
    CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION citext;
    CREATE TYPE mood AS ENUM ('', 'fine'); CREATE TYPE pair AS (a text, b json);
    CREATE DOMAIN document AS jsonb; CREATE DOMAIN numbers AS int[]";

const JSON: &[&str] = &[
    r#"{"price": 7.50}"#,
    r#"{"b":1,"a":[2.5,null,"x"]}"#,
    r#" {"b": 1,  "a": 2} "#,
    r#"{"a":1,"a":2}"#,
    "[1e2,1.0,-0,1E-7,0.0000001,10000000000000000.0]",
    "[1.0,0.1]",
    "123456789012345678901234567890",
    "null",
    r#""null""#,
    r#""""#,
    r#""{\"a\":1}""#,
    r#""\u00e9\/""#,
    r#"{"$bytes":"AA=="}"#,
    "1e400",
];

/// Each type, and some values of it. Every column also has a null.
const COLUMNS: &[(&str, &[&str])] = &[
    ("json", JSON),
    ("jsonb", JSON),
    ("document", JSON),
    ("json", &[r#""\ud800""#, r#""\u0000""#]),
    ("hstore", &["", "a=>NULL"]),
    ("tsvector", &["", "a:1"]),
    ("tsquery", &["", "a & b"]),
    ("ltree", &["", "a.b"]),
    ("varbit", &["", "010"]),
    ("xml", &["", "text <a> </a>"]),
    ("mood", &["", "fine"]),
    ("\"char\"", &["", "\\377"]),
    ("int2vector", &["", "1 2"]),
    ("text", &["", "NULL", "\\N\t\"(,)\n", "é"]),
    ("bpchar", &["", "a  "]),
    ("citext", &["", "Aa"]),
    ("bytea", &["", "\\x00ff", "\\x5c783431"]),
    ("uuid", &["00000000-0000-0000-0000-0000000000ff"]),
    ("float8", &["NaN", "Infinity", "-Infinity", "-0", "5e-324", "1.7976931348623157e308", "1e23"]),
    ("float4", &["NaN", "-0", "0.1", "3.4028235e38", "1e-45", "16777216"]),
    ("numeric", &["7.50", "NaN", "-Infinity", "1e-40"]),
    ("int8", &["-9223372036854775808", "9223372036854775807"]),
    ("money", &["-1234.50"]),
    ("timestamptz", &["infinity", "0044-03-15 12:00:00.000001+00 BC"]),
    ("interval", &["-1 mon +2 days -00:00:00.5"]),
    ("int[]", &["{}", "[0:1]={1,NULL}", "{{1,2},{3,4}}"]),
    ("text[]", &[r#"{"",NULL,"NULL","a\"\\,{"}"#]),
    ("hstore[]", &[r#"{"",NULL,"a=>1"}"#]),
    ("bytea[]", &[r#"{"","\\x00",NULL}"#]),
    ("float8[]", &["{NaN,-0,1e300}"]),
    ("json[]", &[r#"{"null",NULL,"[7.50, 1]","\"\""}"#]),
    ("numbers[]", &[r#"{"{1,2}","{}",NULL}"#]),
    ("box[]", &["{(1,1),(0,0);(2,2),(1,1)}"]),
    ("pair", &["(,)", r#"("","[7.50]")"#]),
    ("aclitem", &["postgres=r/postgres"]),
    ("regclass", &["samples", "pg_class"]),
];

const ROWS: usize = JSON.len() + 1;

pub fn connect(cluster: &ProcessCluster) -> (Runtime, Router) {
    let runtime = Runtime::new().unwrap();
    let router = runtime.block_on(Router::connect(cluster.addresses())).unwrap();
    (runtime, router)
}

fn every_value_survives_every_path(server: &'static Server) {
    let columns = COLUMNS.iter().enumerate().map(|(at, (kind, _))| format!(", c{at} {kind}"));
    let schema = format!(
        "{TYPES}; CREATE TABLE samples (bucket_id int, tenant int, id int, n int {},
            PRIMARY KEY (bucket_id, tenant, id));
        ALTER TABLE samples REPLICA IDENTITY FULL",
        String::from_iter(columns)
    );
    let mut cluster = ProcessCluster::on_postgres(server, 1, &schema);
    cluster.ok("space attach samples --shard-key tenant");
    cluster.ok("view create by_tenant --from samples --key tenant:int");
    cluster.ok("view wait by_tenant");
    let rows = (0..ROWS).map(|id| {
        let value = |(_, values): &(&str, &[&str])| {
            values.get(id).map_or(", NULL".into(), |value| format!(", $v${value}$v$"))
        };
        format!("(NULL, 7, {id}, 0 {})", String::from_iter(COLUMNS.iter().map(value)))
    });
    cluster.sql(1, &format!("INSERT INTO samples VALUES {}", Vec::from_iter(rows).join(", ")));
    let all = "SELECT t FROM samples t ORDER BY id";
    let expected = cluster.sql(1, all);
    let exported = cluster.ok("export samples").stdout;
    assert_eq!(exported.lines().count(), ROWS);

    // The view has these rows from the change log.
    cluster.ok("view wait by_tenant");
    assert_eq!(cluster.ok("view get by_tenant 7").stdout, exported);
    assert_eq!(cluster.ok("feed --snapshot --space samples").json_lines().len(), ROWS);
    let nested = cluster.ok("get samples 7 1").json();
    let document = json!({"b": 1, "a": [2.5, null, "x"]});
    assert_eq!([&nested["c0"], &nested["c1"], &nested["c2"]], [&document; 3]);

    let (runtime, router) = connect(&cluster);
    let (space, mut batch) = (router.space("samples"), Batch::new());
    for id in 0..ROWS {
        runtime.block_on(space.update::<()>((7, id), &Update::new().add("n", 0))).unwrap();
    }
    assert_eq!(cluster.sql(1, all), expected, "update");
    for id in 0..ROWS {
        let row: Value = runtime.block_on(space.get((7, id))).unwrap().unwrap();
        runtime.block_on(space.replace(&row)).unwrap();
        batch = batch.delete("samples", (7, id)).insert("samples", &row);
    }
    assert_eq!(cluster.sql(1, all), expected, "get and replace");
    runtime.block_on(router.batch(cluster.bucket_of("7"), &batch)).unwrap();
    assert_eq!(cluster.sql(1, all), expected, "batch");

    cluster.file("rows.jsonl", &exported);
    runtime.block_on(space.delete((7, 0))).unwrap();
    cluster.ok("import samples rows.jsonl");
    assert_eq!(cluster.sql(1, all), expected, "export and import");

    let backup = cluster.member_dir(9);
    run(cluster.command(&["backup"]).arg(&backup)).ok();
    let mut restored = ProcessCluster::empty_on(server);
    let named = restored.start_member(server.database_with(&schema));
    run(restored.command(&["restore"]).arg(&backup).arg(named)).ok();
    assert_eq!(restored.sql(1, all), expected, "backup and restore");

    cluster.add(&schema);
    cluster.ok(&format!("bucket move {} rs2", cluster.bucket_of("7")));
    assert_eq!(cluster.sql(2, all), expected, "move");
}

/// The trigger `restyle` leaves its settings on the member's connection.
const ITEMS: &str = "
    CREATE EXTENSION hstore;
    CREATE TABLE items (bucket_id int, id int, qty int, note text, attributes hstore, day date,
        ratio float8, number int GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (bucket_id, id));
    ALTER TABLE items REPLICA IDENTITY FULL;
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''named''; END';
    CREATE FUNCTION restyle() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN SET DateStyle = German; SET extra_float_digits = -10; RETURN NULL; END';
    CREATE TRIGGER unnamed BEFORE UPDATE OF note ON items FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION refuse();
    CREATE TRIGGER restyle AFTER UPDATE ON items FOR EACH ROW EXECUTE FUNCTION restyle();
    CREATE TRIGGER z BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()";

fn a_write_changes_only_what_it_names(server: &'static Server) {
    let cluster = ProcessCluster::on_postgres(server, 1, ITEMS);
    cluster.ok("space attach items --shard-key id");
    let put = |row: Json| run(&mut cluster.command(&["put", "items", &row.to_string()]));
    let stored =
        |id| cluster.sql(1, &format!("SELECT (qty, note, attributes) FROM items WHERE id = {id}"));

    cluster.file("items.csv", "id,qty,note,attributes,day,ratio\n1,,,,2024-02-03,0.123456789\n");
    cluster.ok("import items items.csv");
    assert_eq!(stored(1), r#"(,"",)"#, "an empty cell is null unless the column holds text");
    put(json!({"id": 2, "note": "", "attributes": ""})).ok();
    assert_eq!(stored(2), r#"(,"","")"#);
    put(json!({"id": 2, "qty": ""})).fails(1, &["integer"]);
    // The table's trigger skips this update, which must not pass for a missing row.
    put(json!({"id": 2, "note": "", "attributes": ""})).ok();
    put(json!({"id": 2, "number": 99})).fails(1, &["number", "generates always"]);

    let (runtime, router) = connect(&cluster);
    let update = |changes| runtime.block_on(router.space("items").update::<Json>(1, &changes));
    let expected = json!({"id": 1, "qty": 5, "note": "", "attributes": null, "day": "2024-02-03",
        "ratio": 0.123456789, "number": 1});
    assert_eq!(update(Update::new().set("qty", 5)).unwrap(), expected);
    assert_eq!(cluster.ok("get items 1").json(), expected);
    assert!(update(Update::new().set("note", "x")).unwrap_err().to_string().contains("named"));
    assert_eq!(update(Update::new().remove("qty")).unwrap()["qty"], Json::Null);
}
