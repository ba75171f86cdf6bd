//! Logs a gateway's clients in, checks their rights and dispatches their calls.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Identity, Login, Role, require};
use bucketry_core::msgpack::Write;
use bucketry_core::{CATALOG_BUCKET, ErrorKind, Result};
use bucketry_router::Router;
use bucketry_routing::Routing;
use bucketry_rpc::call::{ErrorContext, write_result};
use bucketry_rpc::messages::VerifyLogin;
use bucketry_rpc::wire::{Request, Service};
use bucketry_tasks::deadline_in;
use futures::future::BoxFuture;

use crate::functions::GatewayFunction;

/// How long one replicaset has to check a login, before the next is asked.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct GatewayService {
    pub(crate) router: Router,
    /// Whether guests have rights while the cluster has no users.
    pub(crate) open: bool,
}

impl GatewayService {
    /// No traffic between members passes a gateway, so no client is more than an admin.
    fn role(&self, identity: &Identity) -> Option<Role> {
        let role = identity.role(&self.router.inner().config().users, self.open)?;
        Some(role.min(Role::Admin))
    }

    async fn verify(&self, login: Login) -> Result<Identity> {
        let (routing, request) = (self.router.inner(), VerifyLogin(login));
        let mut verdict =
            routing.to_owner(CATALOG_BUCKET, &request, deadline_in(LOGIN_TIMEOUT)).await;
        for replicaset in &routing.config().replicasets {
            if !verdict.as_ref().is_err_and(|error| error.is_transient()) {
                break;
            }
            verdict =
                routing.to_replicaset(replicaset.id, &request, deadline_in(LOGIN_TIMEOUT)).await;
        }
        let wrong_password = request.0.refusal().to_string();
        verdict.map_err(|error| match error.kind() {
            ErrorKind::AccessDenied if error.to_string() != wrong_password => {
                error.within("the cluster refuses the gateway itself; restart it with credentials")
            }
            _ => error,
        })
    }
}

impl Service for GatewayService {
    fn login(self: Arc<Self>, login: Login) -> BoxFuture<'static, Result<Identity>> {
        Box::pin(async move {
            let identity = self.verify(login).await?;
            if !self.admits(&identity) {
                // The user is newer than the gateway's config.
                self.router.inner().refresh(deadline_in(LOGIN_TIMEOUT)).await?;
            }
            Ok(identity)
        })
    }

    fn admits(&self, identity: &Identity) -> bool {
        self.role(identity).is_some()
    }

    fn call(self: Arc<Self>, request: Request) -> BoxFuture<'static, Result<Vec<u8>>> {
        Box::pin(async move {
            let function = str::from_utf8(&request.function).unwrap_or_default();
            let role = require(self.role(&request.caller.identity), Role::Read, function)?;
            if function == "box.info" {
                // Connection pools choose servers by this, and every gateway takes writes.
                let mut info = Vec::new();
                info.array(1).map(2).str("status").str("running").str("ro").bool(false);
                return Ok(info);
            }
            let result = match GatewayFunction::named(function)?.parse(&request.arguments) {
                Ok(call) => {
                    require(Some(role), call.role(), function)?;
                    call.run(self.router.lowered_to(role)).await
                }
                Err(error) => Err(error),
            };
            Ok(write_result(result.as_deref(), ErrorContext::default()))
        })
    }

    fn forwards_calls(&self) -> bool {
        true
    }

    fn sends_close_notice(&self) -> bool {
        false
    }
}

/// Follows the config, so that a removed user is locked out at once.
pub(crate) async fn follow_users(routing: Arc<Routing>) {
    loop {
        routing.await_config(routing.version()).await;
    }
}
