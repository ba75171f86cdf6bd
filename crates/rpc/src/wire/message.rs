//! Encodes and decodes the bodies of requests and replies.

use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::{Error, ErrorKind, Result, limits, value};
use bytes::Bytes;
use serde::Deserialize;

use super::call_16;
use super::frame::{self, Frame};
use super::inbox::{Arrival, Inbox};
use crate::call::{self, ACCESS_DENIED, NO_SUCH_FUNCTION, PROCEDURE_ERROR, STORAGE_IS_DISABLED};

const OK: u32 = 0;
const SELECT: u32 = 1;
const CALL_16: u32 = 6;
const AUTH: u32 = 7;
const CALL: u32 = 10;
const PING: u32 = 64;
const ID: u32 = 73;
const WATCH: u32 = 74;
const UNWATCH: u32 = 75;
const FAILED: u32 = 0x8000;

const SPACE: u8 = 0x10;
const TUPLE: u8 = 0x21;
const FUNCTION: u8 = 0x22;
const USER: u8 = 0x23;
const DATA: u8 = 0x30;
const MESSAGE: u8 = 0x31;
const STACK: u8 = 0x52;
const VERSION: u8 = 0x54;
const FEATURES: u8 = 0x55;

/// The key of an error's own fields in an entry of the stack, and Bucketry's field among them.
const FIELDS: u8 = 6;
const DETAILS: &str = "bucketry";

pub const INVALID_REQUEST: u32 = 20;
pub const NO_SUCH_SPACE: u32 = 36;
const NO_SUCH_USER: u32 = 45;
pub const WRONG_PASSWORD: u32 = 47;
pub const UNKNOWN_REQUEST: u32 = 48;

pub const NO_VALUES: &[u8] = &[0x90];
/// What a frame may hold beside a function's name and arguments, or beside its results.
pub const ENVELOPE_BYTES: usize = 32;

/// How a call is to be answered.
#[derive(Clone, Copy, Default)]
pub struct ReplyForm {
    /// The caller may be a vshard router, which errors steer.
    pub vshard: bool,
    /// The values go out as [tuples](call_16::tuples).
    pub tuples: bool,
}

/// What a client asks of a server.
pub enum ClientRequest {
    Ping,
    Id,
    Auth { user: String, scramble: Bytes },
    Select { space: u32 },
    Call { function: Bytes, arguments: Bytes, form: ReplyForm },
    Watch,
    Unknown,
}

impl ClientRequest {
    pub fn parse(frame: &Frame) -> Result<Self> {
        let body = &frame.body;
        Ok(match frame.kind {
            CALL | CALL_16 => {
                let [function, arguments] = pick(body, [FUNCTION, TUPLE])?;
                let function = Reader::new(required(function, "function name")?).str()?;
                let arguments = match arguments.map(call::arguments_or_none).transpose()? {
                    None | Some(NO_VALUES) => Bytes::from_static(NO_VALUES),
                    Some(arguments) => body.slice_ref(arguments),
                };
                let tuples = frame.kind == CALL_16;
                let arguments = if tuples { call_16::arguments(arguments) } else { arguments };
                let form = ReplyForm { vshard: function.starts_with("vshard.storage."), tuples };
                Self::Call { function: body.slice_ref(function.as_bytes()), arguments, form }
            }
            AUTH => {
                let [user, proof] = pick(body, [USER, TUPLE])?;
                let user = Reader::new(required(user, "user name")?).str()?.to_owned();
                let scramble = Bytes::copy_from_slice(scramble(proof.unwrap_or(NO_VALUES))?);
                Self::Auth { user, scramble }
            }
            SELECT => {
                let [space] = pick(body, [SPACE])?;
                Self::Select { space: Reader::new(required(space, "space")?).uint()? }
            }
            PING => Self::Ping,
            ID => Self::Id,
            WATCH | UNWATCH => Self::Watch,
            _ => Self::Unknown,
        })
    }
}

/// The values of some keys of a map with integer keys.
fn pick<const N: usize>(map: &[u8], keys: [u8; N]) -> Result<[Option<&[u8]>; N]> {
    let (mut reader, mut found) = (Reader::new(map), [None; N]);
    for _ in 0..reader.map()? {
        let (key, value) = (reader.uint::<u64>()?, reader.value()?);
        if let Some(at) = keys.iter().position(|wanted| u64::from(*wanted) == key) {
            found[at] = Some(value);
        }
    }
    Ok(found)
}

fn required<'a>(value: Option<&'a [u8]>, what: &str) -> Result<&'a [u8]> {
    value.ok_or_else(|| Error::invalid(format!("the message has no {what}")))
}

fn scramble(proof: &[u8]) -> Result<&[u8]> {
    let mut reader = Reader::new(proof);
    if reader.array()? == 0 {
        return Ok(&[]);
    }
    match (reader.str()?, reader.token()?) {
        ("chap-sha1", Token::Str(bytes) | Token::Bin(bytes)) => Ok(bytes),
        _ => Err(Error::invalid("this way to log in is not offered; use chap-sha1")),
    }
}

pub fn write_ping(out: &mut Vec<u8>, sync: u64) {
    frame::write_request(out, PING, sync, |_| ());
}

pub fn write_auth(out: &mut Vec<u8>, sync: u64, user: &str, scramble: &[u8]) {
    frame::write_request(out, AUTH, sync, |out| {
        out.map(2).int(USER).str(user);
        out.int(TUPLE).array(2).str("chap-sha1").token(Token::Str(scramble));
    });
}

pub fn write_call(out: &mut Vec<u8>, sync: u64, function: &str, arguments: &[u8]) {
    frame::write_request(out, CALL, sync, |out| {
        out.map(2).int(FUNCTION).str(function).int(TUPLE).raw(arguments);
    });
}

