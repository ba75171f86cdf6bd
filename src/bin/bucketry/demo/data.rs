//! The demo's rows: generated, or from a file.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bucketry::{FieldType, Router, Space, Value};
use futures::TryStreamExt;
use serde::Serialize;

use crate::args::Demo;
use crate::import::{self, ImportSource, Located};
use crate::output::{self, usage};

/// Rows by their keys.
pub type Rows = HashMap<Value, Value>;

pub struct Data {
    pub spaces: [Space; 2],
    pub buckets: u32,
    rows: Rows,
}

#[derive(Serialize)]
struct Account {
    id: u32,
    name: String,
    balance: u32,
}

impl Data {
    pub fn new(flags: Demo) -> Result<Self> {
        let key =
            if flags.key.is_empty() { vec![("id".into(), FieldType::Int)] } else { flags.key };
        let spaces = [Space::memory("in_memory"), Space::disk("on_disk")]
            .map(|space| key.iter().fold(space, |space, (name, kind)| space.key(name, *kind)));
        let (space, buckets) = (&spaces[0], flags.buckets);
        space.validate().map_err(usage)?;
        let keyed = |row: Value| Ok::<_, bucketry::Error>((space.locate(&row, 1)?.1, row));

        let Some(path) = flags.input else {
            let account = |id| Account { id, name: format!("account {id}"), balance: id % 1000 };
            let rows = (1..=flags.rows).map(|id| keyed(Value::new(&account(id))?));
            return Ok(Self { rows: rows.collect::<Result<_, _>>()?, spaces, buckets });
        };
        let (source, options) =
            (ImportSource::open(&path)?, import::options(flags.reading, space)?);
        let mut rows = Rows::new();
        let read = import::read(source.reader, &options, space, 1, |key, located| {
            rows.insert(key, located.row);
            true
        });
        let read = read.with_context(|| source.name.clone())?;
        read.notes.iter().for_each(|note| output::note(format!("note: {note}")));
        ensure!(!rows.is_empty(), "{} has no rows; name a file that has some", source.name);
        if read.repeated_keys > 0 {
            let repeats = output::counted(read.repeated_keys, "repeated key");
            output::note(format!("note: {repeats}, of which the last row is kept"));
        }
        Ok(Self { spaces, buckets, rows })
    }

    /// Creates both spaces and puts every row in each.
    pub async fn load(self, router: &Router) -> Result<Rows> {
        for space in &self.spaces {
            router.admin().create_space(space.clone()).await?;
            let located = (0..).zip(self.rows.values()).map(|(order, row)| {
                let (bucket, _) = space.locate(row, router.bucket_count())?;
                Ok(Located { order, line: order, bucket, row: row.clone() })
            });
            let located = located.collect::<Result<_>>()?;
            import::store(router, space.name(), located).await.map_err(|stop| stop.error)?;
        }
        Ok(self.rows)
    }
}

/// A space's rows, and how many the scan gave: more, if it gave one twice.
pub async fn scan(router: &Router, space: &Space) -> Result<(Rows, usize)> {
    let all: Vec<Value> = router.space(space.name()).scan().try_collect().await?;
    let count = all.len();
    let keyed = all.into_iter().map(|row| Ok((space.locate(&row, 1)?.1, row)));
    Ok((keyed.collect::<Result<_>>()?, count))
}
