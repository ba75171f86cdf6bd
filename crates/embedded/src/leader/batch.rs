//! A batch of transactions on its way to becoming one log entry, and how it ended.

use std::sync::Arc;

use bucketry_core::BucketId;
use tokio::sync::SetOnce;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BatchOutcome {
    /// The batch is committed and applied.
    Committed,
    /// The batch is not in the log.
    #[default]
    Refused,
    /// The batch is not in the log, since the quorum was out of reach, and can be proposed again.
    LeaseExpired,
    Unknown,
}

/// Tells the transactions of one batch how it ended.
pub type Completion = Arc<SetOnce<BatchOutcome>>;

#[derive(Default)]
pub struct OpenBatch {
    pub data: Vec<u8>,
    /// The buckets that have a transaction in this batch.
    pub buckets: Vec<BucketId>,
    pub completion: Completion,
    /// Dropping the batch tells its writers this, so that none of them waits for ever.
    pub outcome: BatchOutcome,
}

impl OpenBatch {
    /// Adds a transaction that is `parts`, one after another.
    pub fn push(&mut self, parts: &[&[u8]]) {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        self.data.reserve(4 + len);
        self.data.extend_from_slice(&(len as u32).to_be_bytes());
        parts.iter().for_each(|part| self.data.extend_from_slice(part));
    }
}

impl Drop for OpenBatch {
    fn drop(&mut self) {
        self.completion.set(self.outcome).ok();
    }
}
