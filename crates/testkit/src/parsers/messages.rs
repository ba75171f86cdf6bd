//! What arrives over a socket.

use bucketry_core::decimal::Decimal;
use bucketry_core::journal::{self, Head, LoggedTxn, Note, Op, OpWriter, Ops, Origin, Position};
use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::{FieldType, Space, SpaceDef};
use bucketry_core::{Error, Result, Value, key, limits, value};
use bucketry_rpc::call::{self, Call, Extras, Mode};
use bucketry_rpc::wire;

use super::Parser;

pub const FRAMES: Parser = Parser { name: "frames", samples: frames, accepts: accepts_frames };
pub const ROWS: Parser = Parser { name: "rows", samples: rows, accepts: accepts_row_or_key };
pub const JOURNAL: Parser = Parser { name: "journal", samples: pages, accepts: accepts_page };
pub const DECIMAL: Parser = Parser { name: "decimal", samples: decimals, accepts: accepts_decimal };

fn frames() -> Vec<Vec<u8>> {
    let (mut arguments, mut call, mut failure) = (Vec::new(), Vec::new(), Vec::new());
    arguments.array(2).str("orders").raw(&row());
    let extras = Extras { timeout: Some(call::seconds(1.5)), version: 3, ..Extras::default() };
    Call { bucket: 7, mode: Mode::Write, procedure: "insert", arguments: &arguments, extras }
        .write(&mut call);
    failure.array(2).nil().raw(&value::encode(&Error::not_leader(Some("a:1".into()))).unwrap());
    let frame = |kind: u32, field: u8, content: &[u8]| {
        let mut frame = Vec::new();
        frame.map(2).int(0).int(kind).int(1).int(5);
        frame.map(2).int(0x22).str("vshard.storage.call").int(field).raw(content);
        Vec::new().int(frame.len() as u64).raw(&frame).clone()
    };
    let (request, reply) = (frame(10, 0x21, &call), frame(0, 0x30, &failure));
    let (login, error) = (frame(7, 0x21, &arguments), frame(0x8020, 0x52, &row()));
    vec![[&request[..], &reply].concat(), request, reply, login, error, call]
}

fn accepts_frames(input: &[u8]) -> bool {
    let whole = wire::parse_frames(input);
    let but_one = wire::parse_frames(&input[..input.len().saturating_sub(1)]);
    assert!(whole == but_one || whole == but_one + 1, "one byte made more than one frame");
    drop(call::read_error(input));
    let Ok(call) = Call::parse(input) else { return whole > 0 };
    let mut written = Vec::new();
    call.write(&mut written);
    // A timeout travels as a float, so it may come back a nanosecond off.
    let again = Call::parse(&written).unwrap();
    assert_eq!(
        Call { extras: Extras { timeout: call.extras.timeout, ..again.extras }, ..again },
        call
    );
    true
}

pub(super) fn orders() -> SpaceDef {
    use FieldType::{Bool, Bytes, Int, String, Uuid};
    let space = Space::memory("orders").key("s", String).key("i", Int).key("u", Uuid);
    let space = space.key("b", Bytes).key("f", Bool).shard_key(["s", "i", "u"]);
    space.index("by_total", [("total", Int)]).into_def()
}

const KEY: [Token<'static>; 5] = [
    Token::Str(b"a\0n"),
    Token::Int(-300),
    Token::Ext(2, &[7; 16]),
    Token::Bin(&[0, 255]),
    Token::Bool(true),
];

pub(super) fn row() -> Vec<u8> {
    let mut row = Vec::new();
    row.map(7).str("total").int(u64::MAX).str("more").array(2).token(Token::Float(0.5)).map(0);
    for (field, part) in orders().key.iter().zip(KEY) {
        row.str(&field.name).token(part);
    }
    row
}

fn rows() -> Vec<Vec<u8>> {
    vec![row(), key::of(&KEY), key::to_msgpack(&key::of(&KEY)).unwrap()]
}

