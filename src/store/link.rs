//! The one way in which the store talks to MongoDB. Every call has a deadline, and may be cancelled.
//!
//! The driver has no time-out of its own, and its futures must not be dropped. So each call runs in
//! a task, and the caller waits for that task's answer. A call that misses its deadline may have
//! met a connection that has stalled without closing, and the idle connections beside it may have
//! stalled too. Later calls therefore use a new client.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use mongodb::{Client, Database};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Connection, Error, Result, connection::guarantees};

/// Longer than the waits for a server and for a majority, whose errors say more.
pub const CALL_DEADLINE: Duration = Duration::from_secs(20);
/// For a count that a person has asked for, which may read a whole topic.
pub(super) const LONG_CALL_DEADLINE: Duration = Duration::from_mins(10);

/// A client that cannot be replaced takes no inserts while those past their deadline hold this much.
const MOST_ABANDONED_BYTES: usize = 32 << 20;

pub(super) struct Link {
    /// How to make another client. Absent where the caller brought the client, which then cannot be
    /// replaced.
    origin: Option<Connection>,
    /// The application may have started sessions on it, so it is kept.
    first: Arc<Pool>,
    current: Mutex<Arc<Pool>>,
    replacing: tokio::sync::Mutex<()>,
    /// The size of the documents in the calls that have missed their deadline and not yet ended.
    abandoned_bytes: Arc<AtomicUsize>,
}

/// One client, with its pool of connections.
pub(super) struct Pool {
    pub database: Database,
    /// Cancelled once nothing can start a call on this client any more.
    unused: CancellationToken,
    _cancel_on_drop: DropGuard,
}

impl Pool {
    fn new(client: &Client, database: &str) -> Arc<Self> {
        let (database, unused) =
            (client.database_with_options(database, guarantees()), CancellationToken::new());
        Arc::new(Self { database, _cancel_on_drop: unused.clone().drop_guard(), unused })
    }
}

impl Link {
    pub fn new(client: &Client, database: &str, origin: Option<Connection>) -> Arc<Self> {
        let first = Pool::new(client, database);
        Arc::new(Self {
            origin,
            current: first.clone().into(),
            first,
            replacing: Default::default(),
            abandoned_bytes: Default::default(),
        })
    }

    pub async fn open(origin: Connection) -> Result<Arc<Self>> {
        let (client, database) = (origin.client().await?, origin.database_name()?);
        Ok(Self::new(&client, &database, Some(origin)))
    }

    pub fn first_database(&self) -> &Database {
        &self.first.database
    }

    pub fn pool(&self) -> Arc<Pool> {
        self.current.lock().clone()
    }

    /// Makes one call, within the usual deadline. A write that fails may still be carried out.
    pub async fn call<T, Work>(self: &Arc<Self>, work: impl FnOnce(Database) -> Work) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = mongodb::error::Result<T>> + Send + 'static,
    {
        let pool = self.pool();
        let work = work(pool.database.clone());
        self.call_on(pool, CALL_DEADLINE, work).await
    }

    /// Runs `work`, which uses the client of `pool`.
    pub async fn call_on<T: Send + 'static>(
        self: &Arc<Self>,
        pool: Arc<Pool>,
        deadline: Duration,
        work: impl Future<Output = mongodb::error::Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.call_holding(pool, deadline, 0, work).await
    }

    /// The same, for `work` that holds `bytes` of documents until it ends. On a client that cannot be
    /// replaced it cannot be dropped either, so memory would grow for as long as MongoDB blocks.
    pub async fn call_holding<T: Send + 'static>(
        self: &Arc<Self>,
        pool: Arc<Pool>,
        deadline: Duration,
        bytes: usize,
        work: impl Future<Output = mongodb::error::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let abandoned = self.abandoned_bytes.clone();
        if bytes > 0 && self.origin.is_none() && abandoned.load(Relaxed) >= MOST_ABANDONED_BYTES {
            return Err(Error::NoAnswer(deadline));
        }
        let (link, (reply, answer)) = (self.clone(), oneshot::channel());
        // Boxed, because the driver's futures take tens of kilobytes each.
        let mut work = Box::pin(work);
        tokio::spawn(async move {
            let mut answered = timeout(deadline / 2, &mut work).await;
            if answered.is_err() {
                // The driver may yet recover by itself, and then nothing else would be logged.
                tracing::warn!(seconds = deadline.as_secs() / 2, "MongoDB is slow to answer");
                answered = timeout(deadline / 2, &mut work).await;
            }
            if let Ok(result) = answered {
                return drop(reply.send(result.map_err(Error::from)));
            }
            abandoned.fetch_add(bytes, Relaxed);
            // First, so that a caller who tries again at once gets the new client.
            timeout(Duration::from_secs(1), link.clone().replace(pool.clone())).await.ok();
            reply.send(Err(Error::NoAnswer(deadline))).ok();
            // Dropping the call closes its connection. That is safe once its client is out of use.
            let unused = pool.unused.clone();
            drop((link, pool));
            unused.run_until_cancelled(work).await;
            abandoned.fetch_sub(bytes, Relaxed);
        });
        answer.await.unwrap_or(Err(Error::Closed))
    }

    /// Goes on by itself if the caller stops waiting, since it may have to ask DNS.
    async fn replace(self: Arc<Self>, stalled: Arc<Pool>) {
        let replace = async move {
            let _one_at_a_time = self.replacing.lock().await;
            let Some(origin) = self.origin.as_ref().filter(|_| Arc::ptr_eq(&self.pool(), &stalled))
            else {
                return;
            };
            tracing::warn!("MongoDB did not answer a call in time; opening new connections");
            match origin.client().await {
                Ok(client) => *self.current.lock() = Pool::new(&client, stalled.database.name()),
                Err(error) => tracing::warn!(%error, "cannot open new connections to MongoDB"),
            }
        };
        tokio::spawn(replace).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[tokio::test]
    async fn a_brought_client_takes_no_inserts_while_abandoned_ones_hold_too_much() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let uri = format!("mongodb://{}", silent.local_addr().unwrap());
        let link = Link::new(&Client::with_uri_str(uri).await.unwrap(), "test", None);
        let (deadline, unblock) = (Duration::from_millis(20), CancellationToken::new());
        let answered = async |bytes| {
            link.call_holding(link.pool(), deadline, bytes, async { Ok(()) }).await.is_ok()
        };
        for _ in 0..2 {
            assert!(answered(1).await);
            let unblocked = unblock.clone().cancelled_owned();
            let blocked = async {
                unblocked.await;
                Ok(())
            };
            let call = link.call_holding(link.pool(), deadline, MOST_ABANDONED_BYTES / 2, blocked);
            assert_matches!(call.await, Err(Error::NoAnswer(_)));
        }
        assert_eq!((answered(1).await, answered(0).await), (false, true));
        unblock.cancel();
        tokio::time::sleep(deadline).await;
        assert!(answered(1).await);
    }
}
