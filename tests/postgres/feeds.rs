//! Feeds, views and local copies equal the table, or say that they do not.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bucketry::{LocalCopy, Router};
use bucketry_needs::needs;
use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{POSTGRES_BUCKETS, Process, ProcessCluster};
use bucketry_testkit::{TIME_LIMIT, wait_for};
use serde_json::Value;
use tokio::runtime::Runtime;

on_each_version!(
    readers_of_a_deferrable_key_equal_the_table,
    ddl_that_changes_rows_is_announced_and_other_ddl_is_not,
    a_view_follows_ddl_from_one_database_to_the_next,
    readers_follow_partitions_that_come_and_go,
    readers_go_on_after_a_table_or_its_key_is_renamed,
    text_with_no_utf8_form_does_not_stall_the_log,
    a_timeout_ends_every_wait_for_a_stalled_log,
);

const KEY: &str = "bucket_id int, tenant int, id int";
/// As if the member's role were no superuser, so that only the leader repairs what DDL leaves.
const UNAIDED: &str = "DROP EVENT TRIGGER IF EXISTS bucketry_repair";

fn sorted(rows: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| (row["tenant"].as_i64(), row["id"].as_i64()));
    rows
}

/// The table `items`, with a view, a local copy and a sink that applies a named feed by key.
struct Readers {
    cluster: ProcessCluster,
    sink: BTreeMap<String, Value>,
    copy: LocalCopy,
    runtime: Runtime,
}

impl Readers {
    fn of(cluster: ProcessCluster) -> Self {
        cluster.ok("space attach items --shard-key tenant");
        cluster.ok("view create by_tag --from items --key tag");
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.unwrap();
        let copy = runtime.block_on(async {
            let router = Router::connect(cluster.addresses()).await.unwrap();
            LocalCopy::space(&router, "items").subscribe().await.unwrap()
        });
        let mut readers = Self { cluster, sink: BTreeMap::new(), copy, runtime };
        readers.start_sink();
        readers.cluster.ok("view wait by_tag");
        readers
    }

    fn start_sink(&mut self) {
        let rows = self.cluster.ok("feed --name sink --snapshot").json_lines().into_iter();
        self.sink = rows.map(|line| (line["key"].to_string(), line["after"].clone())).collect();
    }

    /// Brings every reader up to date, compares it with the table, and says whether the feed
    /// announced an alteration. Otherwise each before image must be the sink's own row.
    #[track_caller]
    fn check(&mut self, after: &str) -> bool {
        let lines = self.cluster.ok("feed --name sink").json_lines();
        let altered = lines.iter().any(|it| it["op"] == "alter_space" && it["space"] == "items");
        if altered {
            self.cluster.ok("feed drop sink");
            self.start_sink();
        }
        for line in lines.iter().filter(|_| !altered) {
            let before = match &line["after"] {
                Value::Null => self.sink.remove(&line["key"].to_string()),
                row => self.sink.insert(line["key"].to_string(), row.clone()),
            };
            assert!(before.unwrap_or_default() == line["before"], "{} after {after}", line["key"]);
        }
        let table = sorted(self.cluster.ok("export items").json_lines());
        let assert_equal = |reader: &str, rows: Vec<Value>| {
            assert!(rows == table, "the {reader} after {after}: {:.999}", format!("{rows:?}"));
        };
        assert_equal("sink", sorted(self.sink.values().cloned()));
        self.cluster.ok("view wait by_tag");
        assert_equal("view", sorted(self.cluster.ok("view export by_tag").json_lines()));
        let synced = async { tokio::time::timeout(TIME_LIMIT, self.copy.sync()).await };
        self.runtime.block_on(synced).unwrap().unwrap();
        let copied = (1..=POSTGRES_BUCKETS).flat_map(|bucket| self.copy.bucket(bucket).unwrap());
        assert_equal("local copy", sorted(copied));
        altered
    }

    /// Runs each statement as a transaction, and checks the readers after the last.
    #[track_caller]
    fn after(&mut self, statements: &[&str]) -> bool {
        let mut psql = self.cluster.connect(1);
        psql.sql(&statements.join(";\n"));
        self.check(&statements.join("; "))
    }

    /// The same, while no member runs.
    #[track_caller]
    fn after_unseen(&mut self, statements: &[&str]) -> bool {
        self.cluster.members[0].process.kill();
        self.cluster.connect(1).sql(&statements.join(";\n"));
        self.cluster.members[0].restart();
        self.check(&statements.join("; "))
    }
}

fn items(columns: &str) -> String {
    format!(
        "CREATE TABLE items ({KEY}, tag text DEFAULT 'a', {columns} PRIMARY KEY (bucket_id, tenant, id));
        ALTER TABLE items REPLICA IDENTITY FULL"
    )
}

