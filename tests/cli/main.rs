//! The real binary, driven as a user's script would, and the HTTP routes.

mod access;
mod changes;
#[cfg(target_os = "linux")]
pub mod chaos;
mod conventions;
mod damage;
mod demo;
mod files;
mod http;
mod identity;
#[cfg(target_os = "linux")]
mod manual;
mod operations;
mod page;
mod parsers;
mod restarts;
mod rows;
mod servers;
mod sinks;
#[cfg(target_os = "linux")]
mod upgrade;

use bucketry_testkit::processes::{Output, ProcessCluster};

/// Replicasets of one member, with 60 buckets and a space `kv` keyed by an int `id`.
#[track_caller]
fn cluster_with_kv(replicasets: usize) -> ProcessCluster {
    let cluster = ProcessCluster::start(&vec![1; replicasets], 60, &["--durability", "write"]);
    cluster.ok("space create kv --key id:int");
    cluster
}

/// Imports the rows `{"id": 0}` to `{"id": count - 1}`, each with a `text`.
#[track_caller]
fn fill(cluster: &ProcessCluster, space: &str, count: u32) {
    let rows = (0..count).map(|id| format!("{{\"id\":{id},\"text\":\"row number {id}\"}}\n"));
    cluster.file("fill.jsonl", rows.collect::<String>());
    cluster.ok(&format!("import {space} fill.jsonl"));
}

fn sorted_lines(output: &Output) -> Vec<String> {
    let mut lines: Vec<_> = output.stdout.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}
