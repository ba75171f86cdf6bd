//! Reading and writing one bucket's rows of one table.

use std::ops::Bound;
use std::pin::pin;

use bucketry_protocol::msgpack::{self, Reader};
use bucketry_protocol::sql::{Connection, Row};
use bucketry_protocol::{BucketId, Error, ErrorKind, Result, key};
use bytes::Bytes;
use futures::TryStreamExt;

use super::table::{
    Attached, BUCKET, Column, Gauge, Param, Table, cast, is_marker, key_of, list, names, pack_row,
    refs,
};
use super::values::{self, Kind, split_row};
use crate::{Entry, Scan};

pub struct Rows<'a> {
    pub connection: &'a Connection,
    pub table: &'a Table,
    pub bucket: BucketId,
}

impl Rows<'_> {
    /// What [`entry`](Self::entry) reads.
    fn outputs(&self, key: &str) -> String {
        match &self.table.attached {
            None => format!("{key}, \"row\""),
            Some(Attached { oid, fields, .. }) => {
                format!(
                    "(SELECT relnatts FROM pg_class WHERE oid = {oid}), ROW({})::text",
                    names(fields)
                )
            }
        }
    }

    fn entry(&self, found: &Row) -> Result<Entry> {
        let Some(attached) = &self.table.attached else {
            let [key, row] = [0, 1].map(|at| Bytes::copy_from_slice(found.get(at)));
            return Ok(Entry { key, row });
        };
        if found.get::<_, Option<i16>>(0).is_some_and(|now| now > attached.attributes) {
            return Err(self.table.changed());
        }
        let mut texts = split_row(found.get(1));
        let fields = attached.fields.iter();
        let row = pack_row(fields.map(|c| (c.name.as_str(), &c.kind, texts.next().flatten())));
        Ok(Entry { key: key_of(&self.table.space, &row)?.into(), row: row.into() })
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (table, params) = (self.table, self.table.key_params(self.bucket, key)?);
        let sql =
            format!("SELECT {} FROM {} WHERE {}", self.outputs("key"), table.name, table.by_key());
        let found = self.connection.query(&sql, &refs(&params)).await?;
        found.first().map(|found| Ok(self.entry(found)?.row)).transpose()
    }

    pub async fn count(&self) -> Result<u64> {
        let sql = format!("SELECT count(*) FROM {} WHERE bucket_id = $1::integer", self.table.name);
        self.connection.value(&sql, &[&Param::text(self.bucket)]).await.map(i64::cast_unsigned)
    }

    pub async fn write(&self, key: &[u8], row: Option<&[u8]>) -> Result<()> {
        let (table, mut params) = (self.table, self.table.key_params(self.bucket, key)?);
        let sql = match (row, &table.attached) {
            (None, _) => format!("DELETE FROM {} WHERE {}", table.name, table.by_key()),
            (Some(row), Some(attached)) => return self.put_columns(attached, key, row).await,
            (Some(row), None) => {
                params.push(Param::Binary(row.to_vec()));
                for index in &table.space.indexes {
                    let mut entry = Vec::new();
                    index.push_values(&mut entry, row)?;
                    params.push(Param::Binary([&entry, key].concat()));
                }
                if is_marker(&table.space) {
                    params
                        .push(Param::Text(values::json(&mut Reader::new(row)).unwrap_or_default()));
                }
                format!(
                    "INSERT INTO {} VALUES ({}) ON CONFLICT (bucket_id, key) DO UPDATE SET {}",
                    table.name,
                    list(1..=params.len(), |n| format!("${n}")),
                    list(table.columns.iter().skip(2), |c| format!("{0} = excluded.{0}", c.quoted)),
                )
            }
        };
        self.connection.execute(&sql, &refs(&params)).await.map(drop)
    }

    /// The value that a row gives each column that it names, but for the key's.
    fn given<'a>(&self, attached: &'a Attached, row: &[u8]) -> Result<Vec<(&'a Column, Param)>> {
        let mut given = Vec::new();
        for entry in msgpack::entries(row)? {
            let (name, value) = entry?;
            let (name, mut value) = (Reader::new(name).str()?, Reader::new(value));
            let Some(column) = attached.fields.iter().find(|column| column.name == name) else {
                if name == BUCKET || attached.generated.iter().any(|generated| generated == name) {
                    continue;
                }
                let (table, known) = (&self.table.name, names(&attached.fields));
                let message =
                    format!("table {table} has no column {name:?}; its columns are {known}");
                return Err(Error::of(ErrorKind::SchemaMismatch, message));
            };
            if self.table.key.iter().all(|key| key.name != name) {
                let text = column.kind.unpack(&mut value).map_err(|error| error.within(name))?;
                given.push((column, text.map_or(Param::Null, Param::Text)));
            }
        }
        Ok(given)
    }

    /// A column that the row leaves out takes its default; a serial one keeps its number.
    async fn put_columns(&self, attached: &Attached, key: &[u8], row: &[u8]) -> Result<()> {
        let (table, given) = (self.table, self.given(attached, row)?);
        let key_params = table.key_params(self.bucket, key)?;
        // The comment keeps a statement prepared for other column types from being used.
        let version = format!("/* {:x} */", crc32c::crc32c(attached.shape.as_bytes()));

        let (mut params, mut changes) = (key_params.clone(), Vec::new());
        for column in attached.fields.iter().filter(|column| !column.fixed) {
            if let Some((_, value)) = given.iter().find(|(given, _)| given.name == column.name) {
                params.push(value.clone());
                changes.push(format!("{} = ${}", column.quoted, params.len()));
            } else if column.sequence.is_none() && table.key.iter().all(|k| k.name != column.name) {
                changes.push(format!("{} = DEFAULT", column.quoted));
            }
        }
        let changes =
            if changes.is_empty() { "bucket_id = bucket_id".into() } else { changes.join(", ") };
        let update =
            format!("UPDATE {} SET {changes} WHERE {} {version}", table.name, table.by_key());
        if self.connection.execute(&update, &refs(&params)).await? > 0 {
            return Ok(());
        }

        let columns = table.key.iter().chain(given.iter().map(|(column, _)| *column));
        let insert = format!(
            "INSERT INTO {} (bucket_id, {}) OVERRIDING SYSTEM VALUE VALUES ({}) {version}",
            table.name,
            list(columns, |column| column.quoted.clone()),
            list(1..=key_params.len() + given.len(), |n| format!("${n}")),
        );
        let params: Vec<_> =
            key_params.into_iter().chain(given.into_iter().map(|(_, v)| v)).collect();
        self.connection.execute(&insert, &refs(&params)).await.map(drop)
    }

    pub async fn scan(&self, scan: &Scan) -> Result<Vec<Entry>> {
        let (mut rest, mut entries, mut gauge) =
            (scan.clone(), Vec::<Entry>::new(), Gauge::default());
        let failed = |cause| self.connection.failed(cause);
        while rest.rows > 0 {
            let limit = gauge.rows_for(rest.bytes).min(rest.rows);
            let (sql, params) = self.scan_statement(&rest, limit)?;
            let statement = self.connection.prepare(&sql).await?;
            let batch = self.connection.client().query_raw(&statement, &params).await;
            let (mut batch, before) = (pin!(batch.map_err(failed)?), entries.len());
            while let Some(found) = batch.try_next().await.map_err(failed)? {
                let entry = self.entry(&found)?;
                let size = entry.key.len() + entry.row.len();
                gauge.saw(size);
                entries.push(entry);
                (rest.rows, rest.bytes) = (rest.rows - 1, rest.bytes.saturating_sub(size));
                if rest.bytes == 0 {
                    return Ok(entries);
                }
            }
            let Some(last) = entries.last().filter(|_| entries.len() - before == limit) else {
                break;
            };
            let passed = if scan.descending { &mut rest.upper } else { &mut rest.lower };
            *passed = Bound::Excluded(last.key.to_vec());
        }
        Ok(entries)
    }

    fn scan_statement(&self, scan: &Scan, limit: usize) -> Result<(String, Vec<Param>)> {
        let key = scan.index.map_or("key".into(), |index| format!("index_{index}"));
        let order: Vec<_> = match self.table.attached {
            None => vec![key.clone()],
            Some(_) => self.table.key.iter().map(in_stored_order).collect(),
        };
        let mut params = vec![Param::text(self.bucket), Param::text(limit)];
        let mut conditions = String::new();
        for (bound, lower) in [(&scan.lower, true), (&scan.upper, false)] {
            let (Bound::Included(prefix) | Bound::Excluded(prefix)) = bound else { continue };
            let included = matches!(bound, Bound::Included(_));
            let sign =
                format!("{}{}", if lower { '>' } else { '<' }, if included { "=" } else { "" });
            let first = params.len() + 1;
            if self.table.attached.is_none() {
                let after: &[u8] = if included == lower { &[] } else { &[key::AFTER] };
                params.push(Param::Binary([prefix, after].concat()));
                conditions += &format!(" AND {key} {sign} ${first}");
                continue;
            }
            let parts = self.table.key_params(self.bucket, prefix)?.into_iter().skip(1);
            params.extend(parts.take(order.len()));
            let values = self.table.key.iter().zip(first..params.len() + 1);
            let columns = order.iter().take(values.len());
            let value = |(column, n): (&Column, _)| match column.kind.field_type() {
                Some(_) => cast(column, n),
                None => format!("${n}::text"),
            };
            conditions += &match prefix.is_empty() {
                true => format!(" AND {included}"),
                false => format!(
                    " AND ({}) {sign} ({})",
                    list(columns, String::clone),
                    list(values, value)
                ),
            };
        }
        let direction = if scan.descending { " DESC" } else { "" };
        let sql = format!(
            "SELECT {} FROM {} t WHERE bucket_id = $1::integer{conditions} ORDER BY {} LIMIT $2",
            self.outputs(&key),
            self.table.name,
            list(&order, |part| format!("{part}{direction}")),
        );
        Ok((sql, params))
    }
}

/// Stored keys order text by its bytes, and hold other types as text.
fn in_stored_order(Column { quoted, kind, .. }: &Column) -> String {
    match kind {
        Kind::Text => format!("t.{quoted} COLLATE \"C\""),
        Kind::Textual | Kind::Other => format!("format('%s', t.{quoted}) COLLATE \"C\""),
        _ => format!("t.{quoted}"),
    }
}