fn readers_of_a_deferrable_key_equal_the_table(server: &'static Server) {
    let schema = items("note text,").replace("id));", "id) DEFERRABLE);");
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 1, &schema));
    for commit in [
        "INSERT INTO items (tenant, id, note) SELECT t, n, n FROM generate_series(1, 2) t, generate_series(1, 3) n;
            UPDATE items SET id = id + 1",
        "UPDATE items SET id = id + 1",
        "UPDATE items SET id = 8 - id, note = 'alike'; UPDATE items SET id = 8 - id",
        "BEGIN; SET CONSTRAINTS ALL DEFERRED; INSERT INTO items (tenant, id, tag) VALUES (1, 3, 'new');
            UPDATE items SET id = 3 WHERE tenant = 1; DELETE FROM items WHERE tenant = 1 AND tag = 'a'; COMMIT",
    ] {
        assert!(!readers.after(&[commit]), "{commit}");
    }

    let Readers { cluster, .. } = readers;
    cluster.ok("view drop by_tag");
    let fill = "INSERT INTO items (tenant, id, tag, note) SELECT 3, n, n, repeat('x', 1000000) FROM generate_series(1, 10) n";
    cluster.sql(1, fill);
    cluster.ok("feed --name large");
    cluster.sql(1, "UPDATE items SET id = id + 1 WHERE tenant = 3");
    let tags =
        |line: &Value| format!("{}{}{}", line["before"]["tag"], line["key"], line["after"]["tag"]);
    let given = Vec::from_iter(cluster.ok("feed --name large").json_lines().iter().map(tags));
    let tag = |n: u32| if (1..=10).contains(&n) { format!("\"{n}\"") } else { "null".into() };
    assert_eq!(
        given,
        Vec::from_iter((1..=11).map(|id| format!("{}[3,{id}]{}", tag(id), tag(id - 1))))
    );
}

fn ddl_that_changes_rows_is_announced_and_other_ddl_is_not(server: &'static Server) {
    let schema = format!(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (a int); CREATE TABLE spot (x int); {}",
        items(
            "n int, moods mood[], pair pair, spots spot[] DEFAULT '{(1)}', twice int GENERATED ALWAYS AS (id * 2) STORED,"
        )
    );
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 1, &schema));
    let fill = "INSERT INTO items (tenant, id, n, moods, pair) SELECT n, n, n, '{calm}', '(1)' FROM generate_series(1, 9) n";
    assert!(!readers.after(&[fill]));
    for ddl in [
        "ALTER TABLE items ADD extra int DEFAULT 7; DELETE FROM items WHERE id = 1",
        "ALTER TABLE items ALTER n TYPE int USING n + 1",
        "ALTER TABLE items ALTER n TYPE text",
        "ALTER TABLE items RENAME n TO m",
        "ALTER TABLE items DROP m",
        "ALTER TABLE items ALTER twice DROP EXPRESSION",
        "ALTER TYPE mood RENAME VALUE 'calm' TO 'quiet'",
        "ALTER TYPE pair ADD ATTRIBUTE b int",
        "ALTER TABLE spot ADD y int",
        "ALTER TABLE items ADD late int DEFAULT 1",
    ] {
        assert!(readers.after(&[ddl]), "{ddl}");
    }
    assert!(!readers.after(&[
        "VACUUM FULL items",
        "CLUSTER items USING items_pkey",
        "CREATE INDEX ON items (tag)",
        "CREATE TYPE other AS ENUM ()",
        "UPDATE items SET twice = 0",
    ]));
    assert!(
        !readers.after(&["ALTER TABLE items ALTER late SET NOT NULL, ALTER late SET DEFAULT 2"])
    );
    assert!(readers.after_unseen(&[
        "ALTER TABLE items RENAME late TO brief",
        "UPDATE items SET brief = 5",
        "ALTER TABLE items RENAME brief TO late",
    ]));
    assert!(readers.cluster.ok("log rs1").stdout.contains(r#""op":"alter_space"}"#));

    let cluster = &readers.cluster;
    let follower = Process::spawn(&mut cluster.command(&["feed", "--name", "sink", "--follow"]));
    cluster.sql(1, "ALTER TABLE items RENAME tag TO label");
    wait_for("the announcement", || follower.stdout().contains("alter_space").then_some(()));
    drop(follower);
    cluster.run("view wait by_tag").fails(1, &["no column \"tag\""]);
    cluster.run("view get by_tag a").fails(1, &["no column \"tag\""]);
    assert!(!cluster.ok("view status").stdout.contains("ready"));
    assert!(readers.after(&["ALTER TABLE items RENAME label TO tag"]));

    let bare = "ALTER TABLE items REPLICA IDENTITY DEFAULT; DELETE FROM items WHERE id = 2";
    assert!(readers.after(&[
        UNAIDED,
        "BEGIN",
        bare,
        "ALTER TABLE items REPLICA IDENTITY FULL",
        "COMMIT"
    ]));
    readers.cluster.sql(1, "DROP TABLE items");
    assert_eq!(readers.cluster.ok("feed --name sink").json()["op"], "alter_space");
    readers.cluster.run("view wait by_tag").fails(1, &["no table public.items"]);
}

fn a_view_follows_ddl_from_one_database_to_the_next(server: &'static Server) {
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 2, &items("n int,")));
    let rows = (1..=12).map(|n| format!("{{\"tenant\": {n}, \"id\": 1, \"n\": 1}}\n"));
    readers.cluster.file("rows", rows.collect::<String>());
    readers.cluster.ok("import items rows");
    let ddl = "ALTER TABLE items ALTER n TYPE int USING 2";
    readers.cluster.sql(1, ddl);
    readers.cluster.move_all_to(2);
    assert!(readers.check("the first database"));
    readers.cluster.sql(2, ddl);
    readers.cluster.ok("view verify by_tag");
    assert!(readers.check("the second database"));
}

