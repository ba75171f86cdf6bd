//! No two databases give out the same number.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bucketry_testkit::postgres::{Server, output_of};
use bucketry_testkit::processes::{POSTGRES_BUCKETS, Process, ProcessCluster, run};
use bucketry_testkit::wait_for;
use serde_json::Value;

on_each_version!(
    numbers_never_repeat_as_databases_come_and_go,
    sequences_made_or_set_later_are_divided_and_ranges_of_their_own_are_kept,
    an_open_transaction_delays_a_new_database_and_no_writer_even_across_a_crash,
    a_sequence_that_the_role_cannot_alter_is_refused_by_name,
    restart_and_a_new_increment_repeat_no_number_even_with_no_member_running,
    a_sequence_that_is_set_back_goes_past_its_numbers_again,
    a_sequence_that_is_set_back_right_after_its_division_is_noticed,
    numbers_that_a_new_column_repeats_raise_an_alert_until_they_are_renumbered,
    numbers_that_setval_repeats_are_found_and_no_others,
    numbers_that_tenants_share_raise_no_alert_as_databases_come_and_go,
);

const SEQUENCES: &str = r#"
    CREATE SEQUENCE invoices;
    CREATE SEQUENCE of_domain;
    CREATE DOMAIN ticket AS integer DEFAULT nextval('of_domain');
    CREATE SEQUENCE down INCREMENT -3;
    CREATE SEQUENCE "it's ""cached""" CACHE 20;
    CREATE SEQUENCE blocks INCREMENT 50;
    CREATE SEQUENCE ring MINVALUE 5 MAXVALUE 3000 START 2990 CYCLE;
    CREATE SEQUENCE only_called;
    CREATE TABLE countries (id serial);
    CREATE TABLE numbers (by_text serial);
    CREATE TABLE orders (
        bucket_id int, tenant int, id bigserial, PRIMARY KEY (bucket_id, tenant, id),
        narrow smallint GENERATED ALWAYS AS IDENTITY (START 32000),
        invoice text DEFAULT 'INV-' || lpad(nextval('invoices')::text, 5, '0'),
        ticket ticket,
        by_text int DEFAULT nextval('numbers_by_text_seq'::text),
        down smallint DEFAULT nextval('down'),
        cached int DEFAULT nextval('"it''s ""cached"""'),
        block int DEFAULT nextval('blocks'),
        ring int DEFAULT nextval('ring'));
    ALTER TABLE orders REPLICA IDENTITY FULL"#;

const PLAIN: &str = "
    CREATE TABLE orders (bucket_id int, tenant int, id serial, PRIMARY KEY (bucket_id, tenant, id));
    ALTER TABLE orders REPLICA IDENTITY FULL";

const DEFINITIONS: &str = "
    SELECT sequencename, start_value, min_value, max_value, increment_by FROM pg_sequences
    WHERE schemaname = 'public' ORDER BY 1";

/// What `pg_dump --schema-only` gives of the application's sequences, types and tables.
pub fn dump(cluster: &ProcessCluster, replicaset: usize) -> String {
    let mut pg_dump = cluster.server().binaries.command("pg_dump");
    pg_dump.args(["--schema-only", "--exclude-schema=bucketry", "--no-publications"]);
    let dump = output_of(pg_dump.arg(cluster.url(replicaset)));
    let is_kept = |line: &&str| {
        !line.starts_with('\\') && !line.contains("bucketry") && !line.contains("WHEN TAG")
    };
    Vec::from_iter(dump.lines().filter(is_kept)).join("\n")
}

/// The numbers given out so far, each with its column.
#[derive(Default)]
struct Given(BTreeSet<(usize, String)>);

impl Given {
    #[track_caller]
    fn note(&mut self, rows: &str) {
        for (column, number) in rows.lines().flat_map(|row| row.split('|').enumerate()) {
            assert!(self.0.insert((column, number.into())), "column {column} repeats {number}");
        }
    }

    #[track_caller]
    fn draw(&mut self, cluster: &ProcessCluster, replicaset: usize, numbers: &str, rows: u32) {
        let sql = format!("SELECT {numbers} FROM generate_series(1, {rows})");
        self.note(&cluster.sql(replicaset, &sql));
    }

