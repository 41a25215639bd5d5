//! Events that expire while no worker runs.

use bson::{DateTime, doc};
use serde_json::json;

use crate::support::{TestEnv, eventually, insert_events};

#[tokio::test]
async fn the_operator_alone_counts_the_events_that_expire_while_owed() {
    let env = TestEnv::start("expiry").await;
    env.subscribe("orders", json!({"workers": {"replicas": 0}})).await;
    insert_events(&env.db, "orders", 0..8).await;
    // A short retention makes the checks frequent. These times keep the TTL monitor away meanwhile.
    let in_an_hour = DateTime::now().saturating_add_millis(3_600_000);
    let brief = doc! {"createdAt": in_an_hour, "expiresAt": in_an_hour.saturating_add_millis(4000)};
    let events = env.db.collection::<()>("orionjs.pulse.events");
    events.update_many(doc! {}, doc! {"$set": brief}).await.unwrap();
    eventually("the events to be counted", async || {
        let stored = env.stored_subscription("orders").await.unwrap_or_default();
        let counted = stored.get_document("expiryCheck").and_then(|check| check.get_i64("events"));
        if counted.is_ok_and(|events| events == 8) { Ok(()) } else { Err(stored) }
    })
    .await;

    events.delete_many(doc! {}).await.unwrap();
    let counted = |psub: &serde_json::Value| psub["status"]["backlog"]["expired"]["events"] == 8;
    env.wait_for("orders", "a loss of 8 events", counted).await;
    let message = env.wait_condition("orders", "BacklogHealthy", "False", "EventsExpired").await;
    assert!(message.contains("8 events"), "{message}");
    env.wait_event("orders", "EventsExpired").await;
}
