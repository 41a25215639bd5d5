//! Publishing, fairness between subscriptions, pausing and closing.

use std::{
    assert_matches,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bson::{DateTime, doc};
use futures::future::join_all;
use pulse::{
    Envelope, Error, NewEvent, Options, Pulse, Received, admin::HistoryQuery, store::Control,
};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[tokio::test]
async fn a_typed_listener_reads_what_echoes_publishes() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Order {
        cents: i64,
        at: DateTime,
    }
    let db = TestDb::new().await;
    let (pulse, at) = (db.pulse().await, DateTime::from_millis(5));
    // Node stores an integer of this size as a double.
    let event = NewEvent::new(TOPIC, &doc! {"cents": 5e12, "at": at}).unwrap();
    let id =
        pulse.publish_event(event.envelope(Envelope::Echoes).header("via", "web")).await.unwrap();
    assert_eq!(db.count("events", doc! {"data.params.cents": 5e12}).await, 1);

    let (sender, mut received) = tokio::sync::mpsc::unbounded_channel();
    let forward =
        move |order: Received<Order>| std::future::ready(sender.send(order).map_err(Into::into));
    pulse.subscribe(quick().envelope(Envelope::Echoes), forward).await.unwrap();
    db.wait_status("v2-success", 1).await;
    let order = received.try_recv().unwrap();
    assert_eq!((&order.id, &order.data), (&id, &Order { cents: 5_000_000_000_000, at }));
    assert_eq!((order.publisher.as_deref(), order.headers["via"].as_str()), (Some(GROUP), "web"));

    let query = HistoryQuery { event_id: Some(id), ..Default::default() };
    assert_eq!(pulse.history().find(query).await.unwrap().records.len(), 1);
}

#[tokio::test]
async fn publishing_an_id_again_stores_nothing_and_fails_no_other_publish() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    let event = |topic, n: u32| NewEvent::new(topic, &(n % 50)).unwrap().id(&(n % 50).to_string());
    let repeats = join_all((0..200).map(|n| pulse.publish_event(event(TOPIC, n)))).await;
    assert!(repeats.iter().all(Result::is_ok));
    let (taken, fresh) =
        tokio::join!(pulse.publish_event(event("other", 1)), pulse.publish(TOPIC, &1));
    assert_matches!((taken, fresh), (Err(Error::EventIdTaken(_)), Ok(_)));
    assert_eq!(
        db.count("events", doc! {"sequence": {"$gt": bson::Timestamp { time: 1, increment: 0 }}})
            .await,
        51
    );
}