    /// Brings tenant 1 to the replicaset, and inserts rows there.
    #[track_caller]
    fn insert(&mut self, cluster: &ProcessCluster, replicaset: usize, rows: u32) {
        cluster.ok(&format!("bucket move {} rs{replicaset}", cluster.bucket_of("1")));
        let sql = format!(
            "INSERT INTO orders (tenant) SELECT 1 FROM generate_series(1, {rows})
            RETURNING id, narrow, invoice, ticket, by_text, down, cached, block / 50, ring, nextval('only_called')"
        );
        self.note(&cluster.sql(replicaset, &sql));
    }
}

fn numbers_never_repeat_as_databases_come_and_go(server: &'static Server) {
    let (mut cluster, mut given) =
        (ProcessCluster::on_postgres(server, 1, SEQUENCES), Given::default());
    let as_made = cluster.sql(1, DEFINITIONS);
    cluster.ok("space attach orders --shard-key tenant");
    assert_eq!(cluster.sql(1, DEFINITIONS), as_made, "nothing changes on one database");
    given.insert(&cluster, 1, 30);

    cluster.add(SEQUENCES);
    [2, 1].into_iter().for_each(|replicaset| given.insert(&cluster, replicaset, 30));
    let country = "INSERT INTO countries DEFAULT VALUES RETURNING id";
    assert_eq!([1, 2].map(|replicaset| cluster.sql(replicaset, country)), ["1", "1"]);

    cluster.add(&dump(&cluster, 2));
    [3, 1, 2].into_iter().for_each(|replicaset| given.insert(&cluster, replicaset, 20));
    let of_blocks = "SELECT seqincrement FROM pg_sequence WHERE seqrelid = 'blocks'::regclass";
    assert_eq!(cluster.sql(3, of_blocks), "150", "each takes a third, and no number is wasted");

    let remove = |cluster: &ProcessCluster, name: &str| {
        cluster.move_all_to(1);
        wait_for(name, || {
            cluster.run(&format!("replicaset remove {name}")).status.success().then_some(())
        });
    };
    given.insert(&cluster, 2, 30);
    remove(&cluster, "rs2");
    cluster.add(SEQUENCES);
    [4, 3, 1].into_iter().for_each(|replicaset| given.insert(&cluster, replicaset, 20));

    ["rs3", "rs4"].into_iter().for_each(|name| remove(&cluster, name));
    given.insert(&cluster, 1, 30);
    let falls = "SELECT count(*) FROM (SELECT narrow < lag(narrow) OVER (ORDER BY id) FROM orders) o (falls) WHERE falls";
    assert_eq!(cluster.sql(1, falls), "0", "a tenant's serial numbers keep rising");
    cluster.ok("space drop orders");
    assert_eq!(cluster.sql(1, DEFINITIONS), as_made, "one database has its sequences back");
}

