//! Writes to many buckets, gathered so that each takes one transaction.

use std::collections::BTreeMap;

use bucketry_core::journal::{Op, OpWriter, Ops};
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_router::Router;
use bucketry_rpc::messages::{Fence, WriteRows};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

/// A bucket's next transaction begins once one is this large.
const TRANSACTION_BYTES: usize = 2 << 20;
const BUCKETS_AT_ONCE: usize = 256;
/// An attached table takes a statement for each row, so fewer of them finish within the timeout.
const TABLE_ROWS: usize = 250;
const TABLE_BUCKETS_AT_ONCE: usize = 16;

#[derive(Default)]
struct Pending {
    full: Vec<Bytes>,
    ops: Vec<u8>,
    writer: OpWriter,
    table_rows: usize,
}

/// Puts and deletes, in order for each bucket.
#[derive(Default)]
pub(crate) struct Bulk {
    buckets: BTreeMap<BucketId, Pending>,
    bytes: usize,
    has_tables: bool,
}

/// By bucket, the encoded operations of its transactions.
pub(crate) type Transactions = Vec<(BucketId, Vec<Bytes>)>;

impl Bulk {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Puts a row, or deletes it.
    pub fn push(&mut self, bucket: BucketId, space: &SpaceDef, key: &[u8], row: Option<&[u8]>) {
        let pending = self.buckets.entry(bucket).or_default();
        if pending.ops.len() >= TRANSACTION_BYTES || pending.table_rows >= TABLE_ROWS {
            pending.full.push(std::mem::take(&mut pending.ops).into());
            (pending.writer, pending.table_rows) = Default::default();
        }
        pending.table_rows += usize::from(space.table.is_some());
        self.has_tables |= space.table.is_some();
        let before = pending.ops.len();
        pending.writer.push(
            &mut pending.ops,
            space.into(),
            Op::Row { key, before: None, after: row },
        );
        self.bytes += pending.ops.len() - before;
    }

    pub fn into_transactions(self) -> Transactions {
        let finish = |(bucket, mut pending): (BucketId, Pending)| {
            pending.full.push(pending.ops.into());
            (bucket, pending.full)
        };
        self.buckets.into_iter().map(finish).collect()
    }

    fn width(&self) -> usize {
        if self.has_tables { TABLE_BUCKETS_AT_ONCE } else { BUCKETS_AT_ONCE }
    }

    /// After an error, any of the writes may have been made, or may yet be.
    pub async fn write(self, router: &Router, fence: Option<Fence>) -> Result<()> {
        let width = self.width();
        let buckets = stream::iter(self.into_transactions()).map(Ok);
        let write = |(bucket, transactions)| write_bucket(router, bucket, transactions, fence);
        buckets.try_for_each_concurrent(width, write).await
    }

    /// Like [`write`](Self::write), but goes on without each bucket in which a row breaks a table's
    /// unique or exclusion constraint, and returns those.
    pub async fn write_each(self, router: &Router) -> Result<Vec<(BucketId, Error)>> {
        let write = |(bucket, transactions)| async move {
            match write_bucket(router, bucket, transactions, None).await {
                Err(error) if matches!(error.sql_state(), Some("23505" | "23P01")) => {
                    Ok(Some((bucket, error)))
                }
                written => written.map(|()| None),
            }
        };
        let width = self.width();
        let written = stream::iter(self.into_transactions()).map(write);
        let clashes: Vec<_> = written.buffer_unordered(width).try_collect().await?;
        Ok(clashes.into_iter().flatten().collect())
    }
}

async fn write_bucket(
    router: &Router,
    bucket: BucketId,
    transactions: Vec<Bytes>,
    fence: Option<Fence>,
) -> Result<()> {
    for ops in transactions {
        write_transaction(router, WriteRows { bucket, ops, fence }).await?;
    }
    Ok(())
}

/// The rows that it replaces can make a transaction too large; then each operation goes alone.
async fn write_transaction(router: &Router, write: WriteRows) -> Result<()> {
    match router.inner().to_owner(write.bucket, &write, router.deadline()).await {
        Err(error) if error.kind() == ErrorKind::LimitExceeded => {}
        written => return written,
    }
    for op in Ops::new(&write.ops) {
        let ((space, op), mut ops) = (op?, Vec::new());
        OpWriter::default().push(&mut ops, space, op);
        let alone = WriteRows { ops: ops.into(), ..write };
        router.inner().to_owner(write.bucket, &alone, router.deadline()).await?;
    }
    Ok(())
}
