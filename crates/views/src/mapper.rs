//! Maps a base row to the rows of a view's space.
//!
//! Such a row is stored as `{k0, k1, .., base, n, row}`: the view key's parts, the base row's
//! stored key, its index among the rows made from that base row, and what readers get. All but the
//! last are its key, so no two base rows ever write the same row.

use std::sync::Arc;

use bucketry_core::config::{Config, ViewRecipe, ViewVersion};
use bucketry_core::hash::{BucketHash, Hasher};
use bucketry_core::msgpack::{self, NIL, Reader, Token, Write};
use bucketry_core::space::{Field, FieldType, Purpose, SpaceDef};
use bucketry_core::{BucketId, Error, ErrorKind, Result, key, limits};

use crate::definition::ViewFunction;
use crate::source::followable_space;

/// A view's stored row may exceed the row limit only by a fixed margin, which its key must fit in.
const KEY_FIELDS: usize = 32;

/// Checks a recipe, and gives the space for its rows.
pub(crate) fn space_for(config: &Config, name: &str, recipe: &ViewRecipe) -> Result<SpaceDef> {
    limits::check_name("view", name)?;
    let base = followable_space(config, &recipe.base)?;
    let refuse = |why: String| Err(Error::invalid(format!("view {name:?} {why}")));
    if !(1..=KEY_FIELDS).contains(&recipe.key.len()) {
        return refuse(format!("needs a key; give it 1 to {KEY_FIELDS} key fields"));
    }
    for (at, Field { name: field, kind }) in recipe.key.iter().enumerate() {
        if field.is_empty() || recipe.key[..at].iter().any(|other| other.name == *field) {
            return refuse(format!("has a key field {field:?}; name each field, and only once"));
        }
        let declared = base.type_of(field).filter(|_| recipe.function.is_none());
        if let Some(declared) = declared.filter(|declared| declared != kind) {
            let base = &base.name;
            return refuse(format!(
                "takes {field:?} for {kind}, and space {base:?} has it as {declared}; write {field}:{declared}"
            ));
        }
    }
    let mut space = SpaceDef::new(name, base.engine, Purpose::View);
    let parts = recipe.key.iter().enumerate();
    space.key = parts.map(|(at, field)| Field::new(format!("k{at}"), field.kind)).collect();
    space.shard_key = space.key.iter().map(|field| field.name.clone()).collect();
    space.key.extend([Field::new("base", FieldType::Bytes), Field::new("n", FieldType::Int)]);
    Ok(space)
}

/// Whether the base is an attached table, which can be altered.
pub(crate) fn is_on_table(config: &Config, recipe: &ViewRecipe) -> bool {
    config.space_named(&recipe.base).is_ok_and(|base| base.table.is_some())
}

/// A row of a view's space.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ViewRow {
    pub bucket: BucketId,
    pub key: Vec<u8>,
    pub encoded: Vec<u8>,
}

pub(crate) struct Mapper {
    pub space: Arc<SpaceDef>,
    recipe: ViewRecipe,
    function: Option<ViewFunction>,
    bucket_count: u32,
    /// The rows are an attached table's, so a field that one lacks is a column that is not there.
    has_columns: bool,
}

impl Mapper {
    /// Fails with `NoSuchProcedure` if the recipe's function is not among `functions`.
    pub fn new(config: &Config, version: &ViewVersion, functions: &[ViewFunction]) -> Result<Self> {
        let find = |id: &(String, u32)| {
            functions.iter().find(|function| function.id == *id).cloned().ok_or_else(|| {
                let message = format!("view function {:?}, version {}, is not here", id.0, id.1);
                Error::of(ErrorKind::NoSuchProcedure, message)
            })
        };
        let dropped = || Error::of(ErrorKind::NotFound, "the view was dropped or replaced");
        Ok(Self {
            space: config.space(version.space).ok_or_else(dropped)?.clone(),
            function: version.recipe.function.as_ref().map(find).transpose()?,
            recipe: version.recipe.clone(),
            bucket_count: config.bucket_count,
            has_columns: version.recipe.function.is_none() && is_on_table(config, &version.recipe),
        })
    }

    /// Returns all the rows that a base row makes, or else an error and none.
    pub fn map(&self, base_key: &[u8], row: &[u8]) -> Result<Vec<ViewRow>> {
        let Some(function) = &self.function else {
            return Ok(self.entry(base_key, 0, row)?.into_iter().collect());
        };
        let mut entries = Vec::new();
        for (n, row) in (0..).zip(function.run(row)?) {
            limits::check_size("row", row.len(), limits::ROW_BYTES)?;
            msgpack::check(&row, limits::NESTING)?;
            entries.extend(self.entry(base_key, n, &row)?);
        }
        Ok(entries)
    }