pub fn write_done(out: &mut Vec<u8>, sync: u64) {
    frame::write_reply(out, OK, sync, |out| _ = out.map(0));
}

pub fn write_id(out: &mut Vec<u8>, sync: u64) {
    frame::write_reply(out, OK, sync, |out| {
        out.map(2).int(VERSION).int(3).int(FEATURES).array(0);
    });
}

pub fn write_values(out: &mut Vec<u8>, sync: u64, values: &[u8]) {
    frame::write_reply(out, OK, sync, |out| _ = out.map(1).int(DATA).raw(values));
}

pub fn write_error(out: &mut Vec<u8>, sync: u64, code: u32, error: &Error) {
    write_error_as(out, sync, code, &error.to_string(), error);
}

/// A member that cannot serve says so in vshard's way, and a stock router tries another.
pub fn write_failed_call(out: &mut Vec<u8>, sync: u64, vshard: bool, error: &Error) {
    match error.kind() {
        ErrorKind::AccessDenied => write_error(out, sync, ACCESS_DENIED, error),
        ErrorKind::NoSuchProcedure => write_error(out, sync, NO_SUCH_FUNCTION, error),
        ErrorKind::Unavailable | ErrorKind::NotInitialized if vshard => {
            let disabled = serde_json::json!({
                "type": "ShardingError",
                "code": STORAGE_IS_DISABLED,
                "name": "STORAGE_IS_DISABLED",
                "reason": error.to_string(),
                "message": format!("Storage is disabled: {error}"),
            });
            write_error_as(out, sync, PROCEDURE_ERROR, &disabled.to_string(), error);
        }
        _ => write_error(out, sync, PROCEDURE_ERROR, error),
    }
}

/// The kind travels among the fields of Tarantool's error stack, which any client can pass over.
fn write_error_as(out: &mut Vec<u8>, sync: u64, code: u32, text: &str, error: &Error) {
    let details = value::encode(error).unwrap_or_else(|_| vec![msgpack::NIL]);
    frame::write_reply(out, FAILED | code, sync, |out| {
        out.map(2).int(MESSAGE).str(text).int(STACK).map(1).int(0).array(1);
        // Type, file, line, message, errno and code.
        out.map(7).int(0).str("ClientError").int(1).str("bucketry").int(2).int(0);
        out.int(3).str(text).int(4).int(0).int(5).int(code);
        out.int(FIELDS).map(1).str(DETAILS).raw(&details);
    });
}

/// The encoded values or the error of a reply; `None` for a frame that answers nothing.
pub fn read_reply(frame: &Frame) -> Option<Result<Bytes>> {
    match frame.kind {
        OK => Some(read_values(&frame.body).map_err(|cause| {
            Error::of(ErrorKind::UnknownOutcome, format!("the reply is malformed: {cause}"))
        })),
        kind if kind & FAILED != 0 => {
            Some(Err(read_details(&frame.body)
                .unwrap_or_else(|| read_foreign(kind ^ FAILED, &frame.body))))
        }
        _ => None,
    }
}

fn read_values(body: &Bytes) -> Result<Bytes> {
    let values = match body[..] {
        [] => None,
        [0x81, DATA, ..] => return Ok(body.slice(2..)),
        _ => pick(body, [DATA])?[0],
    };
    Ok(values.map_or(Bytes::from_static(NO_VALUES), |values| body.slice_ref(values)))
}

/// The error in a reply, if Bucketry sent it.
pub fn read_details(body: &[u8]) -> Option<Error> {
    let one = |map, key| pick(map, [key]).ok()?[0];
    let entry = msgpack::items(one(one(body, STACK)?, 0)?).ok()?.next()?.ok()?;
    value::decode(msgpack::field(one(entry, FIELDS)?, DETAILS).ok()??).ok()
}

fn read_foreign(code: u32, body: &[u8]) -> Error {
    #[derive(Deserialize)]
    struct VshardError {
        name: String,
        message: String,
    }
    let text = match pick(body, [MESSAGE]).map(|[text]| Reader::new(text.unwrap_or(&[])).token()) {
        Ok(Ok(Token::Str(text))) => String::from_utf8_lossy(text).into_owned(),
        _ => format!("the server answered with error {code}"),
    };
    match (code, serde_json::from_str(&text)) {
        (PROCEDURE_ERROR, Ok(VshardError { name, message })) if name == "STORAGE_IS_DISABLED" => {
            Error::unavailable(message)
        }
        (NO_SUCH_FUNCTION, _) => Error::of(ErrorKind::NoSuchProcedure, text),
        (ACCESS_DENIED | NO_SUCH_USER | WRONG_PASSWORD, _) => {
            Error::of(ErrorKind::AccessDenied, text)
        }
        (INVALID_REQUEST | UNKNOWN_REQUEST, _) => Error::protocol(text),
        _ => Error::of(ErrorKind::Aborted, text),
    }
}

/// Reads `bytes` as a server and as a client would, and counts the whole frames. For fuzzers.
#[doc(hidden)]
pub fn parse_frames(bytes: &[u8]) -> usize {
    let (mut inbox, mut count) = (Inbox::holding(bytes), 0);
    while let Ok(Some(arrival)) = inbox.next(|length| length <= limits::FRAME_BYTES) {
        let Arrival::Frame(frame) = arrival else { continue };
        if let Ok(ClientRequest::Call { arguments, .. }) = ClientRequest::parse(&frame) {
            drop(call::Call::parse(&arguments));
        }
        if let Some(Ok(values)) = read_reply(&frame) {
            drop((call::read_outcome(&values), call::read_result(&values)));
        }
        count += 1;
    }
    count
}
