//! Stock connectors against a gateway.

use bucketry::{Gateway, Role};
use tokio::process::Command;

use crate::programs::{Program, lua, python};

async fn run_against_gateway(script: Option<Command>) {
    let Some(mut script) = script else { return };
    let lab = crate::lab().start().await;
    let router = lab.storage("rs1", 0).router().await.unwrap();
    for (name, role) in [("root", Role::Admin), ("writer", Role::Write), ("reader", Role::Read)] {
        router.admin().add_user(name, &format!("{name}-password"), role).await.unwrap();
    }
    let gateway = Gateway::builder(&router).listen("127.0.0.1:0").start().await.unwrap();
    Program::start(script.arg(gateway.address())).finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_python_connector_works_through_a_gateway() {
    run_against_gateway(python("gateway.py")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn net_box_works_through_a_gateway() {
    run_against_gateway(lua("gateway.lua")).await;
}