fn partition(n: u32) -> String {
    format!("CREATE TABLE p{n} PARTITION OF items FOR VALUES FROM ({n}0) TO ({n}9)")
}

fn row(id: u32) -> String {
    format!("INSERT INTO items (tenant, id) VALUES (1, {id})")
}

fn readers_follow_partitions_that_come_and_go(server: &'static Server) {
    let schema = items("n int,").replace("id));", "id)) PARTITION BY RANGE (id);");
    let schema = format!("{schema}; {}; ALTER TABLE p1 REPLICA IDENTITY FULL", partition(1));
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 1, &schema));

    assert!(!readers.after(&[&partition(2), &row(10), &row(20), &row(21)]));
    let writes = "UPDATE items SET tag = 'b' WHERE id = 30; DELETE FROM items WHERE id = 31";
    assert!(!readers.after_unseen(&[UNAIDED, &partition(3), &row(30), &row(31), writes]));
    let guarded = "SELECT relreplident FROM pg_class WHERE relname = 'p3'";
    wait_for("the repair", || (readers.cluster.sql(1, guarded) == "f").then_some(()));
    assert!(!readers.check("the repair"));
    assert!(!readers.after(&[
        "VACUUM FULL items",
        "UPDATE items SET n = 1",
        "DELETE FROM items WHERE id = 21"
    ]));
    assert!(readers.after(&["ALTER TABLE items DETACH PARTITION p2"]));
    assert!(readers.after(&["ALTER TABLE items ATTACH PARTITION p2 FOR VALUES FROM (20) TO (29)"]));
    assert!(readers.after(&["DROP TABLE p3"]));
    assert!(readers.after_unseen(&[&partition(4), &row(40), "DROP TABLE p4"]));
    assert!(readers.after_unseen(&[UNAIDED, &partition(5), &row(50), "TRUNCATE p5", &row(51)]));
    assert!(readers.after(&[
        UNAIDED,
        "BEGIN",
        &partition(6),
        &row(60),
        "TRUNCATE p6",
        &row(61),
        "COMMIT"
    ]));
}

