//! The space that a table makes, and the table as that space uses it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::Result;
use bucketry_core::space::{Adopted, Engine, Field, FieldType, Purpose, ROW_DIGEST, SpaceDef};

use super::TableDescription;
use crate::rows::{
    Attached, BUCKET, BucketExpression, IndexDefinition, Kind, PgColumn, PgTable, list, mismatch,
};

fn field(column: &PgColumn) -> Field {
    Field::new(&column.name, column.kind.field_type().unwrap_or(FieldType::String))
}

impl TableDescription {
    /// Returns each set of columns that identifies a row, with the primary key first.
    fn keys(&self, has_bucket_column: bool) -> impl Iterator<Item = Vec<PgColumn>> {
        let own = self.indexes.iter().filter(|index| !index.on_partition && index.valid);
        let others = own.clone().filter(|index| index.identifies && index.whole);
        let usable = |column: &PgColumn| {
            !column.generated
                && !column.nullable
                && !matches!(column.kind, Kind::Float | Kind::Json | Kind::Jsonb | Kind::Array(_))
        };
        own.filter(|index| index.primary).chain(others).filter_map(move |index| {
            let names = index.columns.iter().filter(|name| !has_bucket_column || *name != BUCKET);
            self.columns(names).ok().filter(|columns| columns.iter().all(usable))
        })
    }

    /// Returns the space that the table makes. Its key is the table's, behind any shard key column
    /// that is not part of that. A table with no key has a digest of the row in its place.
    pub fn space(
        &self,
        name: &str,
        shard_key: &[String],
        adopted: Option<Adopted>,
    ) -> Result<SpaceDef> {
        let own = self.keys(adopted.is_none()).next().unwrap_or_else(|| vec![self.digest()]);
        let mut key = self.shard_key(shard_key)?;
        key.retain(|column| own.iter().all(|own| own.name != column.name));
        Ok(SpaceDef {
            key: key.iter().chain(&own).map(field).collect(),
            shard_key: shard_key.to_vec(),
            table: Some(self.name.clone()),
            adopted,
            ..SpaceDef::new(name, Engine::Postgres, Purpose::Sharded)
        })
    }

    /// Returns the space of a shared table, whose key is the table's own or a digest.
    pub fn shared_space(&self) -> SpaceDef {
        let key = self.keys(false).next().unwrap_or_else(|| vec![self.digest()]);
        SpaceDef {
            key: key.iter().map(field).collect(),
            table: Some(self.name.clone()),
            adopted: Some(Adopted::default()),
            ..SpaceDef::new(&self.label, Engine::Postgres, Purpose::Shared)
        }
    }

    /// Returns the columns that a move carries, in order of name.
    pub fn stored_columns(&self) -> Vec<&PgColumn> {
        let stored = self.columns.iter().filter(|column| !column.generated);
        BTreeMap::from_iter(stored.map(|column| (&column.name, column))).into_values().collect()
    }

    fn digest(&self) -> PgColumn {
        let columns = self.stored_columns().into_iter().map(|column| column.quoted.clone());
        PgColumn::digest(crc32c::crc32c(self.shape.as_bytes()) >> 1, columns.collect())
    }

    /// Returns the space under the names that the table and its key have now, where those are new.
    fn renamed(&self, space: &SpaceDef, named: &Self) -> Option<SpaceDef> {
        let mut renamed = SpaceDef { table: Some(self.name.clone()), ..space.clone() };
        let fields = renamed.key.iter_mut().map(|field| &mut field.name);
        for name in fields.chain(&mut renamed.shard_key).filter(|name| *name != ROW_DIGEST) {
            let place = named.columns.iter().position(|column| column.name == *name)?;
            name.clone_from(&self.columns[place].name);
        }
        (renamed != *space).then_some(renamed)
    }

    /// Says whether an index starts with `bucket_id` and then these columns.
    fn has_index(&self, then: &[PgColumn]) -> bool {
        let wanted =
            || std::iter::once(BUCKET).chain(then.iter().map(|column| column.name.as_str()));
        let mut whole = self.indexes.iter().filter(|it| it.valid && it.whole && !it.on_partition);
        whole.any(|index| index.columns.iter().take(1 + then.len()).eq(wanted()))
    }

