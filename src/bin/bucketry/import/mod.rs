//! `import`: one thread reads and checks rows while a task stores them.

mod repeats;
mod store;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use bucketry::{Router, Space, Value};
use bucketry_formats::{BadLine, CellType, ReadOptions};
use indicatif::ProgressBar;
use repeats::Repeats;
use serde::Serialize;
use store::FailedRound;
pub use store::{Located, store};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::args::Reading;
use crate::commands::schema;
use crate::output::{self, counted};

/// How much may be read ahead while a round of rows is stored.
const ROUND_BYTES: usize = 32 << 20;
/// What a row costs in memory besides its bytes.
const ROW_OVERHEAD: usize = 96;

/// A file or standard input.
pub struct ImportSource {
    pub name: String,
    pub bytes: Option<u64>,
    pub reader: Box<dyn Read + Send>,
}

impl ImportSource {
    pub fn open(path: &Path) -> Result<Self> {
        if path == "-" {
            let name = "standard input".to_owned();
            return Ok(Self { name, bytes: None, reader: Box::new(io::stdin()) });
        }
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            bail!("{name} is a directory; name a CSV, TSV or JSON file");
        }
        Ok(Self {
            name,
            bytes: metadata.is_file().then_some(metadata.len()),
            reader: Box::new(file),
        })
    }
}

#[derive(Serialize)]
pub struct Imported {
    pub rows: u64,
    /// Rows whose key stood earlier in the file too.
    pub repeated_keys: u64,
    pub notes: Vec<String>,
}

pub fn options(reading: Reading, space: &Space) -> Result<ReadOptions> {
    let schema = schema(space);
    for (field, chosen) in &reading.types {
        let declared = schema.key.iter().chain(&schema.indexed).find(|(name, _)| name == field);
        if let Some((_, kind)) = declared.filter(|(_, kind)| CellType::from(*kind) != *chosen) {
            let cause = format!("the space declares {field:?} as {kind}; drop its --type");
            return Err(output::usage(cause));
        }
    }
    Ok(ReadOptions {
        schema,
        types: reading.types,
        format: reading.format,
        encoding: reading.encoding,
        delimiter: reading.delimiter,
        columns: reading.columns,
        has_header: (reading.header || reading.no_header).then_some(reading.header),
        skip_lines: reading.skip_lines,
        no_quotes: reading.no_quotes,
        ragged: reading.ragged,
        decimal_comma: reading.decimal_comma,
        null: reading.null,
        keep_last: reading.keep_last,
        is_attached: space.clone().into_def().table.is_some(),
    })
}

pub async fn run(
    router: &Router,
    space: Space,
    source: ImportSource,
    options: ReadOptions,
) -> Result<Imported> {
    let (name, space_name) = (source.name, space.name().to_owned());
    let bar = output::bytes_bar("importing", source.bytes);
    let (sending, receiving) = mpsc::unbounded_channel();
    let (room, runtime) = (Arc::new(Semaphore::new(ROUND_BYTES)), Handle::current());
    let freed = room.clone();
    let send = move |_, row: Located| {
        let reserved = runtime.block_on(room.acquire_many(cost(&row) as u32));
        reserved.map(|permit| permit.forget()).is_ok() && sending.send(row).is_ok()
    };
    let (report, reported) = oneshot::channel();
    let (reader, bucket_count) = (bar.wrap_read(source.reader), router.bucket_count());
    // Not a blocking task: the runtime would wait for one that is stuck on standard input.
    std::thread::spawn(move || report.send(read(reader, &options, &space, bucket_count, send)));

    let stored = store_all(router, &space_name, receiving, &freed, &bar).await;
    freed.close();
    bar.finish_and_clear();
    let rows = stored.map_err(|stop| anyhow!("{name}, {}", describe(&stop)))?;
    match reported.await.context("the reader has stopped")? {
        Ok(imported) => Ok(imported),
        Err(bad) if bad.line.is_none() => {
            bail!("{name}, {bad}\nStored every row, the last of each key.")
        }
        Err(bad) => bail!("{name}, {bad}\n{}", what_was_stored(rows, (0, 0))),
    }
}

