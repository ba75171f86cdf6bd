//! Bugs that have been found, each as a case of its own.

use bucketry::{Event, Feed, FieldType, ReadFrom, StorageBuilder, View, Views};
use bucketry_embedded::Disk;
use bucketry_rpc::messages::{CursorRow, Fence, SaveCursor};
use bucketry_testkit::net::{MessageFault, Net, address_of};
use bucketry_testkit::{Lab, Row, eventually};
use futures::TryStreamExt;
use tokio::time::sleep;

use crate::runtime::{ms, run_case};
use crate::scenario::{BUCKET, SOURCE, Scenario, TARGET};
use crate::simulation::app::TOTAL;
use crate::simulation::{Shape, Simulation};

/// The second new member gets the history from the first, which has restarted meanwhile.
#[test]
fn a_named_feed_resumes_from_members_that_started_from_a_snapshot() {
    run_case("new members", || async {
        let mut sim = Simulation::start(Shape { has_small_log: true, ..Shape::of(1) }).await;
        let (router, id) = (sim.lab.router().clone(), sim.keys(BUCKET)[0].1);
        let churn = async |letter: &str| {
            for _ in 0..20 {
                router.space("kv").replace(Row::new(id, letter.repeat(4000))).await.unwrap();
            }
            sleep(ms(2000)).await;
        };
        churn("a").await;
        let feed = Feed::builder(&router).name("own").once();
        drop(feed.clone().start().await.unwrap());
        churn("b").await;

        for number in [1, 2] {
            let address = sim.lab.start_member(SOURCE, number).await;
            router.admin().add_member(SOURCE, &address).await.unwrap();
            let old = format!("{SOURCE}-{}", number - 1);
            router.admin().promote_member(&address).await.unwrap();
            router.admin().remove_member(&address_of(&old)).await.unwrap();
            sim.lab.crash_and_restart(SOURCE, number).await;
        }
        let events: Vec<_> = feed.start().await.unwrap().try_collect().await.unwrap();
        assert_eq!(events.iter().filter(|event| matches!(event, Event::Change(_))).count(), 20);

        let has_history = || {
            let mut files = std::fs::read_dir(sim.lab.dir(SOURCE, 2)).unwrap();
            files.any(|file| file.unwrap().file_name().to_string_lossy().starts_with("history"))
        };
        assert!(has_history());
        Feed::drop_named(&router, "own").await.unwrap();
        eventually("the history is trimmed", async || (!has_history()).then_some(())).await;
    });
}

#[test]
fn a_named_feed_that_advances_during_a_snapshot_resumes_from_the_new_member() {
    run_case("a hold that advances", || async {
        let mut sim = Simulation::start(Shape { has_small_log: true, ..Shape::of(1) }).await;
        let (router, id) = (sim.lab.router().clone(), sim.keys(BUCKET)[0].1);
        let write = async |letter: &str, count| {
            for _ in 0..count {
                router.space("kv").replace(Row::new(id, letter.repeat(4000))).await.unwrap();
            }
        };
        let trap = |sim: &Simulation, letter: u8, least: usize| {
            let count = move |bytes: &[u8]| bytes.iter().filter(|it| **it == letter).count();
            sim.net.trap(move |it| it.is_request("peer") && count(&it.arguments) >= least)
        };
        write("a", 20).await;
        sleep(ms(2000)).await;
        let named = Feed::builder(&router).name("own").once();
        drop(named.clone().start().await.unwrap());
        // Each 300 rows take several messages of history.
        write("b", 300).await;
        let mut feed = named.clone().start().await.unwrap();
        while feed.try_next().await.unwrap().is_some() {}
        write("c", 300).await;

        let (history, address) = (trap(&sim, b'b', 500_000), sim.lab.start_member(SOURCE, 1).await);
        let advance = async {
            let history = history.await;
            write("~", 1).await;
            feed.ack().await.unwrap();
            let entries = trap(&sim, b'~', 4000);
            history.release();
            // The member has the snapshot now, and time to trim before it learns of the ack.
            let entries = entries.await;
            sim.net.pause(&entries.message.to);
            sleep(ms(2000)).await;
            sim.net.heal_all();
        };
        let admin = router.admin();
        tokio::join!(admin.add_member(SOURCE, &address), advance).0.unwrap();
        admin.promote_member(&address).await.unwrap();
        let events: Vec<_> = named.start().await.unwrap().try_collect().await.unwrap();
        assert_eq!(events.len(), 301);
    });
}

#[test]
fn a_repeated_addition_does_not_list_a_replicaset_that_is_being_removed() {
    run_case("an addition and a removal", || async {
        let mut sim = Simulation::start(Shape::of(1)).await;
        let admin = sim.lab.admin();
        admin.pause_rebalancer().await.unwrap();
        let members = sim.lab.start_replicaset("rs4").await;
        admin.add_replicaset("rs4", members.clone()).await.unwrap();

        let check = sim.net.trap(|message| message.is_reply_to("hello"));
        let remove = async {
            let check = check.await;
            let release = async {
                sleep(ms(1000)).await;
                check.release();
            };
            tokio::join!(admin.remove_replicaset("rs4"), release).0
        };
        let (added, removed) = tokio::join!(admin.add_replicaset("rs4", members), remove);
        added.and(removed).unwrap();
        assert_eq!(admin.status().await.unwrap().replicasets.len(), 3);
    });
}

