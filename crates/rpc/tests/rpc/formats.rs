//! Properties of keys, rows, MessagePack, the journal and frames.

use bucketry_core::journal::{
    self, Head, LoggedTxn, Op, OpWriter, Ops, Origin, Position, SpaceTag,
};
use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::space::{Engine, FieldType, Space, SpaceDef};
use bucketry_core::{ErrorKind, Value, key, limits, value};
use bucketry_rpc::{call, wire};
use proptest::collection::vec;
use proptest::prelude::*;
use rmpv::Value as Tree;

/// Its derived order is the one that stored keys must have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Bool(bool),
    Int(i128),
    Str(Vec<u8>),
    Bin(Vec<u8>),
    Uuid([u8; 16]),
}

impl Part {
    fn token(&self) -> Token<'_> {
        match self {
            Self::Bool(value) => Token::Bool(*value),
            Self::Int(n) => Token::Int(*n),
            Self::Str(bytes) => Token::Str(bytes),
            Self::Bin(bytes) => Token::Bin(bytes),
            Self::Uuid(bytes) => Token::Ext(2, bytes),
        }
    }
}

fn parts() -> impl Strategy<Value = Vec<Part>> {
    let bytes = || vec(prop_oneof![Just(0), Just(1), Just(0xfe), Just(0xff)], 0..4);
    let part = prop_oneof![
        any::<bool>().prop_map(Part::Bool),
        (any::<i64>(), 0..64u32).prop_map(|(n, shift)| Part::Int((n >> shift).into())),
        prop_oneof![Just(i64::MIN.into()), Just(u64::MAX.into())].prop_map(Part::Int),
        bytes().prop_map(Part::Str),
        bytes().prop_map(Part::Bin),
        any::<[u8; 16]>().prop_map(Part::Uuid),
    ];
    vec(part, 0..4)
}

fn stored(parts: &[Part]) -> Vec<u8> {
    key::of(&parts.iter().map(Part::token).collect::<Vec<_>>())
}

fn tree() -> impl Strategy<Value = Tree> {
    let leaf = prop_oneof![
        Just(Tree::Nil),
        any::<bool>().prop_map(Tree::from),
        (any::<i64>(), 0..64u32).prop_map(|(n, shift)| Tree::from(n >> shift)),
        any::<u64>().prop_map(Tree::from),
        (-1e9..1e9f64).prop_map(Tree::from),
        ".{0,40}".prop_map(Tree::from),
        vec(any::<u8>(), 0..300).prop_map(Tree::Binary),
        (1..8i8, vec(any::<u8>(), 0..20)).prop_map(|(tag, bytes)| Tree::Ext(tag, bytes)),
    ];
    leaf.prop_recursive(4, 40, 18, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..18).prop_map(Tree::Array),
            vec((inner.clone(), inner), 0..4).prop_map(Tree::Map),
        ]
    })
}

fn encoded(tree: &Tree) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, tree).unwrap();
    bytes
}

/// Random bytes rarely get past a parser's first check; damaged real ones do.
fn damaged(sound: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let edits = vec((any::<usize>(), any::<u8>()), 0..4);
    (sound, edits, any::<Option<usize>>()).prop_map(|(mut bytes, edits, cut)| {
        let len = bytes.len().max(1);
        bytes.resize(len, 0);
        edits.into_iter().for_each(|(at, byte)| bytes[at % len] = byte);
        bytes.truncate(cut.map_or(len, |cut| cut % len));
        bytes
    })
}

fn orders() -> SpaceDef {
    let space = Space::memory("orders").key("owner", FieldType::String).key("id", FieldType::Int);
    space.shard_key(["owner"]).index("by_total", [("total", FieldType::Int)]).into_def()
}

fn order(owner: &str, id: i64, extra: &Tree) -> Vec<u8> {
    let mut row = Vec::new();
    row.map(3).str("extra").raw(&encoded(extra)).str("id").int(id).str("owner").str(owner);
    row
}

