//! Reads and writes one bucket's rows of one table, for spaces that Bucketry created and for the
//! application's attached tables alike.

mod bucket;
mod digest;
pub mod keys;
mod occupied;
mod params;
mod row_sizes;
mod table;
mod values;

use std::ops::Bound;
use std::pin::pin;

use bucketry_core::msgpack::{self, Reader};
use bucketry_core::{BucketId, Error, Result, key};
use bucketry_engine::{Entry, KeyRange, Scan};
use bucketry_pg_client::{Connection, Row, ToSql};
use bytes::Bytes;
use futures::TryStreamExt;

pub use self::bucket::{BucketExpression, key_bytes};
pub use self::digest::digest;
use self::keys::KeyOrder;
pub use self::occupied::{TABLES_AT_ONCE, occupied};
pub use self::params::{Param, Raw, refs};
pub use self::row_sizes::RowSizes;
pub use self::table::{
    Attached, BUCKET, IndexDefinition, PgColumn, PgTable, is_marker, key_of, list, literal,
    mismatch, names, no_column, own_name, pack_row, quote,
};
pub use self::values::{Kind, split_row, unhex};
use crate::database::settings;

pub struct BucketRows<'a> {
    pub connection: &'a Connection,
    pub table: &'a PgTable,
    pub bucket: BucketId,
}

