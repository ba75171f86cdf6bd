//! Every function that a member answers on the wire.

use std::sync::Arc;

use bucketry_core::access::{Identity, Login, Role, require};
use bucketry_core::msgpack::{Reader, Write};
use bucketry_core::{Error, ErrorKind, Result, value};
use bucketry_rpc::call::{self, Call, ErrorContext, STORAGE_CALL};
use bucketry_rpc::messages::{self, Rpc};
use bucketry_rpc::wire::{Request, Service};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::calls::Builtin;
use crate::member::Member;
use crate::{catalog, moves, neighbours, rollback, sequences};

/// The largest arguments of a call that counts as brief.
const BRIEF_BYTES: usize = 16 << 10;

impl Service for Member {
    fn login(self: Arc<Self>, login: Login) -> BoxFuture<'static, Result<Identity>> {
        std::future::ready(self.log_in(&login)).boxed()
    }

    fn admits(&self, identity: &Identity) -> bool {
        self.role_of(identity).is_some()
    }

    /// A guest of an open cluster has an admin's rights, but so has every other client.
    fn has_priority(&self, identity: &Identity) -> bool {
        *identity != Identity::Guest && self.role_of(identity) >= Some(Role::Admin)
    }

    fn call(self: Arc<Self>, request: Request) -> BoxFuture<'static, Result<Vec<u8>>> {
        if request.function == STORAGE_CALL {
            return self.storage_call(request).boxed();
        }
        if request.function.starts_with(b"bucketry._") {
            return self.dispatch(request);
        }
        self.vshard_function(request).boxed()
    }

    fn is_brief(&self, arguments: &[u8]) -> bool {
        let is_on_one_row = |call: Call<'_>| Builtin::is_on_one_row(call.procedure);
        arguments.len() <= BRIEF_BYTES && Call::parse(arguments).is_ok_and(is_on_one_row)
    }
}

/// `Request => |request| handler` for each function, with `$member` and the caller's `$role`.
macro_rules! handlers {
    ($member:ident, $role:ident, $wire:ident; $($kind:ty => |$request:pat_param| $handler:expr,)*) => {
        $(if $wire.function == <$kind>::FUNCTION {
            return async move {
                let $role = require($member.role(&$wire.caller), <$kind>::ROLE, <$kind>::FUNCTION)?;
                let _ = $role;
                let reply = async {
                    let $request = argument::<$kind>(&$wire.arguments)?;
                    $handler
                };
                Ok(answer::<$kind>(reply.await))
            }
            .boxed();
        })*
    };
}

impl Member {
    async fn storage_call(self: Arc<Self>, request: Request) -> Result<Vec<u8>> {
        let role = self.role(&request.caller);
        require(role, Role::Read, STORAGE_CALL)?;
        let call = Call::parse(&request.arguments)?;
        self.state.courtesy.note_call();
        let outcome = Member::run_call(&self, call, role).await;
        self.call_reply(&call, outcome)
    }

