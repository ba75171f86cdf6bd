//! `import`: one thread reads and checks rows while a task stores them.

mod repeats;
mod rounds;
mod store;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use bucketry::{Router, Space, Value};
use indicatif::ProgressBar;
use serde::Serialize;
use tokio::sync::oneshot;

use crate::args::Reading;
use crate::formats::{self, BadLine, CellType, Options, Schema};
use crate::output::{self, counted};
use repeats::Repeats;
pub use rounds::Located;
use rounds::Rounds;
use store::Stop;
pub use store::store;

/// A file or standard input.
pub struct Source {
    pub name: String,
    pub bytes: Option<u64>,
    pub reader: Box<dyn Read + Send>,
}

impl Source {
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

#[derive(Default, Serialize)]
pub struct Imported {
    pub rows: u64,
    /// Rows whose key stood earlier in the file too.
    pub repeated_keys: u64,
    pub notes: Vec<String>,
}

pub fn options(reading: Reading, schema: Schema) -> Result<Options> {
    for (field, chosen) in &reading.types {
        let declared = schema.key.iter().chain(&schema.indexed).find(|(name, _)| name == field);
        if let Some((_, kind)) = declared.filter(|(_, kind)| CellType::from(*kind) != *chosen) {
            let cause = format!("the space declares {field:?} as {kind}; drop its --type");
            return Err(output::usage(cause));
        }
    }
    Ok(Options {
        schema,
        types: reading.types,
        format: reading.format,
        encoding: reading.encoding,
        delimiter: reading.delimiter,
        columns: reading.columns,
        no_header: reading.no_header,
        no_quotes: reading.no_quotes,
        ragged: reading.ragged,
        decimal_comma: reading.decimal_comma,
        null: reading.null,
    })
}

pub async fn run(
    router: &Router,
    space: Space,
    source: Source,
    options: Options,
) -> Result<Imported> {
    let (name, space_name) = (source.name, space.name().to_owned());
    let bar = output::bytes_bar("importing", source.bytes);
    let (sending, receiving) = Rounds::ends();
    let (report, reported) = oneshot::channel();
    let (reader, bucket_count) = (bar.wrap_read(source.reader), router.bucket_count());
    // Not a blocking task: the runtime would wait for one that is stuck on standard input.
    std::thread::spawn(move || report.send(read(reader, options, &space, bucket_count, sending)));

    let stored = store_all(router, &space_name, receiving, &bar).await;
    bar.finish_and_clear();
    let rows = stored.map_err(|stop| anyhow!("{name}, {}", describe(&stop)))?;
    match reported.await.context("the reader has stopped")? {
        Ok(imported) => Ok(Imported { rows, ..imported }),
        Err(bad) => bail!("{name}, {bad}\n{}", what_was_stored(rows, (0, 0))),
    }
}

fn read(
    reader: impl Read,
    options: Options,
    space: &Space,
    bucket_count: u32,
    rounds: Rounds,
) -> Result<Imported, BadLine> {
    let mut rows = formats::read(reader, options)?;
    let (mut repeats, mut line) = (Repeats::default(), 0);
    let cannot_count = |line, cause| {
        BadLine::new(line, format!("cannot count keys in a temporary file: {cause}; set TMPDIR"))
    };
    for (order, row) in (0..).zip(&mut rows) {
        let row = row?;
        line = row.line;
        let row = Value::from_msgpack(row.msgpack).map_err(|cause| BadLine::new(line, cause))?;
        let (bucket, key) = space.locate(&row, bucket_count).map_err(|e| BadLine::new(line, e))?;
        repeats.add(key.as_msgpack()).map_err(|cause| cannot_count(line, cause))?;
        if !rounds.push(Located { order, line, bucket, row }) {
            break;
        }
    }
    let repeated_keys = repeats.count().map_err(|cause| cannot_count(line + 1, cause))?;
    Ok(Imported { rows: 0, repeated_keys, notes: rows.notes() })
}

/// One round ends before the next begins, so the last of a key's rows is the one that stays.
async fn store_all(
    router: &Router,
    space: &str,
    rounds: Rounds,
    bar: &ProgressBar,
) -> Result<u64, Stop> {
    let mut stored = 0;
    while let Some(rows) = rounds.take().await {
        let len = rows.len() as u64;
        let round = store(router, space, rows).await;
        round.map_err(|stop| Stop { stored_above: stored + stop.stored_above, ..stop })?;
        stored += len;
        bar.set_message(counted(stored, "row"));
    }
    Ok(stored)
}

fn describe(stop: &Stop) -> String {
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
