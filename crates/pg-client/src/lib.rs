//! Connections to PostgreSQL, for the engine and for routers that run SQL themselves.

mod connection;
mod database;
mod handle;
mod login;
mod parameters;
mod passfile;
mod pool;
mod socket;
mod tls;
mod verifier;

pub use connection::{Connection, Params, error_of_response};
pub use database::Database;
pub use handle::{Sql, Transaction};
pub use pool::{Lease, Pool};
pub use socket::Socket;
pub use tokio_postgres::Row;
pub use tokio_postgres::types::{FromSql, ToSql};
