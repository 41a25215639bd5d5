use std::process::Stdio;

use bson::doc;
use pulse::{model::Trouble, store::WorkerReport};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{column, node_databases::load};
use crate::support::{Inbox, TestDb, eventually, quick};

#[tokio::test]
async fn status_shows_the_backlog_the_last_error_and_then_the_worker() {
    let db = TestDb::new().await;
    db.publish(0..4).await;
    db.consume_all(quick(), |n| n == 2).await;
    db.publish(4..9).await;
    let status = db.json(&["status"]).await["subscriptions"][0].take();
    assert_eq!((&status["state"], &status["leader"]), (&json!("Unserved"), &Value::Null));
    assert_eq!(
        (&status["backlog"]["total"], &status["backlog"]["deadLetters"]),
        (&json!(5), &json!(1))
    );
    assert!(status["backlog"]["oldestEventTime"].is_string());
    assert!(status["lastError"]["message"].as_str().unwrap().ends_with("No price ($) for 2"));

    let pulse = db.pulse().await;
    Inbox::default().accept_all(&pulse, quick()).await;
    eventually("a leading worker and no backlog", async || {
        let it = db.json(&["status"]).await["subscriptions"][0].take();
        let moving = ["publishedPerSecond", "deliveredPerSecond"]
            .iter()
            .all(|rate| it[rate].as_f64().unwrap() > 0.0);
        let led = it["leader"].is_string() && it["leader"] == it["workers"][0]["name"];
        if moving && led && it["state"] == "Running" && it["backlog"]["total"] == 0 {
            Ok(())
        } else {
            Err(it)
        }
    })
    .await;
}

#[tokio::test]
async fn status_reads_a_database_of_node_and_one_bad_document_hides_no_other() {
    let db = load("4.5.14").await;
    let states = db.json(&["status", "--group", "billing"]).await;
    assert_eq!(
        column(&states["subscriptions"], "state"),
        ["Unserved", "MigrationRequired", "Unserved"]
    );
    db.run(&["status", "--group", "biling"]).await.fails("no subscription");
    let broken = doc! {"$set": {"maxRetries": "many"}};
    db.collection("subscriptions")
        .update_one(doc! {"topic": "sms.requested"}, broken)
        .await
        .unwrap();
    assert_eq!(db.run(&["status"]).await.fails("mailer/sms.requested").out.lines().count(), 6);
}

#[tokio::test]
async fn a_watch_follows_the_backlog_and_ends_quietly_when_its_reader_does() {
    let db = TestDb::new().await;
    db.consume_all(quick(), |_| false).await;
    let mut command = db.command(&["status", "--watch", "--interval", "100ms"]);
    let mut watch = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut wait_for = async |text: &str| {
        for _ in 0..2000 {
            if lines.next_line().await.unwrap().unwrap().contains(text) {
                return;
            }
        }
        panic!("no line held {text}");
    };
    wait_for("▁▁ 0").await;
    db.publish(0..7).await;
    wait_for("█ 7").await;
    drop(lines);
    let ended = watch.wait_with_output().await.unwrap();
    assert_eq!((ended.status.code(), ended.stderr), (Some(0), Vec::new()));
}

#[tokio::test]
async fn status_shows_what_workers_report_and_a_canary_only_while_it_runs() {
    let db = TestDb::new().await;
    let pulse = db.pulse().await;
    let plain = Inbox::default().accept_all(&pulse, quick()).await.report();
    pulse.close().await;
    let named = doc! {"$set": {"control.canaryRevision": "new"}};
    db.collection("subscriptions").update_one(doc! {}, named).await.unwrap();
    let status_with = async |report: WorkerReport| {
        db.store.save_report(&db.key(), &report).await.unwrap();
        let status = db.json(&["status"]).await["subscriptions"][0].take();
        json!([status["state"], status["lastError"]["message"], status["rollout"]])
    };

    let throttled =
        WorkerReport { throttled: true, last_error: Some("HTTP 429".into()), ..plain.clone() };
    assert_eq!(status_with(throttled.clone()).await, json!(["Throttled", "HTTP 429", null]));
    let rejecting = Some(Trouble { since: db.store.now(), cause: "HTTP 422".into() });
    let rejecting = WorkerReport { rejecting, ..throttled };
    assert_eq!(status_with(rejecting).await, json!(["Rejecting", "HTTP 422", null]));
    let canary = WorkerReport { canary: true, revision: Some("new".into()), ..plain };
    assert_eq!(status_with(canary).await, json!(["Running", null, "Canary"]));
}
