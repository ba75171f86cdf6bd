//! The part of a check that compares the databases' copies of the shared tables.

use std::collections::{BTreeMap, BTreeSet};

use bucketry_core::Result;
use bucketry_rpc::messages::{LockMode, SessionReply, SessionStep};

use crate::Admin;
use crate::cluster_txn::{ClusterTransaction, Retries, Session, unexpected};
use crate::problems::{Problem, ProblemKind};

/// This has each replicaset's name, and the checksum of each of its shared tables.
type Checksums = Vec<(String, BTreeMap<String, String>)>;

impl Admin {
    pub(crate) async fn compare_shared_tables(&self) -> Vec<Problem> {
        let mut retries = Retries::until(self.deadline());
        loop {
            let error = match self.checksums(&retries).await {
                Ok(checksums) => return differences(&checksums),
                Err(error) => error,
            };
            if let Err(error) = retries.after(error).await {
                let why = format!("the shared tables cannot be compared: {error}");
                return vec![Problem::new(ProblemKind::Unchecked, [], &why)];
            }
        }
    }

    /// Moves the shared tables' sequences past the restored rows, and compares the copies.
    #[doc(hidden)]
    pub async fn finish_shared_tables(&self) -> Result<Vec<Problem>> {
        for id in Vec::from_iter(self.routing.config().serving().map(|it| it.id)) {
            let session = Session::open(self, id, "`restore`", self.deadline()).await?;
            session
                .script("BEGIN READ WRITE; SELECT bucketry._advance_shared_sequences()".into())
                .await?;
            session.commit().await?;
            session.close().await?;
        }
        Ok(self.compare_shared_tables().await)
    }

    async fn checksums(&self, retries: &Retries) -> Result<Checksums> {
        let txn =
            ClusterTransaction::begin(self, "`check`", LockMode::Read, retries.deadline).await?;
        let replies = txn.on_each(SessionStep::Checksums).await;
        let released = txn.release().await;
        let mut checksums = Vec::new();
        for (session, reply) in txn.sessions.iter().zip(replies?) {
            let SessionReply::Checksums(tables) = reply else { return Err(unexpected()) };
            checksums.push((session.name().to_owned(), tables));
        }
        released.map(|()| checksums)
    }
}

fn differences(checksums: &Checksums) -> Vec<Problem> {
    let tables = BTreeSet::from_iter(checksums.iter().flat_map(|(_, tables)| tables.keys()));
    let problem = |table: &String| {
        let mut alike = BTreeMap::<_, Vec<&str>>::new();
        for (replicaset, tables) in checksums {
            alike.entry(tables.get(table)).or_default().push(replicaset);
        }
        let describe = |(checksum, replicasets): (&Option<&String>, &Vec<&str>)| {
            let count = checksum.and_then(|it| it.split(' ').next());
            let what = count.map_or("no such shared table".into(), |count| format!("{count} rows"));
            format!("{} ({what})", replicasets.join(" and "))
        };
        let versions = Vec::from_iter(alike.iter().map(describe)).join(", ");
        let detail = format!("the shared table {table} differs between {versions}");
        (alike.len() > 1).then(|| Problem::new(ProblemKind::CopiesDiffer, [], &detail))
    };
    tables.into_iter().filter_map(problem).collect()
}
