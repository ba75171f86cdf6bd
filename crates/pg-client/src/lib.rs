//! Connections to PostgreSQL, for the engine and for routers that run SQL themselves.
//!
//! A URL must mean what it means to libpq, and replication needs a raw socket, so this crate
//! connects and logs in by itself, and only then hands the socket to tokio-postgres. A pooled
//! connection always comes back outside any transaction, and a commit whose reply is lost is
//! reported as `UnknownOutcome`.

mod connect;
mod connection;
mod database;
mod errors;
#[cfg(feature = "testing")]
pub mod fuzz;
mod location;
mod login;
mod parameters;
mod passfile;
mod pool;
mod socket;
mod tls;
mod transaction;
mod verifier;

pub use connection::{Connection, Params};
pub use database::Database;
pub use errors::{error_of_response, error_of_state};
pub use location::{Address, DatabaseServer};
pub use pool::{Lease, Pool};
pub use socket::PgSocket;
pub use tokio_postgres::Row;
pub use tokio_postgres::types::{FromSql, ToSql};
pub use transaction::{Sql, Transaction};
