//! `init`, `replicaset` and `member`.

use anyhow::Result;
use bucketry::{Cluster, ClusterBuilder, MemberStatus, Status};
use serde_json::json;

use crate::access::{ClusterAccess, given, when};
use crate::args::{MemberCommand, Replicaset, ReplicasetCommand, json_key};
use crate::output;
use crate::output::{Printer, busy, usage};

pub async fn form(
    replicasets: Vec<Replicaset>,
    buckets: Option<u32>,
    access: &ClusterAccess,
) -> Result<()> {
    let mut builder = Cluster::builder(replicasets).timeout(access.timeout);
    builder = given(builder, buckets, ClusterBuilder::bucket_count);
    builder = given(builder, access.credentials(), ClusterBuilder::credentials);
    builder = given(builder, access.tls.clone(), ClusterBuilder::tls);
    builder = when(builder, access.allow_plaintext, ClusterBuilder::allow_plaintext);
    Ok(builder.init().await?)
}

pub async fn init(
    replicasets: Vec<Replicaset>,
    buckets: Option<u32>,
    access: &ClusterAccess,
    printer: Printer,
) -> Result<()> {
    access.patiently("the members", form(replicasets, buckets, access)).await?;
    printer.done("the cluster is ready")
}

pub async fn replicaset(
    command: ReplicasetCommand,
    access: &ClusterAccess,
    printer: Printer,
) -> Result<()> {
    let mut access = access.clone();
    if let ReplicasetCommand::Recover { address, .. } = &command {
        // It may be the only member that is left to ask.
        access.addresses.push(address.clone());
    }
    let router = access.connect().await?;
    let admin = router.admin();
    printer.done(match command {
        ReplicasetCommand::Recover { name, address } => {
            let recovery = busy("recovering", admin.recover_replicaset(&name, &address)).await?;
            return printer.result(&recovery, recovery.to_string());
        }
        ReplicasetCommand::Add { replicaset: (name, members), weight } => {
            let add = admin.add_replicaset_with_weight(&name, members, weight.unwrap_or(1.0));
            access.patiently("the new members", add).await?;
            // Adding a replicaset that is there already does not change its weight.
            if let Some(weight) = weight {
                admin.set_weight(&name, weight).await?;
            }
            format!("added {name}; `bucketry rebalance wait` follows its buckets")
        }
        ReplicasetCommand::Weight { name, weight } => {
            admin.set_weight(&name, weight).await?;
            format!("{name} has weight {weight}; `bucketry rebalance wait` follows its buckets")
        }
        ReplicasetCommand::Dedicate { name, key } => {
            let bucket = match router.bucket_of_text(&key)? {
                Some(bucket) => bucket,
                None => router.bucket_id(&json_key(&key).map_err(usage)?)?,
            };
            busy("moving", admin.dedicate_replicaset(&name, bucket)).await?;
            format!(
                "{name} is for bucket {bucket} alone; `bucketry rebalance wait` follows the others"
            )
        }
        ReplicasetCommand::Lock { name } => {
            admin.lock_replicaset(&name).await?;
            format!("locked {name}")
        }
        ReplicasetCommand::Unlock { name } => {
            admin.unlock_replicaset(&name).await?;
            format!("unlocked {name}")
        }
        ReplicasetCommand::Remove { name } => {
            admin.remove_replicaset(&name).await?;
            format!("removed {name}; its members can be stopped")
        }
    })
}

pub async fn member(
    command: MemberCommand,
    access: &ClusterAccess,
    printer: Printer,
) -> Result<()> {
    let admin = access.connect().await?.admin();
    printer.done(match command {
        MemberCommand::List => return list_members(&admin.status().await?, printer),
        MemberCommand::Add { replicaset, address } => {
            busy("catching up", admin.add_member(&replicaset, &address)).await?;
            format!("{address} is a member of {replicaset}")
        }
        MemberCommand::Remove { address } => {
            admin.remove_member(&address).await?;
            format!("removed {address}; it can be stopped")
        }
        MemberCommand::Promote { address } => {
            admin.promote_member(&address).await?;
            format!("{address} leads its replicaset")
        }
    })
}

fn list_members(status: &Status, printer: Printer) -> Result<()> {
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for replicaset in &status.replicasets {
        for member in &replicaset.members {
            let MemberStatus { address, up, leader, voter, lag_entries, disk, .. } = member;
            objects.push(json!({
                "replicaset": replicaset.name, "address": address, "up": up, "leader": leader,
                "voter": voter, "lag_entries": lag_entries, "disk": disk,
            }));
            let state = match (up, leader, voter) {
                (false, ..) => "down",
                (_, true, _) => "leader",
                (_, _, true) => "replica",
                _ => "not voting",
            };
            let lag = lag_entries.map(|lag| lag.to_string()).unwrap_or_default();
            let free = disk.map(|disk| output::bytes(disk.free_bytes)).unwrap_or_default();
            rows.push([replicaset.name.clone(), address.clone(), state.to_owned(), lag, free]);
        }
    }
    printer.result(
        &objects,
        output::table(["REPLICASET", "MEMBER", "STATE", ">LAG", ">DISK FREE"], rows),
    )
}
