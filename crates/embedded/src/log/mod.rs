//! This member's copy of the replicaset's log.
//!
//! An append must not block Raft, and an acknowledged entry must survive a crash. So
//! [`RaftLog::append`] only adds entries to a tail in memory. One task writes them to segment
//! files and calls Raft back (`write`), and another syncs what was written without a sync (`sync`).
//! The *manifest* lists the segments and holds the vote. The *watermark* counts the synced entries.
//!
//! Neither file ever claims more than the segments hold: both are raised after a sync, and
//! lowered before a cut. So a restart can tell a torn tail from lost entries (`recover`).

pub mod entry;
mod read;
mod recover;
pub mod segment;
mod sync;
mod watermark;
mod write;

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bucketry_core::Result;
use bucketry_core::alert::Alert;
use bucketry_files::FileFormat;
use bucketry_tasks::Tasks;
use entry::{LogEntry, LogId, NodeId, Types, Vote};
use openraft::storage::IOFlushed;
use openraft::{EntryPayload, LogIdOptionExt};
use parking_lot::{Mutex, RwLock};
use segment::Segment;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use watermark::{Marks, Watermark};

use crate::files::{Dir, Retrier};
use crate::options::Durability;

const MANIFEST: &str = "manifest";
const MANIFEST_FORMAT: FileFormat = FileFormat { magic: b"BKTRYMAN", version: 1 };
/// How much of the written log stays in memory, for followers and readers that keep up.
const TAIL_BYTES: usize = 4 << 20;

/// The stored manifest lists only bytes that are synced. More may follow them.
#[derive(Clone, Default, Serialize, Deserialize)]
struct LogManifest {
    /// The id is random, so a member with an emptied directory is a new node to its peers.
    node: NodeId,
    vote: Option<Vote>,
    purged: Option<LogId>,
    segments: Vec<Segment>,
}

impl LogManifest {
    /// The index after the last entry that is in a file.
    fn written(&self) -> u64 {
        self.segments.last().map_or(self.purged.next_index(), |segment| segment.next)
    }
}

#[derive(Default)]
struct Inner {
    manifest: LogManifest,
    /// The manifest differs from the stored one in more than the last segment's length.
    changed: bool,
    /// The first index of the last segment in the stored manifest.
    listed: Option<u64>,
    /// The index after the last synced entry.
    synced: u64,
    /// A sync has failed, so the system may have dropped what was written after `synced`.
    must_rewrite: bool,
    /// Entries have been dropped, and the watermark has yet to be lowered.
    was_cut: bool,
    /// Segments to remove once the stored manifest does without them.
    purged_segments: Vec<u64>,
    last: Option<LogId>,
    /// How many entries are known to be committed.
    committed: u64,
    /// The newest entries, which include all that are yet to be written.
    tail: VecDeque<LogEntry>,
    tail_bytes: usize,
    /// Each callback runs once its number of entries are written.
    callbacks: VecDeque<(u64, IOFlushed<Types>)>,
}

fn memory_bytes(entry: &LogEntry) -> usize {
    128 + if let EntryPayload::Normal(batch) = &entry.payload { batch.0.len() } else { 0 }
}

impl Inner {
    fn tail_from(&self, index: u64) -> impl Iterator<Item = &LogEntry> {
        self.tail.range(self.tail.partition_point(|entry| entry.log_id.index < index)..)
    }

    fn keep_in_tail(&mut self, keep: impl Fn(u64) -> bool) {
        self.tail.retain(|entry| keep(entry.log_id.index));
        self.tail_bytes = self.tail.iter().map(memory_bytes).sum();
    }
}

#[derive(Default)]
struct Appender {
    /// The last segment, positioned at its end, unless the last write to it failed.
    open: Option<(u64, PathBuf, File)>,
    buffer: Vec<u8>,
}

pub struct RaftLog {
    dir: Arc<Dir>,
    durability: Durability,
    segment_bytes: u64,
    inner: Mutex<Inner>,
    /// These three are locked in this order, before `inner`, and only by blocking work.
    appender: Mutex<Appender>,
    syncing: Mutex<()>,
    watermark: Mutex<Watermark>,
    /// The directory is a copy, and nobody has confirmed that it is up to date.
    is_copy: AtomicBool,
    /// Reading a segment shares this lock, and cutting or removing one takes it alone.
    files: RwLock<()>,
    written: watch::Sender<u64>,
    wake_writer: Notify,
    wake_syncer: Notify,
    write_retrier: Retrier,
    sync_retrier: Retrier,
}

impl RaftLog {
    pub fn start(self: &Arc<Self>, tasks: &Tasks) {
        tasks.spawn(self.clone().keep_writing());
        tasks.spawn(self.clone().keep_syncing());
    }

    fn path(&self, first: u64) -> PathBuf {
        segment::path(&self.dir.path, first)
    }

    pub fn node(&self) -> NodeId {
        self.inner.lock().manifest.node
    }

    pub fn vote(&self) -> Option<Vote> {
        self.inner.lock().manifest.vote
    }

    pub fn purged(&self) -> Option<LogId> {
        self.inner.lock().manifest.purged
    }

    pub fn last(&self) -> Option<LogId> {
        self.inner.lock().last
    }

    /// The index of the oldest entry that is kept.
    pub fn first(&self) -> u64 {
        self.purged().next_index()
    }

    pub fn committed(&self) -> u64 {
        self.inner.lock().committed
    }

