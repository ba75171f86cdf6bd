//! Makes the [`LogSummary`] of a replicaset that is about to be removed, and keeps it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bucketry_core::config::Replicaset;
use bucketry_core::journal::{LoggedTxn, Position, push_to_page, read_page};
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_rpc::messages::{LogSelection, LogSummary, ReadLog};
use bucketry_tasks::deadline_in;
use tokio::time::Instant;

use super::ClusterEditor;
use crate::logs::PAGE_BYTES;

const CATALOG_WITH_SUMMARIES: u32 = 2;
/// A summary that would be larger loses its oldest transactions.
const SUMMARY_BYTES: usize = 4 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
struct SummaryBuilder {
    after: Position,
    transactions: BTreeMap<Position, Vec<u8>>,
    /// By bucket, epoch and spaces. A reader that missed an earlier change missed this one too.
    last_changes: HashMap<(BucketId, u64, Vec<u8>), Position>,
    bytes: usize,
}

impl SummaryBuilder {
    fn add(&mut self, position: Position, stripped: &[u8]) -> Result<()> {
        if let Some(change) = change_of(stripped)?
            && let Some(earlier) = self.last_changes.insert(change, position)
        {
            self.bytes -= self.transactions.remove(&earlier).map_or(0, |txn| txn.len());
        }
        self.bytes += stripped.len();
        self.transactions.insert(position, stripped.to_vec());
        while self.bytes > SUMMARY_BYTES
            && let Some((oldest, txn)) = self.transactions.pop_first()
        {
            (self.after, self.bytes) = (oldest, self.bytes - txn.len());
            if let Some(change) = change_of(&txn)? {
                self.last_changes.remove(&change);
            }
        }
        Ok(())
    }

    fn finish(self, through: Position) -> LogSummary {
        let mut page = Vec::new();
        self.transactions
            .iter()
            .for_each(|(position, txn)| push_to_page(&mut page, *position, txn));
        LogSummary { after: self.after, through, page: page.into() }
    }
}

fn change_of(stripped: &[u8]) -> Result<Option<(BucketId, u64, Vec<u8>)>> {
    let LoggedTxn { head, ops, .. } = LoggedTxn::parse(stripped)?;
    Ok((!ops.is_empty()).then(|| (head.bucket, head.epoch, ops.to_vec())))
}

impl ClusterEditor {
    pub(super) async fn keep_log_summary(&self, of: &Replicaset, through: Position) -> Result<()> {
        let config = self.member.setup().config.clone();
        config.require_format(CATALOG_WITH_SUMMARIES, "a summary of its log")?;
        let late = |_| Error::of(ErrorKind::Timeout, "its log cannot be read in time");
        let deadline = deadline_in(READ_TIMEOUT);
        let summary = tokio::time::timeout_at(deadline, self.summarize(of, through, deadline));
        let data = summary.await.map_err(late)??.to_bytes()?;
        self.catalog.save_log_summary(of.id, data).await
    }

    async fn summarize(
        &self,
        of: &Replicaset,
        through: Position,
        by: Instant,
    ) -> Result<LogSummary> {
        let read = async |after, bytes| {
            let read =
                ReadLog { after, era: 0, bytes, wait_ms: 1000, selection: LogSelection::Outline };
            self.peers.ask(of, &read, by - Instant::now()).await
        };
        let (mut builder, mut after) = (SummaryBuilder::default(), Position::default());
        while after < through {
            match read(Some(after), PAGE_BYTES).await {
                Ok(slice) => {
                    for txn in read_page(&slice.page) {
                        txn.and_then(|(position, txn)| builder.add(position, txn))?;
                        tokio::task::coop::consume_budget().await;
                    }
                    after = slice.through;
                }
                // The log has been trimmed, so the summary begins after its first entry.
                Err(error) if error.kind() == ErrorKind::Gap => {
                    after = read(None, 1).await?.through;
                    builder = SummaryBuilder { after, ..SummaryBuilder::default() };
                }
                Err(error) => return Err(error),
            }
        }
        Ok(builder.finish(through))
    }
}

#[cfg(test)]
mod tests {
    use bucketry_core::journal::{Head, Op, OpWriter, Origin};
    use bucketry_core::space::{Engine, Purpose, SpaceDef};

    use super::*;

    /// Of a log with one change to each of these buckets, in entries from 1 on.
    fn summary_of(buckets: impl IntoIterator<Item = BucketId>) -> LogSummary {
        let (mut builder, mut last) = (SummaryBuilder::default(), Position::default());
        let space = SpaceDef::new("kv", Engine::Memory, Purpose::Sharded);
        for (entry, bucket) in (1..).zip(buckets) {
            let (mut txn, op) = (Vec::new(), Op::Row { key: &[], before: None, after: None });
            Head { origin: Origin::User, bucket, epoch: 0, time_ms: 0 }
                .write(&mut txn, None)
                .unwrap();
            OpWriter::default().push(&mut txn, (&space).into(), op);
            last = Position::new(entry, 0);
            builder.add(last, &txn).unwrap();
        }
        builder.finish(last)
    }

    fn entries_after(summary: &LogSummary, entry: u64) -> Option<Vec<u64>> {
        let page = summary.between(Position::new(entry, 0), summary.through).unwrap()?;
        Some(read_page(&page).map(|txn| txn.unwrap().0.entry()).collect())
    }

    #[test]
    fn a_summary_has_each_bucket_s_last_change() {
        let summary = summary_of([7, 8, 7, 9]);
        assert_eq!(entries_after(&summary, 0), Some(vec![2, 3, 4]));
        assert_eq!(entries_after(&summary, 3), Some(vec![4]));
    }

    #[test]
    fn a_summary_that_was_cut_to_size_serves_no_reader_from_before_the_cut() {
        let summary = summary_of(1..=100_000);
        let cut = summary.after.entry();
        assert_eq!(entries_after(&summary, cut - 1), None);
        assert_eq!(entries_after(&summary, cut), Some((cut + 1..=100_000).collect()));
    }

    #[test]
    fn a_stored_summary_of_format_1_opens() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/2/log-summary");
        let summary = LogSummary::from_bytes(&std::fs::read(path).unwrap()).unwrap();
        assert_eq!(summary.page, summary_of([7, 8, 7, 9]).page);
    }
}
