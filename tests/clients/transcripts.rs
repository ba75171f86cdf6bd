//! Recorded exchanges with Tarantool and vshard, replayed against members.
//!
//! A reply must hold what the recorded one does, apart from texts and Tarantool's own details.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bucketry::{ErrorKind, Role, Storage};
use bucketry_core::access::{Login, Secret};
use bucketry_core::value;
use bucketry_rpc::call;
use bucketry_testkit::{eventually, within};
use rmpv::Value as Tree;
use serde_json::{Value as Json, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const SECOND_REPLICASET: &str = "aaaaaaaa-0000-4000-8000-000000000002";

fn transcripts() -> BTreeMap<String, Json> {
    let lines = include_str!("wire_transcripts.jsonl").lines();
    let cases = lines.map(|line| serde_json::from_str::<Json>(line).unwrap());
    cases.map(|case| (case["name"].as_str().unwrap().to_owned(), case)).collect()
}

fn unhex(hex: &Json) -> Vec<u8> {
    let hex = hex.as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

/// As the transcripts show values: integer keys become their decimal text.
fn shown(tree: &Tree) -> Json {
    let key = |key: &Tree| key.as_str().map_or(key.to_string(), str::to_owned);
    match tree {
        Tree::Map(entries) => {
            entries.iter().map(|(name, value)| (key(name), shown(value))).collect()
        }
        Tree::Array(items) => items.iter().map(shown).collect(),
        other => serde_json::to_value(other).unwrap(),
    }
}

fn holds(ours: &Json, recorded: &Json) -> bool {
    const TEXTS: [&str; 3] = ["49", "message", "reason"];
    const OF_TARANTOOL: [&str; 5] = ["82", "base_type", "trace", "1", "2"];
    match (ours, recorded) {
        (Json::Object(_), Json::Object(fields)) => fields.iter().all(|(name, field)| match name {
            _ if TEXTS.contains(&name.as_str()) => ours[name].is_string(),
            _ => OF_TARANTOOL.contains(&name.as_str()) || holds(&ours[name], field),
        }),
        (Json::Array(own), Json::Array(items)) => {
            (0..own.len().max(items.len())).all(|at| holds(&ours[at], &recorded[at]))
        }
        _ => ours == recorded,
    }
}

struct Replayer(TcpStream);

impl Replayer {
    async fn connect(address: &str) -> Self {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.read_exact(&mut [0; 128]).await.unwrap();
        Self(stream)
    }

    async fn exchange(&mut self, request: &[u8]) -> (Json, Json) {
        self.0.write_all(request).await.unwrap();
        assert_eq!(within("a reply", self.0.read_u8()).await.unwrap(), 0xce);
        let mut frame = vec![0; self.0.read_u32().await.unwrap() as usize];
        self.0.read_exact(&mut frame).await.unwrap();
        let mut rest = &frame[..];
        let mut next = || shown(&rmpv::decode::read_value(&mut rest).unwrap());
        (next(), next())
    }

    async fn service(&mut self, arguments: Json) -> Json {
        self.call("vshard.storage._call", arguments).await
    }

    async fn call(&mut self, function: &str, arguments: Json) -> Json {
        let body = BTreeMap::from([(0x22, json!(function)), (0x21, arguments)]);
        let frame = [&[0x82, 0, 10, 1, 1][..], &value::encode(&body).unwrap()].concat();
        self.exchange(&[value::encode(&frame.len()).unwrap(), frame].concat()).await.1["48"].take()
    }

    async fn replay(&mut self, case: &Json) -> Json {
        let (header, body) = self.exchange(&unhex(&case["request_hex"])).await;
        let (name, recorded) = (&case["name"], &case["reply"]);
        assert!(header["5"].is_u64() && header["1"] == recorded["header"]["1"], "{name}: {header}");
        assert_eq!(header["0"], recorded["header"]["0"], "{name}: {body}");
        assert!(holds(&body, &recorded["body"]), "{name}: {body}, not {}", recorded["body"]);
        body
    }
}

/// The cases not yet used.
struct Cases(BTreeMap<String, Json>);

impl Cases {
    fn take(&mut self, name: &str) -> Json {
        self.0.remove(name).unwrap_or_else(|| panic!("no transcript {name}"))
    }

    /// For a case where Bucketry is meant to answer otherwise.
    fn with_values(&mut self, name: &str, values: Json) -> Json {
        let mut case = self.take(name);
        case["reply"]["body"]["48"] = values;
        case
    }

    async fn replay(&mut self, client: &mut Replayer, names: &[&str]) {
        for name in names {
            client.replay(&self.take(name)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_answers_as_vshard_did() {
    let mut cases = Cases(transcripts());
    let mut lab = crate::lab().buckets(3000).empty();
    let (first, second) =
        (lab.start_member("rs1", 0).await, lab.start_member(SECOND_REPLICASET, 0).await);
    let client = &mut Replayer::connect(&first).await;
    let disabled = client.replay(&cases.take("storage_disabled")).await;
    let disabled: Json = serde_json::from_str(disabled["49"].as_str().unwrap()).unwrap();
    assert!(holds(
        &disabled,
        &json!({"type": "ShardingError", "code": 33, "name": "STORAGE_IS_DISABLED"})
    ));
    bucketry::Cluster::init([("rs1", [&first]), (SECOND_REPLICASET, [&second])]).await.unwrap();
    let admin = lab.new_router().await.admin();

    cases.replay(client, &["ping", "id", "schema_select_empty", "go_box_info", "info"]).await;
    cases.replay(client, &["no_such_function", "health_master", "bucket_force_create"]).await;
    cases.replay(client, &["call_without_args", "call_raises", "call_unknown_function"]).await;
    cases.replay(client, &["wrong_bucket", "bucket_stat", "bucket_stat_absent"]).await;
    cases.replay(client, &["discovery_last_page", "extension_fifth_argument"]).await;
    client.replay(&cases.with_values("buckets_count", json!([1500]))).await;
    // A procedure has one result.
    client.replay(&cases.with_values("call_cut_to_three", json!([true, 1]))).await;
    replay_rows(&mut cases, &mut Replayer::connect(&second).await).await;
    replay_refs(&mut cases, client).await;

    for bucket in [10, 11] {
        admin.move_bucket(bucket, SECOND_REPLICASET).await.unwrap();
    }
    cases.replay(client, &["wrong_bucket_moved", "ref_make_all_moved"]).await;
    replay_partial_refs(&mut cases, client).await;

    admin.add_member("rs1", &lab.start_member("rs1", 1).await).await.unwrap();
    replay_on_replica(&mut cases, lab.storage("rs1", 1), &first).await;
    admin.add_user("app", "example-password", Role::Admin).await.unwrap();
    cases.replay(client, &["auth_wrong_password", "access_denied"]).await;

    // These need their own salt or a waiting move, or only a Lua storage sends them.
    let left: Vec<_> = cases.0.keys().collect();
    let of_lua = [
        "bucket_locked",
        "call_returns_error",
        "id_refused",
        "storage_ref_timeout",
        "transfer_in_progress",
    ];
    assert_eq!(left, [&["auth_scramble_as_bin", "auth_scramble_as_str"][..], &of_lua].concat());
}

/// These were recorded in bucket 10, and Bucketry takes a key only in its own.
async fn replay_rows(cases: &mut Cases, client: &mut Replayer) {
    let replace = cases.with_values("callrw", json!([true, true]));
    let (get, miss) = (cases.take("callro"), cases.take("call_returns_nothing"));
    for (mut case, bucket) in [(replace, 1614), (get, 1614), (miss, 2986)] {
        let mut arguments = case["request"]["body"]["33"].take();
        arguments[0] = bucket.into();
        assert_eq!(client.call(call::STORAGE_CALL, arguments).await, case["reply"]["body"]["48"]);
    }
}

async fn replay_refs(cases: &mut Cases, client: &mut Replayer) {
    client.replay(&cases.with_values("go_storage_ref", json!([1500]))).await;
    cases.replay(client, &["storage_map_raises", "storage_map_without_ref", "storage_ref"]).await;
    // The recorded ref lasts half a second, which a busy machine can use up.
    client.service(json!(["storage_unref", 0])).await;
    client.service(json!(["storage_ref", 0, 60])).await;
    assert_eq!(client.service(json!(["storage_ref", 0, 60])).await[1]["code"], 27);
    client.replay(&cases.with_values("storage_map", json!([true, {"3": 7, "1500": 7}]))).await;
    assert_eq!(client.service(json!(["storage_unref", 0])).await[1]["code"], 29);
    client.service(json!(["storage_ref", 5, 60])).await;
    cases.replay(client, &["storage_unref"]).await;
}

async fn replay_partial_refs(cases: &mut Cases, client: &mut Replayer) {
    cases.replay(client, &["ref_make_with_buckets"]).await;
    client.service(json!(["storage_unref", 2])).await;
    for rid in [2, 3] {
        client.service(json!(["storage_ref_make_with_buckets", rid, 60, [12]])).await;
    }
    let moved = json!([{"moved": [{"id": 11, "dst": SECOND_REPLICASET}]}]);
    client.replay(&cases.with_values("ref_check_with_buckets", moved)).await;
    client.replay(&cases.with_values("storage_map_bucket_args", json!([true, {"12": 7}]))).await;
    client.service(json!(["storage_unref", 2])).await;
}

async fn replay_on_replica(cases: &mut Cases, replica: &Storage, leader: &str) {
    let client = &mut Replayer::connect(replica.address()).await;
    eventually("the replica follows", async || {
        (client.service(json!(["storage_unref", 0])).await[1]["master"] == leader).then_some(())
    })
    .await;
    let mut health = cases.take("health_replica");
    health["reply"]["body"]["48"][0]["health"]["master_upstream"] = json!({"status": "follow"});
    client.replay(&health).await;
    let mut refusal = cases.take("non_master");
    for (name, ours) in [("replicaset", "rs1"), ("replica", replica.address()), ("master", leader)]
    {
        refusal["reply"]["body"]["48"][1][name] = ours.into();
    }
    client.replay(&refusal).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ref_holds_up_a_move_until_its_connection_ends() {
    let lab = crate::lab().start().await;
    let (mut holder, mut other) = (
        Replayer::connect(&lab.address("rs1", 0)).await,
        Replayer::connect(&lab.address("rs1", 0)).await,
    );
    assert_eq!(holder.service(json!(["storage_ref", 1, 60])).await, json!([15]));
    assert_eq!(other.service(json!(["storage_unref", 1])).await[1]["code"], 29);
    let timeout = &transcripts()["storage_ref_timeout"];
    let release = async {
        // A later ref waits behind the move, which waits for the first.
        eventually("the move waits", async || {
            let reply = other.service(json!(["storage_ref", 8, 0.01])).await;
            other.service(json!(["storage_unref", 8])).await;
            holds(&reply, &timeout["reply"]["body"]["48"]).then_some(())
        })
        .await;
        assert_eq!(lab.owner(1).await, "rs1");
        drop(holder);
    };
    let admin = lab.admin();
    tokio::join!(admin.move_bucket(1, "rs2"), release).0.unwrap();
}

#[test]
fn recorded_logins_prove_their_passwords_and_no_other() {
    let cases = transcripts();
    for (name, form) in [("auth_scramble_as_str", "str_hex"), ("auth_scramble_as_bin", "bin_hex")] {
        let case = &cases[name];
        let salt = BASE64_STANDARD.decode(case["greeting"].as_str().unwrap()[64..].trim()).unwrap();
        let scramble = unhex(&case["request"]["body"]["33"][1][form]);
        let password = Secret::new(case["password"].as_str().unwrap());
        assert_eq!(password.scramble(&salt), scramble);
        let login = Login { user: "app".into(), salt: salt.into(), scramble: scramble.into() };
        assert!(login.proves(&password.hash()) && !login.proves(&Secret::new("other").hash()));
    }
}

#[test]
fn the_router_understands_what_lua_storages_answered() {
    use ErrorKind::*;
    let cases = transcripts();
    let read = |name: &str| {
        let values = value::encode(&cases[name]["reply"]["body"]["48"]).unwrap();
        call::read_outcome(&values.into())
    };
    for (name, result) in [("call_returns_nothing", Json::Null), ("call_cut_to_three", json!(1))] {
        assert_eq!(value::decode::<Json>(&read(name).unwrap()).unwrap(), result);
    }
    for (name, kind, redirect) in [
        ("call_returns_error", Aborted, None),
        ("call_raises", Aborted, None),
        ("call_unknown_function", NoSuchProcedure, None),
        ("wrong_bucket", WrongBucket, None),
        ("wrong_bucket_moved", WrongBucket, Some(SECOND_REPLICASET)),
        ("transfer_in_progress", WrongBucket, Some(SECOND_REPLICASET)),
        ("bucket_locked", Unavailable, None),
        ("non_master", NotLeader, None),
    ] {
        let error = read(name).unwrap_err();
        assert_eq!((error.kind(), error.redirect()), (kind, redirect), "{name}");
    }
}
