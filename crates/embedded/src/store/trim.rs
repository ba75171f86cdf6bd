//! Deciding how much of the log can go.

use bucketry_core::Result;

use super::MemberStore;

struct TrimLimits {
    /// A restart replays the entries from here on.
    checkpointed: u64,
    /// The first entry that a reader still needs.
    held: u64,
    retention_bytes: u64,
    limit_bytes: u64,
}

/// The first entry to keep, given each segment's end and size. The last segment always stays.
fn first_to_keep(segments: &[(u64, u64)], limits: &TrimLimits) -> Option<u64> {
    let mut total: u64 = segments.iter().map(|(_, bytes)| bytes).sum();
    let can_go = |(end, bytes): &&(u64, u64)| {
        let is_over_limit = total > limits.limit_bytes;
        total -= bytes;
        let is_unwanted = total >= limits.retention_bytes && *end <= limits.held;
        *end <= limits.checkpointed && (is_unwanted || is_over_limit)
    };
    segments.split_last()?.1.iter().take_while(can_go).last().map(|(end, _)| *end)
}

impl MemberStore {
    /// The first entry that a reader needs. A hold that is lost already keeps nothing.
    pub fn first_held(&self) -> Option<u64> {
        let oldest = self.history.oldest();
        self.state.with_meta(|meta| {
            let for_later_feeds = meta.setup.is_unknown_to_feeds().then_some(0);
            let held = meta.holds.values().map(|hold| hold.entry()).chain(for_later_feeds);
            held.filter(|entry| *entry >= oldest).min()
        })
    }

    /// Removes the history files that no hold needs. Files that came ahead of a snapshot stay,
    /// since their holds arrive only with it.
    pub async fn trim_history(&self) -> Result<()> {
        let past = self.log.first().min(self.state.with_meta(|meta| meta.entries()));
        self.history.trim(past.min(self.first_held().unwrap_or(u64::MAX))).await
    }

    /// The last entry that can be purged, if there is one.
    pub fn trimmable(&self) -> Option<u64> {
        let limits = TrimLimits {
            checkpointed: self.checkpointed(),
            held: self.first_held().unwrap_or(u64::MAX),
            retention_bytes: self.options.log_retention_bytes,
            limit_bytes: self.options.log_limit_bytes.max(self.options.log_retention_bytes),
        };
        first_to_keep(&self.log.segments(), &limits)?.checked_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_kept_for_the_checkpoint_for_holds_and_for_retention_up_to_its_limit() {
        let segments = [(10, 100), (20, 100), (30, 100), (40, 100)];
        let keep = |checkpointed, held, retention_bytes, limit_bytes| {
            first_to_keep(
                &segments,
                &TrimLimits { checkpointed, held, retention_bytes, limit_bytes },
            )
        };
        assert_eq!(keep(40, 99, 0, 999), Some(30));
        assert_eq!(keep(19, 99, 0, 999), Some(10));
        assert_eq!(keep(40, 20, 0, 999), Some(20));
        assert_eq!(keep(40, 9, 0, 999), None);
        assert_eq!(keep(40, 99, 201, 999), Some(10));
        assert_eq!(keep(40, 0, 999, 200), Some(20));
        assert_eq!(keep(10, 0, 999, 0), Some(10));
    }
}
