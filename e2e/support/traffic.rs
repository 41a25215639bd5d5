//! Events that keep coming while a test does something else.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bson::{DateTime, Timestamp, doc};
use mongodb::Database;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Sink;

/// Each stream has its own million, so that several can share a sink.
static NEXT_FIRST: AtomicU64 = AtomicU64::new(1_000_000);

/// Publishes `{"n": N}` for each number, to any database and without starting a process.
pub async fn insert_events(db: &Database, topic: &str, numbers: Range<u64>) {
    let event = |n| {
        let (id, sequence) =
            (uuid::Uuid::now_v7().to_string(), Timestamp { time: 0, increment: 0 });
        doc! {"_id": id, "topic": topic, "data": {"n": n as i64}, "createdAt": DateTime::now(), "sequence": sequence}
    };
    db.collection("orionjs.pulse.events").insert_many(numbers.map(event)).await.unwrap();
}

pub struct Traffic {
    first: u64,
    next: Arc<AtomicU64>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Traffic {
    pub fn start(db: &Database, topic: &str, per_second: u32) -> Self {
        let first = NEXT_FIRST.fetch_add(1_000_000, Ordering::Relaxed);
        let (next, stop) = (Arc::new(AtomicU64::new(first)), CancellationToken::new());
        let (db, topic, counter, stopped) =
            (db.clone(), topic.to_owned(), next.clone(), stop.clone());
        let task = tokio::spawn(async move {
            while !stopped.is_cancelled() {
                let n = counter.fetch_add(1, Ordering::Relaxed);
                insert_events(&db, &topic, n..n + 1).await;
                tokio::time::sleep(Duration::from_secs(1) / per_second).await;
            }
        });
        Self { first, next, stop, task: AbortOnDropHandle::new(task) }
    }

    /// Waits until an event that is yet to be published has arrived, with all before it.
    pub async fn flows_to(&self, sink: &Sink) {
        sink.wait_accepted(self.first..self.next.load(Ordering::Relaxed) + 1).await;
    }

    /// Stops, and waits until every event has arrived.
    pub async fn none_lost(self, sink: &Sink) {
        self.flows_to(sink).await;
        self.stop.cancel();
        self.task.await.unwrap();
        sink.wait_accepted(self.first..self.next.load(Ordering::Relaxed)).await;
    }
}
