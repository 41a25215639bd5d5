//! Keeps one subscription running, and restarts it when its Secrets change.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Secrets, WorkerConfig};
use crate::{
    consumer::{Consumer, ConsumerOptions, Handler, Pool},
    model::{DeclaredSettings, Invalid, SubscriptionKey},
    sink::{HttpSink, SinkOptions},
    store::{Connection, Error, Result, Store},
};

/// How often Secrets are read again, and a failed start is repeated.
pub const SECRETS_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// One subscription for a worker to run.
#[derive(Clone)]
pub struct Assignment {
    pub config: WorkerConfig,
    /// Settings to apply by the version rules. Under the operator there are none.
    pub declared: Option<DeclaredSettings>,
    pub paused: bool,
    pub secrets: Secrets,
    /// Has a folder for each further Secret, with a file for each key.
    pub secrets_dir: Option<PathBuf>,
    /// Limits that it shares with some other subscriptions, in place of those of the whole process.
    pub pool: Option<Pool>,
}

/// What the runners of a process share.
pub(super) struct Context {
    handler: Option<Arc<dyn Handler>>,
    pool: Pool,
    stopping: CancellationToken,
    /// One client for each database, for as long as a subscription uses it.
    stores: Mutex<HashMap<Connection, Weak<OnceCell<Store>>>>,
}

impl Context {
    pub fn new(handler: Option<Arc<dyn Handler>>, pool: Pool, stopping: CancellationToken) -> Self {
        Self { handler, pool, stopping, stores: Mutex::default() }
    }

    fn store(&self, connection: &Connection) -> Arc<OnceCell<Store>> {
        let mut stores = self.stores.lock();
        stores.retain(|_, store| store.strong_count() > 0);
        let store = stores.get(connection).and_then(Weak::upgrade).unwrap_or_default();
        stores.insert(connection.clone(), Arc::downgrade(&store));
        store
    }
}

/// A configuration with its Secrets' values.
#[derive(PartialEq)]
struct Resolved {
    connection: Connection,
    sink: Option<SinkOptions>,
}

pub(super) struct Running {
    pub consumer: Consumer,
    resolved: Resolved,
    store: Arc<OnceCell<Store>>,
}

#[derive(Clone)]
pub(super) enum State {
    Starting,
    Failed(Error),
    Running(Arc<Running>),
}

pub(super) struct Runner {
    assignment: Assignment,
    context: Arc<Context>,
    state: watch::Sender<State>,
}

impl Runner {
    pub fn new(assignment: Assignment, context: Arc<Context>) -> Self {
        Self { assignment, context, state: watch::Sender::new(State::Starting) }
    }

    pub fn key(&self) -> &SubscriptionKey {
        &self.assignment.config.subscription
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub fn running(&self) -> Option<Arc<Running>> {
        match self.state() {
            State::Running(running) => Some(running),
            _ => None,
        }
    }

    /// Waits for the first try to start. `None` if it succeeded.
    pub async fn first_failure(&self) -> Option<(SubscriptionKey, Error)> {
        let mut state = self.state.subscribe();
        match &*state.wait_for(|state| !matches!(state, State::Starting)).await.ok()? {
            State::Failed(error) => Some((self.key().clone(), error.clone())),
            _ => None,
        }
    }

    pub async fn run(self: Arc<Self>) {
        let (stopping, retiring) = (&self.context.stopping, TaskTracker::new());
        let retire =
            |old: Arc<Running>| drop(retiring.spawn(async move { old.consumer.stop().await }));
        let mut logged = String::new();
        // Spawned, so that a stop need not wait for an index build or a dead server.
        while let Some(started) =
            stopping.run_until_cancelled(tokio::spawn(self.clone().start())).await
        {
            match started.unwrap_or_else(|panic| Err(Invalid::new("start", panic).into())) {
                Ok(None) => {}
                Ok(Some(running)) => {
                    tracing::info!(subscription = %self.key(), "running");
                    self.running().into_iter().for_each(retire);
                    self.state.send_replace(State::Running(Arc::new(running)));
                    logged.clear();
                }
                Err(error) => {
                    if logged != error.to_string() {
                        logged = error.to_string();
                        tracing::error!(subscription = %self.key(), %error, "cannot start");
                    }
                    // One that runs goes on with the Secrets that it has.
                    if self.running().is_none() {
                        self.state.send_replace(State::Failed(error));
                    }
                }
            }
            if stopping
                .run_until_cancelled(tokio::time::sleep(SECRETS_CHECK_INTERVAL))
                .await
                .is_none()
            {
                break;
            }
        }
        self.running().into_iter().for_each(retire);
        retiring.close();
        tokio::join!(retiring.wait(), self.end_canary());
    }

    /// A canary that stops says so in the subscription, because its resource may have been deleted
    /// while the operator is down. If the trial goes on, the operator sets the revision again.
    async fn end_canary(&self) {
        let config = &self.assignment.config;
        if config.canary
            && let Some(revision) = &config.revision
            && let Some(running) = self.running()
            && let Some(store) = running.store.get()
            && let Err(error) = store.end_canary(self.key(), revision).await
        {
            tracing::warn!(subscription = %self.key(), %error, "cannot record that the canary ended");
        }
    }

    /// `None` if what runs is up to date.
    async fn start(self: Arc<Self>) -> Result<Option<Running>> {
        let Assignment { config, declared, paused, pool, .. } = &self.assignment;
        let resolved = self.resolve()?;
        if self.running().is_some_and(|running| running.resolved == resolved) {
            return Ok(None);
        }
        let handler = match (&self.context.handler, &resolved.sink) {
            (None, Some(sink)) => Some(Arc::new(HttpSink::new(sink)?) as _),
            (handler, _) => handler.clone(),
        };
        let options = ConsumerOptions {
            tuning: config.tuning(),
            declared: declared.clone(),
            paused: *paused,
            pool: pool.as_ref().unwrap_or(&self.context.pool).clone(),
            revision: config.revision.clone(),
            canary: config.canary,
            ..ConsumerOptions::named_after_host()
        };
        let shared_store = self.context.store(&resolved.connection);
        let store = shared_store.get_or_try_init(|| Store::connect(&resolved.connection)).await?;
        let consumer = Consumer::start(store.clone(), self.key().clone(), options, handler).await?;
        Ok(Some(Running { consumer, resolved, store: shared_store }))
    }

    fn resolve(&self) -> Result<Resolved, Invalid> {
        let Assignment { config, secrets, secrets_dir, .. } = &self.assignment;
        let mut secrets = secrets.clone();
        if let Some(dir) = secrets_dir {
            for (name, keys) in config.secrets() {
                let folder = dir.join(name);
                let read = secrets.read_mounted(name, &folder, &keys);
                read.map_err(|error| Invalid::new(folder.display().to_string(), error))?;
            }
        }
        Ok(Resolved {
            connection: secrets.connection(&config.mongodb)?,
            sink: config.sink.as_ref().map(|sink| secrets.sink(sink, config.batch)).transpose()?,
        })
    }
}