/// Reads as [`run`] does, and stores nothing. Like a write, it blocks only the main thread.
pub fn check(
    router: &Router,
    space: &Space,
    source: ImportSource,
    options: ReadOptions,
) -> Result<Imported> {
    let reader = output::bytes_bar("checking", source.bytes).wrap_read(source.reader);
    read(reader, &options, space, router.bucket_count(), |_, _| true)
        .map_err(|bad| anyhow!("{}, {bad}", source.name))
}

/// Gives each key and row to `sink`, which returns false to stop.
pub fn read(
    reader: impl Read,
    options: &ReadOptions,
    space: &Space,
    bucket_count: u32,
    mut sink: impl FnMut(Value, Located) -> bool,
) -> Result<Imported, BadLine> {
    let (mut repeats, mut rows) = (Repeats::default(), 0);
    let check = |repeats: &Repeats, noted: io::Result<()>| match (noted, repeats.conflict) {
        (Err(cause), _) => {
            Err(format!("cannot note keys in a temporary file: {cause}; set TMPDIR"))
        }
        (_, Some((first, second))) if !options.keep_last => Err(format!(
            "the key of line {first} repeats on line {second} with a different row; use a space \
             whose key tells the rows apart, or pass --keep-last"
        )),
        _ => Ok(()),
    };
    let notes = bucketry_formats::read(reader, options, &mut |line, row| {
        let row = Value::from_msgpack(row).map_err(|cause| BadLine::new(line, cause))?;
        let (bucket, key) = space.locate(&row, bucket_count).map_err(|e| BadLine::new(line, e))?;
        let noted = repeats.add(key.as_msgpack(), row.as_msgpack(), line);
        check(&repeats, noted).map_err(|cause| BadLine::new(line, cause))?;
        rows += 1;
        let is_taken = sink(key, Located { order: rows, line, bucket, row });
        is_taken.then_some(()).ok_or_else(|| BadLine::new(line, "rows are no longer stored"))
    })?;
    let noted = repeats.finish();
    check(&repeats, noted).map_err(BadLine::whole_file)?;
    Ok(Imported { rows, repeated_keys: repeats.count, notes })
}

fn cost(row: &Located) -> usize {
    ROUND_BYTES.min(row.row.as_msgpack().len() + ROW_OVERHEAD)
}

/// A round is whatever was read during the last one, so a slow pipe's rows are stored at once and
/// a file's in large batches. Rounds do not overlap, so the last of a key's rows stays.
async fn store_all(
    router: &Router,
    space: &str,
    mut read: mpsc::UnboundedReceiver<Located>,
    room: &Semaphore,
    bar: &ProgressBar,
) -> Result<u64, FailedRound> {
    let (mut stored, mut rows) = (0, Vec::new());
    while read.recv_many(&mut rows, usize::MAX).await > 0 {
        room.add_permits(rows.iter().map(cost).sum());
        let len = rows.len() as u64;
        let round = store(router, space, std::mem::take(&mut rows)).await;
        round.map_err(|stop| FailedRound { stored_above: stored + stop.stored_above, ..stop })?;
        stored += len;
        bar.set_message(counted(stored, "row"));
    }
    Ok(stored)
}

fn describe(stop: &FailedRound) -> String {
    let doubt = match stop.in_doubt {
        0 => String::new(),
        rows => format!("\nNo answer came for {}, which may be stored too.", counted(rows, "row")),
    };
    let stored = what_was_stored(stop.stored_above, stop.stored_below);
    format!("line {}: {}\n{stored}{doubt}", stop.line, stop.error)
}

fn what_was_stored(above: u64, (below, last_line): (u64, u64)) -> String {
    let again = "Rows replace those with their keys, so it is safe to import the whole file again.";
    match (above, below) {
        (0, 0) => "Stored 0 rows.".to_owned(),
        (_, 0) => format!(
            "Stored {}: all before this one, and none after. {again}",
            counted(above, "row")
        ),
        _ => format!(
            "Stored {}: all {above} before this one, and {below} of those after it, up to line \
             {last_line}. {again}",
            counted(above + below, "row")
        ),
    }
}
