//! The real binary, driven as a user's script would, and the HTTP routes.

mod access;
mod changes;
#[cfg(target_os = "linux")]
pub mod chaos;
mod damage;
mod files;
mod http;
mod identity;
mod manners;
mod operations;
mod page;
mod parsers;
mod restarts;
mod rows;
mod servers;
mod story;
#[cfg(target_os = "linux")]
mod upgrade;

use std::path::PathBuf;

use bucketry_testkit::processes::{Cluster, Output};

/// Replicasets of one member, with 60 buckets and a space `kv` keyed by an int `id`.
#[track_caller]
fn cluster_with_kv(replicasets: usize) -> Cluster {
    let cluster = Cluster::start(&vec![1; replicasets], 60, &["--durability", "write"]);
    cluster.ok("space create kv --key id:int");
    cluster
}

/// Imports the rows `{"id": 0}` to `{"id": count - 1}`, each with a `text`.
#[track_caller]
fn fill(cluster: &Cluster, space: &str, count: u32) {
    let rows = (0..count).map(|id| format!("{{\"id\":{id},\"text\":\"row number {id}\"}}\n"));
    cluster.file("fill.jsonl", rows.collect::<String>());
    cluster.ok(&format!("import {space} fill.jsonl"));
}

fn sorted_lines(output: &Output) -> Vec<String> {
    let mut lines: Vec<_> = output.stdout.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

fn test_data(name: &str) -> Option<PathBuf> {
    let found = std::env::var_os("BUCKETRY_TEST_DATA").map(|dir| PathBuf::from(dir).join(name));
    if found.is_none() {
        bucketry_testkit::leave_out(&format!("{name} in BUCKETRY_TEST_DATA"));
    }
    found.map(|path| path.canonicalize().unwrap())
}
