//! A canary's part in the runtime.

use bson::doc;
use pulse::{
    HandlerError, Received,
    consumer::{Consumer, ConsumerOptions},
    store::Control,
};

use crate::support::*;

#[tokio::test]
async fn a_canary_gets_a_share_at_low_load_and_its_failures_cost_nothing() {
    for listener in [quick(), quick().ordered(true)] {
        let (db, stable, tried) =
            (TestDb::for_ordering().await, Inbox::default(), Inbox::default());
        let pulse = db.pulse().await;
        db.store
            .declare_subscription(&db.key(), &listener.clone().max_retries(0).settings)
            .await
            .unwrap();
        let control =
            Control { paused: false, canary_revision: Some("new".into()), sink_is_untried: false };
        db.store.set_control(&db.key(), &control).await.unwrap();

        let record = tried.clone();
        let reject = pulse::handler(None, move |event: Received<Numbered>| {
            record.record(&event);
            std::future::ready(Err(HandlerError::reject("a bad release")))
        });
        let options =
            ConsumerOptions { canary: true, revision: Some("new".into()), ..Default::default() };
        let canary =
            Consumer::start(db.store.clone(), db.key(), options, Some(reject)).await.unwrap();
        stable.accept_all(&pulse, listener.max_retries(0)).await;

        let mut published = 0;
        eventually("the canary to have had 6 events", async || {
            db.publish(published..published + 1).await;
            published += 1;
            stable.wait_calls(published as usize).await;
            if tried.calls().len() >= 6 { Ok(()) } else { Err(tried.calls().len()) }
        })
        .await;
        db.wait_status("v2-success", published.into()).await;
        stable.assert_once_each(0..published);
        assert_eq!(db.count("deliveries", doc! {"finalAttempt": 1}).await, u64::from(published));
        assert!(tried.numbers().is_sorted_by(|a, b| a < b), "it tried an event twice");
        assert_eq!(
            (canary.report().leader, canary.report().failures),
            (false, tried.calls().len() as i64)
        );
    }
}

#[tokio::test]
async fn a_canarys_crash_is_refunded() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let id = db.publish(0..1).await.remove(0);
    db.discover_only(quick().max_retries(0), &id).await;
    let long_ago = bson::DateTime::from_millis(0);
    let left_by_canary = doc! {"$set": {
        "status": "v2-processing", "attempt": 1, "lockToken": "t", "canaryToken": "t",
        "startedAt": long_ago, "lockedUntil": long_ago,
    }};
    db.collection("deliveries").update_many(doc! {}, left_by_canary).await.unwrap();
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, quick().max_retries(0)).await;
    db.wait_status("v2-success", 1).await;
    assert_eq!(inbox.calls(), [(0, 1)]);
}
