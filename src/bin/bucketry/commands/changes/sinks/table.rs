//! The table that holds one space's rows in a reporting database.

use std::collections::BTreeMap;

use bucketry::{Change, Error, FieldType, Result};
use bucketry_core::msgpack::{self, NIL, Reader};
use bucketry_core::space::{ROW_DIGEST, SpaceDef};
use bucketry_formats::to_plain_json;
use bucketry_pg_client::{Connection, ToSql};
use bucketry_postgres::{Kind, quote};

/// A column of this name gets the whole row as JSON.
const WHOLE_ROW: &str = "_row";

/// A domain has the output function of its base type.
const COLUMNS: &str = "
    SELECT attname::text, format_type(atttypid, -1),
        CASE coalesce(item.typoutput, own.typoutput)::text
            WHEN 'json_out' THEN 'json' WHEN 'jsonb_out' THEN 'jsonb' WHEN 'byteaout' THEN 'bytea'
            WHEN 'uuid_out' THEN 'uuid' WHEN 'textout' THEN 'text' WHEN 'varcharout' THEN 'text' ELSE 'other'
        END || CASE own.typcategory WHEN 'A' THEN '[]' ELSE '' END
    FROM pg_attribute JOIN pg_type own ON own.oid = atttypid
        LEFT JOIN pg_type item ON item.oid = own.typelem AND own.typcategory = 'A'
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''";

struct SinkColumn {
    name: String,
    sql_type: String,
    kind: Kind,
    /// Says that it holds a string of the key, which may contain NUL.
    is_string_key: bool,
}

pub struct SinkTable {
    /// The name is quoted.
    name: String,
    /// The key's columns come first, in the key's order.
    columns: Vec<SinkColumn>,
    key_parts: usize,
}

fn sql_type(kind: FieldType) -> &'static str {
    match kind {
        FieldType::Int => "numeric(20)",
        FieldType::Bool => "boolean",
        FieldType::Bytes => "bytea",
        FieldType::Uuid => "uuid",
        _ => "text",
    }
}

impl SinkColumn {
    fn text_of(&self, value: &[u8]) -> Result<Option<String>> {
        let native = (self.name != WHOLE_ROW).then(|| self.kind.unpack(&mut Reader::new(value)));
        let plain = || {
            to_plain_json::text(value).map(Some).map_err(|cause| Error::invalid(cause.to_string()))
        };
        // PostgreSQL's text cannot hold NUL, and keys that differ must stay different.
        let without_nul = |text: String| match self.is_string_key {
            true => text.replace('␀', "␀␀").replace('\0', "␀0"),
            false => text.replace('\0', "␀"),
        };
        Ok(native.and_then(Result::ok).map_or_else(plain, Ok)?.map(without_nul))
    }
}

