//! Stock connectors against a gateway.

use bucketry::{Gateway, Role};
use bucketry_needs::needs;
use bucketry_testkit::Lab;
use tokio::process::Command;

use crate::programs::{Program, lua, node, python};

async fn gateway() -> (Lab, Gateway) {
    let lab = crate::lab().start().await;
    let router = lab.storage("rs1", 0).router().await.unwrap();
    for (name, role) in [("root", Role::Admin), ("writer", Role::Write), ("reader", Role::Read)] {
        router.admin().add_user(name, &format!("{name}-password"), role).await.unwrap();
    }
    let gateway = Gateway::builder(&router).listen("127.0.0.1:0").start().await.unwrap();
    (lab, gateway)
}

async fn run_against_gateway(mut script: Command) {
    let (_lab, gateway) = gateway().await;
    Program::start(script.arg(gateway.address())).finish().await;
}

#[needs(python_client)]
#[tokio::test(flavor = "multi_thread")]
async fn the_python_connector_works_through_a_gateway() {
    run_against_gateway(python("gateway.py")).await;
}

#[needs(tarantool)]
#[tokio::test(flavor = "multi_thread")]
async fn net_box_works_through_a_gateway() {
    run_against_gateway(lua("gateway.lua")).await;
}

#[needs(node_client)]
#[tokio::test(flavor = "multi_thread")]
async fn the_node_driver_works_through_a_gateway_and_outlives_it() {
    let mut script = node("gateway.js");
    let (lab, gateway) = gateway().await;
    let mut program = Program::start(script.arg(gateway.address()));
    assert_eq!(program.line().await, "idle");
    gateway.shutdown().await;
    program.finish().await;

    let router = lab.storage("rs1", 0).router().await.unwrap();
    let row: Option<serde_json::Value> = router.space("kv").get(5_000_000_000_u64).await.unwrap();
    let stored =
        serde_json::json!({"id": 5_000_000_000_u64, "at": -3_000_000_000_i64, "part": 0.5});
    assert_eq!(row, Some(stored));
}
