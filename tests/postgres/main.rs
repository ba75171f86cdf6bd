//! The real binary in front of an application's own tables, on the oldest and the newest PostgreSQL.

/// Makes a test for each version of PostgreSQL out of functions that take a shared server.
macro_rules! on_each_version {
    ($($promise:ident),+ $(,)?) => {$(
        mod $promise {
            #[test]
            fn on_15() {
                bucketry_testkit::postgres::Server::shared(15).into_iter().for_each(super::$promise);
            }

            #[test]
            fn on_18() {
                bucketry_testkit::postgres::Server::shared(18).into_iter().for_each(super::$promise);
            }
        }
    )+};
}

mod attach;
pub mod cluster;
mod connections;
mod ddl;
mod feeds;
mod guard;
mod keys;
mod restore;
mod row_security;
mod sequences;
mod settings;
mod slots;
mod standbys;
mod values;
