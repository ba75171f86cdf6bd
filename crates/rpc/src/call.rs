//! Encodes `vshard.storage.call`, which runs a procedure on one bucket, and its replies.
//!
//! A router repeats a call only if it did not run, so a reply tells three cases apart: the
//! procedure succeeded, it ran and failed, or the member refused it. An error that a procedure
//! raised never passes for a refusal.

use std::str::FromStr;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::msgpack::{self, NIL, Reader, Token, Write};
use bucketry_core::{BucketId, Error, ErrorKind, Result, Value, value};
use bytes::Bytes;

pub const STORAGE_CALL: &str = "vshard.storage.call";

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Read,
    Write,
}

impl FromStr for Mode {
    type Err = Error;

    #[inline]
    fn from_str(name: &str) -> Result<Self> {
        match name {
            "read" => Ok(Self::Read),
            "write" => Ok(Self::Write),
            other => Err(Error::invalid(format!("mode {other:?} is not read or write"))),
        }
    }
}

/// The call's fifth argument, which stock routers do not send and Lua storages ignore.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras<'a> {
    pub timeout: Option<Duration>,
    /// The version of the caller's config, so that a member can tell when its own is behind.
    pub version: u64,
    /// Whether only the leader may serve this read.
    pub leader: bool,
    /// Lowers the caller's role; a gateway sets it to its client's.
    pub role: Option<Role>,
    /// Makes a write take effect once, however often it is sent.
    pub request_id: Option<&'a str>,
    /// An earlier attempt with this request id got no answer, and may yet arrive.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call<'a> {
    pub bucket: BucketId,
    pub mode: Mode,
    pub procedure: &'a str,
    /// The arguments, as an encoded array.
    pub arguments: &'a [u8],
    pub extras: Extras<'a>,
}

impl<'a> Call<'a> {
    pub fn write(&self, out: &mut Vec<u8>) {
        let Extras { timeout, version, leader, role, request_id, is_repeat } = self.extras;
        let mode = if self.mode == Mode::Read { "read" } else { "write" };
        out.array(5).int(self.bucket).str(mode).str(self.procedure).raw(self.arguments);
        let optional = [timeout.is_some(), role.is_some(), request_id.is_some(), is_repeat];
        out.map(2 + optional.into_iter().filter(|is_given| *is_given).count());
        out.str("version").int(version).str("leader").bool(leader);
        if let Some(timeout) = timeout {
            out.str("timeout").token(Token::Float(timeout.as_secs_f64()));
        }
        if let Some(role) = role {
            out.str("role").str(&role.to_string());
        }
        if let Some(id) = request_id {
            out.str("request_id").str(id);
        }
        if is_repeat {
            out.str("repeat").bool(true);
        }
    }

    pub fn parse(array: &'a [u8]) -> Result<Self> {
        Self::read(Reader::new(array))
            .map_err(|error| error.within("call takes (bucket_id, mode, name, args)"))
    }

    fn read(mut reader: Reader<'a>) -> Result<Self> {
        let count = reader.array()?;
        let bucket = reader.uint()?;
        let mode = reader.str()?.parse::<Mode>()?;
        let procedure = reader.str()?;
        let arguments = arguments_or_none(if count > 3 { reader.value()? } else { &[NIL] })?;
        let mut extras = Extras::default();
        if count > 4 && reader.peek()? != Token::Nil {
            for _ in 0..reader.map()? {
                match reader.str()? {
                    "version" => extras.version = reader.uint()?,
                    "leader" => extras.leader = reader.token()? == Token::Bool(true),
                    "timeout" => extras.timeout = Some(seconds(reader.number()?)),
                    "role" => extras.role = Some(reader.str()?.parse()?),
                    "request_id" => extras.request_id = Some(reader.str()?),
                    "repeat" => extras.is_repeat = reader.token()? == Token::Bool(true),
                    _ => drop(reader.value()?),
                }
            }
        }
        Ok(Self { bucket, mode, procedure, arguments, extras })
    }
}

/// A procedure's arguments as an array; callers may leave them out.
pub fn arguments_or_none(encoded: &[u8]) -> Result<&[u8]> {
    match Reader::new(encoded).token()? {
        Token::Array(_) => Ok(encoded),
        Token::Nil | Token::Map(0) => Ok(&[0x90]),
        other => Err(Error::invalid(format!("args is an array, not {}", other.type_name()))),
    }
}

