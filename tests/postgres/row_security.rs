//! Row security hides no row from Bucketry.

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::ProcessCluster;
use bucketry_testkit::wait_for;

on_each_version!(under_row_security_a_command_sees_every_row_or_fails);

const TABLES: &str = "
    CREATE TABLE orders (bucket_id int, tenant int, note text, PRIMARY KEY (bucket_id, tenant));
    ALTER TABLE orders REPLICA IDENTITY FULL;
    CREATE TABLE notes (LIKE orders INCLUDING ALL);
    ALTER TABLE notes REPLICA IDENTITY FULL";

fn under_row_security_a_command_sees_every_row_or_fails(server: &'static Server) {
    server.create_role("screened");
    let url = || server.database_of("screened", TABLES) + "?options=-crow_security%3Don";
    let cluster = ProcessCluster::on_databases(server, [url(), url()]);
    cluster.ok("space attach orders --shard-key tenant");
    cluster.file("rows", String::from_iter((1..=20).map(|n| format!("{{\"tenant\": {n}}}\n"))));
    cluster.ok("import orders rows");
    for (replicaset, table) in [(1, "orders"), (2, "orders"), (1, "notes"), (2, "notes")] {
        let hide = format!(
            "ALTER TABLE {table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            CREATE POLICY own ON {table} USING (tenant = 1)"
        );
        cluster.sql(replicaset, &hide);
    }
    for line in [
        "count orders",
        "get orders 7",
        "delete orders 7",
        "export orders",
        "feed --snapshot",
        "backup early",
        "check",
        "bucket move 1 rs2",
    ] {
        cluster.run(line).fails(1, &["orders", "BYPASSRLS"]);
    }
    cluster.run("space attach notes --shard-key tenant").fails(1, &["notes", "BYPASSRLS"]);
    let status = cluster.run("status --json");
    assert!(
        status.stdout.contains("BYPASSRLS") && !status.stdout.contains("no_leader"),
        "{status:?}"
    );
    cluster.ok("view create copy --from orders --key tenant:int");

    server.psql(&server.url("postgres"), "ALTER ROLE screened BYPASSRLS");
    wait_for("the role's new right", || cluster.run("check").status.success().then_some(()));
    cluster.ok("space attach notes --shard-key tenant");
    cluster.move_all_to(2);
    assert_eq!(cluster.ok("count orders").stdout.trim(), "20");
    cluster.ok("view wait copy");
    for line in ["export orders", "view export copy"] {
        assert_eq!(cluster.ok(line).json_lines().len(), 20, "{line}");
    }
    wait_for("clean-up", || (cluster.sql(1, "SELECT count(*) FROM orders") == "0").then_some(()));
}
