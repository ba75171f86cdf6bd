//! `log` and `feed`.

use std::io::{BufRead, BufReader, PipeReader};
use std::process::Stdio;

use bucketry_testkit::processes::{Process, ProcessCluster, Signal};
use bucketry_testkit::wait_for;
use serde_json::{Value, json};

use crate::{cluster_with_kv, fill};

fn ops(lines: &[Value]) -> Vec<&str> {
    lines.iter().map(|line| line["op"].as_str().unwrap()).collect()
}

fn numbers(array: &Value) -> Vec<u64> {
    array.as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).collect()
}

/// Moves the bucket of key 1 away from its owner. Returns it, its old owner and its new one.
fn move_key_1(cluster: &ProcessCluster) -> (Value, &'static str, &'static str) {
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
    wait_for("the delete", || following.stdout().ends_with('\n').then_some(()));
    assert_eq!(following.stop().json()["ops"][0]["op"], "delete");
}

#[test]
fn without_markers_a_move_is_unmarked_and_still_skipped() {
    let cluster = ProcessCluster::start(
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
    let printed =
        |count| wait_for("a line", || (feed.stdout().matches('\n').count() == count).then_some(()));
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

/// Runs the feed `sink` into a pipe, which is closed once `read` is done with it.
fn feed_into_pipe(cluster: &ProcessCluster, read: impl FnOnce(BufReader<PipeReader>)) {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut feed = cluster.command(&["feed", "--name", "sink"]).stdout(writer).spawn().unwrap();
    read(BufReader::with_capacity(1 << 20, reader));
    assert!(wait_for("the feed to end", || feed.try_wait().unwrap()).success());
}

#[test]
fn a_feed_acknowledges_only_what_its_reader_has_taken_from_the_pipe() {
    let cluster = cluster_with_kv(1);
    cluster.ok("feed --name sink");
    for changes in [200, 2] {
        fill(&cluster, "kv", changes);
        // Like `head -n1`, this reader takes all that the pipe holds and uses one line.
        feed_into_pipe(&cluster, |mut pipe| drop(pipe.read_line(&mut String::new())));
        feed_into_pipe(&cluster, |pipe| assert_eq!(pipe.lines().count(), changes as usize));
        assert_eq!(cluster.ok("feed --name sink").stdout, "");
    }
}

#[test]
fn a_followed_feed_stops_without_acknowledging_what_waits_in_the_pipe() {
    let cluster = cluster_with_kv(1);
    cluster.ok("feed --name sink");
    fill(&cluster, "kv", 20);
    let (reader, writer) = std::io::pipe().unwrap();
    let line = ["feed", "--name", "sink", "--follow"];
    let mut feed = cluster.command(&line).stdout(writer).spawn().unwrap();
    wait_for("a line", || (rustix::io::ioctl_fionread(&reader).unwrap() > 0).then_some(()));
    rustix::process::kill_process(rustix::process::Pid::from_child(&feed), Signal::TERM).unwrap();
    assert!(wait_for("the feed to end", || feed.try_wait().unwrap()).success());
    assert_eq!(cluster.ok("feed --name sink").json_lines().len(), 20);
}

#[test]
fn debezium_envelopes_have_strings_in_place_of_tags() {
    let cluster = cluster_with_kv(1);
    cluster.ok("space create typed --key u:uuid,b:bytes");
    let uuid = "6f1c2d3e-0000-4000-8000-0123456789ab";
    let ext = |kind: i8, base64: &str| json!({"$ext": [kind, base64]});
    let (stored, printed): (Vec<_>, Vec<_>) = [
        (json!({"$uuid": uuid}), json!(uuid)),
        (json!({"in": {"$bytes": "/wA="}}), json!({"in": "/wA="})),
        (json!({"$float": "NaN"}), json!("NaN")),
        (json!({"$float": "-inf"}), json!("-Infinity")),
        (json!({"$map": [[1, {"$uuid": uuid}]]}), json!([[1, uuid]])),
        (json!({"$map": [["$uuid", 1]]}), json!({"$uuid": 1})),
        (ext(1, "AgEjTQ=="), json!("-12.34")),
        (ext(1, "Axw="), json!("0.001")),
        (ext(1, "/lw="), json!("500")),
        (ext(4, "gFEBAAAAAAA="), json!("1970-01-02T00:00:00Z")),
        (ext(4, "AQAAAAAAAAAAZc0dtAAAAA=="), json!("1970-01-01T00:00:01.500Z")),
        (ext(9, "AQ=="), json!("AQ==")),
    ]
    .into_iter()
    .unzip();
    cluster.ok("feed --name sink");
    cluster.ok(&format!("put typed {}", json!({"u": uuid, "b": "hi", "values": stored})));
    cluster.ok(&format!("delete typed {uuid} hi"));

    let lines = cluster.ok("feed --name sink --format debezium").json_lines();
    let row = json!({"u": uuid, "b": "aGk=", "values": printed});
    assert_eq!((&lines[0]["after"], &lines[1]["before"]), (&row, &row));
    assert!(lines.iter().all(|line| line["source"]["key"] == json!([uuid, "aGk="])));
}
