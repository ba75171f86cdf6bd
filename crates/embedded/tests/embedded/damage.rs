//! Damaged files: recovery where that is safe, and otherwise a refusal that names the file.

use std::fs;
use std::path::Path;
use std::time::Duration;

use bucketry_conformance::fixture::{Fixture, until};
use bucketry_core::ErrorKind;
use bucketry_embedded::{Durability, Fault, framed, parse_checkpoint, parse_segment};

use super::engines::{EmbeddedEngines, SPACES, assert_filled, bulky_rows, fill};

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

async fn assert_refused(hosts: &EmbeddedEngines, kind: ErrorKind, path: &Path) -> String {
    let refusal = hosts.try_open("rs1").await.err().expect("it started");
    assert_eq!(refusal.kind(), kind, "{refusal}");
    assert!(refusal.to_string().contains(path.to_str().unwrap()), "{refusal}");
    refusal.to_string()
}

/// A member that has crashed with several segments and no checkpoint.
async fn crashed() -> EmbeddedEngines {
    let hosts = EmbeddedEngines::simulated().with(|options| options.segment_bytes = 8 << 10);
    fill(&Fixture::source(&hosts).await, &SPACES, 0..20).await;
    assert!(hosts.segments("rs1").len() > 2);
    hosts
}

/// A member that has shut down after its log was trimmed.
async fn stopped() -> EmbeddedEngines {
    let hosts = EmbeddedEngines::simulated().with_small_log();
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..40).await;
    until(async || hosts.log_start("rs1") > 0).await;
    member.engine.shutdown().await.unwrap();
    hosts
}

#[tokio::test(start_paused = true)]
async fn a_torn_last_entry_is_cut_off_only_if_it_was_never_acknowledged() {
    let tears: [fn(&mut Vec<u8>, usize); 4] = [
        |file, start| file.truncate(start + 5),
        |file, _| file.truncate(file.len() - 1),
        |file, start| file[start + 100..].fill(0),
        |file, start| file[start..].fill(0),
    ];
    for tear in tears {
        let hosts = EmbeddedEngines::simulated();
        let member = Fixture::source(&hosts).await;
        fill(&member, &SPACES, 0..3).await;
        let segment = hosts.segments("rs1").remove(0);
        let start = segment.metadata().unwrap().len() as usize;
        let watermark = hosts.dir("rs1").join("watermark");
        let unacknowledged = fs::read(&watermark).unwrap();
        fill(&member, &["first"], 3..4).await;
        drop(member);
        edit(&segment, |file| tear(file, start));

        let torn = fs::read(&segment).unwrap();
        assert_refused(&hosts, ErrorKind::Corrupt, &segment).await;
        assert!(fs::read(&segment).unwrap() == torn, "the refusal changed the file");

        fs::write(&watermark, unacknowledged).unwrap();
        let member = Fixture::reopen(&hosts, "rs1").await;
        assert_filled(&member, 0..3).await;
        fill(&member, &SPACES, 3..5).await;
        drop(member);
        assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..5).await;
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_sync_the_log_goes_on_only_if_what_was_written_is_still_there() {
    for is_dropped in [false, true] {
        let hosts =
            EmbeddedEngines::simulated().with(|options| options.durability = Durability::Write);
        let member = Fixture::source(&hosts).await;
        fill(&member, &SPACES, 0..3).await;
        hosts.disk("rs1").fail(Some(Fault::Log));
        until(async || !member.engine.alerts().is_empty()).await;
        if is_dropped {
            edit(&hosts.segments("rs1")[0], |file| {
                file.iter_mut().rev().take(100).for_each(|b| *b = 0)
            });
        }
        hosts.disk("rs1").fail(None);
        let is_settled = async || match &member.engine.alerts()[..] {
            [] => true,
            alerts => alerts[0].cause.contains("when a sync failed"),
        };
        until(is_settled).await;
        let write = member.increment(1, &member.space("first")).await;
        assert_eq!(write.err().map(|error| error.kind()), is_dropped.then_some(ErrorKind::Corrupt));
    }
}

#[tokio::test(start_paused = true)]
async fn a_flipped_byte_in_the_log_is_refused_by_file_and_offset() {
    let hosts = crashed().await;
    for segment in hosts.segments("rs1") {
        let len = segment.metadata().unwrap().len() as usize;
        for at in [3, 10, 17, 21, len / 2, len - 2] {
            edit(&segment, |file| file[at] ^= 0x10);
            let refusal = assert_refused(&hosts, ErrorKind::Corrupt, &segment).await;
            assert!(refusal.contains("offset"), "{refusal}");
            edit(&segment, |file| file[at] ^= 0x10);
        }
    }
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..20).await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_or_shortened_segment_is_refused() {
    let hosts = crashed().await;
    let segments = hosts.segments("rs1");
    for segment in &segments {
        let bytes = fs::read(segment).unwrap();
        fs::remove_file(segment).unwrap();
        assert_refused(&hosts, ErrorKind::Corrupt, segment).await;
        fs::write(segment, &bytes[..bytes.len() - 1]).unwrap();
        assert_refused(&hosts, ErrorKind::Corrupt, segment).await;
        fs::write(segment, bytes).unwrap();
    }
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..20).await;
}

#[tokio::test(start_paused = true)]
async fn a_log_that_was_shut_down_whole_cannot_pass_for_torn() {
    let hosts = stopped().await;
    let last = hosts.segments("rs1").pop().unwrap();
    edit(&last, |file| file.truncate(file.len() - 1));
    assert_refused(&hosts, ErrorKind::Corrupt, &last).await;
}