    /// Returns the index by which buckets are read, unless the table has it.
    fn missing_index(
        &self,
        expression: Option<&BucketExpression>,
        order: &[PgColumn],
    ) -> Option<IndexDefinition> {
        let Some(bucket) = expression else {
            let rest = String::from_iter(order.iter().map(|column| format!(", {}", column.quoted)));
            let index =
                IndexDefinition { suffix: format!("{:08x}", 0), sql: format!("({BUCKET}{rest})") };
            return (!self.has_index(&[])).then_some(index);
        };
        // PostgreSQL shows an index's expressions only under a lock, so its name stands for them.
        let shape = order.iter().find_map(|column| column.digest.as_ref()).map_or(0, |it| it.0);
        let suffix = format!("{:08x}", bucket.bucket_count ^ shape);
        let plain = order.iter().map(|it| if it.digest.is_some() { "" } else { &it.name });
        let plain = Vec::from_iter(std::iter::once("").chain(plain));
        let mut own = self.indexes.iter().filter(|index| index.valid && !index.on_partition);
        if own.any(|index| index.name.ends_with(&suffix) && index.columns == plain) {
            return None;
        }
        let columns = list(order, |column| format!("({}) NULLS FIRST", column.of("")));
        let sql = format!("({}, {columns}) WHERE {}", bucket.of(""), bucket.index_condition(""));
        Some(IndexDefinition { suffix, sql })
    }

    /// Fails if calls could not use the table. `attached` has every attached table.
    pub fn table(
        &self,
        space: &Arc<SpaceDef>,
        bucket_count: u32,
        version: &str,
        attached: &BTreeSet<u32>,
    ) -> Result<PgTable> {
        let (named, name) = (self.named_as(space), &self.name);
        let shard_key =
            if space.is_shared_table() { Vec::new() } else { named.shard_key(&space.shard_key)? };
        let has_column = space.adopted.is_none();
        let column = |field: &Field| match field.name == ROW_DIGEST {
            true => Some(self.digest()),
            false => named.column(&field.name).ok().filter(|own| self::field(own) == *field),
        };
        let key: Option<Vec<_>> = space.key.iter().map(column).collect();
        let is_in_key = |own: &PgColumn| space.key.iter().any(|field| field.name == own.name);
        let own_key = named.keys(has_column).find(|own| own.iter().all(is_in_key));
        let is_fit =
            (own_key.is_some() || space.is_keyless()) && (!has_column || self.has_bucket_column());
        let Some(key) = key.filter(|_| is_fit) else {
            let key = list(&space.key, |field| format!("{} {}", field.name, field.kind));
            return Err(mismatch(format!(
                "the key of {name} must be ({key}), as when it was attached; change it back, or drop the space and attach the table again"
            )));
        };
        let order =
            own_key.filter(|own| has_column && !own.is_empty()).unwrap_or_else(|| key.clone());
        let expression = (!has_column).then_some(BucketExpression { shard_key, bucket_count });
        let missing_index = if space.is_shared_table() {
            None
        } else {
            named.missing_index(expression.as_ref(), &order)
        };
        let problem = named.problems(space).into_iter().next();
        let obstacle = (problem.map(|it| format!("{}; {}", it.message, it.remedy)))
            .or_else(|| self.loose_reference(attached).filter(|_| !space.is_shared_table()))
            .or_else(|| {
                let waiting = format!("{name} has no index on its buckets; wait while it is built");
                missing_index.as_ref().map(|_| waiting)
            });

        let stored = || self.columns.iter().zip(&named.columns).filter(|(own, _)| !own.generated);
        let is_field =
            |column: &&PgColumn| !(column.name.is_empty() || has_column && column.name == BUCKET);
        // Both ends of a move have the same columns, whatever their spaces call them.
        let by_name =
            BTreeMap::from_iter(stored().map(|(own, column)| (&own.name, column.clone())));
        let generated = self.columns.iter().filter(|c| c.generated).map(|c| c.name.clone());
        Ok(PgTable {
            space: space.clone(),
            name: name.clone(),
            columns: by_name.into_values().collect(),
            ordered: !has_column || named.has_index(&order),
            order,
            key,
            attached: Some(Attached {
                oid: self.oid,
                is_partitioned: self.is_partitioned,
                attributes: self.attributes,
                shape: self.shape.clone(),
                version: version.to_owned(),
                storage: self.storage.clone(),
                fields: stored().map(|(_, column)| column).filter(is_field).cloned().collect(),
                generated: generated.collect(),
                renamed: self.renamed(space, &named),
                obstacle: obstacle.map(mismatch),
                expression,
                missing_index,
            }),
        })
    }
}
