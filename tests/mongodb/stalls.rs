//! Service resumes after connections stall, a leader gets stuck or dies, or a collection is dropped.
//!
//! A stall costs a call's whole deadline, so the cases of one kind run side by side in one test.
//! With `--nocapture`, each prints how long it took to recover.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bson::doc;
use futures::future::{BoxFuture, join_all};
use pulse::{
    NewEvent, Options, Pulse, Received,
    consumer::{Call, Handler},
    model::Verdict,
};
use serde_json::{Value, json};

use crate::support::*;

// Texts by which the proxy knows a request.
const READ_OF_EVENTS: &str = "orionjs.pulse.events";
const LEASE_RENEWAL: &str = "discoveryLockedUntil";
const OUTCOME: &str = "endedAt";
const COMMIT: &str = "commitTransaction";
const INSERT: &str = "insert";

async fn timed<T>(case: &str, recovery: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let result = recovery.await;
    println!("{case}: {:.1?}", began.elapsed());
    result
}

/// A worker that leads, reaches MongoDB through a proxy, and has delivered the event 0.
struct Leader {
    worker: WorkerProcess,
    proxy: Proxy,
    sink: Sink,
    manifest: Value,
    db: TestDb,
}

impl Leader {
    async fn start() -> Self {
        Self::on(TestDb::new().await, json!({})).await
    }

    /// Under at-most-once, an event's delivery is stored in a transaction before its call.
    async fn with_transactions(server: &Servers) -> Self {
        Self::on(TestDb::on(&server.uri).await, json!({"delivery": "at-most-once"})).await
    }

    async fn on(db: TestDb, mut spec: Value) -> Self {
        let (proxy, sink) = (Proxy::start(&db.uri).await, Sink::accepting().await);
        spec["sink"] = json!({"url": sink.url()});
        let manifest = db.manifest(spec);
        let ids = db.publish(0..1).await;
        let worker = start_worker(&manifest, &proxy.uri);
        db.wait_status("v2-success", 1).await;
        db.wait_cursor(&ids[0]).await;
        Self { worker, proxy, sink, manifest, db }
    }

    /// Another worker, which does not use the proxy and has another `appName`.
    async fn replica(&self) -> WorkerProcess {
        let replica = start_worker(&self.manifest, &self.db.uri.replace("appName=", "appName=r"));
        replica.wait_ready().await;
        replica
    }

    /// Publishes an event, and waits until its success is stored.
    async fn delivers(&self, n: u32) {
        let id = self.db.publish(n..n + 1).await.remove(0);
        let done = doc! {"$or": [{"eventId": &id}, {"eventIds": &id}], "status": "v2-success"};
        until_equal("successes", 1, async || self.db.find("deliveries", done.clone()).await.len())
            .await;
        assert!(self.sink.requests().iter().any(|request| request.n() == n));
    }

    async fn stall_at(&self, request: &'static str) {
        self.proxy.stall_requests(1, request);
        self.db.publish(1..2).await;
        self.proxy.wait_stalled(1).await;
    }

    async fn recovers(&self, case: &str) {
        timed(case, async {
            self.delivers(2).await;
            self.db.wait_status("v2-success", 3).await;
            wait_logged(&self.worker, "MongoDB is slow to answer").await;
            // A leader goes on for a while without renewing its lease, so this is checked again.
            self.delivers(3).await;
        })
        .await;
        assert_eq!(self.worker.get("/healthz").await.0, 200);
    }
}

fn start_worker(manifest: &Value, uri: &str) -> WorkerProcess {
    WorkerProcess::start(std::slice::from_ref(manifest), &[("mongodb/uri", uri)], |_| {})
}

async fn wait_logged(worker: &WorkerProcess, text: &str) {
    eventually(text, async || worker.log().contains(text).then_some(()).ok_or("no such line")).await
}

/// MongoDB itself ends no transaction here within a test's patience.
async fn server_with_long_transactions() -> Servers {
    let server = Servers::replica_set(1).await;
    server.admin(doc! {"setParameter": 1, "transactionLifetimeLimitSeconds": 3600}).await;
    server
}

#[tokio::test]
async fn a_worker_outlasts_stalled_connections_and_can_be_stopped_during_them() {
    let one_stalls = [READ_OF_EVENTS, LEASE_RENEWAL, OUTCOME].map(async |request| {
        let leader = Leader::start().await;
        leader.stall_at(request).await;
        leader.recovers(&format!("one connection stalls at {request}")).await;
    });
    let stalls: [(_, fn(&Proxy)); 2] = [
        ("all connections stall", Proxy::stall_open_connections),
        ("all pooled connections stall", Proxy::stall_pooled_connections),
    ];
    let all_stall = stalls.map(async |(case, stall)| {
        let leader = Leader::start().await;
        stall(&leader.proxy);
        leader.db.publish(1..2).await;
        leader.recovers(case).await;
    });
    let transaction_stalls = async {
        let server = server_with_long_transactions().await;
        let leader = Leader::with_transactions(&server).await;
        leader.stall_at(COMMIT).await;
        leader.recovers("a connection stalls in a transaction").await;
    };
    let stopped = [READ_OF_EVENTS, LEASE_RENEWAL, OUTCOME].map(async |request| {
        let mut leader = Leader::start().await;
        leader.stall_at(request).await;
        timed(&format!("SIGTERM after a stall at {request}"), leader.worker.terminate()).await;
    });
    let mongodb_is_down = async {
        let Leader { worker, proxy, db: _db, .. } = Leader::start().await;
        drop(proxy);
        wait_logged(&worker, "giving up the discovery lease").await;
        assert_eq!(worker.get("/healthz").await, (200, "ok\n".into()));
    };
    tokio::join!(
        join_all(one_stalls),
        join_all(all_stall),
        transaction_stalls,
        join_all(stopped),
        mongodb_is_down
    );
}

