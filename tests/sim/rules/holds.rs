//! Rule 8 of a move: the holds behind vshard's `map_callrw`.

use std::collections::BTreeMap;

use bucketry::{BucketId, BucketState, Result};
use bucketry_core::value::{decode, encode};
use bucketry_rpc::call::{read_outcome, read_result};
use bucketry_tasks::deadline_in;
use bucketry_testkit::{PATIENCE, net};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::scene;
use crate::scene::{BUCKET, SOURCE, Scene, Step, TARGET, Word};
use crate::stage::ms;

impl Scene {
    async fn serve(&self, replicaset: &str, arguments: impl Serialize) -> Vec<u8> {
        let address = net::address_of(&net::host(replicaset, 0));
        let peer = self.client.router.inner().dialer().peer(&address);
        let (arguments, deadline) = (encode(&arguments).unwrap(), deadline_in(PATIENCE));
        peer.call("vshard.storage._call", &arguments, deadline).await.unwrap().to_vec()
    }

    /// Gives the number of buckets that it holds.
    async fn hold_buckets(&self, replicaset: &str, seconds: f64) -> u32 {
        let reply = self.serve(replicaset, ("storage_ref", 1, seconds)).await;
        decode(read_result(&reply).unwrap()).unwrap()
    }

    /// Uses the hold up, and gives the buckets that the call ran on.
    async fn map(&self, replicaset: &str) -> Result<Vec<BucketId>> {
        let reply = self.serve(replicaset, ("storage_map", 1, "total", [0; 0])).await;
        let totals: BTreeMap<BucketId, i64> = decode(&read_outcome(&reply.into())?)?;
        Ok(totals.into_keys().collect())
    }
}

#[test]
fn rule_8_a_move_waits_unfrozen_for_a_hold_on_either_side() {
    for (holder, held) in [(SOURCE, BUCKET), (TARGET, 3)] {
        scene(1, async |scene| {
            assert_eq!(scene.hold_buckets(holder, 30.0).await, 1);
            let moving = scene.order_move(TARGET);
            for _ in 0..20 {
                sleep(ms(70)).await;
                assert_eq!(timeout(ms(30), scene.client.put(scene.client.keys[0])).await, Ok(true));
            }
            assert_eq!(scene.state(SOURCE).await, Some((BucketState::Sending, 1)));
            assert_eq!(scene.map(holder).await.unwrap(), [held]);
            timeout(ms(1000), moving).await.unwrap().unwrap().unwrap();
        });
    }
}

#[test]
fn rule_8_a_hold_that_comes_during_a_hand_over_sees_its_outcome() {
    scene(1, async |scene| {
        scene.order_move(TARGET);
        let frozen = scene.reach(Step::After(Word::FrozenChunk)).await;
        let holds = tokio::join!(
            scene.hold_buckets(SOURCE, 30.0),
            scene.hold_buckets(TARGET, 30.0),
            async {
                sleep(ms(200)).await;
                drop(frozen);
            }
        );
        assert_eq!(holds, (0, 2, ()));
        assert_eq!(scene.map(TARGET).await.unwrap(), [BUCKET, 3]);
    });
}

#[test]
fn rule_8_a_forgotten_hold_expires_and_is_then_of_no_use() {
    scene(1, async |scene| {
        scene.hold_buckets(SOURCE, 2.0).await;
        timeout(ms(3000), scene.order_move(TARGET)).await.unwrap().unwrap().unwrap();
        assert!(scene.map(SOURCE).await.unwrap_err().to_string().contains("no such ref"));
    });
}
