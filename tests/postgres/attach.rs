//! What `space attach` accepts, and what holds once it has returned.

use crate::cluster::PostgresCluster;
use crate::server::Server;

on_each_version!(an_attached_table_takes_plain_sql_and_moves);

const ORDERS: &str = "
    CREATE TABLE orders (bucket_id int, tenant int, id int, note text, PRIMARY KEY (bucket_id, tenant, id));
    ALTER TABLE orders REPLICA IDENTITY FULL";

fn an_attached_table_takes_plain_sql_and_moves(server: &'static Server) {
    let mut cluster = PostgresCluster::start(server, 1, ORDERS);
    cluster.ok("space attach orders --shard-key tenant");
    cluster
        .connect(1)
        .sql("INSERT INTO orders (tenant, id) SELECT n, n FROM generate_series(1, 20) n");
    cluster.add(ORDERS);
    cluster.move_all_to(2);
    assert_eq!(cluster.sql(2, "SELECT count(*) FROM orders"), "20");
}
