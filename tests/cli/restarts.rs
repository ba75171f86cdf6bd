//! What servers keep in their directories, and who can read it.

use std::fs;
use std::path::{Path, PathBuf};

use bucketry_testkit::free_address;
use bucketry_testkit::processes::{Output, Process, bucketry, run};

use crate::access::certify;
use crate::http::{get, page_address};

const TLS: &str = "--tls-ca ca.pem --tls-cert cert.pem --tls-key key.pem";
const SECRET: &str = "between members";

/// A working directory with certificates and a file `secret`.
struct WorkDir(tempfile::TempDir);

impl WorkDir {
    fn new() -> Self {
        let dir = Self(tempfile::tempdir().unwrap());
        certify(dir.0.path());
        fs::write(dir.path("secret"), SECRET).unwrap();
        dir
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> std::process::Command {
        let mut command = bucketry(&line.split_whitespace().collect::<Vec<_>>());
        command.current_dir(self.0.path());
        command
    }

    fn start(&self, line: &str) -> (Process, String) {
        let mut server = Process::spawn(&mut self.command(line));
        let address = server.ready();
        (server, address)
    }

    fn run(&self, line: &str) -> Output {
        run(&mut self.command(line))
    }

    /// Starts `rs1` in `data` as a cluster's only member. The flags are its own and `init`'s.
    fn form(&self, own: &str, shared: &str) -> (Process, String) {
        let listen = free_address();
        let (member, address) = self.start(&format!(
            "storage --replicaset rs1 --dir data --listen {listen} {own} {shared}"
        ));
        self.run(&format!("init rs1={address} --buckets 4 {shared}")).ok();
        (member, address)
    }

    /// Puts a sample of a stored format into `data`.
    fn put_sample(&self, sample: &str, address: &str) {
        let sample = Path::new("tests/fixtures").join(sample);
        let text = fs::read_to_string(&sample).unwrap();
        let text =
            text.replace("127.0.0.1:3311", address).replace("127.0.0.1:3301", &free_address());
        fs::write(self.path("data").join(sample.file_name().unwrap()), text).unwrap();
    }

    fn saved(&self, file: &str) -> serde_json::Value {
        serde_json::from_slice(&fs::read(self.path("data").join(file)).unwrap()).unwrap()
    }
}

#[test]
fn a_server_restarted_without_flags_keeps_tls_and_its_secret_until_told_by_name() {
    for server in ["storage --replicaset rs1 --tls-verify-members", "dev --replicasets 1"] {
        let dir = WorkDir::new();
        let line = format!("{server} --dir data --listen 127.0.0.1:0 {TLS}");
        let mut first = Process::spawn(dir.command(&line).env("BUCKETRY_SECRET", SECRET));
        let (address, kind) = (first.ready(), server.split(' ').next().unwrap());
        let client = |line: &str| dir.run(&format!("--cluster {address} {line}"));
        let both = "--tls-ca ca.pem --secret-file secret";
        client(&format!("init rs1={address} --buckets 3000 {both}")).ok();
        first.kill();

        let mut again = Process::spawn(bucketry(&[kind, "--dir"]).arg(dir.path("data")));
        assert_eq!(again.ready(), address);
        client(&format!("status {both}")).ok();
        client("status --tls-ca ca.pem").fails(1, &["access denied"]);
        assert!(!again.stop().stderr.contains(SECRET));

        // Each flag is kept in its turn.
        for (flag, needed, refused) in [
            ("--allow-plaintext --allow-open-access", both, Some("--tls-ca ca.pem")),
            ("--no-tls", "--secret-file secret", Some("")),
            ("--no-secret", "", None),
            ("", "", None),
        ] {
            let (mut server, _) = dir.start(&format!("{kind} --dir data {flag}"));
            client(&format!("status {needed}")).ok();
            if let Some(flags) = refused {
                client(&format!("status {flags}")).fails(1, &["access denied"]);
            }
            server.stop();
        }
    }
}

#[test]
fn a_member_restarted_without_flags_keeps_its_other_settings() {
    let dir = WorkDir::new();
    let flags =
        format!("--durability write --no-markers --disk-cache 1MiB --http {}", free_address());
    let (mut member, address) = dir.form(&flags, "");
    let (http, saved) = (page_address(&member), dir.saved("member.json"));
    assert_eq!(saved["settings"]["durability"], "write");
    let has_markers = || {
        dir.run(&format!("--cluster {address} status --json")).ok().stdout.contains("\"markers\"")
    };
    member.kill();

    let (mut member, _) = dir.start("storage --dir data");
    assert_eq!((get(&http, "/health").0, has_markers()), (200, false));
    assert_eq!(dir.saved("member.json"), saved);
    member.stop();

    let (mut member, _) = dir.start("storage --dir data --markers --no-http --durability fsync");
    assert!(has_markers() && !member.stop().stderr.contains("status page"));
    assert_eq!(dir.saved("member.json")["settings"]["durability"], "fsync");
}

#[test]
fn a_locked_directory_that_recorded_no_settings_asks_for_them_once() {
    let dir = WorkDir::new();
    let (mut member, address) = dir.form("", "--secret-file secret");
    member.stop();
    dir.put_sample("1/servers/member.json", &address);
    fs::remove_file(dir.path("data/safeguards")).unwrap();

    assert_eq!(dir.run("storage --dir data").fails(1, &["--secret-file"]).stdout, "");
    for flags in ["--secret-file secret", ""] {
        let (mut member, _) = dir.start(&format!("storage --dir data {flags}"));
        dir.run(&format!("--cluster {address} status")).fails(1, &["access denied"]);
        member.stop();
    }
}

#[test]
fn every_version_of_the_saved_settings_opens() {
    for (kind, file) in [("storage", "member.json"), ("dev", "dev.json")] {
        let dir = WorkDir::new();
        let dev = format!("dev --dir data --replicasets 1 --buckets 4 --listen {}", free_address());
        let (mut server, address) = if kind == "dev" { dir.start(&dev) } else { dir.form("", "") };
        // The second sample has a secret.
        for (version, flags) in [(1, ""), (2, "--secret-file secret")] {
            server.stop();
            dir.put_sample(&format!("{version}/servers/{file}"), &address);
            server = dir.start(&format!("{kind} --dir data")).0;
            dir.run(&format!("status --cluster {address} {flags}")).ok();
        }
        dir.run(&format!("status --cluster {address}")).fails(1, &["access denied"]);
    }
}

#[test]
fn a_member_does_not_restart_where_its_cluster_would_not_find_it() {
    let dir = WorkDir::new();
    let (mut member, address) = dir.form("", "");
    member.stop();
    let port = address.rsplit_once(':').unwrap().1;
    let elsewhere =
        free_address().replace(":0", &format!(":{port}")).replace("127.0.0.1", "localhost");
    dir.run(&format!("storage --dir data --listen {elsewhere}"))
        .fails(1, &[&address, "--advertise"]);
    assert_eq!(dir.start("storage --dir data").1, address);
}

#[cfg(unix)]
#[test]
fn what_servers_and_backups_store_is_the_owners_alone() {
    use std::os::unix::fs::PermissionsExt;

    use bucketry_testkit::files::{open_to_others, tree};

    let dir = WorkDir::new();
    let (mut dev, address) =
        dir.start(&format!("dev --dir new/data --buckets 4 --listen {}", free_address()));
    for line in ["space create kv --key id:int --engine disk", r#"put kv {"id":1}"#, "backup copy"]
    {
        dir.run(&format!("--cluster {address} {line}")).ok();
    }
    dev.stop();
    let all = tree(&dir.path("new"));
    assert!(all.iter().any(|path| path.ends_with("tables-0/version")), "{all:?}");
    assert_eq!([open_to_others(&dir.path("new")), open_to_others(&dir.path("copy"))], [[""; 0]; 2]);

    let loosen =
        |path: &Path| fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    all.iter().for_each(|path| loosen(path));
    dir.start("dev --dir new/data").0.stop();
    assert_eq!(open_to_others(&dir.path("new/data")), [""; 0]);

    // A directory that has other uses keeps its mode, and so does what is not Bucketry's.
    fs::create_dir_all(dir.path("data/photos")).unwrap();
    tree(&dir.path("data")).iter().for_each(|path| loosen(path));
    dir.form("", "").0.stop();
    loosen(&dir.path("data/member.json"));
    dir.start("storage --dir data").0.stop();
    assert_eq!(open_to_others(&dir.path("data")), ["", "photos"]);
}
