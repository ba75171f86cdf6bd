//! `import` and `export`.

use std::fs::File;
use std::io::Write;

use bucketry_testkit::processes::{Process, run};
use bucketry_testkit::wait_for;
use serde_json::json;

use crate::{cluster_with_kv, sorted_lines};

#[test]
fn a_key_that_repeats_with_a_different_row_stops_the_import() {
    let cluster = cluster_with_kv(1);
    cluster.file("same.csv", "id,a\n1,x\n1,x\n");
    assert_eq!(cluster.ok("import kv same.csv --json").json()["repeated_keys"], 1);
    cluster.file("rows.csv", "id,a\n1,x\n2,y\n1,z\n");
    let parts = ["line 2 repeats on line 4", "--keep-last"];
    cluster.run("import kv rows.csv").fails(1, &parts).fails(1, &["Stored 2 rows"]);
    assert_eq!(cluster.ok("get kv 1").json()["a"], "x");
    cluster.run("demo --input rows.csv --key id").fails(1, &parts);
}

#[test]
fn flags_settle_where_a_table_starts_and_a_misspelt_one_fails() {
    let cluster = cluster_with_kv(1);
    cluster.file("rows.csv", "1,a\n2,b\n3,c\n");
    cluster.run("import kv rows.csv --columns id,a").fails(1, &["line 1", "Stored 0 rows"]);
    for (flags, rows) in [("--no-header", 3), ("--header", 2), ("--header --skip-lines 1", 1)] {
        let imported = cluster.ok(&format!("import kv rows.csv --json --columns id,a {flags}"));
        assert_eq!(imported.json()["rows"], rows);
    }
    cluster.file("rows.json", r#"{"id":1,"price":"2"}"#);
    cluster.run("import kv rows.json --type prise=int").fails(1, &["\"prise\"", "every row"]);
}

#[test]
fn on_request_the_last_of_a_repeated_key_stays_and_repeats_are_counted() {
    let cluster = cluster_with_kv(2);
    cluster.ok(r#"put kv {"id":0,"old":true}"#);
    let rows = (0..30_000).map(|n| format!("{};{n}\r\n", n % 100));
    cluster.file("rows", format!("Repeats\r\nID;n\r\n{}", rows.collect::<String>()));
    let imported = cluster.ok("import kv rows --type n=int --keep-last --json");
    assert_eq!(
        (&imported.json()["rows"], &imported.json()["repeated_keys"]),
        (&json!(30_000), &json!(29_900))
    );
    assert!(imported.stderr.contains("above the header: 1"));

    let mut stored = cluster.ok("export kv").json_lines();
    stored.sort_by_key(|row| row["id"].as_i64());
    assert_eq!(stored, Vec::from_iter((0..100).map(|id| json!({"id": id, "n": 29_900 + id}))));
    assert!(cluster.ok("import kv rows --keep-last").stdout.contains("29900 repeated keys"));
}

#[test]
fn a_bad_row_gets_its_line_its_cause_and_what_was_stored() {
    let cluster = cluster_with_kv(2);
    let line = |id| if id == 5000 { "five thousand,x\n".to_owned() } else { format!("{id},x\n") };
    cluster.file("rows.csv", format!("id,a\n{}", (0..9000).map(line).collect::<String>()));
    let parts = ["rows.csv, line 5002", "\"five thousand\" is not an int", "Stored 5000 rows"];
    assert_eq!(cluster.run("import kv rows.csv").fails(1, &parts).stdout, "");
    assert_eq!(cluster.ok("count kv").json(), 5000);
    assert_eq!(cluster.ok("get kv 4999").json()["a"], "x");

    cluster.file("keyless.jsonl", "\n{\"a\":1}\n");
    cluster
        .run("import kv keyless.jsonl")
        .fails(1, &["line 2", "key field \"id\"", "Stored 0 rows"]);
    cluster.run("import kv rows.csv --type id=float").fails(2, &["declares \"id\" as int"]);
}

#[test]
fn an_import_that_loses_a_replicaset_says_what_it_stored() {
    let mut cluster = cluster_with_kv(2);
    cluster.members[1].process.kill();
    cluster.file(
        "rows.csv",
        format!("id\n{}", (0..500).map(|id| format!("{id}\n")).collect::<String>()),
    );
    let failed =
        cluster.run("import kv rows.csv --timeout 3").fails(1, &["rows.csv, line ", "Stored "]);
    let stored = failed.stderr.split("Stored ").nth(1).unwrap().split(' ').next().unwrap();
    cluster.members[1].restart();
    assert_eq!(cluster.ok("count kv").stdout.trim(), stored, "{}", failed.stderr);
}

#[test]
fn export_then_import_gives_the_same_rows() {
    let cluster = cluster_with_kv(2);
    cluster.ok("space create a --key u:uuid,b:bytes");
    cluster.ok("space create b --key u:uuid,b:bytes --engine disk");
    let uuid = "6f1c2d3e-0000-4000-8000-0123456789ab";
    let rows = [
        format!(r#"{{"u":"{uuid}","b":"text","other":{{"$uuid":"{uuid}"}},"n":9007199254740993}}"#),
        format!(
            r#"{{"u":"{uuid}","b":{{"$bytes":"/wA="}},"f":{{"$float":"NaN"}},"m":{{"$map":[[1,2.5]]}}}}"#
        ),
    ];
    cluster.file("rows.json", format!("[{}]", rows.join(",")));
    cluster.ok("import a rows.json");
    let exported = cluster.file("exported", cluster.ok("export a").stdout);
    run(cluster.command(&["import", "b", "-"]).stdin(File::open(exported).unwrap())).ok();
    assert_eq!(sorted_lines(&cluster.ok("export b")), rows);
}

#[test]
fn rows_from_a_pipe_are_stored_while_it_is_still_open() {
    let cluster = cluster_with_kv(1);
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut import = Process::spawn(cluster.command(&["import", "kv", "-"]).stdin(reader));
    writeln!(writer, "{{\"id\":1}}").unwrap();
    wait_for("the first row", || (cluster.ok("count kv").json() == 1).then_some(()));
    drop(writer);
    assert_eq!(import.wait().ok().stdout, "imported 1 row into kv\n");
}

/// The space gains an index behind the importer's back, so that only the members see the fault.
#[test]
fn a_row_that_a_member_refuses_is_found_within_its_batch() {
    let cluster = cluster_with_kv(2);
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut import = Process::spawn(cluster.command(&["import", "kv", "-"]).stdin(reader));
    writeln!(writer, "{{\"id\":0}}").unwrap();
    wait_for("the first row", || (cluster.ok("count kv").json() == 1).then_some(()));
    cluster.ok("space drop kv");
    cluster.ok("space create kv --key id:int --index by_n=n:int");
    let row = |id| format!("{{\"id\":{id},\"n\":{}}}\n", if id == 700 { "true" } else { "1" });
    writer.write_all((1..1000).map(row).collect::<String>().as_bytes()).unwrap();

    let failed = import.wait().fails(1, &["line 701", "\"n\" holds a bool"]);
    let ids = cluster.ok("export kv").json_lines();
    assert_eq!(ids.iter().filter(|row| row["id"].as_i64() <= Some(700)).count(), 699);
    assert!(failed.stderr.contains(&format!("Stored {} rows", ids.len() + 1)), "{failed:?}");
}

#[test]
fn a_row_just_under_the_limit_goes_in_and_one_over_it_is_refused() {
    let cluster = cluster_with_kv(1);
    let (fitting, over) = ("x".repeat((16 << 20) - 32), "x".repeat((16 << 20) - 4));
    cluster.file("rows.csv", format!("id,a\n1,{fitting}\n2,{over}\n"));
    cluster.run("import kv rows.csv").fails(1, &["line 3", "row limit of 16 MiB", "Stored 1 row"]);
    assert!(cluster.ok("export kv").stdout == format!("{{\"id\":1,\"a\":\"{fitting}\"}}\n"));
}
