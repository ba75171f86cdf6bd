//! Rows that are dropped give their disk space back.

use std::path::Path;

use bucketry_conformance::fixture::{Fixture, until};
use bucketry_core::msgpack::{Token, Write};
use bytes::Bytes;

use super::engines::EmbeddedEngines;

const MIB: u64 = 1 << 20;

fn bytes_under(dir: &Path) -> u64 {
    let size = |file: std::fs::DirEntry| match file.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_under(&file.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

/// A row of 1 MiB that does not compress.
fn random_row(id: i64) -> Bytes {
    let (mut noise, mut row) = (vec![0; MIB as usize], Vec::new());
    fastrand::Rng::with_seed(id as u64).fill(&mut noise);
    row.map(3).str("id").int(id).str("n").int(id).str("noise").token(Token::Bin(&noise));
    row.into()
}

#[tokio::test]
async fn a_bucket_that_left_and_a_dropped_space_free_their_disk_space() {
    let hosts = EmbeddedEngines::new().with(|options| options.checkpoint_bytes = 4 * MIB);
    // The tree's journal, beside this folder, has a bound of its own.
    let tree = || bytes_under(&hosts.dir("rs1").join("tables-0/keyspaces"));
    let member = Fixture::source(&hosts).await;
    for id in 0..36 {
        member.write(if id < 6 { 2 } else { 1 }, "second", &[(id, Some(random_row(id)))]).await;
    }
    until(async || tree() > 30 * MIB).await;

    member.clean_up(1).await;
    until(async || tree() < 8 * MIB).await;
    assert!(member.rows(2, "second").await == Vec::from_iter((0..6).map(random_row)));

    // The member stops before it compacts, and still knows that it has to.
    member.reconfigure(|config| config.spaces.retain(|space| space.name != "second")).await;
    member.engine.shutdown().await.unwrap();
    drop(member);
    let _member = Fixture::reopen(&hosts, "rs1").await;
    until(async || tree() < MIB).await;
}