type Change = (u32, Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>);

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let row = || proptest::option::of(vec(any::<u8>(), 1..20));
    vec((0..3u32, vec(any::<u8>(), 0..9), row(), row()), 0..6)
}

const HEAD: Head = Head { origin: Origin::Move, bucket: 7, epoch: 3, time_ms: 9 };

fn operation((id, key, before, after): &Change) -> (SpaceTag<'static>, Op<'_>) {
    let space = SpaceTag { id: *id, engine: Engine::Disk, local: *id == 0, name: "space" };
    match key[..] {
        [] => (space, Op::DropBucket),
        _ => (space, Op::Row { key, before: before.as_deref(), after: after.as_deref() }),
    }
}

fn page(changes: &[Change]) -> Vec<u8> {
    let (mut txn, mut page, mut writer) = (Vec::new(), Vec::new(), OpWriter::default());
    HEAD.write(&mut txn, None).unwrap();
    changes.iter().map(operation).for_each(|(space, op)| writer.push(&mut txn, space, op));
    journal::push_to_page(&mut page, Position::new(4, 2), &txn);
    page
}

fn frames(arguments: &[Tree]) -> Vec<u8> {
    let mut out = Vec::new();
    for (argument, kind) in arguments.iter().zip([10, 0, 7, 0x8020].into_iter().cycle()) {
        let (mut frame, argument) = (Vec::new(), encoded(argument));
        frame.map(2).int(0).int(kind).int(1).int(5).map(4).int(0x22).str("f");
        frame.int(0x21).array(4).int(1).str("read").str("get").raw(&argument);
        frame.int(0x30).array(2).nil().raw(&argument).int(0x52).raw(&argument);
        out.int(frame.len() as u64).raw(&frame);
    }
    out
}

