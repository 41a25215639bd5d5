//! An outage is not poison, and poison is not an outage.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bson::doc;
use pulse::{HandlerError, Received};

use crate::support::*;

type Fail = fn() -> HandlerError;

const FAILED_ATTEMPT: Fail = || "500".into();
const REJECTION: Fail = || HandlerError::reject("400");
const NOT_SENT: Fail = || HandlerError::unavailable("refused");

#[tokio::test]
async fn a_handler_that_fails_for_everything_costs_no_retries() {
    for (fail, listener) in [
        (FAILED_ATTEMPT, quick().max_retries(0)),
        (REJECTION, quick()),
        (NOT_SENT, quick().at_most_once()),
    ] {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        db.publish(0..500).await;
        let (pulse, mended) = (db.pulse().await, Arc::new(AtomicBool::new(false)));
        let works = mended.clone();
        let answer =
            move |_| std::future::ready(if works.load(Relaxed) { Ok(()) } else { Err(fail()) });
        let subscription = inbox.subscribe(&pulse, listener, answer).await;
        eventually("an outage", async || subscription.report().outage.ok_or("none")).await;
        inbox.wait_calls(inbox.calls().len() + 2).await;
        assert!(subscription.report().failures > 0, "a canary would pass for idle");
        assert!(inbox.calls().len() < 200, "it went on calling: {:?}", inbox.calls());
        eventually("the outage in a stored report", async || {
            db.store
                .worker_reports(&db.key())
                .await
                .unwrap()
                .pop()
                .and_then(|it| it.outage)
                .ok_or("none")
        })
        .await;

        mended.store(true, Relaxed);
        db.wait_status("v2-success", 500).await;
        assert_eq!(db.count("deliveries", doc! {"finalAttempt": 1}).await, 500);
        assert_eq!(subscription.report().outage, None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn good_events_flow_past_a_run_of_poison_and_all_the_poison_ends_dead() {
    // The second run is longer than the look-ahead. It takes a few good events to tell it from luck.
    for (fail, poison, good) in [(FAILED_ATTEMPT, 1000, 10), (REJECTION, 2500, 5)] {
        let (db, inbox) = (TestDb::new().await, Inbox::default());
        db.publish(0..poison + good).await;
        let pulse = db.pulse().await;
        let answer = move |event: Received<Numbered>| {
            std::future::ready(if event.data.n < poison { Err(fail()) } else { Ok(()) })
        };
        inbox.subscribe(&pulse, quick(), answer).await;
        db.wait_status("v2-success", good.into()).await;
        db.wait_status("v2-error", poison.into()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn poison_among_good_events_uses_up_exactly_its_retries() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    db.publish(0..1000).await;
    let pulse = db.pulse().await;
    let answer = async |event: Received<Numbered>| {
        if event.data.n % 10 == 3 { Err(FAILED_ATTEMPT()) } else { Ok(()) }
    };
    inbox.subscribe(&pulse, quick(), answer).await;
    db.wait_status("v2-success", 900).await;
    db.wait_status("v2-error", 100).await;
    assert_eq!(db.count("deliveries", doc! {"status": "v2-error", "finalAttempt": 4}).await, 100);
}

#[tokio::test]
async fn an_outage_is_no_longer_reported_once_another_replica_has_drained_the_backlog() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let (first, second) = (db.pulse().await, db.pulse().await);
    let failing = inbox.subscribe(&first, quick(), async |_| Err("down".into())).await;
    db.publish(0..10).await;
    until_equal("an outage", true, async || failing.report().outage.is_some()).await;
    inbox.accept_all(&second, quick()).await;
    db.wait_status("v2-success", 10).await;
    until_equal("an outage", false, async || failing.report().outage.is_some()).await;
}
