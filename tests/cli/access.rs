//! Users, secrets and TLS, from the command line.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use bucketry_testkit::files::write_certificates;
use bucketry_testkit::processes::{MemberProcess, Process, ProcessCluster, bucketry, run};
use serde_json::json;
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::http::{connect, get, page_address, request};

#[test]
fn the_first_user_locks_guests_out_of_commands_and_routes() {
    let cluster = ProcessCluster::start(&[1], 8, &["--http", "127.0.0.1:0"]);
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
    let cluster = ProcessCluster::start(&[1], 8, &[]);
    for line in [
        "storage --replicaset rs2 --dir new --listen 0.0.0.0:0",
        "storage --replicaset rs2 --dir new --listen 127.0.0.1:0 --http 0.0.0.0:0",
        "gateway --listen 0.0.0.0:0",
        "dev --dir new --listen 0.0.0.0:0",
    ] {
        assert_eq!(cluster.run(line).fails(1, &["beyond loopback", "--secret-file"]).stdout, "");
    }
}

/// `0.0.0.0` is not loopback. With the port of a member, it cannot be bound, and leads to that member.
#[cfg(target_os = "linux")]
#[test]
fn beyond_loopback_servers_and_commands_need_tls_unless_it_is_declined() {
    let dir = tempfile::tempdir().unwrap();
    certify(dir.path());
    let command = |line: &str| {
        let mut command = bucketry(&line.split_whitespace().collect::<Vec<_>>());
        command.current_dir(dir.path()).env("BUCKETRY_SECRET", "between members");
        command
    };
    let mut member =
        Process::spawn(&mut command("storage --replicaset rs1 --dir rs1 --listen 127.0.0.1:0"));
    let address = member.ready();
    let outside = address.replace("127.0.0.1", "0.0.0.0");
    let refusal = ["beyond loopback", "--tls-ca", "--allow-plaintext"];
    run(&mut command(&format!("init rs1={outside} --buckets 4"))).fails(1, &refusal);
    run(&mut command(&format!("init rs1={address} --buckets 4"))).ok();
    let status = format!("status --cluster {outside}");
    run(&mut command(&status)).fails(1, &refusal);
    run(command(&status).env("BUCKETRY_ALLOW_PLAINTEXT", "1")).ok();

    for line in [
        format!("storage --replicaset rs2 --listen {outside} --dir new"),
        format!("storage --replicaset rs2 --listen 127.0.0.1:0 --http {outside} --dir new"),
        format!("dev --listen {outside} --dir new"),
        format!("gateway --listen {outside} --cluster {address}"),
    ] {
        run(&mut command(&line)).fails(1, &refusal);
        assert!(!dir.path().join("new").exists());
        for flags in ["--allow-plaintext", "--tls-ca ca.pem --tls-cert cert.pem --tls-key key.pem"]
        {
            run(&mut command(&format!("{line} {flags}"))).fails(1, &["cannot listen on", &outside]);
            fs::remove_dir_all(dir.path().join("new")).ok();
        }
    }
}

#[test]
fn a_secret_that_is_too_long_is_refused_and_not_cut() {
    let mut cluster = ProcessCluster::empty(&[]);
    let longest = "s".repeat(4096);
    let secret = cluster.file("secret", format!("{longest}\r\n")).display().to_string();
    let member = MemberProcess::start("rs1", &cluster.member_dir(0), &["--secret-file", &secret]);
    cluster.members.push(member);
    cluster.ok(&format!("init rs1={} --buckets 4 --secret-file secret", cluster.addresses()[0]));
    cluster.file("longer", format!("{longest}s"));
    cluster.run("space list --secret-file longer").fails(1, &["longer", "more than 4096 bytes"]);
}

#[test]
fn a_member_that_joins_a_locked_cluster_without_its_secret_is_locked_too() {
    let mut cluster = ProcessCluster::empty(&["--http", "127.0.0.1:0"]);
    let secret = cluster.file("secret", "between members").display().to_string();
    let first = MemberProcess::start("rs1", &cluster.member_dir(0), &["--secret-file", &secret]);
    cluster.members.push(first);
    cluster.ok(&format!("init rs1={} --buckets 4 --secret-file secret", cluster.addresses()[0]));
    let second = cluster.spawn("rs2", 1);
    cluster.ok(&format!("replicaset add {second} --secret-file secret"));
    for _ in 0..2 {
        let newcomer = &cluster.members[1];
        assert_eq!(get(&page_address(&newcomer.process), "/status.json").0, 401);
        cluster
            .run(&format!("space list --cluster {}", newcomer.address))
            .fails(1, &["access denied"]);
        cluster.members[1].restart();
    }
}

/// Writes `ca.pem`, and `cert.pem` and `key.pem` for 127.0.0.1. Returns a client that trusts them.
pub fn certify(dir: &Path) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(write_certificates(dir, "127.0.0.1").into()).unwrap();
    let client = bucketry::Tls::trusting(dir.join("ca.pem")).unwrap();
    let server = client.with_certificate(dir.join("cert.pem"), dir.join("key.pem")).unwrap();
    let provider = server.server_config().unwrap().crypto_provider().clone();
    let builder =
        ClientConfig::builder_with_provider(provider).with_protocol_versions(rustls::ALL_VERSIONS);
    Arc::new(builder.unwrap().with_root_certificates(roots).with_no_client_auth())
}

#[test]
fn a_cluster_with_a_secret_and_tls_serves_only_those_who_have_both() {
    const SECRET: &str = "between members";
    let dir = tempfile::tempdir().unwrap();
    let https = certify(dir.path());
    fs::write(dir.path().join("secret"), SECRET).unwrap();
    let command = |line: &str| {
        let mut command = bucketry(&line.split(' ').collect::<Vec<_>>());
        command.current_dir(dir.path());
        command
    };
    let mut members = ["rs1", "rs2"].map(|name| {
        Process::spawn(&mut command(&format!(
            "storage --replicaset {name} --dir {name} --listen 127.0.0.1:0 --http 127.0.0.1:0 --secret-file secret \
             --tls-ca ca.pem --tls-cert cert.pem --tls-key key.pem --tls-verify-members"
        )))
    });
    let [first, second] = members.each_mut().map(Process::ready);
    let client = |line: &str| run(&mut command(&format!("--cluster {first} {line}")));
    let both = "--tls-ca ca.pem --secret-file secret";
    client(&format!("init rs1={first} rs2={second} --buckets 8 {both}")).ok();
    client(&format!("bucket move 1 rs2 {both}")).ok();
    client("status --tls-ca ca.pem").fails(1, &["access denied"]);
    client("status --secret-file secret --timeout 1").fails(1, &[&first]);

    let http = page_address(&members[0]);
    let secure = |login| {
        let session =
            ClientConnection::new(https.clone(), "127.0.0.1".try_into().unwrap()).unwrap();
        request(StreamOwned::new(session, connect(&http)), "GET /status.json", login).0
    };
    assert_eq!([secure(None), secure(Some(&format!("cluster:{SECRET}")))], [401, 200]);
    assert_eq!(get(&http, "/health").0, 0);
    assert!(members.iter_mut().all(|member| !member.stop().stderr.contains(SECRET)));
}
