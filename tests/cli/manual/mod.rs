//! The manual's commands, each run in a shell on the cluster that its page assumes.

mod page;
mod shell;

use bucketry_needs::needs;
use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{Process, Signal, bucketry, examples, run};
use bucketry_testkit::wait_for;
use page::{pages, read, root, steps};
use serde_json::json;
use shell::Shell;

use crate::sinks::start_nats;

/// `dev` then takes the shell's own host, and has fewer buckets to move.
const SMALL_DEV: &str = "export BUCKETRY_LISTEN=127.0.0.1:3311 BUCKETRY_BUCKETS=30";
const STOP_SERVERS: &str = "kill $(jobs -p) && wait";

fn with_few_buckets(mut shell: Shell) -> Shell {
    shell.replace("bucketry init ", "bucketry init --buckets 30 ");
    shell
}

/// Makes the secret and the certificates of five hosts, as the page on security does.
fn certified(mut shell: Shell) -> Shell {
    let steps = steps(&read("docs/security.md"));
    let end = steps.iter().position(|step| step.command.starts_with("certify db1")).unwrap();
    shell.run_all(&steps[..end]);
    (1..=5).for_each(|host| shell.script(&format!("certify db{host} db{host}.example")));
    shell
}

/// The command that starts a member on one of those hosts.
fn member(replicaset: &str, host: &str) -> String {
    format!(
        "bucketry storage --replicaset {replicaset} --listen {host}.example:3311 --dir {host} \
         --tls-cert {host}.pem --tls-key {host}.key"
    )
}

/// Starts members with TLS and a secret, on the hosts from `db1` on.
fn locked_members(replicasets: &[&str]) -> Shell {
    let mut shell = certified(with_few_buckets(Shell::new()));
    shell.script(
        "export BUCKETRY_SECRET_FILE=secret BUCKETRY_TLS_CA=ca.pem
         export BUCKETRY_CLUSTER=db1.example:3311,db2.example:3311",
    );
    for (host, replicaset) in (1..).zip(replicasets) {
        shell.script(&format!("{}\ndb{host}=$!", member(replicaset, &format!("db{host}"))));
    }
    shell
}

const REGIONS: &str = r#"bucketry space create regions --key code
    bucketry put regions '{"code": "NO-03", "iso_country": "NO"}'"#;

/// Starts a server with the settings that the tutorial gives its own.
fn server() -> Server {
    let page = read("docs/tutorial.md");
    let options = page.split_once("pg_ctl").unwrap().1.split("```").next().unwrap();
    let settings = options.split("-c ").skip(1).filter_map(|it| it.split([' ', '"', '\n']).next());
    Server::start(&Server::shared(15).binaries, &Vec::from_iter(settings).join("\n"))
}

/// Has the tutorial's schema in the database `shop`, and an empty `shop2`.
fn shop(server: &Server) -> Shell {
    let mut shell = with_few_buckets(Shell::with_postgres(server));
    let schema = root().join("examples/tenants.sql");
    shell.script(&format!("createdb shop && createdb shop2 && psql shop -f {schema:?}"));
    shell
}

#[test]
fn every_page_that_has_a_command_is_followed_here() {
    for page in pages() {
        let has_command = steps(&read(&page)).iter().any(|it| it.command.contains("bucketry "));
        assert_eq!(has_command, include_str!("mod.rs").contains(&format!("{page:?}")), "{page:?}");
    }
}

#[test]
fn the_quick_start_prints_what_it_shows() {
    let mut shell = Shell::new();
    shell.script("export BUCKETRY_LISTEN=127.0.0.1:3311");
    shell.follow("docs/quickstart.md");
}

#[needs(postgres_15)]
#[test]
fn both_ways_in_of_the_readme_work() {
    let server = server();
    let mut shell = shop(&server);
    shell.follow("docs/postgres.md");
    shell.script(
        "bucketry init rs1=127.0.0.1:3311
         bucketry storage --replicaset rs2 --listen 127.0.0.1:3312 --postgres postgres:///shop2",
    );
    shell.follow_with("README.md", &[("bucketry dev", &format!("{STOP_SERVERS}\n{SMALL_DEV}"))]);
}

#[needs(postgres_15, curl, openssl)]
#[test]
fn the_tutorial_and_the_pages_that_go_on_from_it_print_what_they_show() {
    let server = server();
    let mut shell = certified(Shell::with_postgres(&server));
    shell.script(&format!("ln -s {:?} . && PATH={:?}:$PATH", root().join("examples"), examples()));
    let mut tutorial = steps(&read("docs/tutorial.md"));
    let clean_up = tutorial.split_off(tutorial.len() - 1);
    shell.run_all(&tutorial);
    shell.follow("docs/databases.md");
    // The last gateway needs a cluster that has TLS.
    let locked = format!(
        "export BUCKETRY_SECRET_FILE=secret BUCKETRY_TLS_CA=ca.pem
         createdb locked
         {}
         bucketry init rs1=db1.example:3311 --buckets 30
         unset BUCKETRY_SECRET_FILE BUCKETRY_TLS_CA",
        member("rs1", "db1").replace("--dir db1", "--postgres postgres:///locked")
    );
    shell.follow_with("docs/postgres-gateway.md", &[("--tls-cert", &locked)]);
    shell.run_all(&clean_up);
}

