//! Ordinary DDL on attached tables, while the application writes.

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{Process, ProcessCluster};
use bucketry_testkit::wait_for;
use serde_json::json;

use crate::table;

on_each_version!(
    no_ordinary_ddl_breaks_a_write_while_no_member_runs,
    a_renamed_table_and_key_are_followed_and_move,
    a_table_with_generated_columns_takes_writes_and_moves,
    a_new_partition_is_guarded_without_a_superuser,
    a_move_outlives_a_space_that_is_dropped_under_it,
);

fn no_ordinary_ddl_breaks_a_write_while_no_member_runs(server: &'static Server) {
    let mut cluster = ProcessCluster::on_postgres(server, 1, &table("orders", "n int"));
    cluster.ok("space attach orders --shard-key tenant");
    cluster.members[0].process.stop();
    // One session, since it keeps its plans.
    let mut application = cluster.connect(1);
    for (id, ddl) in (1..).zip([
        "SELECT",
        "ALTER TABLE orders ALTER id TYPE bigint",
        "ALTER TABLE orders ALTER tenant TYPE bigint",
        "ALTER TABLE orders RENAME tenant TO old; ALTER TABLE orders ADD tenant int",
        "ALTER TABLE orders DROP tenant; ALTER TABLE orders RENAME old TO tenant",
        "ALTER TABLE orders RENAME id TO number",
        "ALTER TABLE orders RENAME tenant TO \"Shop's $$ \\ id\"",
        "ALTER TABLE orders ADD twice int GENERATED ALWAYS AS (n * 2) STORED",
        "CREATE UNIQUE INDEX ON orders (n)",
        "ALTER TABLE orders RENAME bucket_id TO shard",
    ]) {
        application.sql(ddl);
        let written = application.sql(&format!(
            "INSERT INTO orders VALUES (NULL, 7, {id}, -1), (NULL, 8, {id}, -2);
            UPDATE orders SET n = {id} WHERE n = -1; DELETE FROM orders WHERE n = -2;
            SELECT count(*) FROM orders o (b, t) WHERE b = bucketry.bucket_id(7) AND t = 7 AND n > 0"
        ));
        assert_eq!(written, id.to_string(), "{ddl}");
    }
    cluster.try_sql(1, "CREATE TABLE more () INHERITS (orders)").fails(1, &["cannot inherit"]);
    let misplaced = "INSERT INTO orders VALUES (bucketry.bucket_id(7) % 4 + 1, 7, 99)";
    cluster.try_sql(1, misplaced).fails(1, &["belongs to bucket"]);
}

fn a_renamed_table_and_key_are_followed_and_move(server: &'static Server) {
    let rename = r#"ALTER TABLE orders RENAME tenant TO "Shop's $$ \"; ALTER TABLE orders RENAME id TO a;
        ALTER TABLE orders ALTER a TYPE bigint; ALTER TABLE orders RENAME TO sales"#;
    let mut cluster = ProcessCluster::on_postgres(server, 2, &table("orders", "n int"));
    cluster.ok("space attach orders --shard-key tenant");
    let tenant = cluster.tenant_in(1);
    cluster.sql(1, &format!("INSERT INTO orders VALUES (NULL, {tenant}, 1, 5); {rename}"));
    let get = format!("get orders {tenant} 1");
    assert_eq!(cluster.ok(&get).json(), json!({"tenant": tenant, "id": 1, "n": 5}));
    cluster.run("bucket move 1 rs2").fails(1, &["make them alike"]);

    cluster.sql(2, rename);
    let renamed = json!({"Shop's $$ \\": tenant, "a": 1, "n": 5});
    wait_for("the new names", || (cluster.ok(&get).json() == renamed).then_some(()));
    cluster.add(&(table("orders", "n int") + rename));
    cluster.ok("bucket move 1 rs3");
    assert_eq!(cluster.sql(3, "SELECT n FROM sales"), "5");

    cluster.ok("space drop orders");
    cluster.sql(3, "UPDATE sales SET bucket_id = 99; TRUNCATE sales");
}

