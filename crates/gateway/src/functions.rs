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

pub(crate) struct Function {
    name: &'static str,
    /// Every function also takes a map of options behind these.
    parameters: &'static [&'static str],
    /// `None` if the second argument says how to call.
    action: Option<Action>,
}

#[derive(Clone, Copy)]
enum Action {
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
    action: Action,
) -> Function {
    Function { name, parameters, action: Some(action) }
}

const CALL: &[&str] = &["bucket_id", "name", "args"];
const FUNCTIONS: &[Function] = &[
    function("vshard.router.callrw", CALL, Action::Call(Mode::Write, ReadFrom::Leader)),
    function("vshard.router.callro", CALL, Action::Call(Mode::Read, ReadFrom::Leader)),
    function("vshard.router.callre", CALL, Action::Call(Mode::Read, ReadFrom::Replica)),
    function("vshard.router.callbro", CALL, Action::Call(Mode::Read, ReadFrom::Any)),
    function("vshard.router.callbre", CALL, Action::Call(Mode::Read, ReadFrom::Replica)),
    Function {
        name: "vshard.router.call",
        parameters: &["bucket_id", "mode", "name", "args"],
        action: None,
    },
    function("vshard.router.bucket_id_mpcrc32", &["key"], Action::BucketId),
    function("vshard.router.bucket_count", &[], Action::BucketCount),
    function("bucketry.get", &["space", "key"], Action::Row(Mode::Read)),
    function("bucketry.select", &["space", "options"], Action::Row(Mode::Read)),
    function("bucketry.insert", &["space", "row"], Action::Row(Mode::Write)),
    function("bucketry.replace", &["space", "row"], Action::Row(Mode::Write)),
    function("bucketry.update", &["space", "key", "changes"], Action::Row(Mode::Write)),
    function("bucketry.delete", &["space", "key"], Action::Row(Mode::Write)),
    function("bucketry.batch", &["ops"], Action::Row(Mode::Write)),
    function("bucketry.count", &["space"], Action::Count),
    function("bucketry.scan", &["space", "options"], Action::Scan),
];

/// A client's call, read as far as its rights depend on it.
pub(crate) struct Job<'a> {
    name: &'static str,
    action: Action,
    /// Encoded; nil where the client gave none.
    arguments: [&'a [u8]; 4],
    count: usize,
    timeout: Option<Duration>,
}

impl Function {
    pub(crate) fn named(name: &str) -> Result<&'static Self> {
        FUNCTIONS.iter().find(|function| function.name == name).ok_or_else(|| {
            let known = FUNCTIONS.iter().map(|function| function.name);
            let error = not_found("gateway function", name, known);
            error.as_kind(ErrorKind::NoSuchProcedure)
        })
    }

    pub(crate) fn job<'a>(&self, array: &'a [u8]) -> Result<Job<'a>> {
        self.read(array).map_err(|error| {
            let parameters = [self.parameters, &["opts"]].concat().join(", ");
            error.within(format_args!("{} takes ({parameters})", self.name))
        })
    }

    fn read<'a>(&self, array: &'a [u8]) -> Result<Job<'a>> {
        let (mut items, count) = (msgpack::items(array)?, self.parameters.len());
        let mut next = || Ok::<_, Error>(items.next().transpose()?.unwrap_or(&[NIL]));
        let mut arguments = [&[NIL][..]; 4];
        for argument in &mut arguments[..count] {
            *argument = next()?;
        }
        let options = read_options(next()?, &["timeout"])?;
        if items.any(|surplus| !matches!(surplus, Ok([NIL]))) {
            return Err(Error::invalid("there are too many arguments"));
        }
        let timeout = options.get("timeout").map(|seconds| Reader::new(seconds).number());
        let timeout = timeout.transpose()?.map(call::seconds);
        let action = match self.action {
            None => {
                arguments[1..].rotate_left(1);
                call_in_mode(arguments[3])?
            }
            Some(action) => action,
        };
        Ok(Job { name: self.name, action, arguments, count, timeout })
    }
}

/// Reads `"read"`, `"write"` or `{mode, prefer_replica, balance}`.
fn call_in_mode(given: &[u8]) -> Result<Action> {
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
    match options.get("mode").map_or(Ok("write"), |mode| Reader::new(mode).str())? {
        "read" => Ok(Action::Call(Mode::Read, reads)),
        "write" => Ok(Action::Call(Mode::Write, ReadFrom::Leader)),
        other => Err(Error::invalid(format!("mode {other:?} is not read or write"))),
    }
}

impl Job<'_> {
    pub(crate) fn role(&self) -> Role {
        match self.action {
            Action::Call(Mode::Write, _) | Action::Row(Mode::Write) => Role::Write,
            _ => Role::Read,
        }
    }

    /// Gives the encoded result.
    pub(crate) async fn run(&self, router: Router) -> Result<Bytes> {
        let router = match self.timeout {
            Some(timeout) => router.with_timeout(timeout),
            None => router,
        };
        let [first, second, third, _] = self.arguments;
        let named =
            |what| move |error: Error| error.within(format_args!("{what} of {}", self.name));
        let space = || Reader::new(first).str().map_err(named("the space"));
        let encoded = match self.action {
            Action::Call(mode, reads) => {
                let bucket = Reader::new(first).uint().map_err(named("the bucket_id"))?;
                let procedure = Reader::new(second).str().map_err(named("the name"))?;
                let (arguments, router) =
                    (call::arguments_or_none(third)?, router.with_reads(reads));
                return router
                    .call_encoded(bucket, mode, procedure, arguments, router.deadline())
                    .await;
            }
            Action::Row(mode) => {
                let procedure = self.name.trim_start_matches("bucketry.");
                return rows::call(&router, mode, procedure, &self.arguments[..self.count]).await;
            }
            Action::BucketId => value::encode(&router.inner().bucket_of(first)?),
            Action::BucketCount => value::encode(&router.bucket_count()),
            Action::Count => value::encode(&Box::pin(router.space(space()?).count()).await?),
            Action::Scan => Box::pin(rows::scan(&router, space()?, second)).await,
        };
        encoded.map(Bytes::from)
    }
}
