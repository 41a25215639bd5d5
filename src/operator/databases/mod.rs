//! One client for each database, shared by its subscriptions, with limits of its own so that a slow
//! database delays no other.

mod indexes;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use self::indexes::IndexWork;
use super::cached::Cached;
use super::plan::{Load, Problem};
use crate::store::{self, CALL_DEADLINE, Connection, Error, Overview, Store};

/// Each takes a connection, and the polls of many resources need no more.
const CALLS_IN_FLIGHT: usize = 6;
/// Longer than any wait between two passes over many resources.
const UNUSED_AFTER: Duration = Duration::from_mins(2);

/// The reason of the problem when MongoDB does not answer.
pub const UNREACHABLE: &str = "DatabaseUnreachable";

pub struct Databases {
    allow_ambient_credentials: bool,
    /// With when each was last asked for. A rotated Secret makes a new entry.
    open: Mutex<HashMap<Connection, (Instant, Arc<Database>)>>,
}

pub struct Database {
    connection: Connection,
    store: OnceLock<Store>,
    connecting: Cached<Result<Store, Problem>>,
    in_flight: Semaphore,
    last_answer: Mutex<Instant>,
    /// For unordered subscriptions, and for ordered ones.
    indexes: [IndexWork; 2],
    overview: Cached<Result<Arc<Overview>, Problem>>,
    load: Cached<Load>,
    /// No resource has been deleted since the last search for canaries that have lost theirs.
    pub searched_for_orphans: AtomicBool,
}

impl Databases {
    pub fn new(allow_ambient_credentials: bool) -> Self {
        Self { allow_ambient_credentials, open: Mutex::default() }
    }

    pub fn get(&self, mut connection: Connection) -> Arc<Database> {
        connection.allow_ambient_credentials = self.allow_ambient_credentials;
        let mut open = self.open.lock();
        let (asked, database) = open.entry(connection).or_insert_with_key(|connection| {
            let database = Database {
                connection: connection.clone(),
                store: OnceLock::new(),
                connecting: Cached::default(),
                in_flight: Semaphore::new(CALLS_IN_FLIGHT),
                last_answer: Mutex::new(Instant::now()),
                indexes: Default::default(),
                overview: Cached::default(),
                load: Cached::default(),
                searched_for_orphans: AtomicBool::new(false),
            };
            (Instant::now(), Arc::new(database))
        });
        *asked = Instant::now();
        database.clone()
    }

    pub fn connected(&self) -> Vec<Arc<Database>> {
        let open = self.open.lock();
        let databases = open.values().map(|(_, database)| database);
        databases.filter(|database| database.store.get().is_some()).cloned().collect()
    }

    pub fn close_unused(&self) {
        self.open.lock().retain(|_, (asked, _)| asked.elapsed() < UNUSED_AFTER);
    }
}

impl Database {
    pub fn collection_prefix(&self) -> &str {
        &self.connection.collection_prefix
    }

    /// Runs `work` when its turn comes. The store gives each of its calls a deadline.
    pub fn call<'a, T, F>(
        &'a self,
        work: impl FnOnce(Store) -> F + Send + 'a,
    ) -> BoxFuture<'a, Result<T, Problem>>
    where
        F: Future<Output = store::Result<T>> + Send,
    {
        Box::pin(async move {
            let store = self.store().await?;
            // A long queue is no fault while it moves.
            let mut turn = pin!(self.in_flight.acquire());
            let _turn = loop {
                match timeout(CALL_DEADLINE, &mut turn).await {
                    Ok(turn) => break turn,
                    Err(_) if self.last_answer.lock().elapsed() >= CALL_DEADLINE => {
                        return Err(Error::NoAnswer(CALL_DEADLINE).into());
                    }
                    Err(_) => {}
                }
            };
            self.note_answer(Box::pin(work(store)).await)
        })
    }

    pub async fn overview(
        &self,
        cluster: &str,
        max_age: Duration,
    ) -> Result<Arc<Overview>, Problem> {
        let read = self.call(|store| async move { store.overview(cluster).await.map(Arc::new) });
        self.overview.get(max_age, read).await
    }

    /// What the account may not read is left out.
    pub async fn load(&self) -> Load {
        let read = self.call(|store| async move {
            Ok(Load {
                queued_operations: store.queued_operations().await.ok(),
                replication_lag_seconds: store.replication_lag_seconds().await.ok(),
            })
        });
        self.load.get(Duration::from_millis(500), async { read.await.unwrap_or_default() }).await
    }

    pub async fn store(&self) -> Result<Store, Problem> {
        if let Some(store) = self.store.get() {
            return Ok(store.clone());
        }
        let connect = async {
            if let Some(store) = self.store.get() {
                return Ok(store.clone());
            }
            let store = self.note_answer(Box::pin(Store::connect(&self.connection)).await)?;
            Ok(self.store.get_or_init(|| store).clone())
        };
        self.connecting.get(Duration::from_secs(2), connect).await
    }

    fn note_answer<T>(&self, result: store::Result<T>) -> Result<T, Problem> {
        if !matches!(result, Err(Error::Unreachable(_) | Error::NoAnswer(_))) {
            *self.last_answer.lock() = Instant::now();
        }
        result.map_err(Problem::from)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::BadUri(_)
            | Error::NoDatabase
            | Error::AmbientCredentials(_)
            | Error::Tls(_)
            | Error::Invalid(_) => Self::stalled("InvalidConnection", message),
            Error::IncompatibleIndex { .. } => Self::stalled("IncompatibleIndex", message),
            Error::MigrationRequired(_) => Self::stalled("MigrationRequired", message),
            Error::BatchesNeedTransactions => Self::stalled("InvalidSpec", message),
            Error::NoStamps => Self::stalled("UnsupportedServer", message),
            Error::Undecodable(_) => {
                Self::stalled("DocumentUnreadable", format!("{message}; mend it in MongoDB"))
            }
            Error::Unreachable(_) | Error::NoAnswer(_) => Self::waiting(UNREACHABLE, message),
            Error::LoginRefused(_) => Self::waiting("AuthenticationFailed", message),
            Error::Unauthorized(_) => Self::waiting("Unauthorized", message),
            _ => Self::waiting(
                "DatabaseError",
                format!("{message}; if this lasts, read MongoDB's log"),
            ),
        }
    }
}
