//! A backup of attached tables restores whole.

use std::collections::BTreeSet;
use std::path::Path;

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{Output, Process, ProcessCluster, run};

use crate::sequences::dump;

on_each_version!(
    a_restore_brings_back_names_rows_and_sequences_and_fires_nothing,
    a_backup_under_writes_restores_each_bucket_as_of_one_moment,
);

const SHOP: &str = r#"
    CREATE SCHEMA "Shop";
    CREATE SEQUENCE invoices;
    CREATE SEQUENCE only_called INCREMENT -1;
    CREATE TABLE fired (what text);
    CREATE TABLE "Shop"."LineItems" (
        bucket_id int, tenant int, id int GENERATED ALWAYS AS IDENTITY, order_id int,
        PRIMARY KEY (bucket_id, tenant, id));
    CREATE TABLE orders (
        bucket_id int, tenant int, id serial, PRIMARY KEY (bucket_id, tenant, id),
        number smallint GENERATED ALWAYS AS IDENTITY, invoice text DEFAULT 'INV-' || nextval('invoices'),
        follows int, first_item int, note text,
        FOREIGN KEY (bucket_id, tenant, follows) REFERENCES orders,
        FOREIGN KEY (bucket_id, tenant, first_item) REFERENCES "Shop"."LineItems");
    ALTER TABLE "Shop"."LineItems" ADD FOREIGN KEY (bucket_id, tenant, order_id) REFERENCES orders ON DELETE CASCADE;
    CREATE TABLE notes (bucket_id int, tenant int, id int, PRIMARY KEY (bucket_id, tenant, id));
    ALTER TABLE "Shop"."LineItems" REPLICA IDENTITY FULL;
    ALTER TABLE orders REPLICA IDENTITY FULL;
    ALTER TABLE notes REPLICA IDENTITY FULL;
    CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.fired VALUES (TG_OP); NEW.note := concat(NEW.note, ''!''); RETURN NEW; END';
    CREATE TRIGGER own BEFORE INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION fire()"#;

/// Each order follows the next, and refers to an item that refers to it.
const FILL: &str = r#"
    WITH items AS (
        INSERT INTO "Shop"."LineItems" (tenant, order_id) SELECT n % 10, n FROM generate_series(1, 100) n)
    INSERT INTO orders (tenant, follows, first_item)
    SELECT n % 10, CASE WHEN n <= 90 THEN n + 10 END, n FROM generate_series(1, 100) n;
    INSERT INTO notes (tenant, id) VALUES (1, 1)"#;

const NUMBERS: &str = r#"
    SELECT nextval('orders_id_seq'), nextval('orders_number_seq'), nextval('invoices'),
        -nextval('only_called'), nextval('"Shop"."LineItems_id_seq"')
    FROM generate_series(1, 10)"#;

/// Members that wait, each in front of a database in which `schema` has run.
fn waiting(server: &'static Server, replicasets: usize, schema: &str) -> ProcessCluster {
    let mut cluster = ProcessCluster::empty_on(server);
    (0..replicasets).for_each(|_| drop(cluster.start_member(server.database_with(schema))));
    cluster
}

fn restore(cluster: &ProcessCluster, backup: &Path) -> Output {
    let named = cluster.members.iter().map(|it| format!("{}={}", it.replicaset, it.address));
    run(cluster.command(&["restore"]).arg(backup).args(named))
}

fn exported(cluster: &ProcessCluster, space: &str) -> BTreeSet<String> {
    let export = run(&mut cluster.command(&["export", space])).ok();
    export.stdout.lines().map(str::to_owned).collect()
}

