//! The `bucketry.*` functions: built-in procedures, with the bucket worked out here.

use bucketry_protocol::call::Mode;
use bucketry_protocol::msgpack::{self, NIL, Reader, Token, Write};
use bucketry_protocol::space::SpaceDef;
use bucketry_protocol::{Error, Result, value};
use bytes::Bytes;

use super::functions::option;
use crate::Router;
use crate::space::By;

const SCAN_ROWS: usize = 1000;

/// Runs a built-in procedure, given its encoded arguments.
pub(super) async fn call(
    router: &Router,
    mode: Mode,
    name: &str,
    given: &[&[u8]],
) -> Result<Bytes> {
    let (op, space, subject) = match *given {
        [space, subject, ..] => (name, space, subject),
        _ => first_op(given.first().copied().unwrap_or(&[NIL]))?,
    };
    let space = Reader::new(space).str().map_err(|error| error.within("the space's name"))?;
    let mut arguments = Vec::new();
    arguments.array(given.len());
    let found;
    let by = match op {
        "insert" | "replace" => By::Row(subject),
        "select" => {
            found = shard_key_of(&*router.inner().space(space, router.deadline()).await?, subject)?;
            By::ShardKey(&found)
        }
        _ => By::Key(subject),
    };
    given.iter().for_each(|argument| _ = arguments.raw(argument));
    router.space(space).call(mode, name, &arguments, by).await
}

/// The name, space and first argument of a batch's first operation, which decides its bucket.
fn first_op(ops: &[u8]) -> Result<(&str, &[u8], &[u8])> {
    let mut reader = Reader::new(ops);
    if !matches!(reader.token()?, Token::Array(1..))
        || !matches!(reader.token()?, Token::Array(3..))
    {
        return Err(Error::invalid("a batch is an array of one or more [op, space, ...]"));
    }
    Ok((reader.str()?, reader.value()?, reader.value()?))
}

/// The option `shard_key`, or else the shard key's values in the option `eq`.
fn shard_key_of(space: &SpaceDef, options: &[u8]) -> Result<Vec<u8>> {
    if let Some(key) = option(options, "shard_key")? {
        return Ok(key.to_vec());
    }
    let index = option(options, "index")?.map(|name| Reader::new(name).str()).transpose()?;
    let index = space.indexes.iter().find(|known| Some(&*known.name) == index);
    let fields = index.map_or(&space.key, |index| &index.fields);
    let values = match option(options, "eq")? {
        Some(eq) if Reader::new(eq).array().is_ok() => {
            msgpack::items(eq)?.take(fields.len()).collect::<Result<_>>()?
        }
        eq => Vec::from_iter(eq),
    };
    let mut key = Vec::new();
    key.array(space.shard_parts().count());
    for wanted in space.shard_fields() {
        let at = fields.iter().position(|field| field.name == wanted.name);
        key.raw(at.and_then(|at| values.get(at)).ok_or_else(|| {
            Error::invalid(format!(
                "select reads one bucket, and the options do not fix the shard key's field {:?}; \
                 cover it with `eq`, give `shard_key`, or use bucketry.scan",
                wanted.name
            ))
        })?);
    }
    Ok(key)
}

/// A page of a whole space, in the shape of `select`'s.
pub(super) async fn scan(router: &Router, space: &str, options: &[u8]) -> Result<Vec<u8>> {
    let after = option(options, "after")?.map(|after| Reader::new(after).str()).transpose()?;
    let limit = option(options, "limit")?.map_or(Ok(SCAN_ROWS), |n| Reader::new(n).uint())?;
    let page = crate::scan::page(router, space, after, limit).await?;
    let mut out = Vec::new();
    out.map(2).str("rows").array(page.rows.len());
    page.rows.iter().for_each(|row| _ = out.raw(row));
    value::encode_into(out.str("next"), &page.next)?;
    Ok(out)
}

#[cfg(test)]
mod tests {
    use bucketry_protocol::space::FieldType::Int;
    use bucketry_protocol::space::Space;

    use super::*;

    #[test]
    fn a_select_finds_its_shard_key_or_says_what_is_missing() {
        let space =
            Space::memory("orders").key("account", Int).key("id", Int).shard_key(["account"]);
        let space = space.index("by_day", [("day", Int), ("account", Int)]).into_def();
        let find = |index: Option<&str>, name, bound: &[u8]| {
            let mut options = Vec::new();
            options.map(2).str(name).raw(bound).str("index").raw(&value::encode(&index).unwrap());
            shard_key_of(&space, &options)
        };
        assert_eq!(find(None, "eq", &[7]).unwrap(), [0x91, 7]);
        assert_eq!(find(None, "eq", &[0x92, 7, 1]).unwrap(), [0x91, 7]);
        assert_eq!(find(Some("by_day"), "eq", &[0x92, 1, 7]).unwrap(), [0x91, 7]);
        assert_eq!(find(Some("by_day"), "shard_key", &[7]).unwrap(), [7]);
        for vague in [find(None, "ge", &[7]), find(Some("by_day"), "eq", &[1])] {
            assert!(vague.unwrap_err().to_string().contains("field \"account\""));
        }
    }
}
