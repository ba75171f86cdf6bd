//! The parsers of SQL and of PostgreSQL's messages, as fuzzers and tests call them.

use bytes::{Buf, BytesMut};
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::extendedquery::{Bind, Close, Describe, Execute};
use pgwire::messages::startup::{Password, Startup};

use crate::database::oids::{Shape, Types, columns};
use crate::sql::{Analysis, Body, Lexer, OidUse, literal};
use crate::wire::{Frame, values};

/// Says whether the gateway would run every statement.
pub fn read_sql(sql: &[u8]) -> bool {
    Body::of(sql);
    let quoted = literal(sql);
    [false, true].into_iter().all(|has_escapes| {
        let whole = Lexer::new(quoted.as_bytes(), has_escapes).statement();
        assert_eq!(whole, Some(0..quoted.len()), "a constant ends its statement");
        let (mut lexer, mut end) = (Lexer::new(sql, has_escapes), 0);
        for token in lexer.clone() {
            assert!(end <= token.start && token.start < token.span().end);
            assert!(token.name().is_none() || token.string().is_none());
            end = token.span().end;
        }
        let statements = Vec::from_iter(std::iter::from_fn(|| lexer.statement()));
        let refused = statements.into_iter().filter(|span| {
            let Ok(analysis) = Analysis::of(&sql[span.clone()], has_escapes) else { return true };
            assert!(analysis.executes.is_none_or(|(_, name)| name.end <= span.len()));
            false
        });
        refused.count() == 0
    })
}

/// Reads messages of either direction, and says whether all were whole.
pub fn read_messages(bytes: &[u8]) -> bool {
    use Shape::{Array, Domain, Multirange, Plain, Range, Record};
    let shapes = [Plain, Record, Array, Domain(2206), Range(20003), Multirange(20004)];
    let types = Types::new((20000..).zip(shapes).map(|(oid, shape)| (oid, oid.into(), shape)));
    let (mut rest, mut described) = (bytes, Vec::new());
    let whole = || Frame(BytesMut::from(bytes));
    whole().decode::<CancelRequest>().ok();
    if bytes.len() >= 8 && whole().decode::<Startup>().is_ok() {
        return true;
    }
    while let Some(size) = rest.get(1..).and_then(|mut length| length.try_get_u32().ok())
        && let Some(message) = rest.split_off(..=size as usize).filter(|_| size >= 4)
    {
        let frame = || Frame(BytesMut::from(message));
        frame().decode::<Bind>().ok();
        frame().decode::<Close>().ok();
        frame().decode::<Describe>().ok();
        frame().decode::<Execute>().ok();
        frame().decode::<Password>().ok();
        assert_eq!(types.localize_parameter(message, true).len(), message.len());
        types.localize_text(message);
        if let b'T' | b't' = frame().tag() {
            described = columns(&frame());
            types.publish_description(&mut frame(), &described);
            continue;
        }
        for is_set in [false, true] {
            let (usage, mut out) =
                (OidUse { takes: is_set, gives: is_set, casts: is_set }, BytesMut::new());
            types.publish_row(&frame(), &described, usage, &mut out);
            let count = values(frame().body()).take(described.len()).count();
            assert_eq!(values(Frame(out).body()).count(), count, "a value is lost");
        }
    }
    rest.is_empty()
}
