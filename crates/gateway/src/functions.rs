//! The functions that a gateway serves, and their arguments.

use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::config::not_found;
use bucketry_core::msgpack::{self, NIL, Reader, Token};
use bucketry_core::rows::read_options;
use bucketry_core::{Error, ErrorKind, Result, value};
use bucketry_router::{ReadFrom, Router};
use bucketry_rpc::call::{self, Mode};
use bytes::Bytes;

use crate::rows;

pub(crate) struct GatewayFunction {
    name: &'static str,
    /// Every function also takes a map of options behind these.
    parameters: &'static [&'static str],
    /// This is `None` if the second argument says how to call.
    action: Option<GatewayAction>,
}

#[derive(Clone, Copy)]
enum GatewayAction {
    Call(Mode, ReadFrom),
    BucketId,
    BucketCount,
    /// The built-in procedure of the same name.
    Row(Mode),
    Count,
    Scan,
}

const fn function(
    name: &'static str,
    parameters: &'static [&'static str],
    action: GatewayAction,
) -> GatewayFunction {
    GatewayFunction { name, parameters, action: Some(action) }
}

const CALL: &[&str] = &["bucket_id", "name", "args"];
const FUNCTIONS: &[GatewayFunction] = &[
    function("vshard.router.callrw", CALL, GatewayAction::Call(Mode::Write, ReadFrom::Leader)),
    function("vshard.router.callro", CALL, GatewayAction::Call(Mode::Read, ReadFrom::Leader)),
    function("vshard.router.callre", CALL, GatewayAction::Call(Mode::Read, ReadFrom::Replica)),
    function("vshard.router.callbro", CALL, GatewayAction::Call(Mode::Read, ReadFrom::Any)),
    function("vshard.router.callbre", CALL, GatewayAction::Call(Mode::Read, ReadFrom::Replica)),
    GatewayFunction {
        name: "vshard.router.call",
        parameters: &["bucket_id", "mode", "name", "args"],
        action: None,
    },
    function("vshard.router.bucket_id_mpcrc32", &["key"], GatewayAction::BucketId),
    function("vshard.router.bucket_count", &[], GatewayAction::BucketCount),
    function("bucketry.get", &["space", "key"], GatewayAction::Row(Mode::Read)),
    function("bucketry.select", &["space", "options"], GatewayAction::Row(Mode::Read)),
    function("bucketry.insert", &["space", "row"], GatewayAction::Row(Mode::Write)),
    function("bucketry.replace", &["space", "row"], GatewayAction::Row(Mode::Write)),
    function("bucketry.update", &["space", "key", "changes"], GatewayAction::Row(Mode::Write)),
    function("bucketry.delete", &["space", "key"], GatewayAction::Row(Mode::Write)),
    function("bucketry.batch", &["ops"], GatewayAction::Row(Mode::Write)),
    function("bucketry.count", &["space"], GatewayAction::Count),
    function("bucketry.scan", &["space", "options"], GatewayAction::Scan),
];

/// A client's call, read as far as its rights depend on it.
pub(crate) struct ParsedCall<'a> {
    name: &'static str,
    action: GatewayAction,
    /// The encoded arguments, with nil where the client gave none.
    arguments: [&'a [u8]; 4],
    count: usize,
    timeout: Option<Duration>,
    request_id: Option<&'a str>,
}

