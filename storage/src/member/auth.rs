//! Who may log in to a member, and with which role.

use bucketry_core::access::{CLUSTER_USER, GUEST, Identity, Login, Role, Secret};
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_rpc::wire::{Caller, Link};

use super::LocalMember;

/// Refuses to listen where strangers could connect without credentials.
pub(crate) async fn check_listen(
    link: &Link,
    listen: &str,
    secret: Option<&Secret>,
    allow_open: bool,
) -> Result<()> {
    if secret.is_some_and(|secret| secret.expose().is_empty()) {
        return Err(Error::invalid("the cluster secret is empty; give a long random one"));
    }
    if secret.is_none() && !allow_open && !link.is_loopback(listen).await? {
        let message = format!(
            "refusing to listen on {listen}, beyond loopback, without credentials; give the cluster a secret, or allow open access explicitly"
        );
        return Err(Error::of(ErrorKind::AccessDenied, message));
    }
    link.check_listen(listen).await
}

pub(crate) struct Authenticator {
    pub member: LocalMember,
    pub secret: Option<Secret>,
    pub allow_open: bool,
}

impl Authenticator {
    pub(crate) fn log_in(&self, login: &Login) -> Result<Identity> {
        let (identity, setup) = (self.member.engine.identity(), self.member.setup());
        let secret = self.secret.as_ref().or(identity.as_ref().map(|own| &own.secret));
        let user = setup.config.users.iter().find(|user| user.name == login.user);
        match (login.user.as_str(), secret, user) {
            (GUEST, ..) if login.scramble.is_empty() || login.proves(&Secret::new("").hash()) => {
                Ok(Identity::Guest)
            }
            // A waiting member without a secret is open to all, and learns the secret by this link.
            (CLUSTER_USER, None, _) => Ok(Identity::Member),
            (CLUSTER_USER, Some(secret), _) if login.proves(&secret.hash()) => Ok(Identity::Member),
            (CLUSTER_USER, ..) => Err(login.refusal()),
            (_, _, Some(user)) if login.proves(&user.hash) => {
                Ok(Identity::User { name: user.name.clone(), since: user.since })
            }
            // The user may be in the config that this member has yet to get.
            _ if !setup.is_initialized() => Err(self.member.not_initialized()),
            _ => Err(login.refusal()),
        }
    }

    /// Whether a guest has every right for as long as the cluster has no user. A member that was
    /// started without the secret of a locked cluster learns it when it joins, and is locked too.
    fn is_open(&self) -> bool {
        let is_unlocked =
            || self.member.engine.identity().is_none_or(|own| own.secret.looks_generated());
        self.secret.is_none() && (self.allow_open || is_unlocked())
    }

    pub(crate) fn role_of(&self, identity: &Identity) -> Option<Role> {
        let setup = self.member.engine.setup().borrow();
        let role = identity.role(&setup.config.users, self.is_open())?;
        // Until it has the config, a joining member cannot know whether guests have rights.
        let unsure = *identity == Identity::Guest
            && !setup.is_initialized()
            && self.member.engine.identity().is_some();
        Some(if unsure { role.min(Role::Admin) } else { role })
    }

    pub(crate) fn role(&self, caller: &Caller) -> Option<Role> {
        let ceiling = if caller.certified { Role::Cluster } else { Role::Admin };
        self.role_of(&caller.identity).map(|role| role.min(ceiling))
    }
}
