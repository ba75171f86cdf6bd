//! The built-in trigger that marks move transactions for raw log readers.

use bucketry_core::space::{Engine, Field, FieldType, Purpose, SpaceDef, marker_space};
use bucketry_core::{BucketId, ErrorKind};
use serde::Serialize;

use super::Trigger;
use crate::{Abort, BucketEvent};

#[derive(Serialize)]
struct MarkerRow<'a> {
    bucket: BucketId,
    event: &'a str,
    generation: u64,
    peer: Option<&'a str>,
}

/// Uses nothing that an application's own trigger could not.
async fn mark(event: BucketEvent) -> Result<(), Abort> {
    let Some(tx) = event.txn() else { return Ok(()) };
    let mark = MarkerRow {
        bucket: event.bucket(),
        event: event.name(),
        generation: event.generation(),
        peer: event.peer(),
    };
    match tx.replace(marker_space(tx.engine()), &mark).await {
        Err(error) if error.kind() != ErrorKind::NoSuchSpace => Err(error.into()),
        _ => Ok(()),
    }
}

pub(crate) fn marker_trigger() -> Trigger {
    Trigger::new("markers".to_owned(), mark).built_in()
}

pub(crate) fn marker_spaces(engines: &[Engine]) -> impl Iterator<Item = SpaceDef> {
    engines.iter().map(|&engine| SpaceDef {
        key: vec![Field::new("bucket", FieldType::Int)],
        ..SpaceDef::new(marker_space(engine), engine, Purpose::Local)
    })
}
