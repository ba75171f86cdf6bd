//! What all of a server's connections may take together. The clock is virtual.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bucketry_rpc::wire::Limits;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::mock::{Mocks, RawClient, call, call_frame};

const MIB: usize = 1 << 20;

async fn is_served(raw: &mut RawClient) -> bool {
    raw.ask(&call_frame(7, "echo", ())).await.code == 0
}

/// On a virtual clock, a sleep ends only once every task has done all that it can.
async fn await_idle() {
    sleep(Duration::from_millis(1)).await;
}

#[tokio::test(start_paused = true)]
async fn a_full_server_refuses_clients_and_still_takes_members() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default().connections(1)).await;
    let mut busy = mocks.client("a:1").await;
    busy.send(&call_frame(2, "wait", ())).await;
    service.has_started(1).await;
    let refusal = mocks.raw("a:1").await.log_in("bob", "open sesame").await;
    assert!(refusal.message().contains("limit of 1 connections"), "{refusal:?}");

    let member = mocks.peer("a:1");
    call(&member, "echo", ()).await.unwrap();
    service.gate.add_permits(1);
    assert_eq!(busy.reply().await.unwrap().code, 0);
    drop(busy);
    assert!(is_served(&mut mocks.client("a:1").await).await);
}

#[tokio::test(start_paused = true)]
async fn a_new_connection_replaces_a_silent_one_before_one_that_has_called() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default().connections(2)).await;
    let mut caller = mocks.client("a:1").await;
    assert!(is_served(&mut caller).await);
    sleep(Duration::from_secs(60)).await;
    let mut silent = mocks.client("a:1").await;

    let mut new = mocks.client("a:1").await;
    assert!(is_served(&mut new).await);
    assert!(silent.reply().await.unwrap().message().contains("limit of 2 connections"));
    assert!(silent.reply().await.is_none());

    assert!(is_served(&mut mocks.client("a:1").await).await);
    assert!(caller.reply().await.unwrap().message().contains("limit of 2 connections"));
    assert!(is_served(&mut new).await);
}

#[tokio::test(start_paused = true)]
async fn routers_that_lose_idle_connections_notice_nothing() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default().connections(1)).await;
    let peers = [mocks.peer("a:1"), mocks.peer("a:1")];
    for peer in peers.iter().cycle().take(6) {
        call(peer, "echo", ()).await.unwrap();
        sleep(Duration::from_secs(5)).await;
    }
    assert_eq!(mocks.network.connections.load(SeqCst), 6);
}

#[tokio::test(start_paused = true)]
async fn unread_replies_are_bounded_over_all_connections_and_starve_no_reader() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let mut deaf = join_all((0..4).map(|_| mocks.client("a:1"))).await;
    for raw in &mut deaf {
        raw.send(&call_frame(2, "zeros_later", (8 * MIB,)).repeat(16)).await;
    }
    service.has_started(64).await;
    service.gate.add_permits(64);
    service.ended.subscribe().wait_for(|ended| *ended == 64).await.unwrap();
    let reply = mocks.client("a:1").await.ask(&call_frame(3, "zeros", (MIB,))).await;
    assert_eq!(reply.code, 0);

    let mut kept = 0;
    for raw in &mut deaf {
        for _ in 0..16 {
            match raw.reply().await {
                Some(reply) if reply.code == 0 => kept += 8,
                Some(reply) => assert!(reply.message().contains("256 MiB of unread replies")),
                None => break,
            }
        }
    }
    assert!((128..=256).contains(&kept), "{kept} MiB were kept");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_read_is_closed_when_another_needs_its_room() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let mut deaf = join_all((0..17).map(|_| mocks.client("a:1"))).await;
    for raw in &mut deaf {
        raw.send(&call_frame(2, "zeros", (15 * MIB,))).await;
    }
    sleep(Duration::from_secs(3)).await;
    let closed =
        || service.callers.lock().iter().filter(|caller| caller.closed.is_cancelled()).count();
    assert_eq!(closed(), 0);
    let mut reader = mocks.client("a:1").await;
    assert_eq!(reader.ask(&call_frame(3, "zeros", (2 * MIB,))).await.code, 0);
    assert_eq!(closed(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_gateway_forwards_few_calls_of_a_client_that_does_not_read_long_replies() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    service.forwards.store(true, SeqCst);
    let mut deaf = mocks.client("a:1").await;
    deaf.send(&call_frame(2, "zeros_later", (MIB,)).repeat(100)).await;
    await_idle().await;
    service.gate.add_permits(100);
    sleep(Duration::from_secs(5)).await;
    assert!(*service.started.borrow() <= 16, "{:?}", service.started);

    // Calls that only wait are not held back for long.
    let before = *service.started.borrow();
    service.gate.forget_permits(100);
    mocks.client("a:1").await.send(&call_frame(2, "wait", ()).repeat(1000)).await;
    sleep(Duration::from_secs(3)).await;
    assert_eq!(*service.started.borrow(), before + 1000);
}

#[tokio::test(start_paused = true)]
async fn requests_in_flight_are_bounded_over_all_connections() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let large = call_frame(2, "wait", ("x".repeat(30 * MIB),));
    let mut clients = join_all((0..5).map(|_| mocks.client("a:1"))).await;
    for raw in &mut clients {
        raw.send(&large).await;
    }
    let refusal = clients[4].reply().await.unwrap();
    assert!(refusal.message().contains("limit of 128 MiB of requests"), "{refusal:?}");
    assert_eq!((refusal.sync, *service.started.borrow()), (2, 4));
    assert!(is_served(&mut clients[4]).await);
    call(&mocks.peer("a:1"), "echo", ("x".repeat(9 * MIB),)).await.unwrap();

    // The calls hold their room after their connections have gone, and until they end.
    clients.drain(..4);
    let start = Instant::now();
    let release = async {
        sleep(Duration::from_secs(5)).await;
        service.gate.add_permits(5);
    };
    let large = call_frame(2, "wait", ("x".repeat(9 * MIB),));
    let ((), ()) = tokio::join!(clients[0].send(&large), release);
    assert_eq!((clients[0].reply().await.unwrap().code, start.elapsed().as_secs()), (0, 5));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_stalls_gives_its_room_to_one_that_needs_it() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let large = call_frame(2, "echo", ("x".repeat(60 * MIB),));
    let mut stalled = mocks.client("a:1").await;
    stalled.send(&large[..MIB]).await;
    sleep(Duration::from_secs(30)).await;

    let (mut other, start) = (mocks.client("a:1").await, Instant::now());
    other.send(&large[..2 * MIB]).await;
    assert!(start.elapsed() <= Duration::from_secs(1));
    let refusal = stalled.reply().await.unwrap();
    assert!(refusal.sync == 2 && refusal.message().contains("too slowly"), "{refusal:?}");
    stalled.send(&large[MIB..]).await;
    assert!(is_served(&mut stalled).await);
}