fn a_restore_brings_back_names_rows_and_sequences_and_fires_nothing(server: &'static Server) {
    let mut old = ProcessCluster::on_postgres(server, 1, SHOP);
    for table in [r#""Shop"."LineItems""#, "orders", "public.notes"] {
        run(&mut old.command(&["space", "attach", table, "--shard-key", "tenant"])).ok();
    }
    old.sql(1, FILL);
    old.ok("view create by_invoice --from orders --key invoice");
    old.add(SHOP);
    old.ok(&format!("bucket move {} rs2", old.bucket_of("1")));
    old.sql(2, "INSERT INTO orders (tenant, id) VALUES (1, 5000)");
    let numbers = |rows: String| -> Vec<Vec<i64>> {
        let row = |row: &str| row.split('|').map(|number| number.parse().unwrap()).collect();
        rows.lines().map(row).collect()
    };
    let given = [1, 2, 2].map(|replicaset| numbers(old.sql(replicaset, NUMBERS))).concat();
    let mut furthest =
        Vec::from_iter((0..5).map(|at| given.iter().map(|row| row[at]).max().unwrap()));
    furthest[0] = 5000;
    let backup = old.member_dir(9);
    run(old.command(&["backup"]).arg(&backup)).ok();

    let (three, one) =
        (waiting(server, 3, SHOP), ProcessCluster::on_postgres(server, 1, &dump(&old, 2)));
    one.ok("space attach public.orders --shard-key tenant");
    one.sql(1, "INSERT INTO notes VALUES (bucketry.bucket_id(7), 7, 7)");
    restore(&one, &backup).fails(1, &["has rows in public.notes"]);
    one.sql(1, "TRUNCATE notes");
    for (new, orders) in [(&three, "orders"), (&one, "public.orders")] {
        restore(new, &backup).ok();
        restore(new, &backup).ok();
        assert_eq!(exported(new, orders), exported(&old, "orders"));
        for space in ["Shop.LineItems", "public.notes"] {
            assert_eq!(exported(new, space), exported(&old, space));
        }
        new.ok("view wait by_invoice");
        assert_eq!(new.ok("view export by_invoice").json_lines().len(), 101);
        let mut seen = BTreeSet::new();
        for replicaset in 1..=new.members.len() {
            assert_eq!(new.sql(replicaset, "SELECT count(*) FROM fired"), "0");
            for (at, number) in
                numbers(new.sql(replicaset, NUMBERS)).iter().flat_map(|row| row.iter().enumerate())
            {
                assert!(
                    *number > furthest[at] && seen.insert((at, *number)),
                    "{number} in column {at}"
                );
            }
        }
    }
    assert_eq!(one.sql(1, "SELECT DISTINCT abs(seqincrement) FROM pg_sequence"), "1");
}

/// The bucket has several pages, and the writer passes unique values from the first to the last.
fn a_backup_under_writes_restores_each_bucket_as_of_one_moment(server: &'static Server) {
    let schema = "
        CREATE TABLE parents (bucket_id int, tenant int, id int, seat int, filler text,
            PRIMARY KEY (bucket_id, tenant, id), UNIQUE (bucket_id, seat));
        CREATE TABLE children (bucket_id int, tenant int, id int, PRIMARY KEY (bucket_id, tenant, id),
            FOREIGN KEY (bucket_id, tenant, id) REFERENCES parents);
        ALTER TABLE parents REPLICA IDENTITY FULL;
        ALTER TABLE children REPLICA IDENTITY FULL";
    let old = ProcessCluster::on_postgres(server, 1, schema);
    old.ok("space attach parents --shard-key tenant");
    old.ok("space attach children --shard-key tenant");
    old.sql(
        1,
        "INSERT INTO parents (tenant, id, seat, filler)
        SELECT 1, n, n, repeat('x', CASE WHEN n BETWEEN 2 AND 59 THEN 100000 END) FROM generate_series(1, 60) n;
        CREATE TABLE stop ()",
    );
    let write = "DO $$ BEGIN FOR n IN 61 .. 100000 LOOP
        EXIT WHEN EXISTS (SELECT FROM stop);
        UPDATE parents SET seat = n + 1 WHERE id = 1;
        UPDATE parents SET seat = n WHERE id = 60;
        INSERT INTO parents (tenant, id) VALUES (1, n);
        INSERT INTO children (tenant, id) VALUES (1, n);
        COMMIT;
        PERFORM pg_sleep(0.002);
    END LOOP; END $$";
    let mut writer =
        Process::spawn(server.binaries.command("psql").args([old.url(1), "-Xc", write]));
    let backup = old.member_dir(9);
    run(old.command(&["backup"]).arg(&backup)).ok();
    old.sql(1, "INSERT INTO stop DEFAULT VALUES");
    writer.wait().ok();

    let new = waiting(server, 1, schema);
    restore(&new, &backup).ok();
    let last = "SELECT max(id) FROM children";
    let state = "
        SELECT (SELECT max(id) FROM parents), (SELECT count(*) FROM parents), (SELECT count(*) + 60 FROM children),
            (SELECT seat - 1 FROM parents WHERE id = 1), (SELECT seat FROM parents WHERE id = 60)";
    assert_eq!(new.sql(1, state), vec![new.sql(1, last); 5].join("|"));
}
