//! The `bucketry.*` functions: built-in procedures, with the bucket worked out here.

use bucketry_core::msgpack::{self, NIL, Reader, Token, Write};
use bucketry_core::rows::read_options;
use bucketry_core::{Error, Result, value};
use bucketry_router::{By, Router, member_options};
use bucketry_rpc::call::Mode;
use bytes::Bytes;

const SCAN_ROWS: usize = 1000;

/// Runs a built-in procedure, given its encoded arguments.
pub(crate) async fn call(
    router: &Router,
    mode: Mode,
    name: &str,
    given: &[&[u8]],
) -> Result<Bytes> {
    let ops;
    let (given, (op, space, subject)) = match *given {
        [space, options] if name == "select" => {
            return Box::pin(router.space(space_name(space)?).select_encoded(options)).await;
        }
        [space, subject, ..] => (given, (name, space, subject)),
        _ => {
            ops = Box::pin(member_ops(router, given.first().copied().unwrap_or(&[NIL]))).await?;
            (&[&ops[..]][..], first_op(&ops)?)
        }
    };
    let by = match op {
        "insert" | "replace" => By::Row(subject),
        "select" => By::Options(subject),
        _ => By::Key(subject),
    };
    let mut arguments = Vec::new();
    given.iter().fold(arguments.array(given.len()), |arguments, next| arguments.raw(next));
    router.space(space_name(space)?).call(mode, name, &arguments, by).await
}

fn space_name(encoded: &[u8]) -> Result<&str> {
    Reader::new(encoded).str().map_err(|error| error.within("the space's name"))
}

/// A batch's operations, with the options of its selects as a member takes them.
async fn member_ops(router: &Router, ops: &[u8]) -> Result<Vec<u8>> {
    first_op(ops)?;
    let mut out = Vec::with_capacity(ops.len());
    out.array(Reader::new(ops).array()? as usize);
    for op in msgpack::items(ops)? {
        let op = op?;
        let mut reader = Reader::new(op);
        if reader.token()? == Token::Array(3) && msgpack::is_str(reader.value()?, "select") {
            let space = router.inner().space(space_name(reader.value()?)?, router.deadline());
            let space = space.await?;
            let options = member_options(&space, reader.value()?)?;
            out.array(3).str("select").str(&space.name).raw(&options);
        } else {
            out.raw(op);
        }
    }
    Ok(out)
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

/// A page of a whole space, in the shape of `select`'s.
pub(crate) async fn scan(router: &Router, space: &str, options: &[u8]) -> Result<Vec<u8>> {
    let options = read_options(options, &["limit", "after"]).map_err(|it| it.within("scan"))?;
    let after = options.get("after").map(|after| Reader::new(after).str()).transpose()?;
    let limit = options.get("limit").map_or(Ok(SCAN_ROWS), |n| Reader::new(n).uint())?;
    let page = bucketry_router::scan_page(router, space, after, limit).await?;
    let mut out = Vec::new();
    out.map(2).str("rows").array(page.rows.len());
    page.rows.iter().for_each(|row| _ = out.raw(row));
    value::encode_into(out.str("next"), &page.next)?;
    Ok(out)
}
