//! A large message travels in parts, so that heartbeats on the same connection pass between them.

use bucketry_core::{Error, Result, limits};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub const PART_BYTES: usize = 1 << 20;
/// An entry holds at most one transaction of the largest size, and little else.
const MESSAGE_BYTES: usize = 2 * limits::TRANSACTION_BYTES;

#[derive(Serialize, Deserialize)]
pub struct MessagePart {
    message: u64,
    length: usize,
    offset: usize,
    bytes: Bytes,
}

pub fn split(whole: &Bytes) -> impl Iterator<Item = MessagePart> {
    let (message, length) = (fastrand::u64(..), whole.len());
    (0..length).step_by(PART_BYTES).map(move |offset| {
        let bytes = whole.slice(offset..length.min(offset + PART_BYTES));
        MessagePart { message, length, offset, bytes }
    })
}

/// The message that is arriving. A new one takes its place, and its sender then starts again.
#[derive(Default)]
pub struct Reassembly(Mutex<Option<(u64, Vec<u8>)>>);

impl Reassembly {
    /// Returns the message once it is whole.
    pub fn add(&self, part: MessagePart) -> Result<Option<Bytes>> {
        let mut slot = self.0.lock();
        if part.offset == 0 {
            limits::check_size("message", part.length, MESSAGE_BYTES)?;
            *slot = Some((part.message, Vec::with_capacity(part.length)));
        }
        let follows = |(id, bytes): &&mut (u64, Vec<u8>)| {
            (*id, bytes.len()) == (part.message, part.offset) && part.offset < MESSAGE_BYTES
        };
        let lost =
            || Error::unavailable("the earlier parts of the message are gone; send it again");
        slot.as_mut().filter(follows).ok_or_else(lost)?.1.extend_from_slice(&part.bytes);
        Ok(slot.take_if(|(_, bytes)| bytes.len() >= part.length).map(|(_, bytes)| bytes.into()))
    }
}