proptest! {
    #[test]
    fn stored_keys_sort_as_their_values(shared in parts(), left in parts(), right in parts()) {
        let (left, right) = ([&shared[..], &left].concat(), [shared, right].concat());
        prop_assert_eq!(stored(&left).cmp(&stored(&right)), left.cmp(&right));
    }

    #[test]
    fn a_prefix_spans_exactly_the_keys_that_start_with_it(prefix in parts(), other in parts()) {
        let range = stored(&prefix)..[stored(&prefix), vec![key::AFTER]].concat();
        prop_assert_eq!(range.contains(&stored(&other)), other.starts_with(&prefix));
        prop_assert!(range.contains(&stored(&[prefix, other].concat())));
    }

    #[test]
    fn a_stored_key_gives_back_its_parts(parts in parts(), skipped in 0..4usize) {
        let mut expected = Vec::new();
        parts.iter().fold(expected.array(parts.len()), |out, part| out.token(part.token()));
        let whole = stored(&parts);
        prop_assert_eq!(key::to_msgpack(&whole).unwrap(), expected);
        let rest = stored(&parts[skipped.min(parts.len())..]);
        prop_assert_eq!(key::skip(&whole, skipped).unwrap(), rest);
    }

    #[test]
    fn a_damaged_key_is_refused_or_readable(bytes in damaged(parts().prop_map(|p| stored(&p)))) {
        match key::to_msgpack(&bytes) {
            Ok(array) => prop_assert!(msgpack::check(&array, 1).is_ok()),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidInput),
        }
    }

    #[test]
    fn a_value_is_passed_whole_and_no_part_of_it_passes(tree in tree(), cut: usize) {
        let bytes = encoded(&tree);
        let followed = [&bytes[..], &[1, 2]].concat();
        prop_assert_eq!(Reader::new(&followed).value().unwrap(), &bytes[..]);
        prop_assert!(Reader::new(&bytes[..cut % bytes.len()]).value().is_err());
        prop_assert!(msgpack::check(&followed, limits::NESTING).is_err());
    }

    #[test]
    fn a_value_passes_through_serde_unchanged(tree in tree()) {
        let value = Value::from_msgpack(encoded(&tree)).unwrap();
        prop_assert_eq!(value::decode::<Value>(&value::encode(&value).unwrap()).unwrap(), value);
    }

    #[test]
    fn damaged_messagepack_passes_only_if_it_decodes(
        bytes in damaged(tree().prop_map(|tree| encoded(&tree))),
    ) {
        if msgpack::check(&bytes, limits::NESTING).is_ok() {
            prop_assert!(rmpv::decode::read_value(&mut &bytes[..]).is_ok());
        }
        prop_assert!(!call::read_error(&bytes).is_transient());
    }

    #[test]
    fn a_row_and_its_key_find_the_same_place(owner in ".{0,9}", id: i64, extra in tree()) {
        let (space, row) = (orders(), order(&owner, id, &extra));
        let (argument, sibling) = (value::encode(&(&owner, id)).unwrap(), order(&owner, 0, &extra));
        let (of_row, given) = (space.check_row(&row)?, space.key_of_argument(&argument)?);
        prop_assert_eq!(of_row.stored(), given.stored());
        prop_assert_eq!(of_row.bucket(3000)?, given.bucket(3000)?);
        prop_assert_eq!(of_row.bucket(3000)?, space.check_row(&sibling)?.bucket(3000)?);
    }

    #[test]
    fn a_damaged_row_is_refused_or_has_a_bucket(
        row in damaged(tree().prop_map(|extra| order("ann", 7, &extra))),
    ) {
        match orders().check_row(&row) {
            Ok(key) => prop_assert!((1..=3000).contains(&key.bucket(3000)?)),
            Err(error) => prop_assert!(!error.is_transient()),
        }
    }

    #[test]
    fn a_logged_transaction_reads_back(changes in changes()) {
        let page = page(&changes);
        let (position, txn) = journal::read_page(&page).next().unwrap()?;
        let txn = LoggedTxn::parse(txn)?;
        prop_assert_eq!((position, txn.head, txn.note()?), (Position::new(4, 2), HEAD, None));
        let read = Ops::new(txn.ops).collect::<Result<Vec<_>, _>>()?;
        prop_assert_eq!(read, changes.iter().map(operation).collect::<Vec<_>>());
    }

    #[test]
    fn a_damaged_page_ends_at_its_first_error(bytes in damaged(changes().prop_map(|c| page(&c)))) {
        for (_, txn) in journal::read_page(&bytes).flatten() {
            let Ok(txn) = LoggedTxn::parse(txn) else { continue };
            drop(txn.note());
            prop_assert!(Ops::new(txn.ops).skip_while(Result::is_ok).count() <= 1);
        }
        prop_assert!(journal::read_page(&bytes).skip_while(Result::is_ok).count() <= 1);
    }

    #[test]
    fn only_whole_frames_are_parsed(arguments in vec(tree(), 1..6)) {
        let bytes = frames(&arguments);
        prop_assert_eq!(wire::parse_frames(&bytes), arguments.len());
        prop_assert_eq!(wire::parse_frames(&bytes[..bytes.len() - 1]), arguments.len() - 1);
    }

    #[test]
    fn damaged_frames_cause_no_panic(bytes in damaged(vec(tree(), 1..6).prop_map(|a| frames(&a)))) {
        prop_assert!(wire::parse_frames(&bytes) <= bytes.len() / 2);
    }
}

#[test]
fn nesting_is_refused_just_past_its_limit() {
    let nested = |depth| [vec![0x91; depth], vec![1]].concat();
    assert!(Value::from_msgpack(nested(limits::NESTING)).is_ok());
    for depth in [limits::NESTING + 1, 1_000_000] {
        let error = Value::from_msgpack(nested(depth)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    }
    assert!(value::decode::<Value>(&nested(1_000_000)).is_err());
}
