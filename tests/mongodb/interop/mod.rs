//! Beside the real Node Pulse, on one database. `make interop` runs these.

mod node;

use std::{collections::BTreeSet, time::Duration};

use bson::doc;
use node::Node;
use serde_json::{Value, json};

use crate::support::*;

fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort();
    numbers
}

async fn wait_leader(db: &TestDb, ours: bool) {
    until_equal("whether we lead", Some(ours), async || {
        let lease = db.subscription().await.lease;
        lease.is_held(db.store.now()).then_some(lease.ours)
    })
    .await
}

/// A worker with no sink, on what `pulse import` prints.
async fn adopt(db: &TestDb) -> WorkerProcess {
    let imported = db.command(&["import"]).output().await.unwrap();
    let manifests: Vec<Value> =
        serde_saphyr::from_multiple(str::from_utf8(&imported.stdout).unwrap()).unwrap();
    let worker = WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |_| {});
    wait_leader(db, true).await;
    worker
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn importing_changes_no_setting_and_no_cursor_and_node_restarts_on_it() {
    for options in [
        json!({"configVersion": 3, "maxRetries": 7, "retryBackoffMultiplier": 1.5}),
        json!({"delivery": "at-most-once", "offsetReset": "latest"}),
    ]
    .into_iter()
    .chain(Node::receivers().await)
    {
        let db = TestDb::new().await;
        let node = Node::subscribe(&db, options.clone(), 0).await;
        let (declared, ids) = (node.said("subscribed"), db.publish(0..10).await);
        db.wait_cursor(&ids[9]).await;
        until_equal("Node's calls", 10, async || node.calls().len()).await;
        node.close().await;
        let before = db.subscription().await;

        let _worker = adopt(&db).await;
        let after = db.subscription().await;
        assert_eq!((after.settings, after.cursor), (before.settings, before.cursor));
        let node = Node::subscribe(&db, options, 0).await;
        assert_eq!(node.said("subscribed"), declared);
        db.publish(10..11).await;
        node.wait_number(10).await;
        assert_eq!(node.close().await, [10]);
    }
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn node_alone_skips_a_late_commit_and_beside_a_worker_with_no_sink_it_does_not() {
    for options in Node::receivers().await {
        let db = TestDb::new().await;
        let node = Node::subscribe(&db, options, 0).await;
        let commit_late = async |n: u32| {
            let mut open = db.begin_publish(n).await;
            db.wait_cursor(&db.publish(n + 1..n + 2).await[0]).await;
            open.commit_transaction().await.unwrap();
            db.publish(n + 2..n + 3).await;
            node.wait_number(n + 2).await;
        };
        commit_late(0).await;
        let _worker = adopt(&db).await;
        commit_late(10).await;
        node.wait_number(10).await;
        assert_eq!(sorted(node.close().await), [1, 2, 10, 11, 12]);
    }
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn with_racing_publishers_a_worker_with_no_sink_leaves_node_no_event_short() {
    const EVENTS: u32 = 4000;
    for options in Node::receivers().await {
        for adopted in [false, true] {
            let db = TestDb::new().await;
            let node = Node::subscribe(&db, options.clone(), 0).await;
            let _worker = if adopted { Some(adopt(&db).await) } else { None };
            tokio::join!(Node::publish(&db, 0..EVENTS / 2), Node::publish(&db, EVENTS / 2..EVENTS));
            db.wait_cursor(&db.publish(EVENTS..EVENTS + 1).await[0]).await;
            until_equal("the backlog", 0, async || db.backlog().await.total()).await;
            let missing = || EVENTS as usize + 1 - BTreeSet::from_iter(node.numbers()).len();
            if adopted {
                until_equal("missing events", 0, async || missing()).await;
                assert_eq!(node.calls().len(), EVENTS as usize + 1, "some came twice");
            }
            let who = if adopted { "beside our worker" } else { "alone" };
            println!("Node {who}, with {options}: {} of {EVENTS} events skipped", missing());
        }
    }
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn both_publish_and_compete_in_one_group_and_each_event_is_handled_once() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let (node, pulse) = (Node::subscribe(&db, json!({}), 20).await, db.pulse().await);
    let slowly = async |_| {
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok(())
    };
    inbox.subscribe(&pulse, quick().max_concurrency(2), slowly).await;
    wait_leader(&db, true).await;
    tokio::join!(Node::publish(&db, 0..500), Node::publish(&db, 500..1000), db.publish(1000..1500));
    until_equal("calls", 1500, async || node.calls().len() + inbox.calls().len()).await;
    until_equal("the backlog", 0, async || db.backlog().await.total()).await;
    let (theirs, ours) = (node.close().await, inbox.numbers());
    for numbers in [&theirs, &ours] {
        assert!(numbers.iter().any(|n| *n < 1000) && numbers.iter().any(|n| *n >= 1000));
    }
    println!("In one group: Node handled {} events, and we {}", theirs.len(), ours.len());
    assert_eq!(sorted([theirs, ours].concat()), Vec::from_iter(0..1500));
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn each_reaps_the_others_locks_and_leadership_passes_both_ways() {
    let db = TestDb::new().await;
    let hanging = Node::subscribe(&db, json!({}), 600_000).await;
    db.publish(0..1).await;
    hanging.wait_number(0).await;
    drop(hanging);

    let sink = Sink::start(async |_| std::future::pending::<()>().await).await;
    let worker =
        db.worker(json!({"sink": {"url": sink.url()}, "retryDelayMs": 10, "lockTimeoutMs": 3000}));
    assert_eq!(sink.wait_requests(1).await[0].header("pulse-attempt"), "2");
    let node = Node::subscribe(&db, json!({}), 0).await;
    drop(worker);
    node.wait_number(0).await;
    assert_eq!(node.calls(), [(0, 3)]);
    wait_leader(&db, false).await;

    let mut worker = adopt(&db).await;
    db.publish(1..2).await;
    node.wait_number(1).await;
    worker.terminate().await;
    db.publish(2..3).await;
    node.wait_number(2).await;
    assert_eq!(node.close().await, [0, 1, 2]);
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn node_takes_over_from_a_worker_that_crashed_between_checkpoints_and_misses_nothing() {
    const EVENTS: u32 = 3000;
    for options in Node::receivers().await {
        let db = TestDb::new().await;
        let ids = db.publish(0..EVENTS).await;
        let fails_or_hangs = async |request: Request| match request.n() % 100 {
            7 => axum::http::StatusCode::INTERNAL_SERVER_ERROR,
            50 if request.n() < 1000 => std::future::pending().await,
            _ => axum::http::StatusCode::OK,
        };
        let sink = Sink::start(fails_or_hangs).await;
        let mut spec =
            json!({"sink": {"url": sink.url()}, "retryDelayMs": 10, "lockTimeoutMs": 3000});
        spec["maxConcurrency"] = json!(64);
        let mut worker = db.worker(spec);
        sink.wait_requests(EVENTS as usize / 2).await;
        worker.signal("KILL");
        worker.exit().await;

        let mut options = options;
        options["configVersion"] = json!(1);
        let node = Node::subscribe(&db, options, 0).await;
        let is_accepted = |n: &u32| n % 100 != 7 && (n % 100 != 50 || *n >= 1000);
        let ours: Vec<_> = sink.requests().iter().map(Request::n).filter(is_accepted).collect();
        eventually("every event to be handled, or to be a dead letter", async || {
            // An event that was on its last attempt at the crash is dead once Node has reaped its lock.
            let dead = db.find("deliveries", doc! {"status": "v2-error"}).await;
            let is_dead = |n: &u32| {
                dead.iter().any(|it| it.get_str("eventId").unwrap() == ids[*n as usize].as_str())
            };
            let handled = BTreeSet::from_iter([ours.clone(), node.numbers()].concat());
            let missing: Vec<_> = (0..EVENTS)
                .filter(|n| !handled.contains(n) && !(n % 100 == 7 && is_dead(n)))
                .collect();
            if missing.is_empty() { Ok(()) } else { Err(format!("{missing:?}")) }
        })
        .await;
        until_equal("the backlog", 0, async || db.backlog().await.total()).await;
        println!(
            "After our crash Node handled {} events; we had {}",
            node.close().await.len(),
            ours.len()
        );
    }
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn a_higher_version_from_either_side_wins() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    let ours = inbox.accept_all(&pulse, quick().config_version(1)).await;
    let second = json!({"configVersion": 2, "maxRetries": 7});
    Node::subscribe(&db, second.clone(), 0).await.close().await;
    until_equal("our retries", 7, async || ours.settings().retry.max_retries).await;

    ours.unsubscribe().await;
    inbox.accept_all(&pulse, quick().config_version(3).max_retries(9)).await;
    let stored = Node::subscribe(&db, second, 0).await.said("subscribed").remove(0);
    assert_eq!([&stored["configVersion"], &stored["maxRetries"]], [3, 9]);
}

#[tokio::test]
#[ignore = "needs Node Pulse: make interop"]
async fn once_we_are_gone_node_carries_on_from_documents_that_only_we_have_written() {
    for mut options in Node::receivers().await {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        let (pulse, mut listener) = (db.pulse().await, quick().retry_delay(Duration::from_secs(3)));
        listener.settings.batch_size = options["batchSize"].as_u64().map(|size| size as u32);
        let fail_one = async |it: pulse::Received<Numbered>| match it.data.n {
            5 => Err("not yet".into()),
            _ => Ok(()),
        };
        inbox.subscribe(&pulse, listener.clone(), fail_one).await;
        db.publish(0..5).await;
        inbox.wait_calls(5).await;
        db.publish(5..6).await;
        inbox.wait_calls(6).await;
        pulse.close().await;
        db.discover_only(listener, &db.publish(6..20).await[13]).await;
        db.publish(20..30).await;

        options["retryDelayMs"] = json!(3000);
        let node = Node::subscribe(&db, options, 0).await;
        until_equal("Node's calls", 25, async || node.calls().len()).await;
        assert_eq!(sorted(node.close().await), Vec::from_iter(5..30));
        assert_eq!(db.count("deliveries", doc! {"status": {"$ne": "v2-success"}}).await, 0);
    }
}
