//! Stores the events of many tasks in few writes.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::{
    grouping::write_in_groups,
    store::{Error, EventDocument, Result, Store},
};

/// The most that waits to be written or is being written. Further callers wait for room.
const QUEUE_BYTES: usize = 32 << 20;
/// What an event takes in the queue besides its document.
const OVERHEAD_BYTES: usize = 256;

type Answer = Result<Vec<Result<bool>>>;
type Request = (Vec<EventDocument>, oneshot::Sender<Answer>, OwnedSemaphorePermit);

/// Clones share one queue.
#[derive(Clone)]
pub struct Publisher {
    queue: mpsc::UnboundedSender<Request>,
    room: Arc<Semaphore>,
    closing: CancellationToken,
    closed: CancellationToken,
}

impl Publisher {
    pub fn new(store: Store) -> Self {
        let (queue, requests) = mpsc::unbounded_channel();
        let (closing, closed) = (CancellationToken::new(), CancellationToken::new());
        let (close, done) = (closing.clone().cancelled_owned(), closed.clone().drop_guard());
        let store = Arc::new(store);
        tokio::spawn(async move {
            write_in_groups(requests, close, |group| write(store.clone(), group)).await;
            drop(done);
        });
        Self { queue, room: Arc::new(Semaphore::new(QUEUE_BYTES)), closing, closed }
    }

    /// Answers as [`Store::insert_events`] does, after a majority write. If the caller stops
    /// waiting, the events are still stored, unless the queue had no room for them yet.
    pub async fn publish(&self, events: Vec<EventDocument>) -> Answer {
        let bytes: usize = events.iter().map(|event| event.size() + OVERHEAD_BYTES).sum();
        let room = self.room.clone().acquire_many_owned(bytes.clamp(1, QUEUE_BYTES) as u32);
        let (room, (reply, answer)) = (room.await.map_err(|_| Error::Closed)?, oneshot::channel());
        self.queue.send((events, reply, room)).map_err(|_| Error::Closed)?;
        answer.await.map_err(|_| Error::Closed)?
    }

    /// Refuses further events, and returns when those accepted are written.
    pub async fn close(&self) {
        self.closing.cancel();
        self.closed.cancelled().await;
    }
}

async fn write(store: Arc<Store>, requests: Vec<Request>) {
    let (mut events, mut replies) = (Vec::new(), Vec::new());
    for (own, reply, room) in requests {
        replies.push((own.len(), reply, room));
        events.extend(own);
    }
    let mut results = store.insert_events(&events).await.map(Vec::into_iter);
    for (count, reply, _room) in replies {
        let answer = match &mut results {
            Ok(results) => Ok(results.take(count).collect()),
            Err(error) => Err(error.clone()),
        };
        reply.send(answer).ok();
    }
}