fn readers_go_on_after_a_table_or_its_key_is_renamed(server: &'static Server) {
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 1, &items("")));
    assert!(!readers.after(&[
        &row(1),
        "ALTER TABLE items RENAME TO goods",
        "UPDATE goods SET id = 2"
    ]));
    let write = "INSERT INTO goods (tenant, number) VALUES (1, 3)";
    readers.cluster.connect(1).sql(&format!("ALTER TABLE goods RENAME id TO number; {write}"));
    let has_new_name = || readers.cluster.ok("get items 1 3").json()["number"] == 3;
    wait_for("the space to take the new name", || has_new_name().then_some(()));
    let lines = readers.cluster.ok("log rs1").stdout;
    assert!(lines.contains(r#""key":[1,3]"#), "{lines}");
    assert!(readers.check("the rename"));
    assert!(!readers.after(&["UPDATE goods SET number = number + 10"]));
}

#[needs(postgres_18)]
#[test]
fn a_table_with_a_virtual_column_has_whole_before_images() {
    let server = Server::shared(18);
    let schema = format!(
        "CREATE TABLE items ({KEY}, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL, tag text DEFAULT 'a',
            big text DEFAULT repeat('x', 9000), PRIMARY KEY (bucket_id, tenant, id));
        ALTER TABLE items ALTER big SET STORAGE EXTERNAL;
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF NEW.id = 1 THEN RETURN NULL; END IF;
            UPDATE items SET tag = 'nested' WHERE id = 9;
            RETURN NEW;
        END $$;
        CREATE TRIGGER meddle BEFORE UPDATE ON items FOR EACH ROW WHEN (NEW.id < 3) EXECUTE FUNCTION meddle()"
    );
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 1, &schema));
    assert!(!readers.after(&[
        "INSERT INTO items (tenant, id) SELECT 1, n FROM generate_series(1, 9) n",
        "UPDATE items SET tag = '\"b\", (c)' WHERE id < 5",
        "UPDATE items SET id = 14 WHERE id = 4",
        "DELETE FROM items WHERE id IN (1, 5)",
    ]));
    let deferrable = "bucket_id int, tenant int, v int GENERATED ALWAYS AS (1) VIRTUAL, PRIMARY KEY (bucket_id, tenant) DEFERRABLE";
    readers.cluster.sql(1, &format!("CREATE TABLE ranks ({deferrable})"));
    readers
        .cluster
        .run("space attach ranks --shard-key tenant")
        .fails(1, &["ranks", "NOT DEFERRABLE"]);
    readers.cluster.add(&schema);
    readers.cluster.move_all_to(2);
    assert!(!readers.check("the moves"));
}

fn text_with_no_utf8_form_does_not_stall_the_log(server: &'static Server) {
    for (encoding, byte) in [("SQL_ASCII", "e9"), ("WIN1252", "81")] {
        let database = |n: u32| {
            let name = format!("{}_{n}", encoding.to_lowercase());
            let create = format!(
                "CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"
            );
            server.psql(&server.url("postgres"), &create);
            server.psql(&server.url(&name), &items(""));
            server.url(&name)
        };
        let cluster = ProcessCluster::on_databases(server, [database(1)]);
        cluster.sql(1, &format!(r"INSERT INTO items VALUES (1, 1, 1, E'\x{byte}')"));
        cluster.run("space attach items --shard-key tenant").fails(1, &["items", "UTF-8"]);
        cluster.sql(1, "DELETE FROM items");
        let mut readers = Readers::of(cluster);
        let cluster = &readers.cluster;
        cluster
            .sql(1, &format!(r"INSERT INTO items (tenant, id, tag) VALUES (1, 1, E'caf\x{byte}')"));
        cluster.ok(r#"put items {"tenant":1,"id":2,"tag":"café"}"#);
        let lines = cluster.ok("feed --name sink --timeout 10").json_lines();
        assert_eq!((lines.len(), &lines[0]["op"]), (2, &"alter_space".into()));
        assert_eq!(lines[1]["after"]["tag"], "café");
        for read in ["get items 1 1", "export items", "backup dir", "view wait by_tag"] {
            cluster.run(read).fails(1, &[&format!("0x{byte}")]);
        }
        cluster.sql(1, "UPDATE items SET tag = 'cafe' WHERE id = 1");
        wait_for("the view", || cluster.run("view wait by_tag").status.success().then_some(()));
        assert!(readers.check("the text is mended"));

        let mut cluster = readers.cluster;
        if encoding == "SQL_ASCII" {
            cluster.sql(1, r"UPDATE items SET tag = E'\xe9' WHERE id = 1");
            let named = cluster.start_member(database(2));
            cluster.ok(&format!("replicaset add {named}"));
            cluster.move_all_to(2);
            assert_eq!(cluster.sql(2, "SELECT ascii(tag) FROM items WHERE id = 1"), "233");
        }
    }
}

fn a_timeout_ends_every_wait_for_a_stalled_log(server: &'static Server) {
    let mut readers = Readers::of(ProcessCluster::on_postgres(server, 1, &items("")));
    let mut psql = readers.cluster.connect(1);
    psql.sql("BEGIN; LOCK bucketry._log IN EXCLUSIVE MODE");
    readers.cluster.sql(1, &row(1));
    let started = Instant::now();
    let waits =
        ["feed --name sink", "feed --snapshot", "log rs1", "view wait by_tag"].map(|line| {
            let words = Vec::from_iter(line.split(' ').chain(["--timeout", "2"]));
            Process::spawn(&mut readers.cluster.command(&words))
        });
    for mut wait in waits {
        wait.wait().fails(1, &["stands still"]);
    }
    assert!(started.elapsed() < Duration::from_secs(20));
    psql.sql("COMMIT");
    assert!(!readers.check("the stall"));
}