#[tokio::test]
async fn the_gateway_and_the_library_publish_again_after_two_connections_stall() {
    let gateway = async {
        const TOKEN: &str = "the-token-of-the-shop";
        let db = TestDb::new().await;
        let proxy = Proxy::start(&db.uri).await;
        let gateway = WorkerProcess::gateway(&proxy.uri, &format!("shop {TOKEN}"), &[]);
        let url =
            format!("http://{}/v1/topics/{TOPIC}/events", gateway.address_of("the API").await);
        let publish = async || {
            let post = reqwest::Client::new().post(&url).bearer_auth(TOKEN);
            let post = post.header("content-type", "application/json").body("1");
            post.send().await.unwrap().status() == 201
        };
        publishes_again("the gateway", &proxy, publish).await;
        assert!(db.count("events", doc! {}).await >= 2);
    };
    let library = async {
        let db = TestDb::new().await;
        let proxy = Proxy::start(&db.uri).await;
        let pulse = Pulse::connect(Options::new(&proxy.uri, GROUP)).await.unwrap();
        let mut earlier = pulse.client().start_session().await.unwrap();
        publishes_again("the library", &proxy, async || pulse.publish(TOPIC, &1).await.is_ok())
            .await;
        for session in [&mut earlier, &mut pulse.client().start_session().await.unwrap()] {
            session.start_transaction().await.unwrap();
            pulse.publish_in(session, [NewEvent::new("later", &1).unwrap()]).await.unwrap();
            session.commit_transaction().await.unwrap();
        }
        assert_eq!(db.count("events", doc! {"topic": "later"}).await, 2);
    };
    tokio::join!(gateway, library);
}

/// A publisher has two writes in flight at most, so two stalls hold up every caller.
async fn publishes_again(case: &str, proxy: &Proxy, publish: impl AsyncFn() -> bool) {
    assert!(publish().await);
    proxy.stall_requests(2, INSERT);
    let second = async {
        proxy.wait_stalled(1).await;
        publish().await
    };
    let later = async {
        proxy.wait_stalled(2).await;
        timed(case, until_equal("a publish to succeed", true, &publish)).await
    };
    let all = async { tokio::join!(publish(), second, later) };
    let ended = tokio::time::timeout(PATIENCE, all).await;
    assert_eq!(ended.ok(), Some((false, false, ())), "{case}");
}

#[tokio::test]
async fn a_replica_takes_over_from_a_leader_that_keeps_failing_or_dies_in_a_transaction() {
    let server = server_with_long_transactions().await;
    let keeps_failing = async {
        let leader = Leader::on(TestDb::on(&server.uri).await, json!({})).await;
        let replica = leader.replica().await;
        let data = doc! {
            "failCommands": ["find"], "errorCode": 8, "appName": leader.db.db.name(),
            "namespace": leader.db.collection("events").namespace().to_string(),
        };
        let fail = doc! {"configureFailPoint": "failCommand", "mode": "alwaysOn", "data": data};
        server.admin(fail).await;
        timed("discovery keeps failing", leader.delivers(1)).await;
        assert!(leader.worker.log().contains("giving up the discovery lease"));
        assert!(replica.log().contains("leading discovery"));
    };
    let dies = async {
        let leader = Leader::with_transactions(&server).await;
        let _replica = leader.replica().await;
        leader.stall_at(COMMIT).await;
        leader.worker.signal("KILL");
        timed("the leader dies in a transaction", leader.delivers(2)).await;
        leader.db.wait_status("v2-success", 3).await;
        assert_eq!(leader.sink.requests().len(), 3);
    };
    tokio::join!(keeps_failing, dies);
}

#[tokio::test]
async fn delivery_goes_on_after_the_events_collection_is_dropped() {
    let (db, inbox) = (TestDb::new().await, Inbox::default());
    let mut listener = quick();
    listener.tuning.cleanup_interval = Duration::from_hours(1);
    let pulse = db.pulse().await;
    inbox.accept_all(&pulse, listener).await;
    db.publish(0..1).await;
    inbox.wait_calls(1).await;
    db.collection("events").drop().await.unwrap();
    db.publish(1..2).await;
    timed("events is dropped", inbox.wait_calls(2)).await;
    inbox.assert_once_each(0..2);
}

/// A panic in a call is only a failed attempt, but one in `takes_batches` crashes the call's task.
struct CrashesOnce {
    inner: Arc<dyn Handler>,
    has_crashed: AtomicBool,
}

impl Handler for CrashesOnce {
    fn call<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Verdict> {
        self.inner.call(call)
    }

    fn takes_batches(&self) -> bool {
        assert!(self.has_crashed.swap(true, Relaxed), "this panic is part of the test");
        false
    }
}

#[tokio::test]
async fn a_consumer_starts_again_after_one_of_its_tasks_has_crashed() {
    let db = TestDb::new().await;
    let inner = pulse::handler(None, async |_: Received<Numbered>| Ok(()));
    let handler = Arc::new(CrashesOnce { inner, has_crashed: false.into() });
    let mut listener = quick();
    listener.tuning.lock_timeout = Duration::from_secs(2);
    let pulse = db.pulse().await;
    pulse.subscribe_handler(handler.clone(), listener).await.unwrap();
    db.publish(0..1).await;
    db.wait_status("v2-success", 1).await;
    assert!(handler.has_crashed.load(Relaxed));
    db.publish(1..2).await;
    db.wait_status("v2-success", 2).await;
    pulse.close().await;
}