impl BucketRows<'_> {
    /// Returns the select list that [`entry`](Self::entry) reads.
    fn outputs(&self, key: &str) -> String {
        match &self.table.attached {
            None => format!("{key}, \"row\""),
            Some(Attached { oid, fields, .. }) => {
                let row = format!("ROW({})", names(fields));
                let text = match fields.iter().all(|column| column.portable) {
                    true => format!("{row}::text"),
                    false => format!("bucketry._text({row})"),
                };
                let digest = self.table.key.iter().find(|column| column.digest.is_some());
                let digest = digest.map_or("NULL::bytea".into(), |digest| digest.of("t."));
                format!("(SELECT relnatts FROM pg_class WHERE oid = {oid}), {text}, {digest}")
            }
        }
    }

    fn depends_on_settings(&self) -> bool {
        let mut fields = self.table.attached.iter().flat_map(|attached| &attached.fields);
        fields.any(|column| column.kind.depends_on_settings())
    }

    /// Runs `work` so that no setting changes the values that it reads or writes.
    async fn with_fixed_settings<T>(
        &self,
        search_path: Option<&str>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match self.depends_on_settings() {
            true => settings::with_fixed(self.connection, search_path, work).await,
            false => work.await,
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
        Ok(Entry { key: key_of(&self.table.space, &row, found.get(2))?.into(), row: row.into() })
    }

    fn select_by_key(&self) -> String {
        let (outputs, table) = (self.outputs("key"), self.table);
        format!(
            "SELECT {outputs} FROM {} t WHERE {} LIMIT 1",
            table.name,
            table.by_key(self.bucket)
        )
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (sql, params) = (self.select_by_key(), self.table.key_params(self.bucket, key)?);
        let found =
            self.with_fixed_settings(None, self.connection.query(&sql, &refs(&params))).await?;
        found.first().map(|found| Ok(self.entry(found)?.row)).transpose()
    }

    /// Gets a row outside any transaction, with one statement. It returns `None` unless that also
    /// shows the bucket to be served here in this term, and the settings to be the fixed ones.
    pub async fn get_if_served(&self, key: &[u8], term: i64) -> Result<Option<Option<Bytes>>> {
        let sql = format!(
            "SELECT t.*, t IS NULL FROM bucketry._bucket b LEFT JOIN ({}) t ON true
            WHERE b.bucket = $1::integer AND b.state IN ('active', 'sending')
                AND (SELECT term FROM bucketry._member) = {term} AND {}",
            self.select_by_key(),
            if self.depends_on_settings() { &settings::ARE_FIXED } else { "true" },
        );
        let params = self.table.key_params(self.bucket, key)?;
        let row = |found: &Row| match found.get(found.len() - 1) {
            true => Ok(None),
            false => Ok(Some(self.entry(found)?.row)),
        };
        self.connection.query(&sql, &refs(&params)).await?.first().map(row).transpose()
    }

    pub async fn count(&self) -> Result<u64> {
        let sql =
            format!("SELECT count(*) FROM {} t WHERE {}", self.table.name, self.table.in_bucket());
        self.connection.value(&sql, &[&Param::text(self.bucket)]).await.map(i64::cast_unsigned)
    }

    /// In a table with no key, a put adds a row and a delete takes one of the equal rows away. An
    /// empty key there, or in a shared table, deletes all of the bucket's.
    pub async fn write(&self, key: &[u8], row: Option<&[u8]>) -> Result<()> {
        let (table, mut params) = (self.table, self.table.key_params(self.bucket, key)?);
        let sql = match (row, &table.attached) {
            (None, _)
                if (table.space.is_keyless() || table.space.is_shared_table())
                    && key.is_empty() =>
            {
                format!("DELETE FROM {} t WHERE {}", table.name, table.in_bucket())
            }
            (None, _) if table.space.is_keyless() => format!(
                "DELETE FROM {0} t WHERE {1} AND (tableoid, ctid) = (SELECT tableoid, ctid FROM {0} t WHERE {1} LIMIT 1)",
                table.name,
                table.by_key(self.bucket)
            ),
            (None, _) => {
                format!("DELETE FROM {} t WHERE {}", table.name, table.by_key(self.bucket))
            }
            (Some(row), Some(attached)) => {
                return self.with_fixed_settings(None, self.put(attached, key, row, None)).await;
            }
            (Some(row), None) => {
                params.push(Param::Binary(row.to_vec()));
                for index in &table.space.indexes {
                    let mut entry = Vec::new();
                    if index.is_live() {
                        index.push_values(&mut entry, row)?;
                        entry.extend_from_slice(key);
                    }
                    params.push(Param::Binary(entry));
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
        self.with_fixed_settings(None, self.connection.execute(&sql, &refs(&params)))
            .await
            .map(drop)
    }

    /// Writes the `named` fields of a row that exists.
    pub async fn update(&self, key: &[u8], row: &[u8], named: &[&str]) -> Result<()> {
        let Some(attached) = &self.table.attached else { return self.write(key, Some(row)).await };
        if self.table.space.is_keyless() {
            let name = &self.table.name;
            return Err(Error::invalid(format!("{name} has no key to update a row by; use SQL")));
        }
        self.with_fixed_settings(None, self.put(attached, key, row, Some(named))).await
    }

    /// Returns the value that a row gives each column that it names, but for the key's.
    fn given<'a>(&self, attached: &'a Attached, row: &[u8]) -> Result<Vec<(&'a PgColumn, Param)>> {
        let mut given = Vec::new();
        for entry in msgpack::entries(row)? {
            let (name, value) = entry?;
            let (name, mut value) = (Reader::new(name).str()?, Reader::new(value));
            let Some(column) = attached.fields.iter().find(|column| column.name == name) else {
                if name == BUCKET && attached.expression.is_none()
                    || attached.generated.iter().any(|generated| generated == name)
                {
                    continue;
                }
                return Err(no_column(&self.table.name, name, &attached.fields));
            };
            if self.table.key.iter().all(|key| key.name != name) {
                let text = column.kind.unpack(&mut value).map_err(|error| error.within(name))?;
                given.push((column, text.map_or(Param::Null, Param::Text)));
            }
        }
        Ok(given)
    }

    /// Stores a whole row, or only its `named` fields. A column that the row leaves out takes its
    /// default; a serial one keeps its number.
    async fn put(
        &self,
        attached: &Attached,
        key: &[u8],
        row: &[u8],
        named: Option<&[&str]>,
    ) -> Result<()> {
        let (table, given) = (self.table, self.given(attached, row)?);
        let key_params = table.key_params(self.bucket, key)?;
        if table.space.is_keyless() {
            return self.insert(attached, &key_params, &given).await.map(drop);
        }
        let is_written = |column: &&PgColumn| {
            named.is_none_or(|named| named.contains(&column.name.as_str()))
                && table.key.iter().all(|key| key.name != column.name)
        };
        let (mut params, mut changes) = (key_params.clone(), Vec::new());
        let by_key = table.by_key(self.bucket);
        let (mut condition, mut identities) = (by_key.clone(), Vec::new());
        for column in attached.fields.iter().filter(is_written) {
            let value = given.iter().find(|(given, _)| given.name == column.name);
            match value.map(|(_, value)| value) {
                None if column.sequence.is_some() => {}
                None => changes.push(format!("{} = DEFAULT", column.quoted)),
                Some(Param::Null) if column.fixed => {}
                Some(value) if column.fixed => {
                    params.push(value.clone());
                    condition += &format!(" AND {}", column.equals(&format!("${}", params.len())));
                    identities.push((column, value));
                }
                Some(value) => {
                    params.push(value.clone());
                    changes.push(format!("{} = ${}", column.quoted, params.len()));
                }
            }
        }
        // A write that changes nothing still locks the row, and fires its triggers if it can.
        let unchanged =
            table.columns.iter().find(|column| !column.fixed).filter(|_| changes.is_empty());
        changes.extend(unchanged.map(|column| format!("{0} = {0}", column.quoted)));
        let (name, version) = (&table.name, version(attached));
        let update = match changes.join(", ") {
            none if none.is_empty() => format!("SELECT FROM {name} t WHERE {condition} FOR UPDATE"),
            changes => format!("UPDATE {name} t SET {changes} WHERE {condition} {version}"),
        };
        if self.connection.execute(&update, &refs(&params)).await? > 0
            || named.is_none() && self.insert(attached, &key_params, &given).await?
        {
            return Ok(());
        }

        // Either a trigger has skipped the write, or the stored row has another identity.
        if identities.is_empty() {
            return Ok(());
        }
        let mut params = key_params.clone();
        let same = list(&identities, |(column, value)| {
            params.push((*value).clone());
            column.equals(&format!("${}", params.len()))
        });
        let conflict = format!(
            "SELECT current_setting('session_replication_role') = 'replica' FROM {name} t
            WHERE {by_key} AND false = ANY (ARRAY[{same}])"
        );
        match self.connection.query(&conflict, &refs(&params)).await?.first().map(|row| row.get(0))
        {
            None => Ok(()),
            // No trigger or cascade fires in a restore, so the row can be made anew.
            Some(true) => {
                let delete = format!("DELETE FROM {name} t WHERE {by_key}");
                self.connection.execute(&delete, &refs(&key_params)).await?;
                self.insert(attached, &key_params, &given).await.map(drop)
            }
            Some(false) => Err(Error::invalid(format!(
                "the stored row has another number in {}, which {name} generates always; leave the field out, or delete the row first",
                list(&identities, |(column, _)| column.quoted.clone())
            ))),
        }
    }

    /// Says whether it has added the row. An `UPDATE` that a trigger skips also counts no row, so
    /// the key may well exist.
    async fn insert(
        &self,
        attached: &Attached,
        key_params: &[Param],
        given: &[(&PgColumn, Param)],
    ) -> Result<bool> {
        let table = self.table;
        let bucket = attached.expression.is_none().then(|| (BUCKET, "$1::integer".to_owned()));
        let key = table.key.iter().zip(2..).filter(|(column, _)| column.digest.is_none());
        let key = key.map(|(column, n)| (&*column.quoted, column.inserted(&format!("${n}"))));
        let others = given.iter().zip(key_params.len() + 1..);
        let others = others.map(|((column, _), n)| (&*column.quoted, format!("${n}")));
        let (columns, values): (Vec<_>, Vec<_>) =
            bucket.into_iter().chain(key).chain(others).unzip();
        let sql = format!(
            "INSERT INTO {0} ({1}) OVERRIDING SYSTEM VALUE SELECT {2}
            WHERE {3} OR NOT EXISTS (SELECT FROM {0} t WHERE {4}) {5}",
            table.name,
            columns.join(", "),
            values.join(", "),
            table.space.is_keyless(),
            table.by_key(self.bucket),
            version(attached),
        );
        let mut params = refs(key_params);
        params.extend(given.iter().map(|(_, value)| value as &(dyn ToSql + Sync)));
        Ok(self.connection.execute(&sql, &params).await? > 0)
    }

    pub async fn scan(&self, scan: &Scan) -> Result<Vec<Entry>> {
        self.with_fixed_settings(None, self.read(scan, &[], KeyOrder::Stored)).await
    }

    pub async fn select(&self, scan: &Scan, ranges: &[KeyRange]) -> Result<Vec<Entry>> {
        if self.table.attached.is_none() {
            return self.scan(&scan.within(ranges)).await;
        }
        let path = self.table.operator_path();
        self.with_fixed_settings(path.as_deref(), self.read(scan, ranges, KeyOrder::Columns)).await
    }

    async fn read(&self, scan: &Scan, ranges: &[KeyRange], order: KeyOrder) -> Result<Vec<Entry>> {
        let (mut rest, mut entries, mut row_sizes) =
            (scan.clone(), Vec::<Entry>::new(), RowSizes::default());
        let failed = |cause| self.connection.failed(cause);
        let is_over = |rest: &Scan, entries: &[Entry]| {
            rest.rows == 0 || rest.bytes == 0 && !entries.is_empty()
        };
        while !is_over(&rest, &entries) {
            let limit = row_sizes.rows_for(rest.bytes).min(rest.rows);
            let (sql, params) = self.scan_statement(&rest, ranges, order, limit)?;
            let statement = self.connection.prepare(&sql).await?;
            let batch = self.connection.client().query_raw(&statement, &params).await;
            let (mut batch, before) = (pin!(batch.map_err(failed)?), entries.len());
            while let Some(found) = batch.try_next().await.map_err(failed)? {
                let entry = self.entry(&found)?;
                // Equal rows of a table with no key stay together, as the next scan starts behind them.
                if is_over(&rest, &entries) && entries.last().is_some_and(|it| it.key != entry.key)
                {
                    return Ok(entries);
                }
                let size = entry.key.len() + entry.row.len();
                row_sizes.add(size);
                entries.push(entry);
                (rest.rows, rest.bytes) =
                    (rest.rows.saturating_sub(1), rest.bytes.saturating_sub(size));
            }
            let Some(last) = entries.last().filter(|_| entries.len() - before >= limit) else {
                break;
            };
            let passed = if scan.descending { &mut rest.upper } else { &mut rest.lower };
            *passed = Bound::Excluded(last.key.to_vec());
        }
        Ok(entries)
    }

    fn scan_statement(
        &self,
        scan: &Scan,
        ranges: &[KeyRange],
        order: KeyOrder,
        limit: usize,
    ) -> Result<(String, Vec<Param>)> {
        let key = scan.index.map_or("key".into(), |index| format!("index_{index}"));
        let mut params = vec![Param::text(self.bucket), Param::text(limit)];
        let (conditions, sort_keys) = match self.table.attached {
            None => (bounds_on_bytes(&key, scan, &mut params), vec![key.clone()]),
            Some(_) => {
                let ranges = [&[(scan.lower.clone(), scan.upper.clone())], ranges].concat();
                (
                    order.conditions(self.table, self.bucket, &ranges, &mut params)?,
                    order.sort_keys(self.table),
                )
            }
        };
        let sql = format!(
            "SELECT {} FROM {} t WHERE {}{conditions} ORDER BY {} FETCH FIRST ($2::bigint) ROWS WITH TIES",
            self.outputs(&key),
            self.table.name,
            self.table.in_bucket(),
            self.table.order_by(sort_keys, scan.descending),
        );
        Ok((sql, params))
    }
}

/// Returns an SQL comment that changes with DDL, so that a statement is then prepared anew.
fn version(attached: &Attached) -> String {
    format!("/* {:x} */", crc32c::crc32c(attached.version.as_bytes()))
}

/// Returns the conditions of a scan on a created space's `column` of stored keys.
fn bounds_on_bytes(column: &str, scan: &Scan, params: &mut Vec<Param>) -> String {
    let mut conditions = String::new();
    for (bound, lower) in [(&scan.lower, true), (&scan.upper, false)] {
        let (Bound::Included(prefix) | Bound::Excluded(prefix)) = bound else { continue };
        let included = matches!(bound, Bound::Included(_));
        let sign = format!("{}{}", if lower { '>' } else { '<' }, if included { "=" } else { "" });
        let after: &[u8] = if included == lower { &[] } else { &[key::AFTER] };
        params.push(Param::Binary([prefix, after].concat()));
        conditions += &format!(" AND {column} {sign} ${}", params.len());
    }
    conditions
}
