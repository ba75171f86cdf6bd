//! Tells whether two calls are the same, however their callers encoded them.

use sha1::{Digest, Sha1};

use crate::Result;
use crate::msgpack::{self, NIL, Reader, Token, Write};
use crate::value::DECODE_DEPTH;

/// The order of a map's entries, the width of a number and trailing null arguments make no difference to it.
pub fn of_call(procedure: &str, arguments: &[u8]) -> Result<Vec<u8>> {
    msgpack::check(arguments, DECODE_DEPTH)?;
    let mut call = Vec::with_capacity(procedure.len() + arguments.len() + 8);
    call.str(procedure);
    let mut needed = call.len();
    for argument in msgpack::items(arguments)? {
        let argument = argument?;
        push_canonical(&mut call, &mut Reader::new(argument))?;
        needed = if argument == [NIL] { needed } else { call.len() };
    }
    call.truncate(needed);
    Ok(Sha1::digest(call).to_vec())
}

fn push_canonical(out: &mut Vec<u8>, reader: &mut Reader<'_>) -> Result<()> {
    let token = reader.token()?;
    out.token(token);
    match token {
        Token::Array(items) => (0..items).try_for_each(|_| push_canonical(out, reader))?,
        Token::Map(count) => {
            let mut entries = Vec::new();
            for _ in 0..count {
                let entry = entries.push_mut(Vec::new());
                (0..2).try_for_each(|_| push_canonical(entry, reader))?;
            }
            entries.sort_unstable();
            out.extend(entries.into_iter().flatten());
        }
        _ => {}
    }
    Ok(())
}

#[test]
fn equal_calls_have_one_digest_however_they_are_encoded() {
    let digest = |procedure, arguments: &[u8]| of_call(procedure, arguments).unwrap();
    let plain = digest("f", b"\x91\x82\xa1a\x01\xa1b\x02");
    assert_eq!(plain, digest("f", b"\x91\x82\xa1b\xcd\x00\x02\xa1a\x01"));
    assert_ne!(plain, digest("f", b"\x91\x82\xa1a\x02\xa1b\x01"));
    assert_eq!(plain, digest("f", b"\x92\x82\xa1a\x01\xa1b\x02\xc0"));
    assert_ne!(plain, digest("f", b"\x92\xc0\x82\xa1a\x01\xa1b\x02"));
    assert_ne!(plain, digest("g", b"\x91\x82\xa1a\x01\xa1b\x02"));
}
