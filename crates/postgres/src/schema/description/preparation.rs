//! The SQL that prepares a table to be attached.

use bucketry_core::Result;

use super::{ForeignKey, IndexDescription, TableDescription};
use crate::rows::{BUCKET, Kind, PgColumn, list, mismatch, names, quote};

fn has_bucket(columns: &[String]) -> bool {
    columns.iter().any(|name| name == BUCKET)
}

/// Returns the SQL for the bucket of a row.
fn bucket_expression(shard_key: &[PgColumn]) -> String {
    let parts = shard_key.iter().map(|column| column.quoted.clone());
    match parts.collect::<Vec<_>>().as_slice() {
        [only] => format!("bucketry.bucket_id({only})"),
        parts => {
            format!(
                "bucketry.bucket_id(bucketry.key_part({}))",
                parts.join(") || bucketry.key_part(")
            )
        }
    }
}

impl TableDescription {
    /// Fails with the SQL that would make the table fit. `misplaced` counts wrong bucket ids.
    pub fn check_prepared(&self, shard_key: &[PgColumn], misplaced: u64) -> Result<()> {
        let name = &self.name;
        let mut sql = self.prepare_column(shard_key, misplaced);
        sql.extend(self.prepare_keys(shard_key));
        if !self.owned {
            sql.push(format!(
                "-- Bucketry's role must own the table\nALTER TABLE {name} OWNER TO {}",
                self.user
            ));
        }
        for part in &self.unidentified {
            let why = "-- feeds need the old row of each change";
            sql.push(format!("{why}\nALTER TABLE {part} REPLICA IDENTITY FULL"));
        }
        if sql.is_empty() {
            return Ok(());
        }
        Err(mismatch(format!(
            "table {name} is not ready to be sharded; run this SQL:\n{};",
            sql.join(";\n")
        )))
    }

    fn prepare_column(&self, shard_key: &[PgColumn], misplaced: u64) -> Vec<String> {
        let (name, bucket) = (&self.name, bucket_expression(shard_key));
        let fill = format!(
            "UPDATE {name} SET bucket_id = {bucket} WHERE bucket_id IS DISTINCT FROM {bucket}"
        );
        let add =
            format!("-- each row needs its bucket, in a plain integer column\nALTER TABLE {name}");
        match self.column(BUCKET) {
            Err(_) => vec![format!("{add} ADD COLUMN bucket_id integer"), fill],
            Ok(column) if column.generated => {
                vec![format!("{add} ALTER bucket_id DROP EXPRESSION"), fill]
            }
            Ok(column) if column.kind != Kind::Int => {
                vec![format!("{add} ALTER bucket_id TYPE integer USING {bucket}")]
            }
            Ok(_) if misplaced > 0 => {
                vec![format!(
                    "-- {misplaced} rows have a wrong bucket_id, or a null shard key\n{fill}"
                )]
            }
            Ok(_) => Vec::new(),
        }
    }

    /// Foreign keys depend on unique keys, so they are dropped first and added back last.
    fn prepare_keys(&self, shard_key: &[PgColumn]) -> Vec<String> {
        let name = &self.name;
        let crossing = self.references.iter().filter(|reference| !reference.is_within_bucket());
        let mut sql: Vec<_> =
            crossing.clone().flat_map(|reference| reference.drop_sql(name)).collect();
        let why = "-- a unique key must hold bucket_id, and so must an ON CONFLICT that names it";
        let widened =
            self.indexes.iter().filter(|index| index.unique && !has_bucket(&index.columns));
        for IndexDescription { name: index, constraint, definition, .. } in widened.clone() {
            let (head, rest) = definition.split_at(definition.find(" USING ").unwrap_or(0));
            let added = if head == "EXCLUDE" { "(bucket_id WITH =, " } else { "(bucket_id, " };
            let definition =
                format!("{}{}", head.replace(" ON ONLY ", " ON "), rest.replacen('(', added, 1));
            sql.extend(
                (head == "EXCLUDE").then(|| "CREATE EXTENSION IF NOT EXISTS btree_gist".into()),
            );
            sql.push(match constraint {
                Some(key) => format!(
                    "{why}\nALTER TABLE {name} DROP CONSTRAINT {key}, ADD CONSTRAINT {key} {definition}"
                ),
                None => format!("{why}\nDROP INDEX {index};\n{definition}"),
            });
        }
        if widened.clone().any(|index| index.primary) {
            let key = list(self.primary_key(), |column| quote(column));
            sql.push(format!(
                "-- for statements that name no bucket\nCREATE INDEX ON {name} ({key})"
            ));
        }
        if !self.indexes.iter().any(|index| index.primary) {
            let why = "-- rows need a primary key; add the columns that make it unique";
            sql.push(format!(
                "{why}\nALTER TABLE {name} ADD PRIMARY KEY (bucket_id, {})",
                names(shard_key)
            ));
        } else if !{ widened }.any(|index| index.primary) && !self.has_index(&[]) {
            let key: String = self.primary_key().map(|name| format!(", {}", quote(name))).collect();
            sql.push(format!(
                "-- moves find rows by bucket\nCREATE INDEX ON {name} (bucket_id{key})"
            ));
        }
        sql.extend(crossing.map(|reference| reference.add_sql(name)));
        sql
    }
}

impl ForeignKey {
    /// Drops the key. A table that refers to `table` then takes its bucket ids from it.
    fn drop_sql(&self, table: &str) -> Vec<String> {
        let Self { name, child, parent, .. } = self;
        let why = "-- a foreign key must hold bucket_id on both sides";
        let mut sql = vec![format!("{why}\nALTER TABLE {child} DROP CONSTRAINT {name}")];
        if child != table {
            let own = list(&self.child_columns, |name| format!("c.{}", quote(name)));
            let theirs = list(&self.parent_columns, |name| format!("p.{}", quote(name)));
            sql.push(format!("ALTER TABLE {child} ADD COLUMN IF NOT EXISTS bucket_id integer"));
            sql.push(format!(
                "UPDATE {child} c SET bucket_id = p.bucket_id FROM {parent} p WHERE ({own}) = ({theirs})"
            ));
        }
        sql
    }

    fn add_sql(&self, table: &str) -> String {
        let Self { name, child, parent, definition, .. } = self;
        let cleared = list(&self.child_columns, |name| quote(name));
        let definition = (definition.replacen('(', "(bucket_id, ", 1))
            .replacen(&format!("{parent}("), &format!("{parent}(bucket_id, "), 1)
            .replace("ON DELETE SET NULL", &format!("ON DELETE SET NULL ({cleared})"));
        let note = match parent == table {
            true => String::new(),
            false => format!(
                "-- prepare {parent} first; if it is not to be sharded, leave this key out\n"
            ),
        };
        format!("{note}ALTER TABLE {child} ADD CONSTRAINT {name} {definition}")
    }
}
