//! `storage`, `gateway` and `dev` as processes.

use bucketry_core::value;
use bucketry_rpc::wire::{Dialer, Link};
use bucketry_tasks::deadline_in;
use bucketry_testkit::processes::{Process, ProcessCluster, Signal, bucketry, run};
use bucketry_testkit::{TIME_LIMIT, free_address};
use serde_json::{Value, json};

use crate::{cluster_with_kv, fill};

/// The row with this key in `kv`, as a client in another language would ask for it.
pub fn get_through(gateway: &str, dialer: &Dialer, id: i64) -> bucketry::Result<Value> {
    let (peer, arguments) = (dialer.peer(gateway), value::encode(&("kv", id))?);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    value::decode(
        &runtime.block_on(async {
            peer.call("bucketry.get", &arguments, deadline_in(TIME_LIMIT)).await
        })?,
    )
}

fn guest() -> Dialer {
    Dialer::new(Link::default(), None)
}

#[test]
fn a_member_stops_cleanly_and_restarts_from_its_directory_alone() {
    let mut cluster = cluster_with_kv(1);
    fill(&cluster, "kv", 10);
    let (dir, address) =
        (cluster.member_dir(0).display().to_string(), cluster.addresses().remove(0));
    let second = ["storage", "--dir", &dir, "--listen", "127.0.0.1:0"];
    run(&mut bucketry(&second)).fails(1, &[]);
    assert_eq!(cluster.members[0].process.stop().stdout, format!("ready {address}\n"));

    for flags in [&[][..], &["--replicaset", "rs1", "--listen", "127.0.0.1:0"]] {
        let mut again = Process::spawn(bucketry(&["storage", "--dir", &dir]).args(flags));
        assert_eq!(again.ready(), address);
        assert_eq!(cluster.ok("count kv").json(), 10);
        again.signal(Signal::INT);
        again.wait().ok();
    }
    run(&mut bucketry(&["storage", "--dir", &dir, "--replicaset", "rs2"])).fails(1, &["rs1"]);
}

#[test]
fn a_member_goes_by_the_address_that_it_advertises() {
    let mut cluster = cluster_with_kv(1);
    let dir = cluster.member_dir(0).display().to_string();
    let other_spelling = cluster.addresses()[0].replace(':', ":0");
    cluster.members[0].process.stop();
    for flags in [&["--advertise", &other_spelling][..], &[]] {
        let mut again = Process::spawn(bucketry(&["storage", "--dir", &dir]).args(flags));
        assert_eq!(again.ready(), other_spelling);
        assert_eq!(cluster.ok("count kv").json(), 0);
        again.stop();
    }
}

#[test]
fn init_is_safe_to_repeat() {
    let cluster = cluster_with_kv(2);
    fill(&cluster, "kv", 10);
    let [first, second] = &cluster.addresses()[..] else { unreachable!() };
    cluster.ok(&format!("init rs1={first} rs2={second} --buckets 60"));
    cluster.run(&format!("init rs1={first} rs2={second} --buckets 61")).fails(1, &["60"]);
    assert_eq!(cluster.ok("count kv").json(), 10);
}

#[test]
fn a_gateway_is_ready_before_init_and_serves_after_it() {
    let mut cluster = ProcessCluster::empty(&[]);
    let members = cluster.spawn("rs1", 1);
    let mut gateway = Process::spawn(&mut cluster.command(&["gateway", "--listen", "127.0.0.1:0"]));
    let address = gateway.ready();
    let mut init = Process::spawn(&mut cluster.command(&["init", &members]));
    cluster.ok("space create kv --key id:int");
    cluster.ok(r#"put kv {"id":5}"#);
    init.wait().ok();
    assert_eq!(get_through(&address, &guest(), 5).unwrap(), json!([{"id": 5}]));
    assert_eq!(gateway.stop().stdout, format!("ready {address}\n"));
}

#[test]
fn a_gateway_serves_rows_and_stops_cleanly() {
    let cluster = cluster_with_kv(2);
    cluster.ok(r#"put kv {"id":5}"#);
    let mut gateway = Process::spawn(&mut cluster.command(&["gateway", "--listen", "127.0.0.1:0"]));
    assert_eq!(get_through(&gateway.ready(), &guest(), 5).unwrap(), json!([{"id": 5}]));
    gateway.stop();
}

#[test]
fn dev_comes_back_with_the_same_addresses_and_data() {
    let dir = tempfile::tempdir().unwrap();
    let dev =
        |flags: &[&str]| Process::spawn(bucketry(&["dev", "--dir"]).arg(dir.path()).args(flags));
    let (listen, gateway) = (free_address(), free_address());
    let mut first = dev(&["--listen", &listen, "--gateway", &gateway, "--buckets", "30"]);
    let (address, gateway) = (first.ready(), first.noted("gateway "));
    let client = |line: &str| run(bucketry(&["--cluster", &address]).args(line.split(' '))).ok();
    client("space create kv --key id:int");
    client(r#"put kv {"id":5}"#);
    first.kill();

    let mut second = dev(&["--listen", &listen, "--replicasets", "3"]);
    assert_eq!((second.ready(), second.noted("rs2 ")), (address.clone(), first.noted("rs2 ")));
    client("rebalance wait");
    assert_eq!(client("status --json").json()["replicasets"][2]["buckets"], 10);
    assert_eq!(get_through(&gateway, &guest(), 5).unwrap(), json!([{"id": 5}]));
    run(bucketry(&["--cluster", &address, "user", "add", "ann", "--role", "admin"])
        .env("BUCKETRY_NEW_PASSWORD", "pw"))
    .ok();
    assert_eq!(second.stop().stdout, format!("ready {address}\n"));

    dev(&["--members", "3"]).wait().fails(2, &["--replicasets 3 --members 1"]);
    let mut third = dev(&[]);
    third.ready();
    let ann = Dialer::new(Link::default(), Some(bucketry::Credentials::new("ann", "pw")));
    assert_eq!(get_through(&gateway, &ann, 5).unwrap(), json!([{"id": 5}]));
    assert_eq!(
        get_through(&gateway, &guest(), 5).unwrap_err().kind(),
        bucketry::ErrorKind::AccessDenied
    );
    third.stop();
}

#[test]
fn dev_runs_replicasets_of_three() {
    let dir = tempfile::tempdir().unwrap();
    let flags = ["--replicasets", "1", "--members", "3", "--listen", &free_address()];
    let mut dev = Process::spawn(bucketry(&["dev", "--dir"]).arg(dir.path()).args(flags));
    let status = run(&mut bucketry(&["status", "--json", "--cluster", &dev.ready()])).ok().json();
    let members = status["replicasets"][0]["members"].as_array().unwrap();
    assert_eq!(members.iter().filter(|member| member["up"] == true).count(), 3);
    dev.stop();
}
