//! Starts and stops the tasks of one subscription.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Handler, Pool, Stats, Tuning, breaker::Breaker, claimer, completer, coordinator,
    job::in_handler, locks, report, shared::Shared, slots::Slots,
};
use crate::{
    model::{DeclaredSettings, Settings, SubscriptionKey, WorkerId},
    store::{Completion, Error, IndexSet, Result, Store, Subscription, WorkerReport},
};

#[derive(Clone, Default)]
pub struct ConsumerOptions {
    pub tuning: Tuning,
    /// Settings to apply by the version rules. With none, the document must exist.
    pub declared: Option<DeclaredSettings>,
    /// Discover and maintain, but claim nothing.
    pub paused: bool,
    pub pool: Pool,
    /// Shown in reports: the pod's or the host's name.
    pub name: String,
    pub revision: Option<String>,
    /// Never lead, take only deliveries that nobody has tried, and refund every failure.
    pub canary: bool,
}

impl ConsumerOptions {
    pub fn named_after_host() -> Self {
        let name = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME"));
        Self {
            name: name.unwrap_or_else(|_| format!("process-{}", std::process::id())),
            ..Self::default()
        }
    }
}

/// One subscription, running. Dropping it starts a graceful stop.
pub struct Consumer {
    shared: Arc<Shared>,
    stopped: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Consumer {
    /// Returns once the indexes are usable and the settings are stored. With no handler it only
    /// discovers and maintains, for Node consumers.
    pub async fn start(
        store: Store,
        key: SubscriptionKey,
        options: ConsumerOptions,
        handler: Option<Arc<dyn Handler>>,
    ) -> Result<Self> {
        key.validate()?;
        options.tuning.validate()?;
        let subscription = prepare(&store, &key, options.declared.as_ref()).await?;
        let (completions, queue) = mpsc::unbounded_channel();
        let (stopping, stopped) = (CancellationToken::new(), CancellationToken::new());
        let shared = Arc::new(Shared {
            id: WorkerId::generate(),
            subscription: Mutex::new(Arc::new(subscription)),
            slots: Slots::new(options.tuning.max_concurrency, options.pool.clone()),
            breaker: Mutex::new(Breaker::new()),
            stats: Stats::new(store.now()),
            stopping: stopping.clone(),
            locks: Default::default(),
            flags: Default::default(),
            jobs: Default::default(),
            line: Default::default(),
            claimer: Default::default(),
            sequencer: Default::default(),
            discovery: Default::default(),
            store,
            key,
            options,
            handler,
            completions,
        });
        tokio::spawn(run(shared.clone(), queue, stopped.clone().drop_guard()));
        Ok(Self { shared, stopped, _stop_on_drop: stopping.drop_guard() })
    }

    pub fn key(&self) -> &SubscriptionKey {
        &self.shared.key
    }

    /// The stored settings, which may be of a higher version than those declared.
    pub fn settings(&self) -> Settings {
        self.shared.subscription().settings.clone()
    }

    pub fn report(&self) -> WorkerReport {
        report::current(&self.shared)
    }

    pub fn stats(&self) -> &Stats {
        &self.shared.stats
    }

    pub fn begin_stop(&self) {
        self.shared.stopping.cancel();
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.stopping.is_cancelled()
    }

    /// Stops claiming, releases the lease, hands back what has not started, and returns when the
    /// calls in flight have ended and their outcomes are stored. Called from a handler, it returns
    /// at once, and the rest happens behind it.
    pub async fn stop(&self) {
        self.begin_stop();
        if !in_handler() {
            self.stopped.cancelled().await;
        }
    }
}

async fn prepare(
    store: &Store,
    key: &SubscriptionKey,
    declared: Option<&DeclaredSettings>,
) -> Result<Subscription> {
    let stored = store.subscription(key).await?;
    if let Some(stored) = &stored
        && store.needs_migration(stored).await?
    {
        return Err(Error::MigrationRequired(key.clone()));
    }
    let subscription = match declared {
        None => stored.ok_or_else(|| Error::NoSubscription(key.clone()))?,
        Some(declared) => {
            declared.validate()?;
            // A new subscription's position is fixed before any long build. Running workers, on
            // the other hand, must have the indexes for a version before they see it.
            let needed = stored.map_or(IndexSet::Subscriptions, |stored| {
                IndexSet::for_settings(&declared.resolve(Some(&stored.settings)))
            });
            store.create_indexes(needed).await?;
            store.declare_subscription(key, declared).await?
        }
    };
    store.create_indexes(IndexSet::for_settings(&subscription.settings)).await?;
    Ok(subscription)
}

async fn run(shared: Arc<Shared>, queue: mpsc::UnboundedReceiver<Completion>, _stopped: DropGuard) {
    let (jobs_ended, recorded) = (CancellationToken::new(), CancellationToken::new());
    let completer = tokio::spawn(completer::run(shared.clone(), queue, jobs_ended.clone()));
    let work = async {
        let claimer = tokio::spawn(claimer::run(shared.clone()));
        coordinator::run(&shared).await;
        claimer.await.ok();
        shared.jobs.close();
        shared.jobs.wait().await;
        jobs_ended.cancel();
        completer.await.ok();
        recorded.cancel();
    };
    tokio::join!(work, locks::heartbeat(&shared, &recorded), report::run(&shared, &recorded));
}
