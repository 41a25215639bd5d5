//! Stores the events of many tasks in few writes.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::grouping::write_in_groups;
use crate::store::{Error, EventDocument, Result, Store};

type Answer = Result<Vec<Result<bool>>>;
type Request = (Vec<EventDocument>, oneshot::Sender<Answer>);

/// Clones share one queue. It holds only what callers are waiting for, so they bound it.
#[derive(Clone)]
pub struct Publisher {
    queue: mpsc::UnboundedSender<Request>,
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
        Self { queue, closing, closed }
    }

    /// Answers as [`Store::insert_events`] does, after a majority write. Cancel-safe: the events
    /// are stored even if the caller stops waiting.
    pub async fn publish(&self, events: Vec<EventDocument>) -> Answer {
        let (reply, answer) = oneshot::channel();
        self.queue.send((events, reply)).map_err(|_| Error::Closed)?;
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
    for (own, reply) in requests {
        replies.push((own.len(), reply));
        events.extend(own);
    }
    let mut results = store.insert_events(&events).await.map(Vec::into_iter);
    for (count, reply) in replies {
        let answer = match &mut results {
            Ok(results) => Ok(results.take(count).collect()),
            Err(error) => Err(error.clone()),
        };
        reply.send(answer).ok();
    }
}
