//! `log` and `feed`.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::processes::{Cluster, Process, eventually};
use crate::{cluster_with_kv, fill};

fn ops(lines: &[Value]) -> Vec<&str> {
    lines.iter().map(|line| line["op"].as_str().unwrap()).collect()
}

fn numbers(array: &Value) -> Vec<u64> {
    array.as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).collect()
}

/// Moves the bucket of key 1 away from its owner. Returns it, its old owner and its new one.
fn move_key_1(cluster: &Cluster) -> (Value, &'static str, &'static str) {
    let bucket = cluster.ok("bucket id 1").json();
    let on_first =
        cluster.ok(&format!("bucket info {bucket} --json")).json()["replicaset"] == "rs1";
    let (from, to) = if on_first { ("rs1", "rs2") } else { ("rs2", "rs1") };
    cluster.ok(&format!("bucket move {bucket} {to}"));
    cluster.ok("rebalance wait");
    (bucket, from, to)
}

#[test]
fn the_log_shows_a_move_behind_its_marker_and_can_skip_it() {
    let cluster = cluster_with_kv(2);
    cluster.ok(r#"put kv {"id":1}"#);
    let (bucket, from, to) = move_key_1(&cluster);
    let put = json!({"space": "kv", "engine": "memory", "op": "put", "bucket": bucket, "key": [1], "row": {"id": 1}});

    let target = cluster.ok(&format!("log {to}")).json_lines();
    let (marker, moved) = (&target[0]["ops"][0], &target[0]["ops"][1]);
    assert_eq!((&marker["space"], &marker["op"]), (&json!("_rebalancing_memory"), &json!("put")));
    assert_eq!(
        (&marker["row"]["bucket"], &marker["row"]["event"]),
        (&bucket, &json!("bucket_data_recv_txn"))
    );
    assert_eq!(moved, &put);
    assert_eq!(cluster.ok(&format!("log {to} --skip-marked")).stdout, "");
    assert_eq!(cluster.ok(&format!("log {to} --skip-marked-by a,_rebalancing_memory")).stdout, "");

    let source = cluster.ok(&format!("log {from}")).json_lines();
    assert!(source.is_sorted_by(|a, b| numbers(&a["position"]) < numbers(&b["position"])));
    assert_eq!(source.last().unwrap()["ops"][1]["op"], "drop_bucket");
    let unmarked = cluster.ok(&format!("log {from} --skip-marked")).json();
    assert_eq!(unmarked["ops"], json!([put]));

    let mut following =
        Process::spawn(&mut cluster.command(&["log", to, "--follow", "--skip-marked"]));
    cluster.ok("delete kv 1");
    eventually("the delete", || following.stdout().ends_with('\n').then_some(()));
    assert_eq!(following.stop().json()["ops"][0]["op"], "delete");
}

#[test]
fn without_markers_a_move_is_unmarked_and_still_skipped() {
    let cluster = Cluster::start(
        &[1, 1],
        8,
        &["--no-markers", "--log-retention", "64MiB", "--disk-cache", "8MiB"],
    );
    cluster.ok("space create kv --key id:int");
    cluster.ok(r#"put kv {"id":1}"#);
    let (_, _, to) = move_key_1(&cluster);
    assert_eq!(cluster.ok(&format!("log {to}")).json()["ops"][0]["space"], "kv");
    for flag in ["--skip-marked", "--skip-marked-by misspelt"] {
        assert_eq!(cluster.ok(&format!("log {to} {flag}")).stdout, "");
    }
}

#[test]
fn a_named_feed_gives_each_change_once_and_no_move() {
    let cluster = cluster_with_kv(2);
    cluster.ok(r#"put kv {"id":0}"#);
    assert_eq!(cluster.ok("feed").stdout, "");
    assert_eq!(cluster.ok("feed --name sink").stdout, "");
    cluster.ok(r#"put kv {"id":1}"#);
    let (bucket, ..) = move_key_1(&cluster);
    cluster.ok(r#"put kv {"id":1,"n":2}"#);
    cluster.ok("delete kv 1");

    let lines = cluster.ok("feed --name sink").json_lines();
    assert_eq!(ops(&lines), ["insert", "update", "delete"]);
    let stamp = &lines[0]["stamp"];
    assert_eq!(
        lines[0],
        json!({"space": "kv", "op": "insert", "bucket": bucket, "key": [1], "before": null, "after": {"id": 1}, "stamp": stamp})
    );
    assert_eq!(
        (&lines[2]["before"], &lines[2]["after"]),
        (&json!({"id": 1, "n": 2}), &json!(null))
    );
    assert!(lines.is_sorted_by(|a, b| numbers(&a["stamp"]) < numbers(&b["stamp"])));

    cluster.ok("space create other --key id");
    cluster.ok("space drop other");
    assert_eq!(ops(&cluster.ok("feed --name sink").json_lines()), ["create_space", "drop_space"]);
    assert_eq!(cluster.ok("feed --name sink").stdout, "");
    assert_eq!(cluster.ok("feed list --json").json()[0]["name"], "sink");
    cluster.ok("feed drop sink");
    assert_eq!(cluster.ok("feed --json list").json(), json!([]));
}

#[test]
fn a_followed_feed_prints_debezium_envelopes_and_acknowledges_on_sigterm() {
    let cluster = cluster_with_kv(2);
    cluster.ok(r#"put kv {"id":1}"#);
    let line = ["feed", "--name", "sink", "--snapshot", "--follow", "--format", "debezium"];
    let mut feed = Process::spawn(&mut cluster.command(&line));
    let printed = |count| {
        eventually("a line", || (feed.stdout().matches('\n').count() == count).then_some(()))
    };
    printed(1);
    for line in [r#"put kv {"id":1,"n":2}"#, "delete kv 1", r#"put kv {"id":1}"#] {
        cluster.ok(line);
    }
    printed(4);
    let lines = feed.stop().json_lines();
    assert_eq!(ops(&lines), ["r", "u", "d", "c"]);
    assert_eq!(
        (&lines[1]["before"], &lines[1]["after"]),
        (&json!({"id": 1}), &json!({"id": 1, "n": 2}))
    );
    assert!(lines.iter().all(|line| line["source"]["table"] == "kv" && line["ts_ms"].is_u64()));
    assert_eq!(cluster.ok("feed --name sink").stdout, "");
}

#[test]
fn a_feed_acknowledges_nothing_that_it_could_not_write() {
    let cluster = cluster_with_kv(2);
    cluster.ok("feed --name sink");
    fill(&cluster, "kv", 5000);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    cluster
        .command(&["feed", "--name", "sink"])
        .stdout(writer)
        .stderr(Stdio::null())
        .status()
        .unwrap();
    assert_eq!(cluster.ok("feed --name sink").json_lines().len(), 5000);
}
