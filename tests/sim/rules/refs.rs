//! Rule 8 of a move: the refs behind vshard's `map_callrw`.

use std::collections::BTreeMap;

use bucketry::{BucketId, BucketState, ErrorKind, Result};
use bucketry_core::value::{decode, encode};
use bucketry_rpc::call::{read_outcome, read_result};
use bucketry_tasks::deadline_in;
use bucketry_testkit::{Row, TIME_LIMIT, net};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::scenario;
use crate::runtime::{ms, run_case};
use crate::scenario::{BUCKET, MoveMessage, SOURCE, Scenario, Step, TARGET};

impl Scenario {
    async fn serve(&self, replicaset: &str, arguments: impl Serialize) -> Vec<u8> {
        let address = net::address_of(&net::host(replicaset, 0));
        let peer = self.client.router.inner().dialer().peer(&address);
        let (arguments, deadline) = (encode(&arguments).unwrap(), deadline_in(TIME_LIMIT));
        peer.call("vshard.storage._call", &arguments, deadline).await.unwrap().to_vec()
    }

    /// Takes a ref, and gives the number of buckets that it covers.
    async fn take_ref(&self, replicaset: &str, seconds: f64) -> u32 {
        let reply = self.serve(replicaset, ("storage_ref", 1, seconds)).await;
        decode(read_result(&reply).unwrap()).unwrap()
    }

    /// Uses the ref up, and gives the buckets that the call ran on.
    async fn map(&self, replicaset: &str) -> Result<Vec<BucketId>> {
        let reply = self.serve(replicaset, ("storage_map", 1, "total", [0; 0])).await;
        let totals: BTreeMap<BucketId, i64> = decode(&read_outcome(&reply.into())?)?;
        Ok(totals.into_keys().collect())
    }
}

#[test]
fn rule_8_a_move_waits_unfrozen_for_a_ref_on_either_side() {
    for (side, bucket) in [(SOURCE, BUCKET), (TARGET, 3)] {
        scenario(1, async |scenario| {
            assert_eq!(scenario.take_ref(side, 30.0).await, 1);
            let moving = scenario.order_move(TARGET);
            for _ in 0..20 {
                sleep(ms(70)).await;
                assert_eq!(
                    timeout(ms(30), scenario.client.put(scenario.client.keys[0])).await,
                    Ok(true)
                );
            }
            assert_eq!(scenario.state(SOURCE).await, Some((BucketState::Sending, 1)));
            assert_eq!(scenario.map(side).await.unwrap(), [bucket]);
            timeout(ms(1000), moving).await.unwrap().unwrap().unwrap();
        });
    }
}

#[test]
fn rule_8_a_ref_that_comes_during_a_hand_over_sees_its_outcome() {
    scenario(1, async |scenario| {
        scenario.order_move(TARGET);
        let frozen = scenario.reach(Step::After(MoveMessage::FrozenChunk)).await;
        let covered =
            tokio::join!(scenario.take_ref(SOURCE, 30.0), scenario.take_ref(TARGET, 30.0), async {
                sleep(ms(200)).await;
                drop(frozen);
            });
        assert_eq!(covered, (0, 2, ()));
        assert_eq!(scenario.map(TARGET).await.unwrap(), [BUCKET, 3]);
    });
}

#[test]
fn rule_8_a_forgotten_ref_expires_and_is_then_of_no_use() {
    scenario(1, async |scenario| {
        scenario.take_ref(SOURCE, 2.0).await;
        timeout(ms(3000), scenario.order_move(TARGET)).await.unwrap().unwrap().unwrap();
        assert!(scenario.map(SOURCE).await.unwrap_err().to_string().contains("no such ref"));
    });
}

#[test]
fn a_map_reports_an_unknown_outcome_that_follows_a_plain_failure() {
    run_case("a deposed leader", || async {
        let mut scenario = Scenario::start(3).await;
        scenario.sim.lab.admin().promote_member(&net::address_of("rs3-0")).await.unwrap();
        scenario.order_move(TARGET).await.unwrap().unwrap();
        // A transfer finds no account in the first bucket, and no majority in the second.
        let router = &scenario.client.router;
        let accounts: Vec<Row> = router.call_ro(BUCKET, "rows", ("cash",)).await.unwrap();
        router.space("cash").delete(accounts[0].id).await.unwrap();
        assert_eq!(scenario.take_ref(TARGET, 30.0).await, 2);
        scenario.sim.depose("rs3-0");
        let reply = scenario.serve(TARGET, ("storage_map", 1, "transfer", (1, 0))).await;
        let error = read_outcome(&reply.into()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnknownOutcome, "{error}");
        assert!(error.to_string().starts_with("bucket 3"), "{error}");
    });
}
