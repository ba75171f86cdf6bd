//! The demo, and its story again with separate processes that get killed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bucketry::Router;
use bucketry_needs::needs;
use bucketry_testkit::installed::{self, DATA};
use bucketry_testkit::processes::{ProcessCluster, bucketry, run};
use bucketry_testkit::wait_for;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::{fill, sorted_lines};

const SPACES: [&str; 2] = ["fast", "large"];

#[test]
fn the_demo_verifies_generated_rows() {
    let report =
        run(&mut bucketry(&["demo", "--rows", "5000", "--buckets", "90", "--json"])).ok().json();
    assert_eq!(
        [&report["ok"], &report["rows"], &report["buckets_moved"]],
        [&json!(true), &json!(5000), &json!(30)]
    );
    assert!(report["log"]["puts"].as_u64() > report["log_without_marked"]["puts"].as_u64());
}

#[needs(data)]
#[test]
fn the_demo_verifies_a_real_file() {
    let regions = installed::path(DATA).join("regions.csv");
    let told =
        run(bucketry(&["demo", "--buckets", "90", "--key", "code", "--input"]).arg(&regions))
            .ok()
            .stdout;
    assert!(told.contains("loaded 3987 rows") && told.contains("skips marked"), "{told}");
    run(bucketry(&["demo", "--key", "cod", "--input"]).arg(&regions))
        .fails(1, &["line 1", "\"cod\""]);
}

/// Each write's space, id and outcome.
type Outcomes = Vec<(&'static str, i64, bucketry::Result<()>)>;

/// Tasks that put new rows, with ids below 0, into both spaces.
struct AppWriters {
    runtime: Runtime,
    stop: Arc<AtomicBool>,
    acknowledged: Arc<AtomicUsize>,
    tasks: Vec<JoinHandle<Outcomes>>,
}

impl AppWriters {
    fn start(cluster: &ProcessCluster) -> Self {
        let runtime = Runtime::new().unwrap();
        let router = runtime.block_on(Router::connect(cluster.addresses())).unwrap();
        let (stop, acknowledged) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let write = |writer: i64| {
            let (name, stop, acknowledged) =
                (SPACES[writer as usize % 2], stop.clone(), acknowledged.clone());
            let space = router.space(name);
            runtime.spawn(async move {
                let mut outcomes = Vec::new();
                for id in (0..).map(|n| -(4 * n + writer)).take_while(|_| !stop.load(SeqCst)) {
                    let outcome = space.insert(json!({"id": id})).await;
                    acknowledged.fetch_add(outcome.is_ok().into(), SeqCst);
                    outcomes.push((name, id, outcome));
                }
                outcomes
            })
        };
        let tasks = (1..=4).map(write).collect();
        Self { runtime, stop, acknowledged, tasks }
    }

    fn write_some_more(&self) {
        let goal = self.acknowledged.load(SeqCst) + 100;
        wait_for("writes", || (self.acknowledged.load(SeqCst) >= goal).then_some(()));
    }

    fn finish(self) -> Outcomes {
        self.stop.store(true, SeqCst);
        self.tasks.into_iter().flat_map(|task| self.runtime.block_on(task).unwrap()).collect()
    }
}

fn loaded_cluster(rows: u32) -> ProcessCluster {
    let cluster = ProcessCluster::start(&[1, 1], 90, &[]);
    cluster.ok("space create fast --key id:int");
    cluster.ok("space create large --key id:int --engine disk");
    cluster.ok("feed --name copy");
    SPACES.iter().for_each(|space| fill(&cluster, space, rows));
    cluster
}

type Rows = BTreeMap<(String, i64), Value>;

fn stored(cluster: &ProcessCluster) -> Rows {
    let of = |space: &'static str| {
        let rows = cluster.ok(&format!("export {space}")).json_lines();
        rows.into_iter().map(move |row| ((space.to_owned(), row["id"].as_i64().unwrap()), row))
    };
    SPACES.into_iter().flat_map(of).collect()
}

