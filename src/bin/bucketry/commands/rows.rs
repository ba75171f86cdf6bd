//! `put`, `get`, `delete`, `count`, `import` and `export`.

use std::path::Path;

use anyhow::{Result, anyhow};
use bucketry::{Batch, Value};
use bucketry_formats::to_csv::CsvTable;
use bucketry_formats::{Format, ReadOptions, Schema, from_json, to_json};
use futures::{Stream, TryStreamExt};
use indicatif::ProgressBar;

use super::spaces::{self, schema};
use crate::access::ClusterAccess;
use crate::args::{Keyed, Reading};
use crate::import::{self, ImportSource};
use crate::output::{self, Lines, Printer, busy, counted, usage};

pub async fn put(space: &str, json: &str, access: &ClusterAccess, printer: Printer) -> Result<()> {
    from_json::row(json, &ReadOptions::default()).map_err(usage)?;
    let (router, space) = spaces::open(space, access).await?;
    let options = ReadOptions { schema: schema(&space), ..ReadOptions::default() };
    let row = Value::from_msgpack(from_json::row(json, &options).map_err(|cause| anyhow!(cause))?)?;
    let (bucket, _) = space.locate(&row, router.bucket_count())?;
    router.batch(bucket, &Batch::new().replace_value(space.name(), &row)).await?;
    printer.done(format!("stored in bucket {bucket}"))
}

pub async fn get(keyed: Keyed, access: &ClusterAccess) -> Result<()> {
    let (router, space) = spaces::open(&keyed.space, access).await?;
    let schema = schema(&space);
    let row = router.space(keyed.space).get::<Value>(spaces::key(&keyed.key, &schema.key)?).await?;
    let mut line = Vec::new();
    row_or_null(row.as_ref(), &schema, &mut line)?;
    line.push(b'\n');
    output::write(&line)
}

pub fn row_or_null(row: Option<&Value>, schema: &Schema, out: &mut Vec<u8>) -> Result<()> {
    match row {
        Some(row) => to_json::row(row.as_msgpack(), schema, out),
        None => to_json::plain(&(), out),
    }
}

pub async fn delete(keyed: Keyed, access: &ClusterAccess, printer: Printer) -> Result<()> {
    let (router, space) = spaces::open(&keyed.space, access).await?;
    router.space(keyed.space).delete(spaces::key(&keyed.key, &schema(&space).key)?).await?;
    printer.done("no row has this key any more")
}

pub async fn count(space: &str, access: &ClusterAccess) -> Result<()> {
    let space = access.connect().await?.space(space);
    output::line(busy("counting", space.count()).await?)
}

pub async fn import(
    space: &str,
    file: &Path,
    dry_run: bool,
    reading: Reading,
    access: &ClusterAccess,
    printer: Printer,
) -> Result<()> {
    let source = ImportSource::open(file)?;
    let (router, space) = spaces::open(space, access).await?;
    let (name, options) = (space.name().to_owned(), import::options(reading, &space)?);
    let imported = match dry_run {
        true => import::check(&router, &space, source, options)?,
        false => import::run(&router, space, source, options).await?,
    };
    let verb = if dry_run { "would import" } else { "imported" };
    imported.notes.iter().for_each(|note| output::note(format!("note: {note}")));
    let repeats = match imported.repeated_keys {
        0 => String::new(),
        count => format!("; {}, of which the last row was kept", counted(count, "repeated key")),
    };
    printer
        .result(&imported, format!("{verb} {} into {name}{repeats}", counted(imported.rows, "row")))
}

pub async fn export(space: &str, format: Format, access: &ClusterAccess) -> Result<()> {
    let (router, space) = spaces::open(space, access).await?;
    let mut rows = router.space(space.name()).scan::<Value>();
    if format == Format::Json {
        return print_all(rows, &schema(&space)).await;
    }
    let (mut table, mut lines, bar) =
        (CsvTable::new()?, Lines::default(), output::tally("exporting"));
    while let Some(row) = rows.try_next().await? {
        table.add(row.as_msgpack())?;
        bar.inc(1);
    }
    drop(bar);
    table.finish(|line| {
        lines.0.extend_from_slice(line);
        if lines.is_full() { lines.flush() } else { Ok(()) }
    })?;
    lines.flush()
}

pub async fn print_all(
    rows: impl Stream<Item = bucketry::Result<Value>>,
    schema: &Schema,
) -> Result<()> {
    // A bar would tangle with rows that go to the same terminal.
    let to_terminal = console::Term::stdout().is_term();
    let bar = if to_terminal { ProgressBar::hidden() } else { output::tally("exporting") };
    output::stream_lines(rows, async |row, out| {
        bar.inc(1);
        to_json::row(row.as_msgpack(), schema, out)
    })
    .await
}