    fn entry(&self, base_key: &[u8], n: u64, row: &[u8]) -> Result<Option<ViewRow>> {
        let mut encoded = Vec::with_capacity(row.len() + base_key.len() + 64);
        let mut key = Vec::with_capacity(base_key.len() + 32);
        let (mut hasher, mut size) = (Hasher::new(BucketHash::Mpcrc32), 0);
        encoded.map(self.space.key.len() + 1);
        for (field, stored) in self.recipe.key.iter().zip(&self.space.key) {
            let value = match msgpack::field(row, &field.name)? {
                None if self.has_columns => {
                    let message = format!(
                        "its table has no column {:?}, which is the view's key",
                        field.name
                    );
                    return Err(Error::of(ErrorKind::SchemaMismatch, message));
                }
                None | Some([NIL]) => return Ok(None),
                Some(value) => field.canonical(value),
            };
            let part = field.accept(Reader::new(&value).token()?)?;
            size += match part {
                Token::Str(bytes) | Token::Bin(bytes) | Token::Ext(_, bytes) => bytes.len(),
                _ => 8,
            };
            limits::check_size("key", size, limits::KEY_BYTES)?;
            hasher.add(part)?;
            key::push(&mut key, part);
            encoded.str(&stored.name).token(part);
        }
        key::push(&mut key, Token::Bin(base_key));
        key::push(&mut key, Token::Int(n.into()));
        encoded.str("base").token(Token::Bin(base_key)).str("n").int(n).str("row");
        match &self.recipe.fields {
            None => encoded.extend_from_slice(row),
            Some(fields) => project(&mut encoded, row, fields)?,
        }
        Ok(Some(ViewRow { bucket: hasher.bucket(self.bucket_count), key, encoded }))
    }
}

fn project(out: &mut Vec<u8>, row: &[u8], fields: &[String]) -> Result<()> {
    let mut kept = msgpack::entries(row)?.collect::<Result<Vec<_>>>()?;
    kept.retain(|(name, _)| fields.iter().any(|field| msgpack::is_str(name, field)));
    kept.iter().fold(out.map(kept.len()), |out, (name, value)| out.raw(name).raw(value));
    Ok(())
}

#[cfg(test)]
mod tests {
    use bucketry_core::space::Space;
    use bucketry_core::value;
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::View;
    use crate::source::unwrap_row;

    fn config() -> Config {
        let base = Space::memory("base").key("id", FieldType::Int);
        let spaces = [
            base.clone().into_def(),
            SpaceDef { name: "soft".into(), ..base.rewritable().into_def() },
        ];
        Config { bucket_count: 3000, spaces: spaces.map(Arc::new).into(), ..Config::default() }
    }

    fn by_tag() -> View {
        View::new("v", "base").key("tag", FieldType::String)
    }

    fn mapper(view: View, function: Option<ViewFunction>) -> Mapper {
        let space = Arc::new(space_for(&config(), &view.name, &view.recipe).unwrap());
        Mapper { space, recipe: view.recipe, function, bucket_count: 3000, has_columns: false }
    }

    /// What readers get, having checked that a member would file each entry as the mapper does.
    fn rows(mapper: &Mapper, row: Json) -> Result<Vec<Json>> {
        let entries = mapper.map(&[0; 2 * limits::KEY_BYTES], &value::encode(&row)?)?;
        let read = |entry: ViewRow| {
            let key = mapper.space.check_row(&entry.encoded).unwrap();
            assert_eq!((key.stored(), key.bucket(3000).unwrap()), (entry.key, entry.bucket));
            value::decode(unwrap_row(&entry.encoded)?)
        };
        entries.into_iter().map(read).collect()
    }

    #[test]
    fn a_row_is_kept_whole_or_projected() {
        let row = json!({"id": 1, "tag": "x", "row": 5});
        assert_eq!(rows(&mapper(by_tag(), None), row.clone()).unwrap(), std::slice::from_ref(&row));
        let projected = mapper(by_tag().fields(["row", "absent"]), None);
        assert_eq!(rows(&projected, row).unwrap(), [json!({"row": 5})]);
    }

    #[test]
    fn a_row_without_the_key_is_left_out_and_one_with_a_bad_key_fails() {
        let mapper = mapper(by_tag(), None);
        assert!(rows(&mapper, json!({"id": 1})).unwrap().is_empty());
        assert!(rows(&mapper, json!({"tag": null})).unwrap().is_empty());
        assert_eq!(rows(&mapper, json!({"tag": 7})).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(rows(&mapper, json!({"tag": "x".repeat(1024)})).unwrap().len(), 1);
        let long = rows(&mapper, json!({"tag": "x".repeat(1025)}));
        assert_eq!(long.unwrap_err().kind(), ErrorKind::LimitExceeded);
    }

    #[test]
    fn a_function_gives_many_rows_under_one_key_and_may_panic() {
        let function = ViewFunction::new("f", 1, |row: Json| {
            let tags = row["tags"].as_array().expect("no tags").iter();
            Ok::<_, String>(Vec::from_iter(tags.map(|tag| json!({"tag": tag}))))
        });
        let mapper = mapper(by_tag().function("f", 1), Some(function));
        let row = value::encode(&json!({"tags": ["a", "a"]})).unwrap();
        let entries = mapper.map(&[2], &row).unwrap();
        assert!(entries[0].key < entries[1].key && entries[0].bucket == entries[1].bucket);
        assert_eq!(rows(&mapper, json!({"tags": ["a", null, "b"]})).unwrap().len(), 2);
        assert!(rows(&mapper, json!({})).unwrap_err().to_string().contains("no tags"));
    }

    #[test]
    fn a_recipe_that_cannot_work_is_refused() {
        for (view, cause) in [
            (View::new("v", "base"), "needs a key"),
            (by_tag().key("tag", FieldType::String), "only once"),
            (View::new("v", "base").key("id", FieldType::String), "write id:int"),
            (View::new("v", "soft").key("tag", FieldType::String), "rewritable"),
            (View::new("_v", "base"), "reserved"),
        ] {
            let error = space_for(&config(), &view.name, &view.recipe).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