/// Only inserts have happened, so each key must come once.
fn fed_copy(cluster: &ProcessCluster) -> Rows {
    let mut copy = Rows::new();
    for line in cluster.ok("feed --name copy").json_lines() {
        let key = (line["space"].as_str().unwrap().to_owned(), line["key"][0].as_i64().unwrap());
        assert_eq!(copy.insert(key, line["after"].clone()), None, "{line}");
    }
    copy
}

fn logged_puts(cluster: &ProcessCluster, flags: &str) -> usize {
    let logs = (1..=3).flat_map(|n| cluster.ok(&format!("log rs{n} {flags}")).json_lines());
    let ops = logs.flat_map(|line| line["ops"].as_array().unwrap().clone());
    ops.filter(|op| op["op"] == "put" && SPACES.iter().any(|space| op["space"] == *space)).count()
}

#[test]
fn separate_processes_grow_under_writes_and_no_caller_or_reader_notices() {
    let mut cluster = loaded_cluster(3000);
    let writers = AppWriters::start(&cluster);
    writers.write_some_more();
    let third = cluster.spawn("rs3", 1);
    cluster.ok(&format!("replicaset add {third}"));
    cluster.ok("rebalance wait");
    writers.write_some_more();
    let outcomes = writers.finish();

    let (rows, total) = (stored(&cluster), 6000 + outcomes.len());
    for (space, id, outcome) in outcomes {
        outcome.unwrap();
        assert_eq!(rows[&(space.to_owned(), id)], json!({"id": id}));
    }
    assert_eq!((rows.len(), logged_puts(&cluster, "--skip-marked")), (total, total));
    assert!(logged_puts(&cluster, "") > total + 1000);
    assert!(fed_copy(&cluster) == rows);
    assert_eq!(cluster.ok("status --json").json()["replicasets"][2]["buckets"], 30);
    cluster.ok("check");
}

#[test]
fn kill_9_during_a_rebalance_loses_no_acknowledged_write() {
    let mut cluster = loaded_cluster(3000);
    let writers = AppWriters::start(&cluster);
    let third = cluster.spawn("rs3", 1);
    cluster.ok("rebalance set bytes-per-second 1k");
    cluster.ok(&format!("replicaset add {third}"));
    for victim in [2, 0, 1] {
        wait_for("a move", || {
            (cluster.ok("status --json").json()["moves"] != json!([])).then_some(())
        });
        writers.write_some_more();
        cluster.members[victim].restart();
    }
    cluster.ok("rebalance set bytes-per-second 0");
    cluster.ok("rebalance wait");
    let outcomes = writers.finish();
    cluster.members.iter_mut().for_each(|member| member.process.kill());
    cluster.members.iter_mut().for_each(|member| member.restart());

    let rows = stored(&cluster);
    for (space, id, outcome) in outcomes {
        let is_stored = rows.contains_key(&(space.to_owned(), id));
        match outcome {
            Ok(()) => assert!(is_stored, "{space} lost {id}"),
            Err(error) if error.kind() == bucketry::ErrorKind::UnknownOutcome => {}
            Err(error) => assert!(!is_stored, "{space} has {id}, although: {error}"),
        }
    }
    assert_eq!(rows.keys().filter(|(_, id)| *id >= 0).count(), 6000);
    assert!(fed_copy(&cluster) == rows);
    cluster.ok("check");
}

#[needs(data)]
#[test]
fn a_real_file_keeps_its_cells_through_a_rebalance() {
    let regions = installed::path(DATA).join("regions.csv");
    let mut cluster = ProcessCluster::start(&[1], 60, &["--durability", "write"]);
    cluster.ok("space create regions --key code");
    run(cluster.command(&["import", "regions"]).arg(regions)).ok();
    let before = sorted_lines(&cluster.ok("export regions"));
    let second = cluster.spawn("rs2", 1);
    cluster.ok(&format!("replicaset add {second} --weight 2"));
    cluster.ok("rebalance wait");
    assert_eq!((before.len(), &before), (3987, &sorted_lines(&cluster.ok("export regions"))));
    assert_eq!(cluster.ok("get regions AD-02").json()["local_code"], "02");
    assert_eq!(cluster.ok("get regions NA-KH").json()["iso_country"], "NA");
}