/// Reads a timeout, capped at an hour because the Go router sends one in nanoseconds.
pub fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(3600.0)).unwrap_or_default()
}

const WRONG_BUCKET: u32 = 1;
const NON_MASTER: u32 = 2;
const TRANSFER_IS_IN_PROGRESS: u32 = 7;
const BUCKET_IS_LOCKED: u32 = 22;
pub(crate) const STORAGE_IS_DISABLED: u32 = 33;
/// A stock router hands this code to its caller.
const REFUSED: u32 = 1001;
pub(crate) const PROCEDURE_ERROR: u32 = 32;
pub(crate) const NO_SUCH_FUNCTION: u32 = 33;
pub(crate) const ACCESS_DENIED: u32 = 42;
const TIMEOUT: u32 = 78;

/// Where a call failed, for the fields that steer a stock router.
#[derive(Clone, Copy, Default)]
pub struct ErrorContext<'a> {
    pub bucket: Option<BucketId>,
    pub replicaset: &'a str,
    /// The member's address.
    pub member: &'a str,
}

/// Writes an error as vshard's map, with Bucketry's own fields beside vshard's.
///
/// Only a refusal gets a code that makes a stock router run the call again.
pub fn write_error(out: &mut Vec<u8>, error: &Error, context: ErrorContext<'_>) {
    let (code, name) = match (error.kind(), context.bucket) {
        (ErrorKind::WrongBucket, _) => (WRONG_BUCKET, Some("WRONG_BUCKET")),
        (ErrorKind::NotLeader, _) => (NON_MASTER, Some("NON_MASTER")),
        (ErrorKind::Unavailable, Some(_)) => (BUCKET_IS_LOCKED, Some("BUCKET_IS_LOCKED")),
        _ if error.is_transient() => (REFUSED, Some("REFUSED")),
        (ErrorKind::NoSuchProcedure, _) => (NO_SUCH_FUNCTION, None),
        (ErrorKind::AccessDenied, _) => (ACCESS_DENIED, None),
        (ErrorKind::Timeout | ErrorKind::UnknownOutcome, _) => (TIMEOUT, None),
        _ => (PROCEDURE_ERROR, None),
    };
    let (mut fields, mut count) = (Vec::new(), 0);
    let mut field = |name: &str, write: &dyn Fn(&mut Vec<u8>) -> &mut Vec<u8>| {
        write(fields.str(name));
        count += 1;
    };
    let message = error.to_string();
    let kind = value::encode(&error.kind()).unwrap_or_else(|_| vec![NIL]);
    field("type", &|out| out.str(if name.is_some() { "ShardingError" } else { "ClientError" }));
    field("code", &|out| out.int(code));
    field("message", &|out| out.str(&message));
    field("kind", &|out| out.raw(&kind));
    if let Some(name) = name {
        field("name", &|out| out.str(name));
        field("reason", &|out| out.str(&message));
        field("replicaset", &|out| out.str(context.replicaset));
        if code == NON_MASTER {
            field("replica", &|out| out.str(context.member));
        }
        if let Some(bucket) = context.bucket {
            field("bucket_id", &|out| out.int(bucket));
        }
    }
    if let Some(to) = error.redirect() {
        // A stock router follows `master` if its config keys members by their addresses.
        field(if code == WRONG_BUCKET { "destination" } else { "master" }, &|out| out.str(to));
    }
    if let Some(code) = error.code() {
        field("abort_code", &|out| out.int(code));
    }
    if let Some(state) = error.sql_state() {
        field("sql_state", &|out| out.str(state));
    }
    if let Some(payload) = error.payload() {
        field("payload", &|out| out.raw(payload.as_msgpack()));
    }
    out.map(count).raw(&fields);
}

