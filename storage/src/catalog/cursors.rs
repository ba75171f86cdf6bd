//! The rows that named feeds and view builders keep in the catalog, and the summaries of removed
//! replicasets' logs.

use bucketry_core::config::{CURSORS_SPACE, Config, not_found};
use bucketry_core::msgpack::Token;
use bucketry_core::{Error, ReplicasetId, Result, key, value};
use bucketry_engine::{EngineTxn, Entry, Scan};
use bucketry_rpc::messages::{CursorRow, Fence, LogSummary, SaveCursor};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// How many removed replicasets keep their summaries.
const SUMMARIES_KEPT: usize = 32;

#[derive(Serialize, Deserialize)]
struct StoredCursor {
    feed: String,
    replicaset: ReplicasetId,
    part: u32,
    fence: Fence,
    data: Bytes,
}

fn check_feed(config: &Config, feed: &str) -> Result<()> {
    if config.feeds.iter().any(|known| known == feed) {
        return Ok(());
    }
    let named = config.feeds.iter().map(String::as_str).filter(|name| !name.starts_with('_'));
    Err(not_found("feed", feed, named))
}

fn is_current(config: &Config, replicaset: ReplicasetId) -> bool {
    replicaset == 0 || config.replicaset(replicaset).is_some()
}

async fn entries_of(txn: &mut dyn EngineTxn, config: &Config, feed: &str) -> Result<Vec<Entry>> {
    let prefix = key::of(&[Token::Str(feed.as_bytes())]);
    let scan = Scan { bytes: usize::MAX, ..Scan::prefixed(None, &prefix, usize::MAX) };
    txn.scan(config.space_named(CURSORS_SPACE)?, &scan).await
}

/// Deletes the rows of the feeds and replicasets that `old` has and `new` lacks.
pub(super) async fn remove_orphans(
    txn: &mut dyn EngineTxn,
    old: &Config,
    new: &Config,
) -> Result<()> {
    let fewer_replicasets = new.removed.len() > old.removed.len();
    for feed in &old.feeds {
        let dropped = !new.feeds.contains(feed);
        if !dropped && !fewer_replicasets {
            continue;
        }
        for entry in entries_of(txn, old, feed).await? {
            if dropped || !is_current(new, value::decode::<StoredCursor>(&entry.row)?.replicaset) {
                txn.write(old.space_named(CURSORS_SPACE)?, entry.key.to_vec(), None).await?;
            }
        }
    }
    Ok(())
}

/// Stores or deletes the summary of a replicaset's log.
async fn put_summary(
    txn: &mut dyn EngineTxn,
    config: &Config,
    of: ReplicasetId,
    data: Option<Bytes>,
) -> Result<()> {
    let (feed, fence) = (LogSummary::name(of), Fence::default());
    let key = key::of(&[Token::Str(feed.as_bytes()), Token::Int(0), Token::Int(0)]);
    let row =
        data.map(|data| value::encode(&StoredCursor { feed, replicaset: 0, part: 0, fence, data }));
    txn.write(config.space_named(CURSORS_SPACE)?, key, row.transpose()?.map(Bytes::from)).await
}

pub(super) async fn save_summary(
    txn: &mut dyn EngineTxn,
    config: &Config,
    of: ReplicasetId,
    data: Bytes,
) -> Result<()> {
    put_summary(txn, config, of, Some(data)).await?;
    match config.removed.iter().nth_back(SUMMARIES_KEPT - 1) {
        Some(oldest) => put_summary(txn, config, oldest.id, None).await,
        None => Ok(()),
    }
}

pub(super) async fn save(
    txn: &mut dyn EngineTxn,
    config: &Config,
    save: &SaveCursor,
) -> Result<()> {
    let feed = &save.feed;
    check_feed(config, feed)?;
    let space = config.space_named(CURSORS_SPACE)?;
    for row in save.rows.iter().filter(|row| is_current(config, row.replicaset)) {
        let CursorRow { replicaset, part, fence, data } = row.clone();
        let row =
            value::encode(&StoredCursor { feed: feed.clone(), replicaset, part, fence, data })?;
        let key = space.check_row(&row)?.stored();
        if let Some(old) = txn.get(space, &key).await?
            && value::decode::<StoredCursor>(&old)?.fence > fence
        {
            let message = format!("a later reader has taken over feed {feed:?}; stop this one");
            return Err(Error::blocked(message));
        }
        txn.write(space, key, Some(row.into())).await?;
    }
    Ok(())
}

pub(super) async fn load(
    txn: &mut dyn EngineTxn,
    config: &Config,
    feed: &str,
) -> Result<Vec<CursorRow>> {
    if !config.removed.iter().any(|removed| LogSummary::name(removed.id) == feed) {
        check_feed(config, feed)?;
    }
    let read = |entry: &Entry| {
        let StoredCursor { replicaset, part, fence, data, .. } = value::decode(&entry.row)?;
        Ok(CursorRow { replicaset, part, fence, data })
    };
    entries_of(txn, config, feed).await?.iter().map(read).collect()
}
