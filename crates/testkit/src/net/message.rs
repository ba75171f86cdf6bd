//! Calls and their replies, as the network sees them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bucketry_core::msgpack::{self, Reader};

const SYNC: u64 = 1;
const ARGUMENTS: u64 = 0x21;
const FUNCTION: u64 = 0x22;

/// A reply has the function and the arguments of its request.
#[derive(Clone)]
pub struct Message {
    pub from: Arc<str>,
    pub to: Arc<str>,
    pub is_reply: bool,
    pub function: Arc<str>,
    pub arguments: Arc<[u8]>,
}

impl Message {
    /// The function without its prefix: `begin`, `peer`, or `call` for an application's call.
    pub fn name(&self) -> &str {
        self.function.rsplit('.').next().unwrap_or_default().trim_start_matches('_')
    }

    pub fn is_request(&self, name: &str) -> bool {
        !self.is_reply && self.name() == name
    }

    pub fn is_reply_to(&self, name: &str) -> bool {
        self.is_reply && self.name() == name
    }

    /// Whether it passes between the source and the target of a move.
    pub fn is_of_a_move(&self) -> bool {
        matches!(self.name(), "greet" | "begin" | "store" | "expect" | "compare")
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_reply { "reply to " } else { "" };
        write!(f, "{kind}{} from {} to {}", self.name(), self.from, self.to)
    }
}

/// Takes a whole frame, with its length, off the front of `bytes`.
pub(super) fn split_frame(bytes: &mut Vec<u8>) -> Option<Vec<u8>> {
    let mut reader = Reader::new(bytes);
    let length: usize = reader.uint().ok()?;
    let end = bytes.len() - reader.rest().len() + length;
    let rest = (end <= bytes.len()).then(|| bytes.split_off(end))?;
    Some(std::mem::replace(bytes, rest))
}

/// A server's last frame, which says that the calls it has not answered did not run.
pub(super) fn is_closing_frame(frame: &[u8]) -> bool {
    let mut reader = Reader::new(frame);
    reader.value().is_ok() && read_sync(&mut reader) == Some(0)
}

fn read_sync(header: &mut Reader<'_>) -> Option<u64> {
    Reader::new(entry(header.value().ok()?, SYNC)?).uint().ok()
}

/// One connection's requests that have yet to be answered.
#[derive(Default)]
pub(super) struct PendingCalls(BTreeMap<u64, Message>);

impl PendingCalls {
    /// `None` for a login or a ping, and for their replies.
    pub(super) fn read(
        &mut self,
        frame: &[u8],
        ends: [&Arc<str>; 2],
        is_reply: bool,
    ) -> Option<Message> {
        let mut reader = Reader::new(frame);
        reader.value().ok()?;
        let sync = read_sync(&mut reader)?;
        let [from, to] = ends.map(Arc::clone);
        if is_reply {
            return Some(Message { from, to, is_reply, ..self.0.remove(&sync)? });
        }
        let function = Reader::new(entry(reader.rest(), FUNCTION)?).str().ok()?.into();
        let arguments = entry(reader.rest(), ARGUMENTS)?.into();
        let request = Message { from, to, is_reply, function, arguments };
        self.0.insert(sync, request.clone());
        Some(request)
    }
}

fn entry(map: &[u8], key: u64) -> Option<&[u8]> {
    let mut entries = msgpack::entries(map).ok()?.map_while(Result::ok);
    entries.find(|(found, _)| Reader::new(found).uint().ok() == Some(key)).map(|(_, value)| value)
}
