//! A scenario's database: filling it, timing a drain, and MongoDB's load.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bson::{Document, doc};
use mongodb::{Collection, Database};
use pulse::{
    NewEvent, Options, Pulse,
    model::{Position, SubscriptionKey},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    knobs::scaled,
    support::{PATIENCE, Servers, until_equal},
};

pub const GROUP: &str = "bench";
pub const PAYLOAD_BYTES: usize = 200;
/// Calls in flight, unless a row says otherwise.
pub const CALLS: usize = 64;
pub const KEYS: usize = 50;

/// How much of a payload is text. The rest is its numbers and field names.
pub fn text_bytes(payload_bytes: usize) -> usize {
    payload_bytes - 30
}

pub fn payload(n: usize, bytes: usize) -> Value {
    // The text is random, so that compression does not make it smaller.
    let text = std::iter::repeat_with(fastrand::alphanumeric).take(text_bytes(bytes));
    json!({"n": n, "key": n % KEYS, "text": text.collect::<String>()})
}

pub fn micros_each(time: Duration, count: usize) -> f64 {
    time.as_secs_f64() * 1e6 / count as f64
}

/// Counts the events that a sink or a handler has accepted. Clones share the count.
#[derive(Clone, Default)]
pub struct Handled(Arc<AtomicUsize>);

impl Handled {
    pub fn add(&self, events: usize) {
        self.0.fetch_add(events, Relaxed);
    }

    async fn wait_for(&self, count: usize) {
        let (mut seen, mut changed) = (0, Instant::now());
        while seen < count {
            sleep(Duration::from_millis(5)).await;
            let now = self.0.load(Relaxed);
            if now > seen {
                (seen, changed) = (now, Instant::now());
            }
            assert!(changed.elapsed() < PATIENCE, "the drain stopped at {seen} of {count} events");
        }
    }

    /// Returns the count, and sets it to zero.
    fn take(&self) -> usize {
        self.0.swap(0, Relaxed)
    }
}

pub struct Backlog {
    pub topic: String,
    pub count: usize,
    last: Position,
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drain {
    /// Events a second.
    pub rate: f64,
    /// The store's CPU time for each event, in microseconds.
    pub store_micros: f64,
}

pub struct Lab {
    pub uri: String,
    pub db: Database,
    pub pulse: Pulse,
    _servers: Option<Servers>,
}

impl Lab {
    /// On the mongod that the scenarios share.
    pub async fn new() -> Self {
        let uri = std::env::var("PULSE_TEST_MONGODB_URI").expect("run this through `make bench`");
        Self::on(&uri, None).await
    }

    /// On a replica set that nothing else uses.
    pub async fn with_own_servers(members: usize) -> Self {
        let servers = Servers::replica_set(members).await;
        // The shared mongod has this setting too.
        servers.admin(doc! {"setParameter": 1, "diagnosticDataCollectionEnabled": false}).await;
        Self::on(&servers.uri.clone(), Some(servers)).await
    }

    async fn on(server: &str, servers: Option<Servers>) -> Self {
        let uri = server.replacen("/?", "/bench?", 1);
        let db = mongodb::Client::with_uri_str(&uri).await.unwrap().database("bench");
        db.drop().await.unwrap();
        let pulse = Pulse::connect(Options::new(&uri, "publisher")).await.unwrap();
        Self { pulse, uri, db, _servers: servers }
    }

    pub fn collection(&self, suffix: &str) -> Collection<Document> {
        self.db.collection(&format!("orionjs.pulse.{suffix}"))
    }

    /// Publishes `count` events of the usual size, or fewer as `BENCH_SCALE` says.
    pub async fn fill(&self, topic: &str, count: usize) -> Backlog {
        self.fill_with(topic, count, |n| payload(n, PAYLOAD_BYTES)).await
    }

