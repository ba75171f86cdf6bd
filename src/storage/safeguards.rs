//! Refuses a restart that is less safe than the last start, unless it is asked for by name.

use bucketry_engine::{Engine, Safeguards};
use bucketry_rpc::wire::Tls;
use bucketry_storage::NodeOptions;

use crate::{Error, ErrorKind, Result};

/// The safeguards of this start, and those that the user has allowed it to drop.
pub(super) struct RestartCheck {
    replicaset: String,
    has: Safeguards,
    allow_open_access: bool,
    allow_plaintext: bool,
    is_advertised: bool,
}

impl RestartCheck {
    pub(super) fn new(options: &NodeOptions) -> Self {
        let tls = options.link.tls.as_ref();
        Self {
            replicaset: options.replicaset.clone(),
            has: Safeguards {
                secret: options.secret.is_some(),
                tls: tls.is_some(),
                member_certificates: tls.is_some_and(Tls::requires_member_certificates),
                address: None,
            },
            allow_open_access: options.allow_open_access,
            allow_plaintext: options.link.allow_plaintext,
            is_advertised: options.advertise.is_some(),
        }
    }

    /// Checks this start against the `last`, and returns what to store, if that has changed.
    /// `address` is `None` on PostgreSQL, where the members of a replicaset share their data.
    pub(super) fn check(
        &self,
        last: Option<Safeguards>,
        engine: &dyn Engine,
        address: Option<String>,
    ) -> Result<Option<Safeguards>> {
        // Without a record, a secret that somebody chose still shows that the cluster is locked.
        let last = last.unwrap_or_else(|| Safeguards {
            secret: engine.identity().is_some_and(|own| !own.secret.looks_generated()),
            ..Safeguards::default()
        });
        let now = Safeguards { address, ..self.has.clone() };
        self.check_access(&last)?;
        // The member goes on to refuse another replicaset's data, which must stay as it is.
        if engine.identity().is_some_and(|own| own.replicaset != self.replicaset) {
            return Ok(None);
        }
        if let (Some(last), Some(now), false) = (&last.address, &now.address, self.is_advertised) {
            check_address(last, now, engine)?;
        }
        Ok((now != last).then_some(now))
    }

    fn check_access(&self, last: &Safeguards) -> Result<()> {
        let message = if last.secret && !self.has.secret && !self.allow_open_access {
            "this member's data is locked with a secret; give the secret (--secret-file, or `secret` \
             in code) and any TLS settings that it had, or unlock it (--no-secret, or \
             `allow_open_access`)"
        } else if self.allow_plaintext {
            return Ok(());
        } else if last.tls && !self.has.tls {
            "this member's data was served under TLS; set that up again (--tls-ca, --tls-cert and \
             --tls-key, or `tls` in code), or decline it (--no-tls, or `allow_plaintext`)"
        } else if last.member_certificates && !self.has.member_certificates {
            "this member asked other members for certificates; go on asking (--tls-verify-members, \
             or `require_member_certificates` in code), or stop (--no-tls-verify-members, or \
             `allow_plaintext`)"
        } else {
            return Ok(());
        };
        Err(Error::of(ErrorKind::AccessDenied, message))
    }
}

fn check_address(last: &str, now: &str, engine: &dyn Engine) -> Result<()> {
    let setup = engine.setup().borrow().clone();
    let own = setup.config.replicaset(setup.replicaset);
    let is_listed = |address| own.is_some_and(|own| own.members.iter().any(|at| at == address));
    // A new address is refused even if it is listed, since it would then be another member's.
    if last == now || !is_listed(last) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the cluster knows this member as {last}, and would not find it at {now}; listen there, or \
         advertise the address that leads here (--advertise, or `advertise` in code). To move a \
         member, add a new one and remove this one"
    )))
}
