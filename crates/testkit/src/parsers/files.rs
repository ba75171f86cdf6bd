//! What is read back from storage. A fuzzer cannot guess a checksum, so an input is tried both as
//! it is and with its checksums filled in.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use bucketry::{Backup, Cursor};
use bucketry_core::config::{CATALOG_FORMAT, Config, Phase, Replicaset, Setup};
use bucketry_core::journal::{put_long, put_medium};
use bucketry_core::msgpack::{Reader, Token, Write};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{ErrorKind, Result, value};
use bucketry_embedded::{framed, parse_checkpoint, parse_segment};
use crc32c::crc32c;
use serde::Serialize;

use super::Parser;
use super::messages::{orders, row, transaction};

pub const SEGMENT: Parser = Parser { name: "segment", samples: segments, accepts: accepts_segment };
pub const CHECKPOINT: Parser =
    Parser { name: "checkpoint", samples: checkpoints, accepts: accepts_checkpoint };
pub const CURSOR: Parser = Parser { name: "cursor", samples: cursors, accepts: accepts_cursor };
pub const BACKUP: Parser = Parser { name: "backup", samples: backups, accepts: accepts_backup };

/// The samples spell structs as tuples, which MessagePack's readers take too.
fn encoded(value: impl Serialize) -> Vec<u8> {
    value::encode(&value).unwrap()
}

/// Several pieces in one input, each behind its length.
fn joined(pieces: &[Vec<u8>]) -> Vec<u8> {
    let mut input = Vec::new();
    pieces.iter().for_each(|piece| put_medium(&mut input, piece));
    input
}

fn pieces(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut reader = Reader::new(input);
    std::iter::from_fn(move || reader.medium().ok())
}

pub(super) fn setup() -> Arc<Setup> {
    let (name, members, phase) = ("rs1".into(), vec!["a:1".into()], Phase::Serving);
    let config = Config {
        format: CATALOG_FORMAT,
        bucket_count: 30,
        replicasets: vec![Replicaset { id: 1, name, members, weight: 1.0, locked: false, phase }],
        spaces: vec![Arc::new(orders())],
        ..Config::default()
    };
    Arc::new(Setup { replicaset: 1, config: Arc::new(config), local_spaces: Vec::new() })
}

fn members() -> impl Serialize {
    ([[1]], BTreeMap::from([(1, ["a:1"])]))
}

/// A refusal is `Corrupt`, and names the file.
fn read_file<T>(name: &str, outcome: Result<T>) -> Option<T> {
    let refusal = outcome.as_ref().err();
    let is_clear = |error: &bucketry::Error| {
        matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::UnsupportedVersion)
            && error.to_string().contains(name)
    };
    assert!(refusal.is_none_or(is_clear), "{refusal:?}");
    outcome.ok()
}

/// Returns what a sound file holds, and what it holds once it is cut short.
fn read_frames<T: Copy + Debug + PartialEq>(
    name: &str,
    input: &[u8],
    parse: fn(&[u8]) -> Result<T>,
) -> Option<(T, Option<T>)> {
    let read = |file: &[u8]| read_file(name, parse(file));
    let frame = |bodies: Vec<&[u8]>| framed(name == SEGMENT.name, bodies);
    read(input);
    read(&[&frame(Vec::new()), input].concat());
    let mut file = frame(pieces(input).collect());
    let (whole, at) = (read(&file)?, crc32c(input) as usize % file.len());
    let cut = read(&file[..at]);
    file[at] ^= 1 << (input.len() % 8);
    assert!(read(&file).is_none_or(|read| read == whole), "byte {at} changed what the file holds");
    Some((whole, cut))
}

fn segments() -> Vec<Vec<u8>> {
    let entry = |index: u64, kind: u8, payload: &[u8]| {
        [[index, 1, 1, index].map(u64::to_be_bytes).as_flattened(), &[kind], payload].concat()
    };
    let mut batch = Vec::new();
    put_long(&mut batch, &transaction(None));
    vec![joined(&[entry(0, 2, &encoded(members())), entry(1, 0, &[]), entry(2, 1, &batch)])]
}