impl SinkTable {
    /// Creates the table if it is absent, and notes that this feed fills it.
    pub async fn open(connection: &Connection, feed: &str, space: &SpaceDef) -> Result<Self> {
        let refuse =
            |why: &str| Error::invalid(format!("cannot copy space {:?}: {why}", space.name));
        if space.key.iter().any(|field| field.name == ROW_DIGEST) {
            return Err(refuse(
                "its table has no key; give it one, or name the other spaces with --space",
            ));
        }
        let find = "SELECT coalesce(to_regclass($1), to_regclass($2))::text";
        let found =
            connection.value::<Option<String>>(find, &[&quote(&space.name), &space.table]).await?;
        let name = found.clone().unwrap_or_else(|| quote(&space.name));
        if found.is_none() {
            let key = Vec::from_iter(space.key.iter().map(|field| quote(&field.name))).join(", ");
            let columns = String::from_iter(
                space.key.iter().map(|it| format!("{} {}, ", quote(&it.name), sql_type(it.kind))),
            );
            connection
                .script(&format!(
                    "CREATE TABLE {name} ({columns}{WHOLE_ROW} json NOT NULL, UNIQUE ({key}))"
                ))
                .await?;
        }
        let inspect = format!(
            "SELECT (SELECT ARRAY[feed, space] FROM _bucketry_tables WHERE relation = $1::text::regclass),
                EXISTS (SELECT FROM {name}), EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1::text::regclass)"
        );
        let row = connection.row(&inspect, &[&name]).await?;
        match (row.get::<_, Option<Vec<&str>>>(0), row.get(1), row.get(2)) {
            (_, _, true) => {
                return Err(refuse(&format!(
                    "the target's {name} has triggers or foreign keys, which could change its rows; drop them"
                )));
            }
            (Some(filler), ..) if filler == [feed, &space.name] => {}
            (None, false, _) => {
                let register =
                    "INSERT INTO _bucketry_tables VALUES ($1::text::regclass, $1, $2, $3)";
                connection.execute(register, &[&name, &feed, &space.name]).await?;
            }
            _ => {
                return Err(refuse(&format!(
                    "the target's {name} has other rows, or another feed fills it; empty it, or name another database"
                )));
            }
        }
        let column = |row: &bucketry::SqlRow| SinkColumn {
            name: row.get(0),
            sql_type: row.get(1),
            kind: row.get::<_, String>(2).into(),
            is_string_key: false,
        };
        let mut columns =
            Vec::from_iter(connection.query(COLUMNS, &[&name]).await?.iter().map(column));
        for (at, field) in space.key.iter().enumerate() {
            let lacks = || {
                refuse(&format!(
                    "the target's {name} lacks the key's column {:?}; add it, or drop the table",
                    field.name
                ))
            };
            let place =
                columns.iter().position(|column| column.name == field.name).ok_or_else(lacks)?;
            let column = &mut columns[place];
            column.is_string_key = space.table.is_none() && field.kind == FieldType::String;
            // Another type could take two different keys for one, as it would "01" and "1".
            if column.is_string_key && column.kind != Kind::Text {
                return Err(refuse(&format!(
                    "column {:?} of the target's {name} is not text; drop the table",
                    field.name
                )));
            }
            columns.swap(at, place);
        }
        Ok(Self { name, columns, key_parts: space.key.len() })
    }

    /// Stores the net effect of the changes. All deletes come first, so no unique index stands in the way.
    pub async fn apply(&self, connection: &Connection, changes: &[&Change]) -> Result<()> {
        let latest =
            BTreeMap::from_iter(changes.iter().map(|change| (change.stored_key(), *change)));
        let (mut keys, mut rows) =
            (vec![Vec::new(); self.key_parts], vec![Vec::new(); self.columns.len()]);
        for change in latest.values() {
            let key = change.key()?;
            let key = msgpack::items(key.as_msgpack())?.collect::<Result<Vec<_>>>()?;
            for ((column, part), texts) in self.columns.iter().zip(&key).zip(&mut keys) {
                texts.push(column.text_of(part)?);
            }
            let Some(row) = change.after().map(|row| row.as_msgpack()) else { continue };
            for (at, (column, texts)) in self.columns.iter().zip(&mut rows).enumerate() {
                // A row may spell its key otherwise, as 1.00 for 1, and text must match what a delete names.
                let value = match key.get(at).filter(|_| column.kind == Kind::Text) {
                    Some(part) => part,
                    None if column.name == WHOLE_ROW => row,
                    None => msgpack::field(row, &column.name)?.unwrap_or(&[NIL]),
                };
                texts.push(column.text_of(value)?);
            }
        }
        let (table, key) = (&self.name, &self.columns[..self.key_parts]);
        let equals = |(at, column): (usize, &SinkColumn)| {
            let operator = if keys[at].contains(&None) { "IS NOT DISTINCT FROM" } else { "=" };
            format!("t.{} {operator} u.c{at}::{}", quote(&column.name), column.sql_type)
        };
        let matches = Vec::from_iter(key.iter().enumerate().map(equals)).join(" AND ");
        let names =
            Vec::from_iter(self.columns.iter().map(|column| quote(&column.name))).join(", ");
        let casts = self
            .columns
            .iter()
            .enumerate()
            .map(|(at, column)| format!("u.c{at}::{}", column.sql_type));
        let delete = format!("DELETE FROM {table} t USING {} WHERE {matches}", unnest(keys.len()));
        let insert = format!(
            "INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {} FROM {}",
            Vec::from_iter(casts).join(", "),
            unnest(rows.len())
        );
        for (statement, arrays) in [(delete, &keys), (insert, &rows)] {
            let params = Vec::from_iter(arrays.iter().map(|texts| texts as &(dyn ToSql + Sync)));
            let stored = connection.execute(&statement, &params).await;
            stored
                .map_err(|error| error.within(format!("cannot write to the target's {table}")))?;
        }
        Ok(())
    }
}

/// Makes rows of `count` parameters, each an array of text.
fn unnest(count: usize) -> String {
    let list = |item: fn(usize) -> String| Vec::from_iter((0..count).map(item)).join(", ");
    format!(
        "unnest({}) u ({})",
        list(|at| format!("${}::text[]", at + 1)),
        list(|at| format!("c{at}"))
    )
}
