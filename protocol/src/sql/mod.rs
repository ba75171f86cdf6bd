//! Connections to PostgreSQL, for the engine and for routers that run SQL themselves.

mod connection;
mod database;
mod handle;
mod pool;
mod tls;
mod uuid;

pub use connection::{Connection, Params, error_of_state};
pub use database::Database;
pub use handle::{Sql, Transaction};
pub use pool::{Lease, Pool};
pub use tokio_postgres::Row;
pub use tokio_postgres::types::{FromSql, ToSql};
