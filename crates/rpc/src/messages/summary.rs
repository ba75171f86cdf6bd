//! What the catalog keeps of a removed replicaset's log: enough for a feed to tell whether it
//! missed a change there, and to keep buckets in order if it did not.

use bucketry_core::journal::{Position, push_to_page, read_page};
use bucketry_core::{ReplicasetId, Result, limits, value};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

const FORMAT: u8 = 1;

/// A log as [`Outline`](super::LogSelection::Outline) gives it, with only the last change for each
/// bucket, epoch and set of spaces. It covers the transactions after `after`, up to `through`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogSummary {
    pub after: Position,
    pub through: Position,
    pub page: Bytes,
}

impl LogSummary {
    /// What to give [`LoadCursor`](super::LoadCursor) for the row that holds it. No feed can have
    /// this name.
    pub fn name(replicaset: ReplicasetId) -> String {
        format!("_removed.{replicaset}")
    }

    pub fn to_bytes(&self) -> Result<Bytes> {
        let mut bytes = vec![FORMAT];
        value::encode_into(&mut bytes, self).map(|()| bytes.into())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (format, body) = bytes.split_first().unwrap_or((&FORMAT, &[]));
        limits::check_format("the summary of a log", (*format).into(), FORMAT.into())?;
        value::decode(body)
    }

    /// The transactions after `after` and up to `through`, if it covers them all.
    pub fn between(&self, after: Position, through: Position) -> Result<Option<Bytes>> {
        if after < self.after || self.through < through {
            return Ok(None);
        }
        let mut page = Vec::new();
        for txn in read_page(&self.page) {
            let (position, txn) = txn?;
            if after < position && position <= through {
                push_to_page(&mut page, position, txn);
            }
        }
        Ok(Some(page.into()))
    }
}
