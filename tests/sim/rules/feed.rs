//! The rules of the feed. The scenario's strict sinks do most of the checking.

use bucketry::{Event, Feed, FieldType, LocalCopy, Router, Space};
use bucketry_embedded::Disk;
use bucketry_testkit::net::{self, MessageFault, Net};
use bucketry_testkit::{Lab, Row, Sink, eventually};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::scenario;
use crate::runtime::{ms, run_case};
use crate::scenario::{MoveMessage, SOURCE, Scenario, Step, TARGET};

impl Scenario {
    async fn write(&self) {
        assert!(self.client.put(self.client.keys[0]).await);
    }

    /// Lets this host's readers see the target's log well before the source's.
    fn slow_the_source_for(&self, host: &'static str) {
        self.sim.net.rule(move |message| {
            let is_slow = message.is_reply_to("read_log")
                && (&*message.from, &*message.to) == ("rs2-0", host);
            is_slow.then_some(MessageFault::Delay(ms(1000)))
        });
    }
}

#[test]
fn feed_rule_1_a_feed_that_starts_during_a_move_gets_the_writes_at_the_source() {
    scenario(1, async |scenario| {
        let moving = scenario.order_move(TARGET);
        let copied = scenario.reach(Step::Before(MoveMessage::Expect)).await;
        let router = scenario.sim.router("late", 3000).await;
        scenario.sim.add_feed(&router, false, false);
        scenario.slow_the_source_for("late");
        sleep(ms(500)).await;
        scenario.write().await;
        drop(copied);
        moving.await.unwrap().unwrap();
        scenario.write().await;
        sleep(ms(3000)).await;
    });
}

#[test]
fn feed_rule_2_a_move_between_two_start_positions_neither_disorders_nor_stalls_the_feed() {
    for late in ["rs2-0", "rs3-0"] {
        scenario(1, async |scenario| {
            let router = scenario.sim.router("late", 3000).await;
            scenario.sim.add_feed(&router, false, false);
            let end =
                scenario.sim.net.trap(move |m| m.is_request("log_end") && &*m.to == late).await;
            scenario.slow_the_source_for("late");
            sleep(ms(50)).await;
            scenario.write().await;
            scenario.order_move(TARGET).await.unwrap().unwrap();
            end.release();
            sleep(ms(100)).await;
            scenario.write().await;
            sleep(ms(3000)).await;
        });
    }
}

#[test]
fn feed_rule_3_a_target_is_held_until_the_hand_over_is_read_even_if_moves_cross() {
    scenario(1, async |scenario| {
        sleep(ms(500)).await;
        scenario.slow_the_source_for("reader");
        scenario.write().await;
        let admin = scenario.sim.lab.admin();
        let (there, back) = tokio::join!(scenario.order_move(TARGET), admin.move_bucket(3, SOURCE));
        there.unwrap().and(back).unwrap();
        scenario.write().await;
        sleep(ms(3000)).await;
    });
}

#[test]
fn feed_rule_4_a_snapshot_fits_the_changes_around_it_whichever_arrives_first() {
    for is_reply in [false, true] {
        scenario(1, async |scenario| {
            let router = scenario.sim.router("late", 3000).await;
            scenario.sim.add_feed(&router, true, false);
            let page = scenario.sim.net.trap(move |m| {
                m.name() == "read_rows"
                    && m.is_reply == is_reply
                    && [&*m.from, &*m.to].contains(&"rs2-0")
            });
            let page = page.await;
            scenario.write().await;
            scenario.order_move(TARGET).await.unwrap().unwrap();
            scenario.write().await;
            sleep(ms(100)).await;
            page.release();
        });
    }
}