fn sequences_made_or_set_later_are_divided_and_ranges_of_their_own_are_kept(
    server: &'static Server,
) {
    let own = |range: &str| format!("{PLAIN}; CREATE SEQUENCE ranged {range}");
    let renamed = "ALTER SEQUENCE orders_id_seq RENAME TO ids";
    let schemas = [own("MAXVALUE 999"), own(&format!("MINVALUE 1000 MAXVALUE 1999; {renamed}"))];
    let cluster =
        ProcessCluster::on_databases(server, schemas.map(|schema| server.database_with(&schema)));
    cluster.ok("space attach orders --shard-key tenant");
    let (mut given, id) = (Given::default(), "nextval(pg_get_serial_sequence('orders', 'id'))");
    [1, 2].into_iter().for_each(|replicaset| given.draw(&cluster, replicaset, id, 20));
    let ranged = "SELECT nextval('ranged'), nextval('ranged')";
    assert_eq!([1, 2].map(|replicaset| cluster.sql(replicaset, ranged)), ["1|2", "1000|1001"]);

    let mut given = Given::default();
    for bucket in [1, POSTGRES_BUCKETS] {
        let sql = format!(
            "INSERT INTO orders (tenant) SELECT {} FROM generate_series(1, 5);
            ALTER TABLE orders ADD a serial, ADD b int GENERATED ALWAYS AS IDENTITY;
            SELECT a, b FROM orders",
            cluster.tenant_in(bucket)
        );
        given.note(&cluster.sql(cluster.owner_of(bucket), &sql));
    }

    let await_increment = |name: &str, increment: &str| {
        let sql = format!(
            "SELECT increment FROM bucketry._stride WHERE sequence = '{name}'::regclass AND is_settled"
        );
        wait_for(name, || {
            [1, 2].iter().all(|at| cluster.sql(*at, &sql) == increment).then_some(())
        });
    };
    let mut given = Given::default();
    for at in [1, 2] {
        given.note(
            &cluster.sql(
                at,
                "CREATE SEQUENCE later; SELECT nextval('later') FROM generate_series(1, 20)",
            ),
        );
    }
    await_increment("later", "2");
    [2, 1].into_iter().for_each(|at| given.draw(&cluster, at, "nextval('later')", 20));
    cluster.sql(2, "ALTER SEQUENCE later INCREMENT 10");
    await_increment("later", "20");
    [2, 1].into_iter().for_each(|at| given.draw(&cluster, at, "nextval('later')", 20));

    // A migration that has reached only one database leaves the strides as they are.
    cluster.sql(1, "ALTER SEQUENCE later RENAME TO renamed");
    cluster.ok("space attach orders --shard-key tenant");
    given.draw(&cluster, 1, "nextval('renamed')", 40);
    given.draw(&cluster, 2, "nextval('later')", 20);
    cluster.sql(1, "ALTER SEQUENCE renamed RENAME TO later");

    // This puts the second database on the first one's numbers.
    let taken = cluster.sql(1, "SELECT last_value FROM later");
    cluster.sql(2, &format!("SELECT setval('later', {taken})"));
    cluster.ok("space attach orders --shard-key tenant");
    [2, 1].into_iter().for_each(|at| given.draw(&cluster, at, "nextval('later')", 20));
}

