//! The application that the members run: registers, and a bank in each bucket.

use bucketry::{Abort, BucketEvent, FieldType, Select, Space, StorageBuilder, Txn};
use bucketry_testkit::Row;
use tokio::time::sleep;

use crate::runtime::ms;

/// A memory space and a disk space, like the bank's `cash` and `vault`.
pub const REGISTERS: [&str; 2] = ["kv", "docs"];
pub const OPENING_BALANCE: i64 = 100;
pub const TOTAL: i64 = 2 * OPENING_BALANCE;
pub const REGRET: &str = "the transfer thought better of it";

pub type Hook = dyn Fn(&str, BucketEvent) -> Reaction + Send + Sync;
pub type Reaction = futures::future::BoxFuture<'static, Result<(), Abort>>;

pub fn install(builder: StorageBuilder) -> StorageBuilder {
    builder
        .space(Space::memory("cash").key("id", FieldType::Int))
        .space(Space::disk("vault").key("id", FieldType::Int))
        .procedure("swap", swap)
        .procedure("transfer", transfer)
        .procedure("total", total)
        .procedure("rows", async |tx: Txn, (space,): (String,)| rows(&tx, &space).await)
}

/// Takes `pause_ms` between its read and its write.
async fn swap(tx: Txn, (space, row, pause_ms): (String, Row, u64)) -> Result<Option<Row>, Abort> {
    let old = tx.get(&space, row.id).await?;
    sleep(ms(pause_ms)).await;
    tx.replace(&space, &row).await?;
    Ok(old)
}

/// From cash to vault. An amount of 0 aborts, after it has taken money out.
async fn transfer(tx: Txn, (amount, pause_ms): (i64, u64)) -> Result<(), Abort> {
    add(&tx, "cash", if amount == 0 { -1 } else { -amount }).await?;
    sleep(ms(pause_ms)).await;
    match amount {
        0 => Err(Abort::new(REGRET)),
        _ => add(&tx, "vault", amount).await,
    }
}

async fn add(tx: &Txn, space: &str, amount: i64) -> Result<(), Abort> {
    let account = rows(tx, space).await?.pop().ok_or_else(|| Abort::new("an account is gone"))?;
    Ok(tx.replace(space, Row::new(account.id, account.value.parse::<i64>()? + amount)).await?)
}

async fn total(tx: Txn, (): ()) -> Result<i64, Abort> {
    let accounts = [rows(&tx, "cash").await?, rows(&tx, "vault").await?].concat();
    accounts.iter().map(|account| Ok(account.value.parse::<i64>()?)).sum()
}

async fn rows(tx: &Txn, space: &str) -> Result<Vec<Row>, Abort> {
    Ok(tx.select(space, &Select::new().whole_bucket()).await?.rows)
}