    fn dispatch(self: Arc<Self>, wire: Request) -> BoxFuture<'static, Result<Vec<u8>>> {
        let member = self;
        handlers! { member, role, wire;
            neighbours::PeerMessage => |message| member.peer_message(message).await,
            rollback::GetRecords => |get| member.records_for(&get),

            moves::Greet => |greet| member.term()?.greeted(greet).await,
            moves::Begin => |begin| member.serving_term()?.begin_receiving(begin).await,
            moves::Store => |store| member.serving_term()?.store(store).await,
            moves::Expect => |expect| member.serving_term()?.expect_hand_over(expect).await,
            moves::Compare => |compare| member.serving_term()?.compared(compare).await,
            moves::SendBuckets => |lot| member.unless_closing(member.serving_term()?.send_lot(lot)).await,
            messages::MoveBucket => |order| member.unless_closing(member.serving_term()?.move_bucket(order)).await,
            messages::CancelMove => |cancel| member.serving_term()?.cancel_move(cancel.bucket).await,
            messages::PinBucket => |pin| member.serving_term()?.pin(pin).await,
            messages::GetBucket => |get| member.serving_term()?.describe_bucket(get.bucket).await,
            messages::RepairBucket => |repair| member.serving_term()?.repair(repair).await,

            messages::GetLogEnd => |_| member.serving_term()?.log_end().await,
            messages::ReadLog => |read| member.unless_closing(member.serving_term()?.read_log(read)).await,
            messages::AdvanceHold => |hold| member.serving_term()?.advance_hold(hold, role).await,
            messages::ReadRows => |read| member.serving_term()?.read_rows(read, role).await,
            messages::WriteRows => |write| member.serving_term()?.write_rows(write).await,
            messages::CallEach => |each| member.call_each(each, role).await,
            messages::AuditBucket => |audit| member.serving_term()?.audit(audit.bucket).await,
            messages::CompareReplicas => |compare| member.serving_term()?.compare_replicas(&compare.buckets).await,

            messages::GetSequences => |get| member.serving_term()?.list_sequences(get).await,
            messages::DivideSequences => |divide| member.unless_closing(member.serving_term()?.divide_on_request(divide)).await,
            sequences::GetSequenceDigest => |_| member.serving_term()?.leader.sequence_digest().await,
            sequences::SetStrides => |set| member.serving_term()?.set_strides(set).await,

            messages::GetSetup => |get| member.unless_closing(member.await_setup(get, role)).await,
            messages::VerifyLogin => |login| member.ready_setup().and_then(|_| member.log_in(&login.0)),
            messages::GetDatabase => |_| Ok(member.engine.location()),
            messages::Identify => |_| Ok(member.identify()),
            messages::GetReport => |get| member.report(get.sizes).await,
            messages::Promote => |promote| member.serving_term()?.promote(&promote.address).await,
            messages::Recover => |recover| member.recover(recover).await,
            messages::ListSoleMember => |list| member.serving_term()?.list_alone(list).await,
            messages::Init => |init| member.unless_closing(member.init(init)).await,
            messages::Edit => |edit| member.serving_term()?.edit(edit, role).await,
            messages::SaveCursor => |save| member.serving_term()?.save_cursor(save, role).await,
            messages::LoadCursor => |load| member.serving_term()?.load_cursor(&load.feed).await,
            messages::GetRebalanceStatus => |get| member.serving_term()?.outlook(get).await,
            catalog::Describe => |ask| member.serving_term()?.describe(&ask).await,
            catalog::Hello => |_| Ok(member.introduce()),
            catalog::Join => |join| member.join(join).await,
            catalog::Push => |push| member.any_term()?.pushed(push).await,
            catalog::HandedOver => |_| member.serving_term()?.leader.handed_over().await,
        }
        std::future::ready(Err(no_such_function(&wire.function))).boxed()
    }

    /// For requests that may wait long, and that a caller can repeat elsewhere.
    async fn unless_closing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let closing = || Err(Error::unavailable("the member is shutting down; try again"));
        self.state.closing.run_until_cancelled(work).await.unwrap_or_else(closing)
    }
}

pub(crate) fn no_such_function(name: &[u8]) -> Error {
    let name = String::from_utf8_lossy(&name[..name.len().min(100)]);
    let message = format!("Procedure '{name}' is not defined; on a storage, use {STORAGE_CALL}");
    Error::of(ErrorKind::NoSuchProcedure, message)
}

fn argument<R: Rpc>(arguments: &[u8]) -> Result<R> {
    let mut reader = Reader::new(arguments);
    reader.array()?;
    value::decode(reader.rest())
}

fn answer<R: Rpc>(reply: Result<R::Reply>) -> Vec<u8> {
    let mut out = Vec::new();
    match reply.and_then(|reply| value::encode_into(out.array(1), &reply)) {
        Ok(()) => out,
        Err(error) if R::REPEATABLE => {
            call::write_result(Err(&error.repeatable()), ErrorContext::default())
        }
        Err(error) => call::write_result(Err(&error), ErrorContext::default()),
    }
}