/// Reads the input as a value, as a row, as a caller's key and as a stored key.
fn accepts_row_or_key(input: &[u8]) -> bool {
    if let Ok(value) = Value::from_msgpack(input) {
        assert_eq!(Reader::new(input).value().unwrap(), input);
        let encoded = Value::new(&value).unwrap();
        msgpack::check(encoded.as_msgpack(), limits::NESTING).unwrap();
    }
    let space = orders();
    let found = space.check_row(input).or_else(|_| space.key_of_argument(input));
    if let Ok(found) = &found {
        let given = key::to_msgpack(&found.stored()).unwrap();
        let given = space.key_of_argument(&given).unwrap();
        assert_eq!(given.stored(), found.stored());
        assert_eq!(given.bucket(3000).unwrap(), found.bucket(3000).unwrap());
        assert!((1..=3000).contains(&found.bucket(3000).unwrap()));
    }
    let stored = key::to_msgpack(input).inspect(|parts| {
        msgpack::check(parts, 1).unwrap();
        assert!(input.ends_with(key::skip(input, 1).unwrap()));
    });
    found.is_ok() || stored.is_ok()
}

fn decimals() -> Vec<Vec<u8>> {
    vec![b"-12.34".into(), [b'9'; 38].into(), vec![2, 0x01, 0x23, 0x4d], vec![0xfe, 0x7c]]
}

fn accepts_decimal(input: &[u8]) -> bool {
    let as_text = || Decimal::from_text(str::from_utf8(input).ok()?);
    let Some(number) = as_text().or_else(|| Decimal::from_extension(input)) else { return false };
    assert_eq!(Decimal::from_extension(&number.to_extension()), Some(number));
    assert_eq!(Decimal::from_text(&number.to_string()), Some(number));
    assert!(number.checked_add(number).is_none_or(|sum| sum.to_float().is_finite()));
    true
}

pub(super) fn transaction(note: Option<&Note>) -> Vec<u8> {
    let (mut txn, mut writer, space, row) = (Vec::new(), OpWriter::default(), orders(), row());
    Head { origin: Origin::User, bucket: 7, epoch: 3, time_ms: 9 }.write(&mut txn, note).unwrap();
    let change = |before, after| Op::Row { key: b"\x19\x01", before, after };
    for op in [change(None, Some(&row[..])), change(Some(&row), None), Op::DropBucket] {
        writer.push(&mut txn, (&space).into(), op);
    }
    txn
}

fn pages() -> Vec<Vec<u8>> {
    let page = |note: Note| {
        let mut page = Vec::new();
        journal::push_to_page(&mut page, Position::new(4, 1), &transaction(Some(&note)));
        journal::push_to_page(&mut page, Position::new(4, 2), &transaction(None));
        page
    };
    let record = Note::Record(Some(BucketState::Active), Record::new(BucketState::Sending, 2, 1));
    [record, Note::Hold("feed".into(), Default::default()), Note::Setup(super::files::setup())]
        .map(page)
        .into()
}

fn accepts_page(input: &[u8]) -> bool {
    assert!(journal::read_page(input).skip_while(Result::is_ok).count() <= 1);
    let read = |bytes| {
        let txn = LoggedTxn::parse(bytes)?;
        assert!(Ops::new(txn.ops).skip_while(Result::is_ok).count() <= 1);
        let ops = Ops::new(txn.ops).collect::<Result<Vec<_>>>()?;
        let (mut written, mut writer) = (Vec::new(), OpWriter::default());
        ops.iter().for_each(|(space, op)| writer.push(&mut written, *space, *op));
        let again = Ops::new(&written).map(|item| item.map(|(space, op)| (space.id, op)).unwrap());
        assert!(again.eq(ops.iter().map(|(space, op)| (space.id, *op))));
        txn.note()
    };
    journal::read_page(input).all(|item| item.and_then(|(_, txn)| read(txn)).is_ok())
}