fn an_open_transaction_delays_a_new_database_and_no_writer_even_across_a_crash(
    server: &'static Server,
) {
    let schema = format!("{PLAIN}; CREATE SEQUENCE busy");
    let mut cluster = ProcessCluster::on_postgres(server, 2, &schema);
    cluster.ok("space attach orders --shard-key tenant");
    let add = format!("replicaset add {}", cluster.start_member(server.database_with(&schema)));
    let (mut given, mut open, done) =
        (Given::default(), cluster.connect(2), AtomicBool::new(false));
    // This locks the sequence without a write, for which the new database's slot would wait.
    given.note(&open.sql("SELECT nextval('busy')"));
    open.sql("BEGIN; SELECT currval('busy')");
    let writers = [1, 2].map(|replicaset| cluster.connect(replicaset));
    let draws = std::thread::scope(|scope| {
        let writers = writers.map(|mut writer| {
            let done = &done;
            scope.spawn(move || {
                writer.sql("SET lock_timeout = '3s'");
                let draw = || (!done.load(Relaxed)).then(|| writer.sql("SELECT nextval('busy')"));
                Vec::from_iter(std::iter::from_fn(draw))
            })
        });
        let _stop = StopOnDrop(&done);
        let _first = Process::spawn(&mut cluster.command(&Vec::from_iter(add.split(' '))));
        let narrowed = "SELECT seqincrement FROM pg_sequence WHERE seqrelid = 'busy'::regclass";
        wait_for("half of the change", || (cluster.sql(1, narrowed) == "6").then_some(()));
        cluster.members[0].restart();
        let alerts = || cluster.run("status --json").stdout;
        wait_for("the alert", || alerts().contains("sequence public.busy on rs2").then_some(()));
        open.sql("COMMIT");
        cluster.ok(&add);
        done.store(true, Relaxed);
        writers.map(|writer| writer.join().unwrap())
    });
    draws.iter().flatten().for_each(|number| given.note(number));
    (1..=3).for_each(|replicaset| given.draw(&cluster, replicaset, "nextval('busy')", 2000));
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn a_sequence_that_the_role_cannot_alter_is_refused_by_name(server: &'static Server) {
    server.create_role("numberer");
    let schema = format!(
        "{PLAIN}; ALTER TABLE orders OWNER TO numberer;
        CREATE SEQUENCE invoices; CREATE SEQUENCE loose; GRANT USAGE ON invoices TO numberer;
        ALTER TABLE orders ADD invoice int DEFAULT nextval('invoices');
        CREATE SCHEMA others; CREATE TABLE others.unrelated (id serial);
        GRANT EXECUTE ON FUNCTION pg_replication_origin_create, pg_replication_origin_session_setup,
            pg_replication_origin_session_reset TO numberer;
        DO $$ BEGIN EXECUTE format('GRANT CREATE ON DATABASE %I TO numberer', current_database()); END $$"
    );
    let urls = [(); 2].map(|()| server.database_with(&schema));
    let limited = |url: &String| url.replace("postgres@", "numberer@");
    let mut cluster = ProcessCluster::on_databases(server, [limited(&urls[0])]);
    let remedy = |name: &str| format!("ALTER SEQUENCE public.{name} OWNER TO numberer");
    let transfer = |name: &str| urls.iter().for_each(|url| drop(server.psql(url, &remedy(name))));

    cluster.run("space attach orders --shard-key tenant").fails(1, &[&remedy("invoices")]);
    transfer("invoices");
    cluster.ok("space attach orders --shard-key tenant");
    let named = cluster.start_member(limited(&urls[1]));
    run(&mut cluster.command(&["replicaset", "add", &named])).fails(1, &[&remedy("loose")]);
    transfer("loose");
    cluster.ok(&format!("replicaset add {named}"));
    let (mut given, numbers) = (Given::default(), "nextval('invoices'), nextval('loose')");
    [1, 2].into_iter().for_each(|replicaset| given.draw(&cluster, replicaset, numbers, 20));

    // This role has no event trigger, so the coordinator must notice a new sequence.
    let later = "CREATE SEQUENCE later; ALTER SEQUENCE later OWNER TO numberer";
    urls.iter().for_each(|url| drop(server.psql(url, later)));
    let is_divided =
        "SELECT count(*) FROM bucketry._stride WHERE sequence = 'later'::regclass AND is_settled";
    wait_for("a stride", || {
        [1, 2].iter().all(|at| cluster.sql(*at, is_divided) == "1").then_some(())
    });
    let mut given = Given::default();
    [1, 2].into_iter().for_each(|at| given.draw(&cluster, at, "nextval('later')", 20));
}

/// Two databases with `orders` attached, and a tenant of each.
fn two_databases(server: &'static Server, urls: [String; 2]) -> (ProcessCluster, [i64; 2]) {
    let cluster = ProcessCluster::on_databases(server, urls);
    cluster.ok("space attach orders --shard-key tenant");
    let buckets = [1, POSTGRES_BUCKETS];
    assert_eq!(buckets.map(|bucket| cluster.owner_of(bucket)), [1, 2]);
    let tenants = buckets.map(|bucket| cluster.tenant_in(bucket));
    (cluster, tenants)
}

fn insert(tenant: i64, rows: u32) -> String {
    format!(
        "INSERT INTO orders (tenant) SELECT {tenant} FROM generate_series(1, {rows}) RETURNING id"
    )
}

/// Runs SQL on both databases while the coordinator cannot look.
fn unseen(cluster: &mut ProcessCluster, sql: impl Fn(usize) -> String) -> [String; 2] {
    cluster.members.iter_mut().for_each(|member| member.process.kill());
    let rows = [1, 2].map(|at| cluster.sql(at, &sql(at)));
    cluster.members.iter_mut().for_each(|member| member.restart());
    rows
}

fn repeat_alerts(cluster: &ProcessCluster) -> Vec<Value> {
    let status = cluster.run("status --json").json();
    let alerts = status["alerts"].as_array().unwrap().iter();
    alerts.filter(|alert| alert["code"] == "sequence_repeated").cloned().collect()
}

/// Returns the problems of a check that must fail for repeats in exactly these columns.
#[track_caller]
fn assert_repeats(cluster: &ProcessCluster, columns: &[&str]) -> Vec<Value> {
    let problems = cluster.run("check --json").fails(1, &[]).json()["problems"].clone();
    let problems = problems.as_array().unwrap().clone();
    assert_eq!(problems.len(), columns.len(), "{problems:?}");
    for (problem, column) in problems.iter().zip(columns) {
        assert_eq!(problem["kind"], "repeated_numbers");
        assert!(problem["cause"].as_str().unwrap().ends_with(column), "{problem}");
    }
    wait_for("the alerts", || (repeat_alerts(cluster).len() == columns.len()).then_some(()));
    problems
}

/// Runs each line of the remedies' SQL on the database that the line before it names.
fn renumber(cluster: &ProcessCluster, problems: &[Value]) {
    for problem in problems {
        let lines = Vec::from_iter(problem["remedy"].as_str().unwrap().lines());
        for pair in lines.windows(2) {
            if let Some(replicaset) = pair[0].strip_prefix("-- on rs") {
                cluster.sql(replicaset.parse().unwrap(), pair[1]);
            }
        }
    }
    cluster.ok("check");
    assert_eq!(repeat_alerts(cluster), [] as [Value; 0]);
}

fn restart_and_a_new_increment_repeat_no_number_even_with_no_member_running(
    server: &'static Server,
) {
    let schema = format!("{PLAIN}; ALTER TABLE orders ADD n int GENERATED ALWAYS AS IDENTITY");
    let (mut cluster, tenants) =
        two_databases(server, [(); 2].map(|()| server.database_with(&schema)));
    cluster.members.iter_mut().for_each(|member| member.process.kill());
    let mut given = Given::default();
    for change in [
        "ALTER SEQUENCE orders_id_seq RESTART 100; ALTER TABLE orders ALTER n RESTART 100",
        "ALTER SEQUENCE orders_id_seq INCREMENT 1; ALTER TABLE orders ALTER n SET INCREMENT BY 3",
    ] {
        for at in [1, 2] {
            cluster.sql(at, change);
            for (at, tenant) in (1..).zip(tenants) {
                given.note(&cluster.sql(at, &format!("{}, n", insert(tenant, 10))));
            }
        }
    }
    cluster.members.iter_mut().for_each(|member| member.restart());
    cluster.ok("check");
    let increments = "SELECT increment_by FROM pg_sequences WHERE schemaname = 'public' ORDER BY 1";
    assert_eq!([1, 2].map(|at| cluster.sql(at, increments)), ["2\n6", "2\n6"]);
    for (at, tenant) in (1..).zip(tenants) {
        given.note(&cluster.sql(at, &format!("{}, n", insert(tenant, 10))));
    }
}

fn a_sequence_that_is_set_back_goes_past_its_numbers_again(server: &'static Server) {
    let (mut cluster, tenants) =
        two_databases(server, [(); 2].map(|()| server.database_with(PLAIN)));
    let mut given = Given::default();
    // The coordinator never sees how far the sequences got.
    let set_back = |at: usize| {
        format!(
            "{}; DO $$ BEGIN PERFORM setval('orders_id_seq', 1); END $$",
            insert(tenants[at - 1], 20)
        )
    };
    unseen(&mut cluster, set_back).iter().for_each(|rows| given.note(rows));
    cluster.ok("check");
    (1..).zip(tenants).for_each(|(at, tenant)| given.note(&cluster.sql(at, &insert(tenant, 20))));

    // This one stays within its stride.
    cluster.ok("check");
    cluster.sql(1, "SELECT setval('orders_id_seq', min(id)) FROM orders");
    cluster.ok("check");
    (1..).zip(tenants).for_each(|(at, tenant)| given.note(&cluster.sql(at, &insert(tenant, 20))));
}

fn a_sequence_that_is_set_back_right_after_its_division_is_noticed(server: &'static Server) {
    let (mut cluster, tenants) =
        two_databases(server, [(); 2].map(|()| server.database_with(PLAIN)));
    cluster.members.iter_mut().for_each(|member| member.process.kill());
    let digest = || cluster.sql(1, "SELECT bucketry._sequence_digest()");
    let divide = |is_settled: bool| {
        let stride = format!("ROW(sequence, step, increment, residue, wrap, {is_settled})");
        cluster.sql(1, &format!("SELECT bucketry._set_stride({stride}, 0) FROM bucketry._stride"));
    };
    divide(false);
    cluster.sql(1, &insert(tenants[0], 20));
    // A check that waits for a division under way records this digest as the one in order.
    let in_order = digest();
    divide(true);
    cluster.sql(1, "SELECT setval('orders_id_seq', min(id)) FROM orders");
    assert_ne!(digest(), in_order);
}

fn numbers_that_a_new_column_repeats_raise_an_alert_until_they_are_renumbered(
    server: &'static Server,
) {
    server.create_role("migrator");
    let urls = [(); 2].map(|()| server.database_of("migrator", PLAIN));
    let (mut cluster, tenants) = two_databases(server, urls);
    cluster.sql(1, &insert(tenants[0], 5));
    cluster.sql(2, &insert(tenants[1], 8));
    let migration = "CREATE SEQUENCE codes; ALTER TABLE orders ADD a serial,
        ADD b int GENERATED ALWAYS AS IDENTITY, ADD c text DEFAULT 'C-' || nextval('codes')";
    unseen(&mut cluster, |_| migration.into());
    let columns = ["orders.a", "orders.b", "orders.c"];
    assert_repeats(&cluster, &columns);

    // Neither a new coordinator nor rows that come together end it, and no database takes it away.
    for line in ["replicaset weight rs1 0", "rebalance resume", "rebalance wait"] {
        cluster.ok(line);
    }
    cluster.members.iter_mut().for_each(|member| member.restart());
    wait_for("the alerts", || (repeat_alerts(&cluster).len() == 3).then_some(()));
    wait_for("the refusal", || {
        cluster.run("replicaset remove rs1").fails(1, &[]).stderr.contains("orders.a").then_some(())
    });
    renumber(&cluster, &assert_repeats(&cluster, &columns));
    let distinct = "SELECT count(DISTINCT a), count(DISTINCT b), count(DISTINCT c) FROM orders";
    assert_eq!(cluster.sql(2, distinct), "13|13|13");
    cluster.ok("replicaset remove rs1");
}

fn numbers_that_setval_repeats_are_found_and_no_others(server: &'static Server) {
    let (mut cluster, tenants) =
        two_databases(server, [(); 2].map(|()| server.database_with(PLAIN)));
    // The application's own number lies beyond the sequence's.
    for (at, tenant) in (1..).zip(tenants) {
        cluster.sql(at, &format!("INSERT INTO orders (tenant, id) VALUES ({tenant}, 900000000)"));
    }
    let set = |to: [u32; 2]| {
        move |at: usize| {
            format!(
                "SELECT setval('orders_id_seq', {}); {}",
                to[at - 1],
                insert(tenants[at - 1], 5)
            )
        }
    };
    unseen(&mut cluster, set([100, 200]));
    cluster.ok("check");

    unseen(&mut cluster, set([1000, 1004]));
    renumber(&cluster, &assert_repeats(&cluster, &["orders.id"]));
    let ids =
        "SELECT string_agg(id::text, ' ' ORDER BY id) FROM orders WHERE id BETWEEN 1000 AND 1014";
    assert_eq!([1, 2].map(|at| cluster.sql(at, ids)), ["1002 1004 1006 1008 1010", "1012 1014"]);
    assert_eq!(cluster.sql(2, "SELECT count(*), max(id) FROM orders"), "11|900000000");
}

fn numbers_that_tenants_share_raise_no_alert_as_databases_come_and_go(server: &'static Server) {
    let mut cluster = ProcessCluster::on_postgres(server, 1, PLAIN);
    let rows = "SELECT setval('orders_id_seq', 50); INSERT INTO orders
        SELECT bucketry.bucket_id(t), t, n FROM generate_series(1, 20) t, generate_series(1, 5) n";
    cluster.sql(1, rows);
    cluster.ok("space attach orders --shard-key tenant");
    for replicaset in [2, 3] {
        cluster.add(PLAIN);
        cluster.ok(&format!("bucket move {replicaset} rs{replicaset}"));
        cluster.sql(replicaset, &insert(cluster.tenant_in(replicaset as u32), 5));
        cluster.ok("check");
    }
    cluster.move_all_to(1);
    wait_for("the removal", || cluster.run("replicaset remove rs2").status.success().then_some(()));
    cluster.ok("check");
    cluster.ok("backup dir");
    let mut restored = ProcessCluster::empty_on(server);
    let named = [(); 2].map(|()| restored.start_member(server.database_with(PLAIN)));
    let backup = cluster.member_dir(0).with_file_name("dir");
    restored.ok(&format!("restore {} {}", backup.display(), named.join(" ")));
    restored.ok("check");
}
