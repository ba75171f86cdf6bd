//! The real binary in front of an application's own tables, on the oldest and the newest PostgreSQL.

/// Makes a test for each version of PostgreSQL out of functions that take a shared server.
macro_rules! on_each_version {
    ($($promise:ident),+ $(,)?) => {$(
        mod $promise {
            #[bucketry_needs::needs(postgres_15)]
            #[test]
            fn on_15() {
                super::$promise(bucketry_testkit::postgres::Server::shared(15));
            }

            #[bucketry_needs::needs(postgres_18)]
            #[test]
            fn on_18() {
                super::$promise(bucketry_testkit::postgres::Server::shared(18));
            }
        }
    )+};
}

mod adopt;
mod attach;
mod connections;
mod databases;
mod ddl;
mod drivers;
mod feeds;
mod gateway;
mod guard;
mod keys;
mod managed;
mod restore;
mod row_security;
mod sequences;
mod settings;
mod slots;
mod standbys;
mod values;

/// The SQL for a table with a column `bucket_id`, with a key of (tenant, id) and these further columns.
fn table(name: &str, more: &str) -> String {
    format!(
        "CREATE TABLE {name} (bucket_id int, tenant int, id int, PRIMARY KEY (bucket_id, tenant, id), {more});
        ALTER TABLE {name} REPLICA IDENTITY FULL;"
    )
}