    pub fn note_committed(&self, entries: u64) {
        self.inner.lock().committed = entries;
    }

    pub fn is_copy(&self) -> bool {
        self.is_copy.load(Ordering::Relaxed)
    }

    /// Makes a copied directory pass for the original, after the next restart too.
    pub fn accept_copy(&self) {
        if self.is_copy.swap(false, Ordering::Relaxed) {
            self.wake_syncer.notify_one();
        }
    }

    /// It blocks while the watermark is written.
    pub fn rows_differ(&self) -> bool {
        self.watermark.lock().marks().rows_differ
    }

    pub async fn note_rows_differ(self: &Arc<Self>, differ: bool) -> Result<()> {
        let log = self.clone();
        self.dir.run(move || log.mark(|marks| marks.rows_differ = differ)).await
    }

    /// Notes that this many entries are committed, before their writers are told so. After a crash
    /// the member then knows that a leader which lacks them has another history.
    pub async fn note_acknowledged(self: &Arc<Self>, entries: u64) {
        let (dir, is_copy) = (&self.dir, self.is_copy());
        let raise = move |marks: &mut Marks| marks.committed = marks.committed.max(entries);
        let noted = (self.watermark.try_lock().filter(|watermark| watermark.is_open()))
            .map(|mut open| dir.run_in_place(|| open.update(dir, is_copy, raise)));
        if noted.is_none() {
            // The entries are committed all the same, and the syncer reports a failing disk.
            let log = self.clone();
            dir.run(move || log.mark(raise)).await.ok();
        }
    }

    /// It blocks.
    fn mark(&self, edit: impl FnOnce(&mut Marks)) -> Result<()> {
        let committed = {
            let inner = self.inner.lock();
            // A snapshot commits entries that the log lacks; it may hold others in their place.
            Some(inner.committed).filter(|committed| *committed <= inner.last.next_index())
        };
        self.watermark.lock().update(&self.dir, self.is_copy(), |marks| {
            marks.committed = marks.committed.max(committed.unwrap_or(0));
            edit(marks);
        })
    }

    /// Roughly the size of the log from `index` on.
    pub fn bytes_from(&self, index: u64) -> u64 {
        let inner = self.inner.lock();
        let later = inner.manifest.segments.iter().filter(|segment| segment.next > index);
        later.map(|segment| segment.bytes_from(index)).sum()
    }

    /// For each segment, the index after its last entry and its size.
    pub fn segments(&self) -> Vec<(u64, u64)> {
        self.inner.lock().manifest.segments.iter().map(|s| (s.next, s.bytes)).collect()
    }

    /// Fails while the log cannot be written.
    pub fn check(&self) -> Result<()> {
        self.write_retrier.check().and_then(|()| self.sync_retrier.check())
    }

    pub fn alert(&self) -> Option<Alert> {
        self.write_retrier.alert().or_else(|| self.sync_retrier.alert())
    }

    /// Makes the entries readable at once, and calls back when they are as durable as configured.
    pub fn append(&self, entries: impl IntoIterator<Item = LogEntry>, callback: IOFlushed<Types>) {
        let inner = &mut *self.inner.lock();
        let written = inner.manifest.written();
        while inner.tail_bytes > TAIL_BYTES
            && let Some(old) = inner.tail.pop_front_if(|entry| entry.log_id.index < written)
        {
            inner.tail_bytes -= memory_bytes(&old);
        }
        for entry in entries {
            inner.last = Some(entry.log_id);
            inner.tail_bytes += memory_bytes(&entry);
            inner.tail.push_back(entry);
        }
        match inner.last.next_index() {
            end if end <= written => callback.io_completed(Ok(())),
            end => inner.callbacks.push_back((end, callback)),
        }
        self.wake_writer.notify_one();
    }

    /// Waits until this many entries have been written or purged.
    pub async fn wait_written(&self, entries: u64) {
        // The sender lives as long as `self`.
        drop(self.written.subscribe().wait_for(|written| *written >= entries).await);
    }

    async fn drain(&self) {
        self.wait_written(self.last().next_index()).await;
    }

    pub async fn save_vote(self: &Arc<Self>, vote: Vote) -> Result<()> {
        self.drain().await;
        {
            let mut inner = self.inner.lock();
            (inner.manifest.vote, inner.changed) = (Some(vote), true);
        }
        self.sync_retrier.retry(&self.dir, || self.sync()).await
    }

    /// Drops the entries up to `through`. Their files go in the background.
    pub async fn purge(&self, through: LogId) {
        if *self.written.borrow() <= through.index + 1 {
            self.drain().await;
        }
        let inner = &mut *self.inner.lock();
        let emptied = inner.last.is_none_or(|last| last.index <= through.index);
        let segments = &mut inner.manifest.segments;
        // The writer may be busy with the last segment, unless there is nothing left to write.
        let closed = &segments[..segments.len().saturating_sub(usize::from(!emptied))];
        // An empty segment for the next entry stays, or its removal could hit a new file of its name.
        let count =
            closed.partition_point(|s| s.first <= through.index && s.next <= through.index + 1);
        inner.purged_segments.extend(segments.drain(..count).map(|segment| segment.first));
        (inner.manifest.purged, inner.changed) = (Some(through), true);
        if emptied {
            inner.last = Some(through);
            inner.keep_in_tail(|_| false);
        }
        self.written.send_replace(inner.manifest.written());
        self.wake_syncer.notify_one();
    }
}
