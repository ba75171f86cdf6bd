//! A process stays within its limit on open files, whatever its clients leave open.

use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use bucketry_testkit::processes::{Process, ProcessCluster};
use bucketry_testkit::{free_address, wait_for};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::http::{connect, get, page_address};

const FILES: usize = 128;

/// The binary under a limit on open files that it cannot raise.
fn with_few_files(command: &Command) -> Process {
    let mut limited = Command::new("sh");
    limited.arg("-c").arg(format!("ulimit -n {FILES} && exec \"$@\"")).arg("sh");
    Process::spawn(limited.arg(command.get_program()).args(command.get_args()))
}

fn open_files(process: &Process) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().count()
}

/// More connections than the process has files, each of which it has accepted.
fn idle_clients(address: &str) -> Vec<TcpStream> {
    let greeted = |_| {
        let mut stream = connect(address);
        stream.read_exact(&mut [0; 128]).unwrap();
        stream
    };
    (0..FILES).map(greeted).collect()
}

#[test]
fn idle_clients_stop_neither_writes_nor_replication_nor_status() {
    let mut cluster = ProcessCluster::empty(&[]);
    let mut command = cluster.command(&["storage", "--replicaset", "rs1", "--http", "127.0.0.1:0"]);
    command.args(["--listen", &free_address(), "--dir"]).arg(cluster.member_dir(9));
    let mut member = with_few_files(&command);
    let (address, http) = (member.ready(), page_address(&member));
    cluster.spawn("rs1", 1);
    let peer = cluster.members[0].address.clone();
    cluster.ok(&format!("init --buckets 10 rs1={address},{peer}"));
    cluster.ok("space create kv --key id:int");

    let _idle = idle_clients(&address);
    let _idle_over_http: Vec<_> = (0..FILES / 2).map(|_| connect(&http)).collect();
    // Neither member commits without the other, and this one has to connect anew.
    cluster.members[0].restart();
    cluster.ok(r#"put kv {"id":1}"#);
    cluster.ok(&format!("status --cluster {address}"));
    assert_eq!(get(&http, "/health").0, 200);
    assert!(open_files(&member) < FILES * 7 / 8, "{}", open_files(&member));
    assert!(!member.stderr().contains("open files"), "{}", member.stderr());
}

#[test]
fn a_member_that_is_out_of_files_says_so() {
    let cluster = ProcessCluster::start(&[1], 10, &["--durability", "write"]);
    cluster.ok("space create kv --key id:int");
    let member = &cluster.members[0];
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let router = runtime.block_on(bucketry::Router::connect([&member.address])).unwrap();
    let put = || runtime.block_on(router.space("kv").replace(serde_json::json!({"id": 1})));
    put().unwrap();

    let pid = Pid::from_raw(member.process.id() as i32);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) }).unwrap();
    let refusal = wait_for("a refused write", || put().err()).to_string();
    assert!(refusal.contains("ulimit -n") && !refusal.contains("free space"), "{refusal}");
}
