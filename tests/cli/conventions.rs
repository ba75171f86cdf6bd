//! Help, exit statuses and streams.

use std::io::Read;
use std::process::Stdio;

use bucketry_testkit::processes::{ProcessCluster, bucketry, run};

use crate::{cluster_with_kv, fill};

/// A cluster whose only member is gone, so that a command which connects cannot succeed.
fn dead_cluster() -> ProcessCluster {
    let mut cluster = ProcessCluster::empty(&[]);
    cluster.spawn("rs1", 1);
    cluster.members[0].process.kill();
    cluster
}

#[test]
fn every_command_has_help_with_examples() {
    let top = run(&mut bucketry(&["--help"])).ok().stdout;
    let listing = top.lines().skip_while(|line| *line != "Commands:").take_while(|l| !l.is_empty());
    let names = listing.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !["", "help"].contains(name)).collect();
    assert!(names.len() > 20, "{top}");
    for name in names {
        let help = run(&mut bucketry(&[name, "--help"])).ok().stdout;
        let (_, examples) = help.split_once("Examples:").expect(name);
        assert!(examples.contains(&format!(" {name}")), "{help}");
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&mut bucketry(&["completions", shell])).ok().stdout.contains("skip-marked"));
    }
}

#[test]
fn bad_usage_exits_with_2_before_anything_is_connected_to() {
    let cluster = dead_cluster();
    for (line, part) in [
        ("", "Usage"),
        ("statsu", "status"),
        ("status --cluster 3311", "HOST:PORT"),
        ("init rs1", "NAME=ADDR"),
        ("init rs1=127.0.0.1:0 --buckets 0", "1..="),
        ("space create kv --key id:integer", "string, int, bytes"),
        ("space create kv --key id --shard-key other", "not a key field"),
        ("space create _kv --key id", "reserved"),
        ("replicaset weight rs1 -1", "0 or more"),
        ("rebalance set speed 1", "speed"),
        ("put kv {id:1}", "not valid JSON"),
        ("put kv [1]", "JSON object"),
        ("bucket id seven", "'\"seven\"'"),
        ("import kv - --type n=decimal", "F=float"),
        ("user add ann --role root", "read, write, admin"),
        ("user add ann --role read", "--new-password-file"),
        ("status --user ann", "BUCKETRY_PASSWORD"),
        ("storage --dir new", "--replicaset"),
        ("storage --replicaset rs1 --listen 127.0.0.1:0", "--dir"),
        ("check --dry-run", "--repair"),
    ] {
        assert_eq!(cluster.run(line).fails(2, &[part]).stdout, "");
    }
}

#[test]
fn errors_suggest_the_next_step() {
    let mut cluster = dead_cluster();
    cluster.run("status --timeout 0.2").fails(1, &[&cluster.members[0].address, "bucketry dev"]);
    cluster.run("import kv absent.csv").fails(1, &["cannot open absent.csv"]);
    cluster.members[0].restart();
    cluster.run("status --timeout 2").fails(1, &["bucketry init"]);
    cluster.ok(&format!("init rs1={} --buckets 8", cluster.members[0].address));
    cluster.ok("space create users --key id:int");
    for line in ["get usres 1", "count usres", "export usres", "feed --space usres"] {
        cluster.run(line).fails(1, &["\"usres\"", "users"]);
    }
    cluster.run("bucket info 9").fails(1, &["1 to 8"]);
    cluster.run("bucket move 1 rs9").fails(1, &["\"rs9\"", "rs1"]);
}

#[test]
fn global_flags_work_before_and_after_the_command() {
    let cluster = cluster_with_kv(1);
    let both = format!("{},{}", dead_cluster().members[0].address, cluster.members[0].address);
    for arguments in [
        ["--cluster", &both, "--json", "bucket", "info", "7"],
        ["bucket", "--json", "--cluster", &both, "info", "7"],
        ["bucket", "info", "7", "--cluster", &both, "--json"],
    ] {
        assert_eq!(run(&mut bucketry(&arguments)).ok().json()["replicaset"], "rs1");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let cluster = cluster_with_kv(1);
    fill(&cluster, "kv", 100);
    for line in ["export kv", "log rs1 --follow", "feed --snapshot --follow", "status", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = cluster.command(&line.split(' ').collect::<Vec<_>>());
        let mut child = command.stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
        let mut complaint = String::new();
        child.stderr.take().unwrap().read_to_string(&mut complaint).unwrap();
        assert_eq!((child.wait().unwrap().code(), &*complaint), (Some(0), ""), "{line}");
    }
}

/// The master side of a terminal reads the echo of what is written to it.
#[cfg(target_os = "linux")]
#[test]
fn a_command_that_destroys_data_asks_on_a_terminal_only() {
    use std::io::Write;

    let cluster = cluster_with_kv(1);
    let terminal = || std::fs::File::options().read(true).write(true).open("/dev/ptmx").unwrap();
    let answered = |line: &str, answer: &str| {
        let mut input = terminal();
        writeln!(input, "{answer}").unwrap();
        let mut command = cluster.command(&line.split(' ').collect::<Vec<_>>());
        command.stdin(input).stderr(terminal()).stdout(Stdio::null()).status().unwrap().code()
    };
    for (line, answer, code) in
        [("space drop kv", "", 1), ("space drop kv", "y", 0), ("space drop kv --yes", "n", 0)]
    {
        cluster.ok("space create kv --key id:int");
        assert_eq!(answered(line, answer), Some(code), "{line}: {answer}");
        assert_eq!(cluster.run("count kv").status.success(), code == 1);
    }
    cluster.ok("space create kv --key id:int");
    assert_eq!(cluster.ok("space drop kv").stderr, "");
}
