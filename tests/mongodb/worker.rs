//! `pulse worker -f`.

use std::collections::HashSet;

use bson::doc;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_manifest_delivers_what_the_command_line_publishes() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let mut worker = db.worker(json!({"sink": {"url": sink.url()}, "offsetReset": "latest"}));
    worker.wait_ready().await;
    let publish = db.command(&["publish", TOPIC, "--data", r#"{"n": 7}"#, "--id", "e-7"]).output();
    assert!(publish.await.unwrap().status.success());

    let request = sink.wait_requests(1).await.remove(0);
    let sent =
        ["ce-specversion", "ce-id", "ce-type", "content-type"].map(|name| request.header(name));
    assert_eq!(
        (sent, request.json()),
        (["1.0", "e-7", TOPIC, "application/json"], json!({"n": 7}))
    );
    db.wait_status("v2-success", 1).await;
    let metrics = worker.get("/metrics").await.1;
    let line = r#"pulse_worker_events_delivered_total{consumer_group="billing",topic="orders"} 1"#;
    assert!(metrics.lines().any(|it| it == line), "{metrics}");
    worker.terminate().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_under_load_repeats_no_event() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let start = || db.worker(json!({"sink": {"url": sink.url()}}));
    let (mut workers, mut published) = ([start(), start()], 0);
    for restart in 0..4 {
        db.publish(published..published + 2000).await;
        sink.wait_requests(published as usize + 300).await;
        published += 2000;
        let replacement = start();
        workers[restart % 2].wait_ready().await;
        std::mem::replace(&mut workers[restart % 2], replacement).terminate().await;
    }
    db.wait_status("v2-success", published.into()).await;
    let calls: Vec<_> = sink.requests().iter().map(Request::n).collect();
    assert_eq!((calls.len(), HashSet::<_>::from_iter(&calls).len()), (8000, 8000));
    assert_eq!(db.count("deliveries", doc! {"finalAttempt": {"$ne": 1}}).await, 0);
}

#[tokio::test]
async fn with_no_sink_a_worker_only_discovers() {
    let db = TestDb::new().await;
    let ids = db.publish(0..3).await;
    let _worker = db.worker(json!({}));
    db.wait_status("v2-pending", 3).await;
    db.wait_cursor(&ids[2]).await;
    assert_eq!(db.count("deliveries", doc! {"attempt": 0}).await, 3);
}

#[tokio::test]
async fn bad_input_is_an_error_that_names_its_cause_and_no_credential() {
    let db = TestDb::new().await;
    db.store.declare_subscription(&db.key(), &quick().settings).await.unwrap();
    let wrong_password = db.uri.replace("://", "://user:hunter2@");
    let unheard = tokio::net::TcpSocket::new_v4().unwrap();
    unheard.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let unreachable = format!(
        "mongodb://u:hunter2@{}/a?serverSelectionTimeoutMS=200",
        unheard.local_addr().unwrap()
    );
    for (secret, spec, cause) in [
        (("other/uri", "hunter2"), json!({}), "there is no Secret"),
        (("mongodb/url", "hunter2"), json!({}), "does not exist"),
        (("mongodb/uri", "http://u:hunter2@127.0.0.1/a"), json!({}), "URI is not valid"),
        (("mongodb/uri", "mongodb://u:hunter2@127.0.0.1"), json!({}), "names no database"),
        (("mongodb/uri", &wrong_password), json!({}), "refused the login"),
        (("mongodb/uri", &unreachable), json!({}), "cannot be reached"),
        (("mongodb/uri", &db.uri), json!({"maxRetries": 90}), "schedule is impossible"),
        (("mongodb/uri", &db.uri), json!({"maxRetries": 4}), "maxRetries is 4 (stored: 3)"),
    ] {
        let mut worker = WorkerProcess::start(&[db.manifest(spec)], &[secret], |_| {});
        assert_eq!(worker.exit().await.code(), Some(1));
        let log = worker.log();
        assert!(log.lines().last().unwrap().contains(cause) && !log.contains("hunter2"), "{log}");
    }
}

#[tokio::test]
async fn a_broken_subscription_holds_up_no_other_and_heals_when_mended() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let sound = db.manifest(json!({"sink": {"url": sink.url()}}));
    let later = json!({"secretRef": {"name": "later"}});
    let broken = db
        .manifest(json!({"sink": {"url": sink.url()}, "consumerGroup": "mail", "mongodb": later}));
    let worker = WorkerProcess::start(&[broken, sound], &[("mongodb/uri", &db.uri)], |_| {});
    db.publish(0..1).await;
    sink.wait_requests(1).await;
    let problem = "mail/orders: mongodb.secretRef: there is no Secret \"later\"\n";
    until_equal("/readyz", (503, problem.into()), async || worker.get("/readyz").await).await;

    worker.set_secret("later/uri", &db.uri);
    worker.wait_ready().await;
    assert_eq!(sink.wait_requests(2).await[1].header("pulse-consumer-group"), "mail");

    // Once it runs, a Secret that breaks leaves it running.
    worker.set_secret("later/uri", "no URI");
    until_equal("the complaint", true, async || worker.log().contains("URI is not valid")).await;
    db.publish(1..2).await;
    sink.wait_requests(4).await;
    worker.wait_ready().await;
}

