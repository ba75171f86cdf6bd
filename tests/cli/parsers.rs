//! The fuzzers' checks, on sound inputs that are damaged from a fixed seed.

use bucketry_testkit::parsers::*;
use fastrand::Rng;

/// Bytes that mean much as a length or as a MessagePack marker.
const BOUNDARY_BYTES: [u8; 12] = [0, 1, 0x7f, 0x80, 0x90, 0xc0, 0xc1, 0xcf, 0xd3, 0xdd, 0xdf, 0xff];

fn damage(input: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let end = rng.usize(at..=input.len().min(at + 8));
    match rng.u8(..8) {
        0 => input.truncate(at),
        1 => drop(input.drain(at..end)),
        2 => input.insert(at, rng.u8(..)),
        3 => input[at..end].fill(rng.choice(BOUNDARY_BYTES).unwrap()),
        4 | 5 => input.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        _ => drop(input.splice(at..end.min(at + 1), rng.choice(BOUNDARY_BYTES))),
    }
}

fn check(parser: &Parser, cases: usize) {
    let (samples, mut rng, mut accepted) = ((parser.samples)(), Rng::with_seed(1), 0);
    for sample in &samples {
        assert!((parser.accepts)(sample), "{} refuses {sample:02x?}", parser.name);
    }
    for mut input in samples.iter().cycle().take(cases).cloned() {
        (0..rng.u8(1..4)).for_each(|_| damage(&mut input, &mut rng));
        let outcome = std::panic::catch_unwind(|| (parser.accepts)(&input));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("the input: {input:02x?}")));
    }
    assert!(0 < accepted && accepted < cases, "{} accepted {accepted} of {cases}", parser.name);
}

#[test]
fn damaged_frames_and_calls_are_refused_or_read_back_the_same() {
    check(&FRAMES, 3000);
}

#[test]
fn damaged_rows_and_keys_are_refused_or_agree_on_their_bucket() {
    check(&ROWS, 3000);
}

#[test]
fn damaged_transactions_end_at_their_first_error() {
    check(&JOURNAL, 3000);
}

#[test]
fn a_damaged_segment_is_refused_by_name_or_loses_only_a_torn_tail() {
    check(&SEGMENT, 2000);
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name_or_holds_the_same() {
    check(&CHECKPOINT, 1000);
}

#[test]
fn a_damaged_cursor_is_refused_or_reads_back_the_same() {
    check(&CURSOR, 2000);
}

#[test]
fn a_damaged_backup_is_refused_by_name_or_can_be_described() {
    check(&BACKUP, 300);
}

#[test]
fn a_damaged_file_to_import_is_refused_or_survives_its_export() {
    check(&IMPORT, 1000);
}

#[test]
fn a_damaged_decimal_is_refused_or_reads_back_the_same() {
    check(&DECIMAL, 3000);
}

#[test]
fn damaged_sql_urls_and_migrations_cause_no_panic() {
    [SQL, URL, MIGRATION].iter().for_each(|parser| check(parser, 1500));
}

#[test]
fn damaged_messages_and_values_of_postgresql_cause_no_panic() {
    [PG_MESSAGES, PGOUTPUT, COLUMN].iter().for_each(|parser| check(parser, 3000));
}
