use bson::{Bson, DateTime, doc};
use pulse::{
    admin::{AttemptStatus, History, HistoryQuery},
    model::json::Plain,
    store::{HISTORY_BUDGET, IndexSet},
};
use serde_json::{Value, json};

use super::{column, node_databases};
use crate::support::{TestDb, quick};

fn plain(extended: &Value) -> Value {
    let value = node_databases::shifted(Bson::try_from(extended.clone()).unwrap());
    json!(Plain(bson::RawBson::try_from(value).unwrap().as_raw_bson_ref()))
}

#[tokio::test]
async fn history_gives_the_same_records_as_node() {
    let db = node_databases::load("4.5.14").await;
    let calls = node_databases::json("4.5.14", "history-find.json");
    assert_eq!(calls.as_array().unwrap().len(), 5);
    for call in calls.as_array().unwrap() {
        let mut args = vec!["history".to_owned()];
        for (name, value) in plain(&call["options"]).as_object().unwrap() {
            args.push(format!(
                "--{}",
                name.replace("consumerGroup", "group").replace("lockState", "lock-state")
            ));
            args.push(value.as_str().map_or(value.to_string(), Into::into));
        }
        let args: Vec<_> = args.iter().map(String::as_str).collect();
        assert_eq!(db.json(&args).await, plain(&call["result"]), "{args:?}");
    }
}

#[tokio::test]
async fn one_event_is_followed_through_every_group_and_into_its_batch() {
    let db = node_databases::load("4.5.18").await;
    let story = db.json(&["history", "--event", "01a2d695-750e-71a3-ad55-d702850fb326"]).await;
    assert_eq!(story["event"]["topic"], "order.paid");
    assert_eq!(column(&story["groups"], "consumerGroup"), ["analytics", "billing"]);
    assert_eq!(column(&story["groups"], "state"), ["Delivered", "Queued"]);
    let story = db.json(&["history", "--event", "01a2d695-8d75-7396-8aca-8857f347400a"]).await;
    assert_eq!(column(&story["groups"], "state"), ["Undiscovered", "Undiscovered"]);

    let batch = db
        .find("deliveries", doc! {"eventIds.2": {"$exists": true}, "status": "v2-pending"})
        .await
        .remove(0);
    let member = batch.get_array("eventIds").unwrap()[0].as_str().unwrap();
    let story = db.json(&["history", "--event", member]).await;
    assert_eq!(story["records"][0]["deliveryId"], batch.get_str("_id").unwrap());
    assert_eq!(story["records"][0]["eventCount"], 3);
    db.run(&["history", "--event", "nothing"]).await.fails("no trace");
}

#[tokio::test]
async fn stored_text_cannot_steer_the_terminal() {
    let db = TestDb::new().await;
    let id = db.publish(0..1).await.remove(0);
    db.consume_all(quick(), |_| true).await;
    let hostile =
        doc! {"name": "E", "code": "handler_error", "message": "a\u{1b}[2Jb", "stack": "\u{9b}c\r"};
    let update = doc! {"$set": {"error": &hostile, "attempts.0.error": &hostile}};
    db.collection("deliveries").update_one(doc! {}, update).await.unwrap();
    for args in [
        &["history"][..],
        &["status"],
        &["dead-letters", "list"],
        &["dead-letters", "show", "--id", id.as_str()],
    ] {
        let shown = db.run(&super::on_pair(args)).await.ok();
        assert!(
            shown.contains(r"a\u{1b}[2Jb") && !shown.contains(['\u{1b}', '\u{9b}', '\r']),
            "{shown}"
        );
    }
}

/// More deliveries than one search reads, made by the server, a millisecond apart.
#[tokio::test]
async fn a_search_of_very_many_deliveries_is_bounded_and_still_finds_and_pages() {
    const TOTAL: i64 = 3 * HISTORY_BUDGET as i64;
    let db = TestDb::new().await;
    let id =
        |n: i64| format!("{:08x}-{:04x}-7000-8000-000000000000", (1 << 24) + (n >> 16), n & 0xffff);
    let delivery = |n: i64| {
        let (status, outcome) =
            if n == 5 { ("v2-error", "error") } else { ("v2-success", "success") };
        let time = DateTime::from_millis((1 << 40) + n);
        bson::rawdoc! {
            "_id": id(n), "eventId": id(n), "consumerGroup": "g", "topic": "t", "status": status,
            "eventSequence": bson::Timestamp { time: 1, increment: n as u32 },
            "attempts": [{"_id": id(n) + "1", "attempt": 1, "status": outcome, "createdAt": time}],
        }
    };
    db.collection("deliveries")
        .clone_with_type::<bson::RawDocumentBuf>()
        .insert_many((0..TOTAL).map(delivery))
        .await
        .unwrap();
    db.store.create_indexes(IndexSet::Unordered).await.unwrap();
    let history = History::new(db.store.clone());

    db.db.run_command(doc! {"profile": 2}).await.unwrap();
    let errors = history
        .find(HistoryQuery { status: Some(AttemptStatus::Error), ..Default::default() })
        .await
        .unwrap();
    assert_eq!(
        (errors.records.len(), &errors.records[0].delivery_id, errors.partial),
        (1, &id(5), true)
    );
    let mut profile =
        db.db.collection::<bson::Document>("system.profile").find(doc! {}).await.unwrap();
    let mut examined = 0;
    while profile.advance().await.unwrap() {
        examined += profile.current().get_i32("docsExamined").unwrap_or(0) as u64;
    }
    assert!((1..=2 * HISTORY_BUDGET + 10).contains(&examined), "{examined}");

    let deep = HistoryQuery { cursor: Some(id(100)), limit: Some(3), ..Default::default() };
    let by_time = HistoryQuery {
        to: Some(DateTime::from_millis((1 << 40) + 99)),
        cursor: None,
        ..deep.clone()
    };
    for query in [deep, by_time] {
        let found = history.find(query).await.unwrap().records.into_iter().map(|it| it.delivery_id);
        assert_eq!(found.collect::<Vec<_>>(), [id(99), id(98), id(97)]);
    }
}
