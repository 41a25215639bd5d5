//! Many quiet subscriptions in one process share their queries, and miss nothing by it.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use futures::{StreamExt, TryStreamExt, future::join_all};
use pulse::{Listener, model::SubscriptionKey};
use serde_json::json;

use crate::support::*;

const TOPICS: usize = 20;

fn topics() -> impl Iterator<Item = String> {
    (0..TOPICS).map(|number| format!("topic-{number}"))
}

/// Waits until the lease of this topic has been renewed so many more times, which is every 3 s.
async fn wait_renewals(db: &TestDb, topic: &str, times: usize) {
    let until = async || {
        let stored = db.find("subscriptions", doc! {"consumerGroup": GROUP, "topic": topic}).await;
        *stored[0].get_datetime("discoveryLockedUntil").unwrap()
    };
    for _ in 0..times {
        let before: DateTime = until().await;
        until_equal("a renewal", true, async || until().await > before).await;
    }
}

async fn wait_one_stream_with(db: &TestDb, topic: &str) {
    let open = doc! {"cursor.originatingCommand.$db": db.db.name(), "cursor.tailable": true};
    let stages = [doc! {"$currentOp": {"idleCursors": true}}, doc! {"$match": open}];
    eventually("one stream with the new topic", async || {
        let found = db.db.client().database("admin").aggregate(stages.clone()).await.unwrap();
        match &found.try_collect::<Vec<_>>().await.unwrap()[..] {
            [only] if only.to_string().contains(&format!("{topic:?}")) => Ok(()),
            others => Err(others.len()),
        }
    })
    .await;
}

/// The commands that the database gets from Pulse while `work` runs.
async fn commands_during(db: &TestDb, work: impl Future<Output = ()>) -> Vec<Document> {
    let profile = db.db.collection::<Document>("system.profile");
    profile.drop().await.unwrap();
    db.db.run_command(doc! {"profile": 2}).await.unwrap();
    work.await;
    db.db.run_command(doc! {"profile": 0}).await.unwrap();
    profile.find(doc! {"appName": db.db.name()}).await.unwrap().try_collect().await.unwrap()
}

/// Two replicas run two groups on twenty topics, with default settings.
async fn forty_subscriptions_cost_less_than_one_command_each(db: TestDb) {
    let sink = Sink::accepting().await;
    let manifest = |(group, topic): (&str, String)| {
        let sink = json!({"url": sink.url()});
        db.manifest(
            json!({"consumerGroup": group, "topic": topic, "sink": sink, "pollIntervalMs": null}),
        )
    };
    let pairs = [GROUP, "audit"].into_iter().flat_map(|group| topics().map(move |it| (group, it)));
    let manifests: Vec<_> = pairs.map(manifest).collect();
    let workers =
        [0, 1].map(|_| WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |_| {}));
    join_all(workers.iter().map(WorkerProcess::wait_ready)).await;

    // Each subscription alone would send about twenty commands in this time.
    eventually("fewer commands than subscriptions, in each replica", async || {
        let commands = commands_during(&db, wait_renewals(&db, "topic-0", 2)).await;
        assert_eq!(commands.iter().find(|it| it.contains_key("errMsg")), None);
        if commands.len() < 2 * manifests.len() { Ok(()) } else { Err(commands.len()) }
    })
    .await;

    // More than a shared poll reads at once, in front of a lone event.
    db.publish_to("topic-0", 0..150).await;
    db.publish_to("topic-9", 150..151).await;
    let mut numbers: Vec<_> = sink.wait_requests(302).await.iter().map(Request::n).collect();
    numbers.sort();
    assert!(numbers.into_iter().eq((0..151).flat_map(|n| [n, n])));
}

#[tokio::test]
async fn quiet_subscriptions_share_their_commands() {
    forty_subscriptions_cost_less_than_one_command_each(TestDb::new().await).await;
}

#[tokio::test]
async fn they_do_so_on_a_standalone_server_too() {
    let server = Servers::standalone().await;
    forty_subscriptions_cost_less_than_one_command_each(TestDb::on(&server.uri).await).await;
}

#[tokio::test]
async fn polling_serves_an_account_that_may_not_open_a_change_stream() {
    let (server, sink) = tokio::join!(Servers::replica_set(1), Sink::accepting());
    let db = TestDb::on(&server.uri).await;
    let events = db.collection("events").namespace().to_string();
    let refusal = doc! {"failCommands": ["aggregate"], "errorCode": 13, "namespace": events};
    server
        .admin(doc! {"configureFailPoint": "failCommand", "mode": "alwaysOn", "data": refusal})
        .await;
    let spec = |topic| json!({"topic": topic, "sink": {"url": sink.url()}, "pollIntervalMs": null});
    let manifests = ["a", "b"].map(|topic| db.manifest(spec(topic)));
    let worker = WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |_| {});
    until_equal("the refusal", true, async || {
        worker.log().contains("may not open a change stream")
    })
    .await;
    db.publish_to("b", 0..1).await;
    sink.wait_requests(1).await;
}

