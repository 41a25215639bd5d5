//! A scenario's database: filling it, and timing a drain from what it holds.

use std::time::{Duration, Instant};

use bson::{Document, doc};
use mongodb::{Collection, Database};
use pulse::{NewEvent, Options, Pulse, model::SubscriptionKey};
use serde_json::{Value, json};

pub const GROUP: &str = "bench";
pub const PAYLOAD_BYTES: usize = 200;

pub fn payload(n: usize, bytes: usize) -> Value {
    // Random, so that compression does not flatter it.
    let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(bytes - 30).collect();
    json!({"n": n, "key": n % 64, "text": text})
}

pub struct Lab {
    pub uri: String,
    pub db: Database,
    pub pulse: Pulse,
}

impl Lab {
    pub async fn new() -> Self {
        let server =
            std::env::var("PULSE_TEST_MONGODB_URI").expect("run this through `make bench`");
        let uri = server.replacen("/?", "/bench?", 1);
        let db = mongodb::Client::with_uri_str(&uri).await.unwrap().database("bench");
        db.drop().await.unwrap();
        Self { pulse: Pulse::connect(Options::new(&uri, "publisher")).await.unwrap(), uri, db }
    }

    pub fn collection(&self, suffix: &str) -> Collection<Document> {
        self.db.collection(&format!("orionjs.pulse.{suffix}"))
    }

    pub async fn fill(&self, topic: &str, count: usize, bytes: usize) -> Backlog {
        let at_once = ((8 << 20) / bytes).min(5000);
        for first in (0..count).step_by(at_once) {
            let event = |n| NewEvent::new(topic, &payload(n, bytes)).unwrap();
            self.pulse.publish_many((first..count.min(first + at_once)).map(event)).await.unwrap();
        }
        Backlog { topic: topic.into(), count }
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

    /// The CPU time that mongod has used, and the commands that it has run.
    pub async fn server_load(&self) -> (Duration, f64) {
        let status = self.admin(doc! {"serverStatus": 1}).await;
        let time = |name| status.get_document("extra_info").unwrap().get_i64(name).unwrap() as u64;
        let commands = status.get_document("network").unwrap().get_i64("numRequests").unwrap();
        (Duration::from_micros(time("user_time_us") + time("system_time_us")), commands as f64)
    }

    /// Events a second, from when the first subscription exists until every outcome is stored.
    pub async fn time_drain(&self, backlogs: &[Backlog]) -> f64 {
        let store = self.pulse.store();
        let mut began = None;
        for Backlog { topic, .. } in backlogs {
            let (key, last) =
                (SubscriptionKey::new(GROUP, topic), store.newest_position(topic).await.unwrap());
            loop {
                if let Some(subscription) = store.subscription(&key).await.unwrap() {
                    began.get_or_insert_with(Instant::now);
                    if Some(&subscription.cursor) == last.as_ref()
                        && !self.has_open_deliveries(topic).await
                    {
                        break;
                    }
                }
                tokio::time::sleep(Duration::from_millis(if began.is_some() { 25 } else { 2 }))
                    .await;
            }
        }
        let rate = backlogs.iter().map(|it| it.count).sum::<usize>() as f64
            / began.unwrap().elapsed().as_secs_f64();
        let dead = doc! {"consumerGroup": GROUP, "topic": &backlogs[0].topic, "status": "v2-error"};
        assert_eq!(self.collection("deliveries").find_one(dead).await.unwrap(), None);
        rate
    }

    async fn has_open_deliveries(&self, topic: &str) -> bool {
        let open = doc! {"consumerGroup": GROUP, "topic": topic, "status": {"$in": ["v2-pending", "v2-processing"]}};
        let index =
            doc! {"consumerGroup": 1, "topic": 1, "status": 1, "eventSequence": 1, "eventId": 1};
        let deliveries = self.collection("deliveries");
        deliveries.find_one(open).hint(mongodb::options::Hint::Keys(index)).await.unwrap().is_some()
    }
}

#[derive(Clone)]
pub struct Backlog {
    pub topic: String,
    pub count: usize,
}
