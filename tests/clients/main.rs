//! Bucketry with the programs that its wire protocol comes from.

mod connectors;
mod lua_router;
mod lua_storages;
mod programs;
mod transcripts;

use bucketry::{Abort, FieldType, Space, Txn, Value};
use bucketry_testkit::{Lab, LabBuilder};
use serde_json::json;

/// A cluster with the space `orders`, and the procedures that the scripts call.
fn lab() -> LabBuilder {
    Lab::builder().each(|member| {
        let orders = Space::disk("orders").key("account", FieldType::Int).key("id", FieldType::Int);
        member
            .space(orders.shard_key(["account"]))
            .procedure("echo", |_, values: Vec<Value>| async move { Ok(values.into_iter().next()) })
            .procedure("fail", |_, ()| async { Err::<(), _>(Abort::new("boom")) })
            .procedure("fail_on", |tx: Txn, (bucket,): (u32,)| async move {
                if tx.bucket() == bucket { Err(Abort::new("boom")) } else { Ok(()) }
            })
            .procedure("bump", |tx: Txn, (id,): (u64,)| async move {
                let row: Option<serde_json::Value> = tx.get("kv", id).await?;
                let count = row.map_or(0, |row| row["count"].as_u64().unwrap()) + 1;
                tx.replace("kv", json!({"id": id, "count": count})).await?;
                Ok(count)
            })
    })
}