impl GatewayFunction {
    pub(crate) fn named(name: &str) -> Result<&'static Self> {
        FUNCTIONS.iter().find(|function| function.name == name).ok_or_else(|| {
            let known = FUNCTIONS.iter().map(|function| function.name);
            let error = not_found("gateway function", name, known);
            error.as_kind(ErrorKind::NoSuchProcedure)
        })
    }

    pub(crate) fn parse<'a>(&self, array: &'a [u8]) -> Result<ParsedCall<'a>> {
        self.read(array).map_err(|error| {
            let parameters = [self.parameters, &["opts"]].concat().join(", ");
            error.within(format_args!("{} takes ({parameters})", self.name))
        })
    }

    fn read<'a>(&self, array: &'a [u8]) -> Result<ParsedCall<'a>> {
        let (mut items, count) = (msgpack::items(array)?, self.parameters.len());
        let mut next = || Ok::<_, Error>(items.next().transpose()?.unwrap_or(&[NIL]));
        let mut arguments = [&[NIL][..]; 4];
        for argument in &mut arguments[..count] {
            *argument = next()?;
        }
        let options = read_options(next()?, &["timeout", "request_id"])?;
        if items.any(|surplus| !matches!(surplus, Ok([NIL]))) {
            return Err(Error::invalid("there are too many arguments"));
        }
        let timeout = options.get("timeout").map(|seconds| Reader::new(seconds).number());
        let timeout = timeout.transpose()?.map(call::seconds);
        let request_id = options.get("request_id").map(|id| Reader::new(id).str()).transpose();
        let request_id = request_id.map_err(|error| error.within("request_id"))?;
        let action = match self.action {
            None => {
                arguments[1..].rotate_left(1);
                call_in_mode(arguments[3])?
            }
            Some(action) => action,
        };
        Ok(ParsedCall { name: self.name, action, arguments, count, timeout, request_id })
    }
}

/// Reads `"read"`, `"write"` or `{mode, prefer_replica, balance}`.
fn call_in_mode(given: &[u8]) -> Result<GatewayAction> {
    let options = match Reader::new(given).token()? {
        Token::Str(_) => [("mode", given)].into(),
        _ => read_options(given, &["mode", "prefer_replica", "balance"])?,
    };
    let is_set = |name| options.get(name).map_or(Ok(false), |flag| value::decode::<bool>(flag));
    let reads = match (is_set("prefer_replica")?, is_set("balance")?) {
        (true, _) => ReadFrom::Replica,
        (false, true) => ReadFrom::Any,
        (false, false) => ReadFrom::Leader,
    };
    let mode = options.get("mode").map_or(Ok("write"), |mode| Reader::new(mode).str())?;
    match mode.parse::<Mode>()? {
        Mode::Read => Ok(GatewayAction::Call(Mode::Read, reads)),
        Mode::Write => Ok(GatewayAction::Call(Mode::Write, ReadFrom::Leader)),
    }
}

impl ParsedCall<'_> {
    pub(crate) fn role(&self) -> Role {
        match self.action {
            GatewayAction::Call(Mode::Write, _) | GatewayAction::Row(Mode::Write) => Role::Write,
            _ => Role::Read,
        }
    }

    /// Gives the encoded result.
    pub(crate) async fn run(&self, router: Router) -> Result<Bytes> {
        let router = match self.timeout {
            Some(timeout) => router.with_timeout(timeout),
            None => router,
        };
        let router = self.request_id.map(|id| router.once(id)).unwrap_or(router);
        let [first, second, third, _] = self.arguments;
        let named =
            |what| move |error: Error| error.within(format_args!("{what} of {}", self.name));
        let space = || Reader::new(first).str().map_err(named("the space"));
        let encoded = match self.action {
            GatewayAction::Call(mode, reads) => {
                let bucket = Reader::new(first).uint().map_err(named("the bucket_id"))?;
                let procedure = Reader::new(second).str().map_err(named("the name"))?;
                let (arguments, router) =
                    (call::arguments_or_none(third)?, router.with_reads(reads));
                return router
                    .call_encoded(bucket, mode, procedure, arguments, router.deadline())
                    .await;
            }
            GatewayAction::Row(mode) => {
                let procedure = self.name.trim_start_matches("bucketry.");
                return rows::call(&router, mode, procedure, &self.arguments[..self.count]).await;
            }
            GatewayAction::BucketId => value::encode(&router.inner().bucket_of(first)?),
            GatewayAction::BucketCount => value::encode(&router.bucket_count()),
            GatewayAction::Count => value::encode(&Box::pin(router.space(space()?).count()).await?),
            GatewayAction::Scan => Box::pin(rows::scan(&router, space()?, second)).await,
        };
        encoded.map(Bytes::from)
    }
}