#[tokio::test(start_paused = true)]
async fn a_damaged_or_missing_file_is_refused_and_nothing_is_lost_by_trying() {
    let hosts = stopped().await;
    for name in ["checkpoint", "manifest", "enrolment"] {
        let path = hosts.dir("rs1").join(name);
        let bytes = fs::read(&path).unwrap();
        for at in [0, 11, 18, bytes.len() / 2, bytes.len() - 2] {
            edit(&path, |file| file[at] ^= 1);
            assert_refused(&hosts, ErrorKind::Corrupt, &path).await;
            fs::write(&path, &bytes[..at]).unwrap();
            assert_refused(&hosts, ErrorKind::Corrupt, &path).await;
            fs::write(&path, &bytes).unwrap();
        }
    }
    for name in ["checkpoint", "manifest", "enrolment", "tables-0"] {
        let (path, aside) = (hosts.dir("rs1").join(name), hosts.dir("aside"));
        fs::rename(&path, &aside).unwrap();
        assert_refused(&hosts, ErrorKind::Corrupt, &path).await;
        fs::rename(&aside, &path).unwrap();
    }
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..40).await;
}

#[tokio::test(start_paused = true)]
async fn a_log_that_is_whole_makes_up_for_a_removed_checkpoint() {
    let hosts = crashed().await;
    Fixture::reopen(&hosts, "rs1").await.engine.shutdown().await.unwrap();
    fs::remove_file(hosts.dir("rs1").join("checkpoint")).unwrap();
    assert_filled(&Fixture::reopen(&hosts, "rs1").await, 0..20).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_of_damaged_history_gets_an_error_while_the_member_goes_on() {
    let hosts = EmbeddedEngines::simulated().with(|options| options.segment_bytes = 8 << 10);
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..60).await;
    member.engine.shutdown().await.unwrap();
    let segment = hosts.segments("rs1").remove(2);
    edit(&segment, |file| file[4000] ^= 1);

    let member = Fixture::reopen(&hosts, "rs1").await;
    let error = member.page(None, usize::MAX, Duration::ZERO).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.to_string().contains(segment.to_str().unwrap()), "{error}");
    fill(&member, &["first"], 60..61).await;
    assert!(member.rows(1, "first").await == bulky_rows(0..61));
}

#[tokio::test(start_paused = true)]
async fn a_file_of_a_newer_release_is_refused_as_such() {
    let hosts = stopped().await;
    let files = ["checkpoint", "manifest", "enrolment", "watermark"];
    let files = files.map(|name| hosts.dir("rs1").join(name));
    for path in files.into_iter().chain(hosts.segments("rs1")) {
        let bytes = fs::read(&path).unwrap();
        edit(&path, |file| {
            file[11] += 1;
            let crc = crc32c::crc32c(&file[..12]);
            file[12..16].copy_from_slice(&crc.to_be_bytes());
        });
        assert_refused(&hosts, ErrorKind::UnsupportedVersion, &path).await;
        fs::write(&path, bytes).unwrap();
    }
}

pub fn frame_bodies(file: &[u8]) -> Vec<Vec<u8>> {
    let (mut bodies, mut rest) = (Vec::new(), &file[16..]);
    while let Some(len) = rest.first_chunk().map(|len| u32::from_be_bytes(*len) as usize) {
        bodies.push(rest[12..12 + len].to_vec());
        rest = &rest[13 + len..];
    }
    bodies
}

fn mangle(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let at = random.usize(..bytes.len().min(2500));
    match random.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, random.u8(..)),
        2 => bytes[at] = [0, 1, 2, 3, 4, 0xff][random.usize(..6)],
        _ => bytes[at] ^= 1 << random.u8(..8),
    }
}

#[tokio::test(start_paused = true)]
async fn the_parsers_neither_panic_nor_accept_damage() {
    let hosts = EmbeddedEngines::simulated();
    let member = Fixture::source(&hosts).await;
    fill(&member, &SPACES, 0..2).await;
    member.engine.shutdown().await.unwrap();
    let segment = fs::read(&hosts.segments("rs1")[0]).unwrap();
    let checkpoint = fs::read(hosts.dir("rs1").join("checkpoint")).unwrap();
    let entries = parse_segment(&segment).unwrap();
    assert_eq!(parse_checkpoint(&checkpoint).unwrap(), 2);

    // The last byte of a frame carries no data, so a change to it alone is harmless.
    for (file, is_segment) in [(&segment, true), (&checkpoint, false)] {
        let is_accepted = |at: &usize| {
            let mut flipped = file.clone();
            flipped[*at] ^= 0x40;
            if is_segment {
                parse_segment(&flipped).is_ok()
            } else {
                parse_checkpoint(&flipped).is_ok()
            }
        };
        assert_eq!((0..file.len()).filter(is_accepted).count(), frame_bodies(file).len());
    }

    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..4000 {
        let is_segment = round % 2 == 0;
        let mut file = if is_segment { segment.clone() } else { checkpoint.clone() };
        if random.bool() {
            mangle(&mut file, &mut random);
        } else {
            let mut bodies = frame_bodies(&file);
            let which = random.usize(..bodies.len());
            mangle(&mut bodies[which], &mut random);
            file = framed(is_segment, bodies.iter().map(Vec::as_slice));
        }
        let outcome = match is_segment {
            true => parse_segment(&file).map(|read| assert!(read <= entries)),
            false => parse_checkpoint(&file).map(drop),
        };
        assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Corrupt));
    }
}