#[tokio::test]
async fn the_worker_count_caps_the_calls_of_all_subscriptions() {
    let (db, calls) = (TestDb::new().await, std::sync::Arc::new(tokio::sync::Semaphore::new(2)));
    let within_the_cap = move |_| {
        let permit = calls.clone().try_acquire_owned();
        async move {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            permit.map(drop).map_err(|_| axum::http::StatusCode::BAD_REQUEST)
        }
    };
    let sink = Sink::start(within_the_cap).await;
    db.publish(0..20).await;
    let manifests = ["a", "b"]
        .map(|group| db.manifest(json!({"consumerGroup": group, "sink": {"url": sink.url()}})));
    let _worker = WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |command| {
        command.arg("--worker-count=2");
    });
    db.wait_status("v2-success", 40).await;
    assert_eq!(sink.requests().len(), 40);
}

#[tokio::test]
async fn it_prints_its_resource_definition_and_its_completions() {
    let db = TestDb::new().await;
    let printed =
        async |args| String::from_utf8(db.command(args).output().await.unwrap().stdout).unwrap();
    assert_eq!(
        printed(&["crd"]).await.trim_end(),
        include_str!("../../crds/pulsesubscriptions.yaml").trim_end()
    );
    assert!(printed(&["completions", "bash"]).await.contains("dead-letters"));
}

#[tokio::test]
async fn a_manifest_can_name_its_key_and_its_database_and_be_paused() {
    let db = TestDb::new().await;
    let uri_of_another = db.uri.replacen(db.db.name(), "another", 1);
    let mongodb = json!({"secretRef": {"name": "mongodb", "key": "url"}, "database": db.db.name()});
    let manifest = db.manifest(json!({"mongodb": mongodb, "paused": true}));
    let _worker = WorkerProcess::start(&[manifest], &[("mongodb/url", &uri_of_another)], |_| {});
    until_equal("paused", Some(true), async || {
        db.store.worker_reports(&db.key()).await.unwrap().pop().map(|report| report.paused)
    })
    .await;
}

#[tokio::test]
async fn a_worker_has_a_change_stream_open_only_while_its_topic_is_active() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let _worker = db.worker(json!({"sink": {"url": sink.url()}}));
    let has_stream = async || {
        let open = bson::doc! {
            "ns": db.collection("events").namespace().to_string(), "cursor.tailable": true,
        };
        let stages =
            [bson::doc! {"$currentOp": {"idleCursors": true}}, bson::doc! {"$match": open}];
        let admin = db.db.client().database("admin");
        admin.aggregate(stages).await.unwrap().advance().await.unwrap()
    };
    let (mut published, began) = (0, std::time::Instant::now());
    until_equal("whether a stream is open", true, async || {
        let due = (began.elapsed().as_secs_f64() * 40.0) as u32 + 1;
        if due > published {
            db.publish(std::mem::replace(&mut published, due)..due).await;
        }
        has_stream().await
    })
    .await;
    until_equal("whether a stream is open", false, has_stream).await;
    db.publish(published..published + 1).await;
    db.wait_status("v2-success", u64::from(published) + 1).await;
}

#[tokio::test]
async fn the_members_of_a_pool_in_the_files_share_its_worker_count() {
    let db = TestDb::new().await;
    let (stuck, other) =
        (Sink::start(|_| std::future::pending::<()>()).await, Sink::accepting().await);
    let subscription = |topic, pool, sink: &Sink| {
        db.manifest(json!({"topic": topic, "workers": {"pool": pool}, "sink": {"url": sink.url()}}))
    };
    let pool = json!({
        "apiVersion": "pulse-operator.dev/v1alpha1", "kind": "PulseWorkerPool",
        "metadata": {"name": "small"}, "spec": {"workerCount": 3},
    });
    let members = [("a", "small", &stuck), ("b", "small", &stuck), ("c", "elsewhere", &other)];
    let members = members.map(|(topic, pool, sink)| subscription(topic, pool, sink));
    for topic in ["a", "b"] {
        db.publish_to(topic, 0..10).await;
    }
    let manifests = [&members[..], &[pool]].concat();
    let _worker = WorkerProcess::start(&manifests, &[("mongodb/uri", &db.uri)], |_| {});
    stuck.wait_requests(3).await;
    let has_deliveries = async || db.count("deliveries", bson::doc! {}).await >= 20;
    until_equal("deliveries of all their events", true, has_deliveries).await;
    db.publish_to("c", 0..10).await;
    other.wait_requests(10).await;
    assert_eq!(stuck.requests().len(), 3);
}
