//! `feed --to`: the target ends equal to the cluster, whatever is killed on the way.

use std::collections::BTreeMap;
use std::process::Command;

use bucketry_needs::needs;
use bucketry_testkit::postgres::{Binaries, Server};
use bucketry_testkit::processes::{Process, ProcessCluster};
use bucketry_testkit::wait_for;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use crate::{cluster_with_kv, fill, sorted_lines};

const ROWS: u32 = 3000;

/// Changes rows and drains a replicaset in each round, and meanwhile kills the sink, the target or
/// a member. The first kill comes during the snapshot.
fn deliver_through_kills(
    cluster: &mut ProcessCluster,
    url: &str,
    mut restart_target: impl FnMut(),
) {
    fill(cluster, "kv", ROWS);
    let line = ["feed", "--name", "copy", "--snapshot", "--to", url];
    let follow = |cluster: &ProcessCluster| Process::spawn(cluster.command(&line).arg("--follow"));
    let mut sink = follow(cluster);
    wait_for("the feed", || cluster.ok("feed list").stdout.contains("copy").then_some(()));
    for round in 0..6 {
        let rows =
            (round..ROWS).step_by(7).map(|id| format!("{{\"id\":{id},\"round\":{round}}}\n"));
        cluster.file("round.jsonl", rows.collect::<String>());
        let mut import = Process::spawn(&mut cluster.command(&["import", "kv", "round.jsonl"]));
        cluster.ok(&format!("replicaset weight rs1 {}", round % 2 * 9));
        match round % 3 {
            0 => {
                sink.kill();
                sink = follow(cluster);
            }
            1 => restart_target(),
            _ => {
                cluster.members[round as usize / 3].process.kill();
                cluster.members[round as usize / 3].restart();
            }
        }
        import.wait();
        cluster.ok(&format!("delete kv {round}"));
    }
    cluster.ok("rebalance wait");
    wait_for("the sink to catch up by itself", || {
        assert!(!sink.stderr().contains("error:"), "{}", sink.stderr());
        let feeds = cluster.ok("feed list --json").json();
        (feeds[0]["unread_bytes"].as_u64()? < 100_000).then_some(())
    });
    sink.kill();
    cluster.ok(&line.join(" "));
}

