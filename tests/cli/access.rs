//! Users, secrets and TLS, from the command line.

use std::fs::File;

use serde_json::json;

use crate::http::{connect, get, page_address, request};
use crate::processes::{Cluster, run};

#[test]
fn the_first_user_locks_guests_out_of_commands_and_routes() {
    let cluster = Cluster::start(&[1], 8, &["--http", "127.0.0.1:0"]);
    let http = page_address(&cluster.members[0].process);
    cluster.ok("space create kv --key id:int");
    assert_eq!(get(&http, "/status.json").0, 200);
    cluster.file("root.txt", "root's word\r\n");
    cluster.ok("user add root --role admin --new-password-file root.txt");
    let root = "--user root --password-file root.txt";
    let mut add =
        cluster.command(&format!("{root} user add ann --role read").split(' ').collect::<Vec<_>>());
    run(add.stdin(File::open(cluster.file("ann.txt", "a:b\n")).unwrap())).ok();
    let users = cluster.ok(&format!("user list --json {root}")).json();
    assert_eq!(users, json!([{"name": "ann", "role": "read"}, {"name": "root", "role": "admin"}]));

    cluster.run("count kv").fails(1, &["access denied", "--user"]);
    let as_ann = |line: &[&str], password| {
        run(cluster.command(line).env("BUCKETRY_USER", "ann").env("BUCKETRY_PASSWORD", password))
    };
    assert_eq!(as_ann(&["get", "kv", "1"], "a:b").ok().stdout, "null\n");
    as_ann(&["put", "kv", r#"{"id":1}"#], "a:b").fails(1, &["role write"]);
    assert!(
        !as_ann(&["count", "kv"], "mistyped").fails(1, &["wrong user"]).stderr.contains("mistyped")
    );

    let code = |path: &str, login| request(connect(&http), &format!("GET {path}"), login).0;
    for path in ["/", "/status.json", "/metrics"] {
        let logins = [None, Some("ann:wrong"), Some("guest:"), Some("cluster:"), Some("ann:a:b")];
        assert_eq!(logins.map(|login| code(path, login)), [401, 401, 401, 401, 200], "{path}");
    }
    assert_eq!(code("/health", None), 200);
    cluster.ok(&format!("{root} user passwd ann --new-password-file root.txt"));
    assert_eq!([code("/", Some("ann:a:b")), code("/", Some("ann:root's word"))], [401, 200]);
    cluster.ok(&format!("{root} user remove ann"));
    assert_eq!(code("/", Some("ann:root's word")), 401);
}

#[test]
fn a_server_without_credentials_does_not_listen_beyond_loopback() {
    let cluster = Cluster::start(&[1], 8, &[]);
    for line in [
        "storage --replicaset rs2 --dir new --listen 0.0.0.0:0",
        "storage --replicaset rs2 --dir new --listen 127.0.0.1:0 --http 0.0.0.0:0",
        "gateway --listen 0.0.0.0:0",
        "dev --dir new --listen 0.0.0.0:0",
    ] {
        assert_eq!(cluster.run(line).fails(1, &["beyond loopback", "--secret-file"]).stdout, "");
    }
}
