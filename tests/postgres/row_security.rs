//! Row security hides no row from Bucketry.

use bucketry_testkit::postgres::Server;
use bucketry_testkit::processes::eventually;

use crate::cluster::{PostgresCluster, new_database};

on_each_version!(under_row_security_a_command_sees_every_row_or_fails);

const TABLES: &str = "
    CREATE TABLE orders (bucket_id int, tenant int, note text, PRIMARY KEY (bucket_id, tenant));
    ALTER TABLE orders REPLICA IDENTITY FULL;
    CREATE TABLE notes (LIKE orders INCLUDING ALL);
    ALTER TABLE notes REPLICA IDENTITY FULL";

/// Makes a role with the least that a member needs.
pub fn create_role(server: &Server, role: &str) {
    let sql = format!(
        "CREATE ROLE {role} LOGIN REPLICATION; GRANT SET ON PARAMETER session_replication_role TO {role}"
    );
    server.psql(&server.url("postgres"), &sql);
}

/// Makes a database in which the role has run `schema`, and returns the role's URL.
pub fn database_of(server: &Server, role: &str, schema: &str) -> String {
    let sql = format!(
        "DO $$ BEGIN EXECUTE format('ALTER DATABASE %I OWNER TO {role}', current_database()); END $$;
        GRANT EXECUTE ON FUNCTION pg_replication_origin_create, pg_replication_origin_session_setup,
            pg_replication_origin_session_reset TO {role};
        SET ROLE {role}; {schema}"
    );
    new_database(server, &sql).replace("//postgres@", &format!("//{role}@"))
}

fn under_row_security_a_command_sees_every_row_or_fails(server: &'static Server) {
    create_role(server, "screened");
    let url = || database_of(server, "screened", TABLES) + "?options=-crow_security%3Don";
    let cluster = PostgresCluster::on(server, [url(), url()]);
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
    eventually("the role's new right", || cluster.run("check").status.success().then_some(()));
    cluster.ok("space attach notes --shard-key tenant");
    cluster.move_all_to(2);
    assert_eq!(cluster.ok("count orders").stdout.trim(), "20");
    cluster.ok("view wait copy");
    for line in ["export orders", "view export copy"] {
        assert_eq!(cluster.ok(line).json_lines().len(), 20, "{line}");
    }
    eventually("clean-up", || (cluster.sql(1, "SELECT count(*) FROM orders") == "0").then_some(()));
}
