//! `backup` and `restore`.

use std::path::Path;

use anyhow::Result;
use bucketry::Backup;
use serde_json::json;

use crate::access::{Access, given, when};
use crate::args::Replicaset;
use crate::output::{self, Printer, busy, counted};

pub async fn backup(dir: &Path, access: &Access, printer: Printer) -> Result<()> {
    let router = access.connect().await?;
    let backup = busy("backing up", Backup::take(&router, dir)).await?;
    let (rows, bytes) = (backup.rows(), backup.bytes());
    printer.result(
        &json!({"rows": rows, "bytes": bytes, "spaces": backup.spaces()}),
        format!(
            "backed up {} ({}) to {}",
            counted(rows, "row"),
            output::bytes(bytes),
            dir.display()
        ),
    )
}

pub async fn restore(
    dir: &Path,
    mut replicasets: Vec<Replicaset>,
    access: &Access,
    printer: Printer,
) -> Result<()> {
    let backup = busy("checking the backup", Backup::open(dir)).await?;
    if replicasets.is_empty() {
        replicasets = backup.replicasets();
        let named = replicasets.iter().map(|(name, at)| format!("{name}={}", at.join(",")));
        output::note(format!(
            "restoring onto the backup's own addresses, {}; for others, give NAME=ADDR after the \
             directory, not --cluster",
            Vec::from_iter(named).join(" ")
        ));
    }
    let mut restore = backup.restore(replicasets).timeout(access.timeout);
    restore = given(restore, access.credentials(), |restore, login| restore.credentials(login));
    restore = given(restore, access.tls.clone(), |restore, tls| restore.tls(tls));
    restore = when(restore, access.allow_plaintext, |restore| restore.allow_plaintext());
    let restored = busy("restoring", restore.run()).await?;
    restored.left_out.iter().for_each(|what| output::note(format!("left out: {what}")));
    printer.result(
        &json!({"rows": restored.rows, "left_out": restored.left_out}),
        format!("restored {}", counted(restored.rows, "row")),
    )
}
