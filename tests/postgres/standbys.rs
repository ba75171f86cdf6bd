//! Moves wait for asynchronous standbys, and callers do not.

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::{Process, ProcessCluster};
use bucketry_testkit::wait_for;

on_each_version!(a_source_keeps_its_rows_until_the_standbys_have_the_hand_over);

const ORDERS: &str = "
    CREATE TABLE orders (bucket_id int, tenant int, note text, PRIMARY KEY (bucket_id, tenant));
    ALTER TABLE orders REPLICA IDENTITY FULL";

/// `rs1` starts with buckets 1 and 2. `rs2` has the others, and the standby.
fn a_source_keeps_its_rows_until_the_standbys_have_the_hand_over(shared: &'static Server) {
    let primary = Server::start(&shared.binaries, "");
    primary.create_role("app");
    let urls = [shared.database_with(ORDERS), primary.database_of("app", ORDERS)];
    let (mut standby, admin) = (primary.standby("spare", ""), primary.url("postgres"));
    let cluster = ProcessCluster::on_databases(shared, urls);
    cluster.ok("space attach orders --shard-key tenant");
    cluster.file(
        "rows",
        String::from_iter((1..=100).map(|n| format!("{{\"tenant\": {}}}\n", n * 7919))),
    );
    cluster.ok("import orders rows");
    let has_rows = |replicaset, bucket: u32| {
        let sql = format!("SELECT EXISTS (SELECT FROM orders WHERE bucket_id = {bucket})");
        cluster.sql(replicaset, &sql) == "t"
    };
    assert!(has_rows(1, 1) && has_rows(1, 2) && has_rows(2, 3));
    let stays_until_status_says = |replicaset, bucket, parts: &[&str]| {
        wait_for(parts[0], || {
            let status = cluster.run("status --json").stdout;
            assert!(has_rows(replicaset, bucket), "bucket {bucket} is deleted: {status}");
            parts.iter().all(|part| status.contains(part)).then_some(())
        });
    };
    let leaves = |replicaset, bucket| {
        wait_for("the clean-up", || (!has_rows(replicaset, bucket)).then_some(()));
    };

    // The standby is known by its slot alone.
    standby.crash();
    let mut outward = Process::spawn(&mut cluster.command(&["bucket", "move", "3", "rs1"]));
    cluster.ok("bucket move 1 rs2");
    stays_until_status_says(
        1,
        1,
        &["postgres_standby_behind", "pg_drop_replication_slot('spare')"],
    );
    assert_eq!(cluster.owner_of(3), 2);
    cluster
        .sql(2, "SELECT bucketry.guard(3); UPDATE orders SET note = 'served' WHERE bucket_id = 3");
    standby.launch();
    outward.wait().ok();
    leaves(1, 1);

    // Without a slot, this role cannot see how far it is.
    standby.crash();
    let drop_slot = "SELECT pg_drop_replication_slot(slot_name) IS NOT NULL
        FROM pg_replication_slots WHERE slot_name = 'spare' AND NOT active";
    wait_for("the slot", || (primary.psql(&admin, drop_slot) == "t").then_some(()));
    standby.append("postgresql.conf", "primary_slot_name = ''");
    standby.launch();
    let noted = "SELECT count(*) FROM bucketry._standby WHERE slot IS NULL";
    wait_for("the standby", || (cluster.sql(2, noted) == "1").then_some(()));
    cluster.ok("bucket move 2 rs2");
    stays_until_status_says(1, 2, &["GRANT pg_read_all_stats"]);
    primary.psql(&admin, "GRANT pg_read_all_stats TO app");
    leaves(1, 2);

    // It is remembered after it has gone.
    standby.crash();
    cluster.ok("bucket move 3 rs2");
    stays_until_status_says(1, 3, &["DELETE FROM bucketry._standby"]);
    cluster.sql(2, "DELETE FROM bucketry._standby");
    leaves(1, 3);
}