#[test]
fn a_named_feed_holds_the_log_until_its_cursor_is_saved() {
    scenario(1, async |scenario| {
        let router = scenario.sim.router("late", 3000).await;
        let mut feed = Feed::builder(&router).name("own").start().await.unwrap();
        let hold = async || {
            let holds = scenario.report(SOURCE).await.holds;
            holds.into_iter().find(|hold| hold.feed == "own").unwrap().position
        };
        scenario.write().await;
        while !matches!(feed.next().await.unwrap().unwrap(), Event::Change(_)) {}
        let before = hold().await;
        let save = scenario.sim.net.trap(|m| m.is_request("save_cursor") && &*m.from == "late");
        assert!(timeout(ms(1000), feed.ack()).await.is_err());
        assert_eq!(hold().await, before);
        save.await.release();
        feed.ack().await.unwrap();
        assert!(hold().await > before);
    });
}

fn lab_on(net: &Net) -> bucketry_testkit::LabBuilder {
    Lab::builder().buckets(2).on(net).each(|it| it.tune(|it| it.disk = Disk::simulated()))
}

async fn router_at(net: &Net, member: &str) -> Router {
    let builder = Router::builder([net::address_of(member)]).credentials(net::credentials());
    builder.link(net.link("early")).connect().await.unwrap()
}

#[test]
fn a_local_copy_that_subscribes_during_init_follows_its_space() {
    run_case("a copy during init", || async {
        let net = Net::default();
        // Both replicasets serve their buckets by then, and the catalog has yet to say so.
        let dealt = net.trap(|m| m.is_reply_to("push") && &*m.from == "rs2-0");
        let subscribe = async {
            let dealt = dealt.await;
            let copy = LocalCopy::space(&router_at(&net, "rs2-0").await, "kv").subscribe().await;
            dealt.release();
            copy.unwrap()
        };
        let (lab, copy) = tokio::join!(lab_on(&net).start(), subscribe);
        for (id, row) in lab.load("kv", 0..10).await {
            assert_eq!(eventually("the row", async || copy.get::<Row>(id).unwrap()).await, row);
        }
    });
}

#[test]
fn a_feed_that_starts_during_space_create_gets_every_row_of_the_space() {
    run_case("a feed during space create", || async {
        let net = Net::default();
        let lab = lab_on(&net).start().await;
        let (reader, admin) = (router_at(&net, "rs1-0").await, lab.admin());
        sleep(ms(500)).await;
        // The coordinator's own replicaset is the last to learn of the space.
        net.rule(|m| {
            (m.is_request("push") && &*m.to == "rs1-0").then_some(MessageFault::Delay(ms(1500)))
        });
        let create = admin.create_space(Space::memory("new").key("id", FieldType::Int));
        let start = async {
            sleep(ms(200)).await;
            let row = Row::of(lab.ids_in(2).next().unwrap());
            router_at(&net, "rs2-0").await.space("new").insert(row).await.unwrap();
            Feed::builder(&reader).snapshot().start().await.unwrap().cursor()
        };
        let (created, cursor) = tokio::join!(create, start);
        created.unwrap();
        let mut sink = Sink::default();
        sink.cursor = Some(cursor);
        sink.catch_up(&reader).await;
        sink.assert_equals(&reader).await;
    });
}

#[test]
fn a_feed_that_starts_while_a_replicaset_is_removed_follows_its_buckets() {
    run_case("a feed during a removal", || async {
        let net = Net::default();
        let lab = lab_on(&net).start().await;
        let (reader, admin) = (router_at(&net, "rs1-0").await, lab.admin());
        let end = net.trap(|m| m.is_request("log_end") && &*m.to == "rs2-0");
        let remove = async {
            let end = end.await;
            sleep(ms(50)).await;
            admin.set_weight("rs2", 0.0).await.unwrap();
            lab.await_balance().await;
            admin.remove_replicaset("rs2").await.unwrap();
            end.release();
        };
        let (copy, ()) = tokio::join!(LocalCopy::space(&reader, "kv").subscribe(), remove);
        let copy = copy.unwrap();
        for (id, row) in lab.load("kv", 0..10).await {
            assert_eq!(eventually("the row", async || copy.get::<Row>(id).unwrap()).await, row);
        }
    });
}