    pub async fn fill_with(
        &self,
        topic: &str,
        count: usize,
        payload: impl Fn(usize) -> Value,
    ) -> Backlog {
        let (count, at_once) =
            (scaled(count), ((8 << 20) / payload(0).to_string().len()).min(5000));
        for first in (0..count).step_by(at_once) {
            let event = |n| NewEvent::new(topic, &payload(n)).unwrap();
            self.pulse.publish_many((first..count.min(first + at_once)).map(event)).await.unwrap();
        }
        let last = self.pulse.store().newest_position(topic).await.unwrap().unwrap();
        Backlog { topic: topic.into(), count, last }
    }

    /// Removes every subscription and delivery, and writes all to disk so that the next run does not.
    pub async fn reset(&self) {
        for suffix in ["subscriptions", "deliveries"] {
            self.collection(suffix).drop().await.unwrap();
        }
        self.pulse.store().create_indexes(pulse::store::IndexSet::Unordered).await.unwrap();
        self.admin(doc! {"fsync": 1}).await;
    }

    pub async fn admin(&self, command: Document) -> Document {
        self.db.client().database("admin").run_command(command).await.unwrap()
    }

    /// The CPU time that the primary has used, and the commands that it has run.
    pub async fn server_load(&self) -> (Duration, f64) {
        let status = self.admin(doc! {"serverStatus": 1}).await;
        let time = |name| status.get_document("extra_info").unwrap().get_i64(name).unwrap() as u64;
        let commands = status.get_document("network").unwrap().get_i64("numRequests").unwrap();
        (Duration::from_micros(time("user_time_us") + time("system_time_us")), commands as f64)
    }

    /// Commands a second, and mongod's CPU in percent, over the coming time.
    pub async fn load_over(&self, window: Duration) -> [f64; 2] {
        let before = self.server_load().await;
        sleep(window).await;
        let after = self.server_load().await;
        let cpu = (after.0 - before.0).div_duration_f64(window) * 100.0;
        [(after.1 - before.1) / window.as_secs_f64(), cpu]
    }

    pub async fn cpu_time(&self) -> Duration {
        self.server_load().await.0
    }

    /// Times a drain from when the first subscription exists until the last event is handled. The CPU
    /// time goes on until the cursors are stored.
    pub async fn time_drain(&self, backlogs: &[Backlog], handled: &Handled) -> Drain {
        let (subscriptions, called) = (self.collection("subscriptions"), Instant::now());
        while subscriptions.find_one(doc! {}).await.unwrap().is_none() {
            assert!(called.elapsed() < PATIENCE, "the consumer did not subscribe");
            sleep(Duration::from_millis(2)).await;
        }
        let (began, cpu_before) = (Instant::now(), self.cpu_time().await);
        let count = backlogs.iter().map(|it| it.count).sum();
        handled.wait_for(count).await;
        let rate = count as f64 / began.elapsed().as_secs_f64();
        for Backlog { topic, last, .. } in backlogs {
            let key = SubscriptionKey::new(GROUP, topic);
            let cursor =
                async || self.pulse.store().subscription(&key).await.unwrap().unwrap().cursor;
            until_equal("the cursor", last.clone(), cursor).await;
        }
        let store_micros = micros_each(self.cpu_time().await - cpu_before, count);
        let repeats = handled.take() - count;
        if repeats > 0 {
            eprintln!(
                "WARNING: {repeats} of {count} events were repeated, so the next rate is too high."
            );
        }
        Drain { rate, store_micros }
    }

    /// Waits until the cleanup has deleted every delivery. With a lag of 120 s and a cleanup each
    /// minute, that is about three minutes after the consumer started.
    pub async fn wait_for_cleanup(&self) {
        let (deliveries, began) = (self.collection("deliveries"), Instant::now());
        while deliveries.estimated_document_count().await.unwrap() > 0 {
            assert!(
                began.elapsed() < Duration::from_mins(10),
                "the cleanup left deliveries behind"
            );
            sleep(Duration::from_secs(1)).await;
        }
    }
}