fn accepts_segment(input: &[u8]) -> bool {
    let Some((entries, cut)) = read_frames(SEGMENT.name, input, parse_segment) else {
        return false;
    };
    assert_eq!(entries, pieces(input).count() as u64, "an intact entry was left out");
    assert!(cut < Some(entries), "a torn entry was kept");
    true
}

fn checkpoints() -> Vec<Vec<u8>> {
    let (holds, mut block) = (BTreeMap::from([("feed", (4, 1))]), vec![0]);
    put_long(&mut block, &encoded(((), ((), members()), setup(), holds, (0, 0), [(2, 71)], 3)));
    block.extend([1, 0, 0, 0, 7]);
    put_long(&mut block, &encoded(Record::new(BucketState::Active, 1, 0)));
    for on_disk in [1, 0] {
        block.extend([&[2, 0, 0, 0, 1][..], &[0; 7], &[on_disk + 1, on_disk], &[0; 16]].concat());
    }
    for id in 1..4 {
        block.push(3);
        put_medium(&mut block, &[0, 0x19, id]);
        put_long(&mut block, &row());
    }
    vec![joined(&[encoded((1, 0)), block, vec![4]])]
}

fn accepts_checkpoint(input: &[u8]) -> bool {
    let read = read_frames(CHECKPOINT.name, input, parse_checkpoint);
    assert!(read.is_none_or(|(buckets, cut)| cut.is_none_or(|cut| cut == buckets)));
    read.is_some()
}

fn cursors() -> Vec<Vec<u8>> {
    let scans = BTreeMap::from([(2, ([((1, (4, 1)), (1, "key"))], 9))]);
    let snapshots = [None, Some(("exact", [1], 3, &scans, &scans, 0))];
    let cursor = |snapshot| {
        let (filter, logs) = ((["orders"], "buckets"), BTreeMap::from([(1, ((4, 2), 71, 3))]));
        let schema = (BTreeMap::from([(1, ("orders", 2, ()))]), 3);
        encoded(("cluster", filter, 7, logs, [2], [(1, 0), (30, 1)], schema, (1, 2), snapshot))
    };
    snapshots.map(cursor).into()
}

fn accepts_cursor(input: &[u8]) -> bool {
    drop((Cursor::from_bytes(input), String::from_utf8_lossy(input).parse::<Cursor>()));
    let Ok(cursor) = Cursor::from_unchecked_body(input) else { return false };
    assert_eq!(cursor.to_string().parse::<Cursor>().unwrap(), cursor);
    let mut stored = cursor.to_bytes();
    let at = crc32c(input) as usize % stored.len();
    stored[at] ^= 1 << (input.len() % 8);
    assert!(Cursor::from_bytes(&stored).is_err(), "a change to byte {at} went unnoticed");
    true
}

/// A backup's file with this body, and its checksum.
fn sealed(body: &[u8]) -> (Vec<u8>, u32) {
    let content = [b"BKbk\0\0\0\x01", body].concat();
    let checksum = crc32c(&content);
    ([content, checksum.to_be_bytes().into()].concat(), checksum)
}

fn backups() -> Vec<Vec<u8>> {
    let mut rows = Vec::new();
    rows.array(1).array(2).int(7).array(1).token(Token::Bin(&row()));
    let (parts, tallies) = ([(0, rows.len(), sealed(&rows).1)], BTreeMap::from([(0, (1, 5))]));
    let manifest = (1, &setup().config, tallies, parts, [("rs1", [orders()], parts)]);
    vec![joined(&[encoded(manifest), rows])]
}

fn accepts_backup(input: &[u8]) -> bool {
    let dir = tempfile::tempdir().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let open = || read_file("backup", runtime.block_on(Backup::open(dir.path())));
    std::fs::write(dir.path().join("manifest"), input).unwrap();
    open();
    for (name, body) in ["manifest", "rows-000000"].into_iter().zip(pieces(input)) {
        std::fs::write(dir.path().join(name), sealed(body).0).unwrap();
    }
    open().map(|backup| (backup.rows(), backup.bytes(), backup.spaces())).is_some()
}