/// A call that spun here would stop the clock, and with it the disk.
#[test]
fn a_call_that_sees_an_uncommitted_record_waits_for_it() {
    run_case("a slow target", || async {
        let scenario = Scenario::start(1).await;
        scenario.sim.disk("rs3-0").delay(ms(200));
        let moving = scenario.order_move(TARGET);
        while !moving.is_finished() {
            scenario.knock(TARGET).await.unwrap().ok();
        }
        scenario.finish().await;
    });
}

/// Told of no leader, vshard's router can sleep until its timeout.
#[test]
fn a_stock_router_is_told_who_leads_after_a_switch_over() {
    run_case("a stock router", || async {
        let scenario = Scenario::start(3).await;
        let (admin, heir) = (scenario.sim.lab.admin(), address_of("rs2-1"));
        admin.promote_member(&address_of("rs2-0")).await.unwrap();
        // A writer keeps the leader draining, so that calls meet every stage of the hand-over.
        let client = scenario.client.clone();
        let writer = tokio::spawn(async move { client.swap(client.keys[1], 30).await });
        sleep(ms(10)).await;
        let mut knocks = Vec::new();
        let knock = async {
            loop {
                knocks.push(scenario.knock(SOURCE));
                sleep(ms(1)).await;
            }
        };
        tokio::select! {
            promoted = admin.promote_member(&heir) => promoted.unwrap(),
            () = knock => {}
        }
        let outcomes = futures::future::try_join_all(knocks).await.unwrap();
        let refusals: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
        assert!(!refusals.is_empty());
        for refusal in refusals {
            assert_eq!(refusal.redirect(), Some(&*heir), "{refusal}");
        }
        writer.await.unwrap();
        scenario.finish().await;
    });
}

#[test]
fn a_founder_that_loses_power_without_fsync_remembers_who_has_joined() {
    run_case("founder", || async {
        let durability = bucketry::Durability::Write;
        let mut sim = Simulation::start(Shape { durability, ..Shape::of(3) }).await;
        sim.crash("rs2-0");
        sleep(ms(3000)).await;
        sim.disk("rs2-0").lose_unsynced().unwrap();
        sim.restart("rs2-0").await;
        sim.heal_all().await;
        sim.finish().await;
    });
}

/// It would pass through the moment when its buckets were dealt, and still empty.
#[test]
fn a_member_that_is_catching_up_serves_no_read() {
    run_case("a learner", || async {
        let mut sim = Simulation::start(Shape::of(1)).await;
        let address = sim.lab.start_member(SOURCE, 1).await;
        sim.disk("rs2-1").delay(ms(100));
        let admin = sim.lab.admin();
        let read = async {
            loop {
                // A router passes over a replica that has refused once.
                let router = sim.router("app0", 3000).await.with_reads(ReadFrom::Replica);
                assert_eq!(router.call_ro::<i64>(BUCKET, "total", ()).await.unwrap(), TOTAL);
            }
        };
        tokio::select! {
            added = admin.add_member(SOURCE, &address) => added.unwrap(),
            () = read => {}
        }
    });
}

#[test]
fn idle_views_and_feeds_write_nothing_but_still_pass_what_is_not_theirs() {
    run_case("an idle cluster", || async {
        // A simulation's auditor would keep writing.
        let quiet_disk = |member: StorageBuilder| member.tune(|it| it.disk = Disk::simulated());
        let lab = Lab::builder().on(&Net::default()).each(quiet_disk).start().await;
        let router = lab.router();
        let views = Views::new(router);
        views.create(View::new("idle", "kv").key("id", FieldType::Int)).await.unwrap();
        views.wait("idle").await.unwrap();
        let mut feed = Feed::builder(router).name("idle").spaces(["docs"]).start().await.unwrap();
        let mut unread_after = async |seconds: u64| {
            let read = async { while feed.try_next().await.unwrap().is_some() {} };
            tokio::time::timeout(ms(seconds * 1000), read).await.unwrap_err();
            let feeds = router.admin().status().await.unwrap().feeds;
            feeds.iter().find(|feed| feed.name == "idle").unwrap().unread_bytes
        };
        let quiet = unread_after(15).await;
        assert_eq!(unread_after(20).await, quiet);
        router.space("kv").replace(Row::new(1, "x".repeat(1 << 20))).await.unwrap();
        assert!(unread_after(15).await < 1 << 19);

        let name = "another".to_owned();
        drop(Feed::builder(router).name(&name).start().await.unwrap());
        unread_after(15).await;
        let (fence, data) = (Fence(9, 0, 0), vec![1; 1 << 19].into());
        let save = SaveCursor {
            feed: name,
            rows: vec![CursorRow { replicaset: 0, part: 9, fence, data }],
        };
        for _ in 0..4 {
            router.inner().to_owner(0, &save, router.deadline()).await.unwrap();
        }
        assert!(unread_after(15).await < 1 << 20);
    });
}

/// The catalog no longer lists it, so only its followers can say where it is.
#[test]
fn a_leader_that_missed_its_own_removal_is_told_later_and_hands_over() {
    run_case("an unlisted leader", || async {
        let mut sim = Simulation::start(Shape::of(3)).await;
        let leader = sim.leader(SOURCE).await;
        sim.net.rule(|message| {
            let is_news = message.is_request("push") && message.to.starts_with(SOURCE);
            is_news.then_some(MessageFault::Lose(Default::default()))
        });
        let hasty = sim.router("operator", 5000).await;
        hasty.admin().remove_member(&address_of(&leader)).await.unwrap_err();
        sim.heal_all().await;
        sim.finish().await;
    });
}
