//! vshard's unmodified Lua router against Bucketry's members.

use std::collections::BTreeMap;

use bucketry_needs::needs;
use bucketry_testkit::{Lab, LabBuilder, Row};

use crate::programs::{Program, lua};

async fn start(scenario: &str, lab: LabBuilder) -> (Lab, Program) {
    let mut script = lua("vshard_router.lua");
    let lab = lab.start().await;
    let config = lab.router().inner().config();
    let members: BTreeMap<_, _> =
        config.replicasets.iter().map(|r| (&r.name, &r.members)).collect();
    let members = serde_json::to_string(&members).unwrap();
    script.args([scenario, &config.bucket_count.to_string(), &members]);
    (lab, Program::start(&mut script))
}

async fn stop(lab: &Lab, mut script: Program) {
    lab.router().space("docs").insert(Row::of(0)).await.unwrap();
    script.finish().await;
}

#[needs(tarantool, vshard)]
#[tokio::test(flavor = "multi_thread")]
async fn the_lua_router_discovers_calls_and_maps() {
    let (_lab, mut script) = start("calls", crate::lab().buckets(3000)).await;
    script.finish().await;
}

#[needs(tarantool, vshard)]
#[tokio::test(flavor = "multi_thread")]
async fn the_lua_router_sees_no_error_while_buckets_move() {
    let (lab, mut script) = start("moves", crate::lab()).await;
    script.line().await;
    for (drained, filled) in [("rs1", "rs2"), ("rs2", "rs1"), ("rs1", "rs2")] {
        lab.admin().set_weight(filled, 1.0).await.unwrap();
        lab.admin().set_weight(drained, 0.0).await.unwrap();
        lab.await_balance().await;
        assert_eq!(lab.owner(2).await, filled);
        script.fresh_line().await;
    }
    stop(&lab, script).await;
}

#[needs(tarantool, vshard)]
#[tokio::test(flavor = "multi_thread")]
async fn the_lua_router_follows_the_lead_from_member_to_member() {
    let lab = crate::lab().replicasets(1).members(3);
    let (lab, mut script) = start("switchovers", lab).await;
    script.line().await;
    for number in [1, 2, 0] {
        lab.admin().promote_member(&lab.address("rs1", number)).await.unwrap();
        script.fresh_line().await;
    }
    stop(&lab, script).await;
}