#[needs(postgres_15)]
#[test]
fn a_reporting_database_ends_equal_to_the_cluster_through_kills_and_moves() {
    let (mut cluster, mut server) =
        (cluster_with_kv(2), Server::start(&Binaries::at_least(15), ""));
    let url = server.database_with("");
    deliver_through_kills(&mut cluster, &url, || {
        server.crash();
        server.launch();
    });
    let copy = server.psql(&url, "SELECT _row FROM kv ORDER BY _row::text COLLATE \"C\"");
    assert!(copy.lines().eq(sorted_lines(&cluster.ok("export kv"))));

    cluster.ok("space drop kv");
    cluster.ok("space create kv --key id:int");
    cluster.ok(r#"put kv {"id":18446744073709551615,"text":"\u0000'"}"#);
    cluster.ok(&format!("feed --name copy --to {url}"));
    assert_eq!(server.psql(&url, "SELECT id FROM kv"), "18446744073709551615");
    server.psql(&url, "ALTER TABLE kv RENAME TO kept");
    cluster.ok(&format!("feed --name copy --to {url}"));
    assert_eq!(
        server.psql(&url, "SELECT count(*) FROM kv NATURAL JOIN (SELECT id FROM kept) k"),
        "1"
    );
    cluster.run(&format!("feed --name copy --space kv --to {url}")).fails(1, &["no --space"]);
    cluster.run(&format!("feed --name other --to {url}")).fails(1, &["another feed"]);
    assert_eq!(server.psql(&url, "SELECT count(*) FROM kv"), "1");
}

#[needs(postgres_15)]
#[test]
fn keys_that_differ_only_in_nul_stay_apart_in_a_reporting_table() {
    let (cluster, server) = (cluster_with_kv(1), Server::shared(15));
    let url = server.database_with("");
    let keys = || {
        cluster.ok(&format!("feed --name copy --space names --to {url}"));
        server.psql(&url, "SELECT string_agg(id, ' ' ORDER BY id COLLATE \"C\") FROM names")
    };
    cluster.ok("space create names --key id:string");
    for id in [r"\u0000", "␀", "␀0"] {
        cluster.ok(&format!(r#"put names {{"id":"{id}"}}"#));
    }
    assert_eq!(keys(), "␀0 ␀␀ ␀␀0");
    cluster.ok("delete names ␀");
    assert_eq!(keys(), "␀0 ␀␀0");
}

#[needs(postgres_15)]
#[test]
fn a_reporting_table_gets_an_attached_table_s_values_and_follows_its_alteration() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, n numeric, j jsonb, b bytea, a text[], c char(3), at timestamptz)";
    let server = Server::shared(15);
    let cluster = ProcessCluster::on_postgres(server, 1, table);
    cluster.ok("space attach t --shard-key id");
    cluster.sql(
        1,
        r#"INSERT INTO t VALUES (1, 7.50, '{"a": 7.50}', '\x00ff', '{a,NULL,"b,"}', 'ab', now())"#,
    );
    cluster.sql(1, r#"INSERT INTO t (id, j) VALUES (2, '"text"')"#);
    let (url, all) = (server.database_with(table), "SELECT t::text FROM t ORDER BY id");
    let deliver = format!("feed --name copy --to {url}");
    server.psql(&url, "INSERT INTO t (id) VALUES (9)");
    cluster.run(&deliver).fails(1, &["other rows"]);
    cluster.run(&format!("feed --name copy --to {}", cluster.url(1))).fails(1, &["replicaset"]);
    server.psql(&url, "DELETE FROM t");
    for change in [
        "SELECT",
        "UPDATE t SET c = 'x' WHERE id = 2",
        "ALTER TABLE t ALTER n TYPE numeric USING n * 2",
    ] {
        cluster.sql(1, change);
        cluster.ok(&deliver);
        assert_eq!(server.psql(&url, all), cluster.sql(1, all), "{change}");
    }
}

/// Returns the server and its address.
pub fn start_nats(dir: &std::path::Path, port: &str) -> (Process, String) {
    let flags = ["--addr", "127.0.0.1", "--port", port, "--jetstream", "--store_dir"];
    let server = Process::spawn(Command::new("nats-server").args(flags).arg(dir));
    let address = wait_for("NATS", || {
        let log = Some(server.stderr()).filter(|log| log.contains("Server is ready"))?;
        Some(log.split("client connections on ").nth(1)?.lines().next()?.to_owned())
    });
    (server, address)
}

#[needs(nats)]
#[test]
fn a_jetstream_ends_equal_to_the_cluster_and_has_each_change_once() {
    let (mut cluster, dir) = (cluster_with_kv(2), tempfile::tempdir().unwrap());
    let (mut server, address) = start_nats(dir.path(), "-1");
    deliver_through_kills(&mut cluster, &format!("nats://{address}/shop"), || {
        server.kill();
        server = start_nats(dir.path(), address.rsplit(':').next().unwrap()).0;
    });
    let messages: Vec<_> = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let context = async_nats::jetstream::new(async_nats::connect(&address).await.unwrap());
        let stream = context.get_stream("shop").await.unwrap();
        let count = stream.cached_info().state.messages as usize;
        let consumer = stream
            .create_consumer(async_nats::jetstream::consumer::pull::OrderedConfig::default())
            .await
            .unwrap();
        consumer.messages().await.unwrap().take(count).try_collect().await.unwrap()
    });
    let (mut rows, mut stamps) = (BTreeMap::new(), BTreeMap::new());
    for message in messages {
        assert_eq!(message.subject.as_str(), "shop.kv");
        let body: Value = serde_json::from_slice(&message.payload).unwrap();
        let (source, key) = (&body["source"], body["source"]["key"][0].as_u64());
        let stamp: Vec<u64> = serde_json::from_value(source["stamp"].clone()).unwrap();
        if body["op"] != "r" {
            assert!(
                stamps.insert(source["bucket"].as_u64(), stamp.clone()) < Some(stamp),
                "{body}"
            );
        }
        match body["op"] == "d" {
            true => rows.remove(&key),
            false => rows.insert(key, body["after"].clone()),
        };
    }
    let exported =
        cluster.ok("export kv").json_lines().into_iter().map(|row| (row["id"].as_u64(), row));
    assert!(rows == exported.collect());
}