#[needs(postgres_15)]
#[test]
fn the_commands_that_adopt_a_database_work() {
    let server = server();
    let mut shell = shop(&server);
    shell.script("psql shop -c 'CREATE TABLE line_items (id serial PRIMARY KEY, note bigint NOT NULL REFERENCES notes)'");
    shell.follow("docs/adopt.md");
}

#[needs(curl)]
#[test]
fn the_examples_of_the_command_line_run_in_order() {
    with_few_buckets(Shell::new()).follow("docs/cli.md");
}

#[needs(curl)]
#[test]
fn the_commands_on_spaces_views_imports_and_monitoring_work() {
    let mut shell = Shell::new();
    shell.script(SMALL_DEV);
    shell.follow("docs/clients.md");
    shell.script(REGIONS);
    shell.script("bucketry space create orders --key account:int,id:int --shard-key account");
    let pages =
        ["docs/data.md", "docs/feed.md", "docs/import.md", "docs/views.md", "docs/monitoring.md"];
    pages.into_iter().for_each(|page| shell.follow(page));
}

#[needs(postgres_15, nats)]
#[test]
fn the_commands_that_fill_sinks_work() {
    let (server, dir) = (Server::shared(15), tempfile::tempdir().unwrap());
    let ((_nats, address), mut shell) = (start_nats(dir.path(), "-1"), Shell::new());
    shell.script(&format!("{SMALL_DEV}\nbucketry dev --dir data\n{REGIONS}"));
    shell.replace("postgres://reports@localhost/reports", &format!("'{}'", server.new_database()));
    shell.replace("localhost:4222", &address);
    shell.follow("docs/sinks.md");
}

#[needs(openssl)]
#[test]
fn the_commands_that_lock_a_cluster_work() {
    with_few_buckets(Shell::new()).follow("docs/security.md");
}

#[needs(openssl)]
#[test]
fn the_unit_file_starts_a_member_that_the_next_command_takes_in() {
    let mut shell = certified(with_few_buckets(Shell::new()));
    let page = read("docs/deployment.md");
    let value = |key| page.lines().filter_map(move |line| line.strip_prefix(key));
    let environment = Vec::from_iter(value("Environment=")).join(" ");
    let command = value("ExecStart=/usr/local/bin/").next().unwrap();
    for host in ["db1", "db2", "db3"] {
        shell.script(&format!("env {} {command} &>{host}.log &", environment.replace("db1", host)));
    }
    shell.follow("docs/deployment.md");
}

#[needs(openssl)]
#[test]
fn the_commands_that_grow_drain_and_replace_work() {
    let mut shell = locked_members(&["rs1", "rs1", "rs2"]);
    shell.script("bucketry init rs1=db1.example:3311,db2.example:3311 rs2=db3.example:3311");
    shell.script(REGIONS);
    shell.follow("docs/operations.md");
    shell.script("test $(bucketry count regions) = 1");
}

#[needs(openssl)]
#[test]
fn the_commands_that_recover_a_lost_majority_work() {
    let mut shell = locked_members(&["rs1", "rs1"]);
    shell.script(&format!("bucketry init rs1=db1.example:3311,db2.example:3311\n{REGIONS}"));
    shell.script(
        "kill -9 $db1
         until bucketry status --json | grep -q no_leader; do :; done",
    );
    shell.follow("docs/recovery.md");
    shell.script("test $(bucketry count regions) = 1");
}

#[needs(openssl)]
#[test]
fn the_commands_that_back_up_and_restore_work() {
    let mut shell = locked_members(&["rs1", "rs2", "rs1", "rs2", "rs1"]);
    shell.script(&format!("bucketry init rs1=db1.example:3311 rs2=db2.example:3311\n{REGIONS}"));
    shell.script("bucketry view create by_country --from regions --key iso_country");
    shell.replace("--buckets 30000", "--buckets 300");
    shell.follow_with("docs/backup.md", &[("rescue", "kill $db2 && wait $db2")]);
    shell.script("test $(bucketry count regions --cluster db5.example:3311) = 1");
}

#[needs(postgres_15)]
#[test]
fn the_demo_tells_the_same_story_and_leaves_nothing_however_it_ends() {
    let server = server();
    let url = server.url("postgres");
    let count = |from: &str| server.psql(&url, &format!("SELECT count(*) FROM {from}"));
    let traces = || ["pg_database", "pg_replication_slots", "pg_replication_origin"].map(count);
    let demo = |url: &str, buckets| {
        bucketry(&["demo", "--json", "--rows", "2000", "--buckets", buckets, "--postgres", url])
    };
    let before = traces();

    let report = run(&mut demo(&url, "12")).ok().json();
    assert_eq!([&report["ok"], &report["buckets_moved"]], [&json!(true), &json!(10)]);
    assert_eq!(traces(), before);

    let mut interrupted = Process::spawn(&mut demo(&url, "3000"));
    let slots = || count("pg_replication_slots WHERE active").parse::<u32>().unwrap();
    wait_for("a second slot", || (slots() >= 2).then_some(()));
    interrupted.signal(Signal::INT);
    interrupted.wait().fails(1, &["interrupted"]);
    assert_eq!(traces(), before);

    server.psql(&url, "CREATE ROLE maker LOGIN CREATEDB; CREATE ROLE guest LOGIN");
    for (role, remedy) in [("maker", "REPLICATION"), ("guest", "CREATEDB")] {
        let login = format!("host=127.0.0.1 port={} dbname=postgres user={role}", server.port);
        run(&mut demo(&login, "12")).fails(1, &[remedy]);
        assert_eq!(traces(), before);
    }
}
