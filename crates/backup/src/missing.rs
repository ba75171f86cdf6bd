//! What a backup has to do without when replicasets do not answer.

use std::collections::BTreeSet;
use std::fmt;

use bucketry_core::config::Config;
use bucketry_core::{Error, ReplicasetId, Result};
use bucketry_feed::log_ends::{end_of, is_retryable};
use bucketry_feed::replicasets_with_logs;
use bucketry_router::{BucketRanges, Router};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

/// What a [partial backup](crate::Backup::take_partial) lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Missing {
    /// The replicasets that had no leader. Their local spaces are missing.
    pub replicasets: Vec<String>,
    /// The buckets that no other replicaset owned. All of their rows are missing.
    pub buckets: BucketRanges,
}

/// As in `all rows of buckets 1-1500, and any local spaces of rs1`.
impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.buckets.is_empty() {
            write!(f, "all rows of {}, and ", self.buckets.named())?;
        }
        write!(f, "any local spaces of {}", self.replicasets.join(", "))
    }
}

/// The replicasets that have no leader within the router's timeout. Unless the backup may be
/// `partial`, there must be none.
pub(crate) async fn leaderless(
    router: &Router,
    config: &Config,
    partial: bool,
) -> Result<BTreeSet<ReplicasetId>> {
    let (all, deadline) = (Vec::from_iter(replicasets_with_logs(config)), router.deadline());
    let ends = join_all(all.iter().map(|id| end_of(router, *id, deadline))).await;
    let errors = all.iter().zip(ends).filter_map(|(id, end)| Some((*id, end.err()?)));
    let (ids, errors): (BTreeSet<_>, Vec<_>) = errors.filter(|it| is_retryable(&it.1)).unzip();
    let remedy = match (partial, ids.len() == all.len()) {
        (true, false) => return Ok(ids),
        (false, false) => "bring it back, or back up the others with `Backup::take_partial`",
        (_, true) => "no replicaset has a leader, so bring one back",
    };
    match errors.first() {
        Some(error) => Err(Error::unavailable(format!("cannot back up: {error}; {remedy}"))),
        None => Ok(ids),
    }
}