#[tokio::test]
async fn an_id_with_other_data_is_refused_and_the_order_of_keys_is_no_difference() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    for (id, data, accepted) in [
        ("a", doc! {"x": 1, "y": 2}, true),
        ("a", doc! {"y": 2, "x": 1}, true),
        ("a", doc! {"x": 1, "y": 3}, false),
        ("b", doc! {"x": f64::NAN}, true),
        ("b", doc! {"x": f64::NAN}, true),
    ] {
        match pulse.publish_event(NewEvent::new(TOPIC, &data).unwrap().id(id)).await {
            Err(Error::EventIdReused(_)) if !accepted => {}
            answer => assert!(accepted && answer.is_ok(), "{data}: {answer:?}"),
        }
    }
    assert_eq!(db.count("events", doc! {}).await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_worker_count_is_shared_fairly_with_a_topic_that_has_a_backlog() {
    let db = TestDb::new().await;
    let options = Options { worker_count: 3.try_into().ok(), ..Options::new(&db.uri, GROUP) };
    let pulse = Pulse::connect(options).await.unwrap();
    db.publish_to("busy", 0..5000).await;
    let (busy, quiet) = (Inbox::default(), Inbox::default());
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    for (inbox, topic) in [(&busy, "busy"), (&quiet, "quiet")] {
        let (running, most) = (running.clone(), most.clone());
        let answer = move |_| {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            let running = running.clone();
            async move {
                tokio::time::sleep(Duration::from_millis(30)).await;
                running.fetch_sub(1, SeqCst);
                Ok(())
            }
        };
        inbox.subscribe(&pulse, quick_on(topic), answer).await;
    }
    busy.wait_calls(20).await;
    db.publish_to("quiet", 0..20).await;
    quiet.wait_calls(20).await;
    assert!(busy.calls().len() < 5000);
    assert_eq!(most.load(SeqCst), 3);
}

#[tokio::test]
async fn a_paused_subscription_claims_nothing_until_it_is_resumed() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    // With no settings of its own, as under the operator.
    let (record, options) = (inbox.clone(), pulse::consumer::ConsumerOptions::default());
    let handler = pulse::handler(None, move |event| {
        record.record(&event);
        std::future::ready(Ok(()))
    });
    let worker =
        pulse::consumer::Consumer::start(db.store.clone(), db.key(), options, Some(handler))
            .await
            .unwrap();
    let paused = Control { paused: true, ..Default::default() };
    db.store.set_control(&db.key(), &paused).await.unwrap();
    until_equal("paused", true, async || worker.report().paused).await;
    db.wait_cursor(&db.publish(0..5).await[4]).await;
    assert_eq!((db.backlog().await.pending, inbox.calls().len()), (5, 0));
    db.store.set_control(&db.key(), &Control::default()).await.unwrap();
    db.wait_status("v2-success", 5).await;

    // A resource that is deleted while paused leaves the flag behind.
    worker.stop().await;
    db.store.set_control(&db.key(), &paused).await.unwrap();
    inbox.accept_all(&pulse, quick()).await;
    db.publish(5..6).await;
    db.wait_status("v2-success", 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn closing_finishes_calls_in_flight_and_hands_back_the_rest() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.publish(0..3000).await;
    let (pulse, release) = (db.pulse().await, CancellationToken::new());
    // The quick calls make it read ahead of the slow ones.
    let (held, seen) = (release.clone(), inbox.clone());
    let answer = move |_| {
        let (held, calls) = (held.clone(), seen.calls().len());
        async move {
            if calls > 100 {
                held.cancelled().await;
            }
            Ok(())
        }
    };
    inbox.subscribe(&pulse, quick(), answer).await;
    inbox.wait_calls(116).await;
    let closing = tokio::spawn(async move { pulse.close().await });
    until_equal("the lease to be held", false, async || {
        db.subscription().await.lease.is_held(db.store.now())
    })
    .await;
    release.cancel();
    closing.await.unwrap();

    assert_eq!(
        db.count("deliveries", doc! {"status": "v2-success"}).await,
        inbox.calls().len() as u64
    );
    assert_eq!(
        db.count("deliveries", doc! {"status": {"$ne": "v2-success"}, "attempt": {"$ne": 0}}).await,
        0
    );
    assert_eq!(db.count("workers", doc! {}).await, 0);
}

#[tokio::test]
async fn a_handler_can_close_its_own_client() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.publish(0..3).await;
    let pulse = db.pulse().await;
    let own = pulse.clone();
    let close = move |_| {
        let pulse = own.clone();
        async move {
            pulse.close().await;
            pulse.publish("receipts", &1).await?;
            Ok(())
        }
    };
    inbox.subscribe(&pulse, quick().max_concurrency(1), close).await;
    db.wait_status("v2-success", 1).await;
    pulse.close().await;
    assert_eq!(inbox.calls().len(), 1);
    assert_matches!(pulse.publish(TOPIC, &1).await, Err(Error::Closed));
}

#[tokio::test]
async fn events_wait_between_an_unsubscribe_and_the_next_subscribe() {
    let (db, before, after) = (TestDb::new().await, Inbox::default(), Inbox::default());
    let pulse = db.pulse().await;
    let subscription = before.accept_all(&pulse, quick()).await;
    let twice = pulse.subscribe(quick(), async |_: Received<()>| Ok(())).await;
    assert!(matches!(twice, Err(Error::AlreadySubscribed(_))));
    subscription.unsubscribe().await;
    db.publish(0..3).await;
    after.accept_all(&pulse, quick()).await;
    db.wait_status("v2-success", 3).await;
    after.assert_once_each(0..3);
    assert_eq!(before.calls(), []);
}
