//! The orders that an operator gives amid the faults, without waiting for the one before.

use bucketry::{Admin, BalanceBy, ErrorKind, RebalancerOption, Result, Views};
use bucketry_testkit::net;
use tokio::time::sleep;

use super::nemesis::Nemesis;
use crate::runtime::{any, log, ms, note, one_in};
use crate::simulation::app::REGISTERS;

/// Never drained, so the buckets always have somewhere to go.
const ANCHOR: &str = "rs2";
const MOST_REPLICASETS: usize = 4;

impl Nemesis<'_> {
    pub async fn give_order(&mut self) {
        let (admin, config) = (self.operator.admin(), self.operator.inner().config());
        let bucket = fastrand::u32(1..=any(&[2, config.bucket_count]));
        let replicaset = any(&config.replicasets);
        let (name, member) = (replicaset.name, any(&replicaset.members));
        match fastrand::u32(..43) {
            0..20 => self.order("move", format!("{bucket} to {name}"), async move {
                admin.move_bucket(bucket, &name).await
            }),
            20..22 => self
                .order("cancel", bucket, async move { admin.cancel_move(bucket).await.map(drop) }),
            22..26 => {
                let weight = f64::from(fastrand::u32(u32::from(name == ANCHOR)..4));
                let order = format!("{name} to {weight}");
                self.order(
                    "set weight",
                    order,
                    async move { admin.set_weight(&name, weight).await },
                );
            }
            26..29 => {
                self.order(
                    "promote",
                    member.clone(),
                    async move { admin.promote_member(&member).await },
                )
            }
            29 | 35 if name != ANCHOR => {
                self.order("remove replicaset", name.clone(), retire(admin, name))
            }
            30 => self.add_replicaset(admin).await,
            31 | 36 => self.add_members(admin, name, member).await,
            32 if !self.sim.views.is_empty() => {
                let (views, name) = (Views::new(&self.operator), self.sim.views[0]);
                self.order("rebuild view", name, async move { views.rebuild(name).await });
            }
            33 => self.sim.add_feed(&self.reader, fastrand::bool(), fastrand::bool()),
            34 => {
                let space = self.sim.expect_space(&self.operator, &self.reader);
                self.order("create space", space.name().to_owned(), async move {
                    admin.create_space(space).await
                });
            }
            37 | 38 => {
                let (space, fields) = (any(&REGISTERS), [("value", bucketry::FieldType::String)]);
                self.order("add index", space, async move {
                    admin.add_index(space, "by_value", fields).await
                });
            }
            39 => {
                let space = any(&REGISTERS);
                self.order("drop index", space, async move {
                    admin.drop_index(space, "by_value").await
                });
            }
            40 if name != ANCHOR => {
                self.order("dedicate", format!("{name} to {bucket}"), async move {
                    admin.dedicate_replicaset(&name, bucket).await
                })
            }
            41 | 42 => {
                let by = any(&[BalanceBy::Buckets, BalanceBy::Bytes, BalanceBy::Load]);
                self.order("change the balance", format!("{by:?}"), async move {
                    admin.set_rebalancer(RebalancerOption::BalanceBy(by)).await
                });
            }
            _ => {}
        }
    }

    fn order(
        &mut self,
        kind: &'static str,
        detail: impl ToString,
        order: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let detail = detail.to_string();
        log(format_args!("order to {kind}: {detail}"));
        self.orders.spawn(async move {
            use ErrorKind::*;
            match order.await {
                Ok(()) => note(&format!("order to {kind} done"), detail),
                Err(error) => {
                    log(format_args!("order to {kind} {detail} failed: {error:?}"));
                    assert!(
                        !matches!(error.kind(), Protocol | Corrupt | AccessDenied),
                        "{error:?}"
                    );
                }
            }
        });
    }

    async fn add_replicaset(&mut self, admin: Admin) {
        let hosts = self.sim.hosts();
        let mut names = (1..=MOST_REPLICASETS).map(|number| format!("rs{number}"));
        let Some(name) = names.find(|name| !hosts.contains(&net::host(name, 0))) else { return };
        let members = self.sim.lab.start_replicaset(&name).await;
        // Until they all vote, it has no member to spare.
        self.altered.insert(name.clone());
        let add = name.clone();
        self.order(
            "add replicaset",
            name,
            async move { admin.add_replicaset(&add, members).await },
        );
    }

    /// Grows a lone member to three, or replaces `old` with a new one.
    async fn add_members(&mut self, admin: Admin, name: String, old: String) {
        if !self.altered.insert(name.clone()) {
            return;
        }
        let (members, mut new) = (self.sim.shape.members, Vec::new());
        for number in members..3.max(members + 1) {
            new.push(self.sim.lab.start_member(&name, number).await);
        }
        let kind = if members == 1 { "grow replicaset" } else { "replace member" };
        self.order(kind, format!("{new:?} beside {old}"), async move {
            for address in new {
                admin.add_member(&name, &address).await?;
            }
            if members > 1 || one_in(2) { admin.remove_member(&old).await } else { Ok(()) }
        });
    }
}

async fn retire(admin: Admin, name: String) -> Result<()> {
    admin.set_weight(&name, 0.0).await?;
    loop {
        match admin.remove_replicaset(&name).await {
            Err(error) if error.kind() == ErrorKind::Blocked => sleep(ms(200)).await,
            outcome => return outcome,
        }
    }
}
