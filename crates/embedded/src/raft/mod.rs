//! Replication of the log, by openraft.
//!
//! `storage` gives openraft the log and the state, `client` carries its requests, and `transport`
//! answers those of other members. `member` starts it.
//!
//! The rest covers what Raft leaves open: members that come back from an old copy (`lineage`), a
//! majority that is lost for good (`recovery`), entries so large that they would delay heartbeats
//! (`parts`, `heartbeat`), and which change of members is safe next (`membership`).

mod client;
pub mod config;
mod heartbeat;
pub mod lineage;
pub mod member;
pub mod membership;
pub mod message;
mod parts;
pub mod recovery;
mod snapshot;
pub mod storage;
mod transport;