fn a_table_with_generated_columns_takes_writes_and_moves(server: &'static Server) {
    // Without `STORED`, version 18 makes the column virtual.
    let kind = if server.binaries.version >= 18 { "" } else { "STORED" };
    let column = format!("twice int GENERATED ALWAYS AS (n * 2) {kind}");
    let schema = table("stored", "n int, twice int GENERATED ALWAYS AS (n * 2) STORED")
        + &table("early", &format!("n int, {column}"))
        + &table("late", "n int")
        + &table("published", "n int, twice int GENERATED ALWAYS AS (n * 2) STORED");
    let cluster = ProcessCluster::on_postgres(server, 2, &schema);
    let (tables, tenant) = (["stored", "early", "late", "published"], cluster.tenant_in(1));
    for table in tables {
        cluster.ok(&format!("space attach {table} --shard-key tenant"));
    }
    cluster.sql(2, &format!("ALTER TABLE late ADD {column}"));
    let writes = tables.map(|table| {
        format!(
            "INSERT INTO {table} VALUES (NULL, {tenant}, 1, 1), (NULL, {tenant}, 2, 2);
            UPDATE {table} SET n = n + 1; DELETE FROM {table} WHERE id = 2;"
        )
    });
    let writes = writes.concat();
    let ddl = format!("ALTER TABLE late ADD {column}; CREATE PUBLICATION own FOR TABLE published");
    cluster.sql(1, &format!("{ddl}; SELECT bucketry.guard(1); {writes}"));
    cluster.ok("bucket move 1 rs2");
    for table in tables {
        assert_eq!(cluster.sql(2, &format!("SELECT id, twice FROM {table}")), "1|4");
        let left = format!("BEGIN; SELECT bucketry.guard_all(); SELECT count(*) FROM {table}");
        assert_eq!(cluster.sql(1, &left), "0");
    }
}

fn a_new_partition_is_guarded_without_a_superuser(server: &'static Server) {
    server.create_role("partitioner");
    let cluster = ProcessCluster::on_databases(server, [server.database_of("partitioner", "")]);
    cluster.sql(
        1,
        "CREATE TABLE events (bucket_id int, tenant int, day int, PRIMARY KEY (bucket_id, tenant, day))
            PARTITION BY LIST (day);
        ALTER TABLE events REPLICA IDENTITY FULL",
    );
    cluster.ok("space attach events --shard-key tenant");
    cluster.sql(1, "CREATE TABLE monday PARTITION OF events FOR VALUES IN (1)");
    cluster.ok(r#"put events {"tenant":1,"day":1}"#);
    let identity = "SELECT relreplident FROM pg_class WHERE relname = 'monday'";
    wait_for("the replica identity", || (cluster.sql(1, identity) == "f").then_some(()));
    cluster.try_sql(1, "TRUNCATE monday").fails(1, &["cannot truncate"]);
    cluster.sql(1, "ALTER TABLE events DETACH PARTITION monday; TRUNCATE monday");
}

fn a_move_outlives_a_space_that_is_dropped_under_it(server: &'static Server) {
    let cluster = ProcessCluster::on_postgres(server, 2, &table("orders", "n int"));
    cluster.ok("space attach orders --shard-key tenant");
    // The first move waits at its source, and the second at its target.
    for bucket in [1, 2] {
        let tenant = cluster.tenant_in(bucket);
        cluster.ok("space create notes --key tenant:int");
        cluster.ok(&format!(r#"put orders {{"tenant":{tenant},"id":1}}"#));
        cluster.ok(&format!(r#"put notes {{"tenant":{tenant}}}"#));
        let mut locker = cluster.connect(bucket as usize);
        locker.sql("BEGIN; LOCK orders");
        let args = ["bucket", "move", &bucket.to_string(), "rs2"];
        let mut mover = Process::spawn(&mut cluster.command(&args));
        let waits = "SELECT pg_stat_clear_snapshot(); SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE relation = 'orders'::regclass AND NOT granted AND query ~ 'SELECT min|^LOCK'";
        wait_for("the move to wait", || (locker.sql(waits) != "0").then_some(()));
        cluster.ok("space drop notes --yes");
        locker.sql("COMMIT");
        mover.wait().ok();
        assert_eq!(cluster.sql(2, "SELECT count(*) FROM orders"), bucket.to_string());
    }
}