/// Reads an error that Bucketry or a Lua storage sent: a map, or any value that a function gave.
pub fn read_error(encoded: &[u8]) -> Error {
    let field = |name| msgpack::field(encoded, name).ok().flatten();
    let text = |name| field(name).and_then(|value| Reader::new(value).str().ok());
    let number = |name| field(name).and_then(|value| Reader::new(value).uint::<u32>().ok());
    let copy = |value: &[u8]| Value::trusted(value.to_vec());
    let Some(message) = text("message") else {
        let payload = copy(encoded);
        return Error::of(ErrorKind::Aborted, format!("the function failed with {payload:?}"))
            .carrying(Some(payload));
    };
    let by_code = || match (text("type") == Some("ShardingError"), number("code")) {
        (true, Some(WRONG_BUCKET | TRANSFER_IS_IN_PROGRESS)) => ErrorKind::WrongBucket,
        (true, Some(NON_MASTER)) => ErrorKind::NotLeader,
        (true, Some(BUCKET_IS_LOCKED | STORAGE_IS_DISABLED)) => ErrorKind::Unavailable,
        (false, Some(NO_SUCH_FUNCTION)) => ErrorKind::NoSuchProcedure,
        (false, Some(ACCESS_DENIED)) => ErrorKind::AccessDenied,
        (false, Some(TIMEOUT)) => ErrorKind::UnknownOutcome,
        _ => ErrorKind::Aborted,
    };
    let kind = field("kind").and_then(|kind| value::decode(kind).ok()).unwrap_or_else(by_code);
    // A Lua storage sends no kind, and its `master` is not an address.
    let leader = field("kind").and(text("master"));
    let error = Error::of(kind, message);
    text("sql_state")
        .into_iter()
        .fold(error, Error::in_sql_state)
        .redirected(text("destination").or(leader).map(str::to_owned))
        .coded(number("abort_code"))
        .carrying(field("payload").map(copy))
}

/// The reply to a call: `[true, result]`, `[false, error]` if it ran, `[nil, error]` if not.
pub fn write_outcome(outcome: Result<&[u8], &Error>, context: ErrorContext<'_>) -> Vec<u8> {
    let mut out = Vec::with_capacity(outcome.map_or(256, |result| result.len() + 2));
    match outcome {
        Ok([NIL]) => drop(out.array(1).bool(true)),
        Ok(result) => drop(out.array(2).bool(true).raw(result)),
        Err(error) if error.is_transient() => write_error(out.array(2).nil(), error, context),
        Err(error) => write_error(out.array(2).bool(false), error, context),
    }
    out
}

/// The encoded result of a call.
pub fn read_outcome(reply: &Bytes) -> Result<Bytes> {
    let broken = |_| Error::protocol("the reply to a call is malformed; check the address");
    let mut reader = Reader::new(reply);
    let count = reader.array().map_err(broken)?;
    let status = reader.token().map_err(broken)?;
    // What a function raised or returned never steers the router, whatever it looks like.
    let ran = |error: Error| match error.is_transient() {
        true => error.as_kind(ErrorKind::Aborted),
        false => error,
    };
    match (status, count) {
        (Token::Bool(true), 1) => Ok(Bytes::from_static(&[NIL])),
        (Token::Bool(true), 2) => Ok(reply.slice_ref(reader.rest())),
        (Token::Bool(true), _) => match reader.value().map_err(broken)? {
            [NIL] => Err(ran(read_error(reader.value().map_err(broken)?))),
            result => Ok(reply.slice_ref(result)),
        },
        (Token::Nil, _) => Err(read_error(reader.value().map_err(broken)?)),
        _ => Err(ran(read_error(reader.value().map_err(broken)?))),
    }
}

/// The reply of every other function: `[result]` or `[nil, error]`.
pub fn write_result(result: Result<&[u8], &Error>, context: ErrorContext<'_>) -> Vec<u8> {
    let mut out = Vec::with_capacity(result.map_or(256, |result| result.len() + 1));
    match result {
        Ok(result) => drop(out.array(1).raw(result)),
        Err(error) => write_error(out.array(2).nil(), error, context),
    }
    out
}

/// The encoded result. vshard may send an error beside a result, and then the error counts.
pub fn read_result(reply: &[u8]) -> Result<&[u8]> {
    let mut values = msgpack::items(reply)?;
    let result = values.next().transpose()?.unwrap_or(&[NIL]);
    match values.next().transpose()? {
        None | Some([NIL]) => Ok(result),
        Some(error) => Err(read_error(error)),
    }
}
