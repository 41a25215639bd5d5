use std::ops::Range;

use bson::{Document, doc};
use futures::TryStreamExt;
use mongodb::{Client, ClientSession, Collection, Database};
use pulse::{
    EventId, Listener, NewEvent, Options, Pulse,
    model::SubscriptionKey,
    store::{BACKLOG_COUNT_LIMIT, Backlog, Store, Subscription},
};

use super::{Inbox, Numbered, TOPIC, until_equal};

pub const GROUP: &str = "billing";

/// A database of one test's own.
pub struct TestDb {
    /// Names the database.
    pub uri: String,
    pub db: Database,
    pub store: Store,
    publisher: tokio::sync::OnceCell<Pulse>,
}

impl TestDb {
    /// On the server that all tests share.
    pub async fn new() -> Self {
        Self::sharded_on(doc! {"consumerGroup": 1, "eventId": "hashed"}).await
    }

    /// Ordering's unique index allows `deliveries` to be sharded by group alone.
    pub async fn for_ordering() -> Self {
        Self::sharded_on(doc! {"consumerGroup": 1}).await
    }

    /// Through a `mongos`, the deliveries are spread over both of its shards.
    async fn sharded_on(key: Document) -> Self {
        let uri = std::env::var("PULSE_TEST_MONGODB_URI");
        let test = Self::on(&uri.expect("run these through `make test-mongodb`")).await;
        let admin = test.db.client().database("admin");
        if admin.run_command(doc! {"hello": 1}).await.unwrap().contains_key("msg") {
            let deliveries = test.collection("deliveries").namespace().to_string();
            let mut from = doc! {"consumerGroup": GROUP};
            if key.contains_key("eventId") {
                from.insert("eventId", 0i64);
            }
            // A shard gives away one range at a time.
            static MOVING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
            let _turn = MOVING.lock().await;
            for command in [
                doc! {"enableSharding": test.db.name(), "primaryShard": "a"},
                doc! {"shardCollection": &deliveries, "key": &key},
                doc! {"split": &deliveries, "middle": &from},
                doc! {"moveRange": &deliveries, "min": &from, "toShard": "b"},
            ] {
                // On a busy machine, a shard may give up on a lock after a millisecond.
                super::eventually("sharding", async || admin.run_command(command.clone()).await)
                    .await;
            }
        }
        test
    }

    /// `server` has the form `mongodb://HOSTS/?OPTIONS`.
    pub async fn on(server: &str) -> Self {
        let name = format!("test_{}", uuid::Uuid::now_v7().simple());
        // The name lets a fail point pick out this test's connections.
        let uri = server.replacen("/?", &format!("/{name}?appName={name}&"), 1);
        let db = Client::with_uri_str(server).await.unwrap().database(&name);
        let store = Store::open(db.client().clone(), &name, "orionjs.pulse").await.unwrap();
        Self { uri, db, store, publisher: Default::default() }
    }

    /// A new client of the group [`GROUP`]: one replica.
    pub async fn pulse(&self) -> Pulse {
        Pulse::connect(Options::new(&self.uri, GROUP)).await.unwrap()
    }

    pub async fn publisher(&self) -> &Pulse {
        let connect = async || Pulse::connect(Options::new(&self.uri, "shop")).await.unwrap();
        self.publisher.get_or_init(connect).await
    }

    /// Publishes `{"n": N}` to [`TOPIC`] for each number, in order.
    pub async fn publish(&self, numbers: Range<u32>) -> Vec<EventId> {
        self.publish_to(TOPIC, numbers).await
    }

    pub async fn publish_to(&self, topic: &str, numbers: Range<u32>) -> Vec<EventId> {
        let events = numbers.map(|n| NewEvent::new(topic, &Numbered { n }).unwrap());
        self.publisher().await.publish_many(events).await.unwrap()
    }

    /// Stamps an event in a transaction that is left open.
    pub async fn begin_publish(&self, n: u32) -> ClientSession {
        let pulse = self.publisher().await;
        let mut session = pulse.client().start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        let event = NewEvent::new(TOPIC, &Numbered { n }).unwrap();
        pulse.publish_in(&mut session, [event]).await.unwrap();
        session
    }

    /// `events`, `subscriptions`, `deliveries`, `workers` or `history`.
    pub fn collection(&self, suffix: &str) -> Collection<Document> {
        self.db.collection(&format!("orionjs.pulse.{suffix}"))
    }

    /// In `deliveries`, this and [`Self::count`] see only the deliveries that a consumer gets.
    pub async fn find(&self, suffix: &str, filter: Document) -> Vec<Document> {
        self.collection(suffix)
            .find(real_only(suffix, filter))
            .await
            .unwrap()
            .try_collect()
            .await
            .unwrap()
    }

    /// A success list counts as one delivery for each of its events.
    pub async fn count(&self, suffix: &str, filter: Document) -> u64 {
        let each = doc! {"$cond": ["$successList", {"$size": "$eventIds"}, 1]};
        let pipeline = [
            doc! {"$match": real_only(suffix, filter)},
            doc! {"$group": {"_id": null, "count": {"$sum": each}}},
        ];
        let mut sums = self.collection(suffix).aggregate(pipeline).await.unwrap();
        sums.try_next().await.unwrap().map_or(0, |sum| sum.get_i32("count").unwrap() as u64)
    }

    pub async fn delivery(&self, event: &EventId) -> Document {
        let filter = doc! {"$or": [{"eventId": event}, {"eventIds": event}]};
        self.find("deliveries", filter).await.pop().expect("no delivery")
    }

    /// Waits until exactly this many deliveries have the status, such as `v2-success`.
    pub async fn wait_status(&self, status: &str, count: u64) {
        until_equal(status, count, async || self.count("deliveries", doc! {"status": status}).await)
            .await
    }

    pub fn key(&self) -> SubscriptionKey {
        SubscriptionKey::new(GROUP, TOPIC)
    }

    pub async fn subscription(&self) -> Subscription {
        self.store.subscription(&self.key()).await.unwrap().expect("no subscription")
    }

    pub async fn backlog(&self) -> Backlog {
        self.store.backlog(&self.subscription().await, BACKLOG_COUNT_LIMIT).await.unwrap()
    }

    /// Waits until the stored cursor is at this event.
    pub async fn wait_cursor(&self, event: &EventId) {
        until_equal("the cursor", event.clone(), async || self.subscription().await.cursor.event_id)
            .await
    }

    /// Leaves pending deliveries up to this event, and no worker.
    pub async fn discover_only(&self, listener: Listener, through: &EventId) {
        let pulse = self.pulse().await;
        Inbox::default().accept_all(&pulse, Listener { paused: true, ..listener }).await;
        self.wait_cursor(through).await;
        pulse.close().await;
    }

    /// The `pulse` command, pointed at this database.
    pub fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_pulse"));
        command.args(args).env("PULSE_MONGODB_URI", &self.uri).kill_on_drop(true);
        command
    }
}

/// Leaves out the copies of dead letters' events, and the events that are presumed done.
fn real_only(suffix: &str, filter: Document) -> Document {
    let real = doc! {"status": {"$ne": "event-copy"}, "presumedDone": null};
    if suffix == "deliveries" {
        doc! {"$and": [filter, real]}
    } else {
        filter
    }
}

/// Each collection and index keeps a file open in the server.
impl Drop for TestDb {
    fn drop(&mut self) {
        let (uri, name) =
            (format!("{}&serverSelectionTimeoutMS=500", self.uri), self.db.name().to_owned());
        let drop_database =
            async move { Client::with_uri_str(uri).await?.database(&name).drop().await };
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime().block_on(drop_database).ok());
    }
}
