//! `backup` and `restore`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use bucketry::Backup;
use bucketry_rpc::wire::Dialer;
use bucketry_tasks::{Backoff, deadline_in};
use serde_json::json;

use crate::access::{ClusterAccess, given, when};
use crate::args::Replicaset;
use crate::output::{self, Printer, busy, counted};

/// A partial backup is kept, but the command fails, so that no script takes it for a whole one.
pub async fn backup(dir: &Path, access: &ClusterAccess, printer: Printer) -> Result<()> {
    let router = access.connect().await?;
    let backup = busy("backing up", Backup::take_partial(&router, dir)).await?;
    let (rows, bytes, missing, dir) =
        (backup.rows(), backup.bytes(), backup.missing(), dir.display());
    output::unless_closed(printer.result(
        &json!({"rows": rows, "bytes": bytes, "spaces": backup.spaces(), "missing": missing}),
        format!(
            "backed up {} ({}) to {dir}{}",
            counted(rows, "row"),
            output::bytes(bytes),
            shortfall(&backup)
        ),
    ))?;
    let Some(missing) = missing else { return Ok(()) };
    let lost = missing.replicasets.join(", ");
    bail!(
        "the backup is partial, since {lost} had no leader: it lacks {missing}. Bring {lost} back \
         and back up again; or if that cannot be done, restore the rest onto new members with \
         `bucketry restore {dir} NAME=ADDR`"
    )
}

fn shortfall(backup: &Backup) -> String {
    let lacks = |missing| format!("; the backup is partial, and lacks {missing}");
    backup.missing().map(lacks).unwrap_or_default()
}

/// Sorts the members in `--cluster` into the replicasets that they were started for.
async fn waiting_members(access: &ClusterAccess) -> Result<Vec<Replicaset>> {
    let (dialer, deadline) =
        (Dialer::new(access.link(), access.credentials()), deadline_in(access.timeout));
    let (mut replicasets, mut backoff) =
        (BTreeMap::<_, Vec<_>>::new(), Backoff::from_millis(20, 500));
    for address in &access.addresses {
        let member = loop {
            match dialer.peer(address).identify(deadline).await {
                Err(error) if error.is_transient() && backoff.pause_before(deadline).await => {}
                answer => break answer?,
            }
        };
        replicasets.entry(member.replicaset).or_default().push(address.clone());
    }
    Ok(replicasets.into_iter().collect())
}

pub async fn restore(
    dir: &Path,
    mut replicasets: Vec<Replicaset>,
    buckets: Option<u32>,
    access: &ClusterAccess,
    printer: Printer,
) -> Result<()> {
    let backup = busy("checking the backup", Backup::open(dir)).await?;
    if replicasets.is_empty() {
        replicasets = backup.replicasets();
        let is_old =
            |address: &String| replicasets.iter().any(|(_, members)| members.contains(address));
        if !access.is_default && !access.addresses.iter().all(is_old) {
            replicasets = waiting_members(access).await?;
        }
        let named = replicasets.iter().map(|(name, at)| format!("{name}={}", at.join(",")));
        output::note(format!("restoring onto {}", Vec::from_iter(named).join(" ")));
    }
    let mut restore = backup.restore(replicasets).timeout(access.timeout);
    restore = given(restore, buckets, |restore, count| restore.bucket_count(count));
    restore = given(restore, access.credentials(), |restore, login| restore.credentials(login));
    restore = given(restore, access.tls.clone(), |restore, tls| restore.tls(tls));
    restore = when(restore, access.allow_plaintext, |restore| restore.allow_plaintext());
    let restored = busy("restoring", restore.run()).await?;
    restored.left_out.iter().for_each(|what| output::note(format!("left out: {what}")));
    printer.result(
        &json!({"rows": restored.rows, "left_out": restored.left_out, "missing": backup.missing()}),
        format!("restored {}{}", counted(restored.rows, "row"), shortfall(&backup)),
    )
}