#[tokio::test]
async fn one_stream_wakes_subscriptions_that_would_not_poll_and_follows_a_new_one() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    let subscribe = async |topic| {
        let mut listener = Listener::new(topic).from_earliest();
        listener.tuning.poll_interval = Duration::from_hours(1);
        inbox.accept_all(&pulse, listener).await;
    };
    subscribe("a").await;
    for (n, topic) in (0..).step_by(2).zip(["b", "c"]) {
        subscribe(topic).await;
        wait_one_stream_with(&db, topic).await;
        // Polls are frequent just after a stream has opened.
        wait_renewals(&db, "a", 3).await;
        db.publish_to("a", n..n + 1).await;
        db.publish_to(topic, n + 1..n + 2).await;
        inbox.wait_calls(n as usize + 2).await;
    }
}

#[tokio::test]
async fn a_topic_that_joins_the_stream_costs_the_others_no_query_of_their_own() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    let mut joined = 0;
    let mut join = async || {
        joined += 1;
        let topic = format!("topic-{joined}");
        inbox.accept_all(&pulse, Listener::new(&topic)).await;
        topic
    };
    join().await;
    let first = &db.find("subscriptions", doc! {}).await[0];
    let [settled, cursor] = ["settledSequence", "cursorSequence"].map(|it| first.get(it).unwrap());
    assert_eq!(settled, cursor, "a new subscription has something to sweep");
    // The first topic has reads of its own at its start.
    eventually("a join during which the first topic is not read alone", async || {
        let commands = commands_during(&db, async {
            let topic = join().await;
            wait_one_stream_with(&db, &topic).await;
            wait_renewals(&db, "topic-1", 1).await;
        });
        let filters = commands.await.into_iter().filter_map(|it| {
            let find = it.get_document("command").ok()?;
            find.get_str("find").ok().filter(|name| name.ends_with("events"))?;
            Some(find.get_document("filter").ok()?.to_string())
        });
        let (alone, shared): (Vec<_>, Vec<_>) = filters
            .filter(|it| it.contains("\"topic-1\""))
            .partition(|it| !it.contains("\"topic-2\""));
        if alone.is_empty() && !shared.is_empty() { Ok(()) } else { Err(alone.join("\n")) }
    })
    .await;
}

#[tokio::test]
async fn a_subscription_whose_document_is_locked_costs_the_others_no_lease() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let pulse = db.pulse().await;
    // The shared write comes to "a" first.
    let [_, free] =
        [inbox.accept_all(&pulse, "a".into()).await, inbox.accept_all(&pulse, "b".into()).await];
    wait_renewals(&db, "b", 2).await;
    let token = async || {
        db.store.subscription(&SubscriptionKey::new(GROUP, "b")).await.unwrap().unwrap().lease.token
    };
    let (before, mut session) = (token().await, db.db.client().start_session().await.unwrap());
    eventually("a lock on the document", async || {
        session.abort_transaction().await.ok();
        session.start_transaction().await.unwrap();
        let subscriptions = db.collection("subscriptions");
        subscriptions
            .update_one(doc! {"topic": "a"}, doc! {"$set": {"held": true}})
            .session(&mut session)
            .await
    })
    .await;
    wait_renewals(&db, "b", 4).await;
    assert!(free.report().leader && token().await == before);

    // The shared writes that were blocked now come to "b", with the times at which they were sent.
    let renewal_of_b = doc! {"$match": {
        "documentKey._id": db.find("subscriptions", doc! {"topic": "b"}).await[0].get("_id"),
        "updateDescription.updatedFields.discoveryLockedUntil": {"$exists": true},
    }};
    let subscriptions = db.collection("subscriptions");
    let renewals = subscriptions.watch().pipeline([renewal_of_b]).await.unwrap();
    wait_renewals(&db, "b", 1).await;
    session.commit_transaction().await.expect("the lock was held until now");
    let ends = renewals.map_ok(|it| {
        *it.update_description.unwrap().updated_fields.get_datetime("discoveryLockedUntil").unwrap()
    });
    let ends: Vec<_> = ends.take(3).try_collect().await.unwrap();
    assert!(ends.is_sorted(), "a lease was shortened: {ends:?}");

    // A lease from before the server's clock was set back is the only one to be shortened.
    let hours_ahead = |hours| DateTime::now().saturating_add_duration(Duration::from_hours(hours));
    let lengthen = doc! {"$set": {"discoveryLockedUntil": hours_ahead(2)}};
    subscriptions.update_one(doc! {"topic": "b"}, lengthen).await.unwrap();
    let usual = doc! {"topic": "b", "discoveryLockedUntil": {"$lt": hours_ahead(1)}};
    until_equal("leases of usual length", 1, async || {
        db.find("subscriptions", usual.clone()).await.len()
    })
    .await;
    assert_eq!(token().await, before);
}
