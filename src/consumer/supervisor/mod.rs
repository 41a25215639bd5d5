//! Owns the tasks of one subscription and its lease. It starts the tasks again if one crashes, and
//! stops them in order.

mod health;
mod lease;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::health::Health;
use super::{
    ConsumerOptions, Handler, Stats,
    context::Context,
    dispatch::{Dispatch, claimer, completer, in_handler, locks},
    leader::{Leadership, Term},
    report, sink_check,
};
use crate::{
    model::{DeclaredSettings, Settings, SubscriptionKey, WorkerId},
    store::{Error, IndexSet, Result, Store, Subscription, WorkerReport},
};

/// The pause before tasks that have crashed are started again.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// A report that is not removed in this time is left to expire.
const REPORT_REMOVAL: Duration = Duration::from_secs(2);

/// One subscription, running. Dropping it starts a graceful stop.
pub struct Consumer {
    supervisor: Arc<Supervisor>,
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
        let (document, follower) = watch::channel(Arc::new(subscription));
        let (id, stats, query_failed) =
            (WorkerId::generate(), Stats::new(store.now()), Notify::new());
        let context = Context { store, key, id, options, stats, document: follower, query_failed };
        let (stopping, stopped) = (CancellationToken::new(), CancellationToken::new());
        let supervisor = Arc::new(Supervisor {
            context: Arc::new(context),
            handler,
            document,
            leading: watch::Sender::new(false),
            shown: Mutex::default(),
            health: Health::new(),
            stopping: stopping.clone(),
        });
        tokio::spawn(supervisor.clone().run(stopped.clone().drop_guard()));
        Ok(Self { supervisor, stopped, _stop_on_drop: stopping.drop_guard() })
    }

    pub fn key(&self) -> &SubscriptionKey {
        &self.supervisor.context.key
    }

    /// The stored settings, which may be of a higher version than those declared.
    pub fn settings(&self) -> Settings {
        self.supervisor.context.subscription().settings.clone()
    }

    pub fn report(&self) -> WorkerReport {
        self.supervisor.report()
    }

    pub fn stats(&self) -> &Stats {
        &self.supervisor.context.stats
    }

    /// Fails if restarting the process would help, and not merely because MongoDB is down.
    pub fn liveness(&self) -> Result<(), &'static str> {
        if self.is_stopping() { Ok(()) } else { self.supervisor.health.check(Instant::now()) }
    }

    pub fn begin_stop(&self) {
        self.supervisor.stopping.cancel();
        // At once, so that a handler that closes its own client gets no further call.
        let dispatch = self.supervisor.shown.lock().dispatch.upgrade();
        dispatch.inspect(|dispatch| dispatch.stop());
    }

    pub fn is_stopping(&self) -> bool {
        self.supervisor.stopping.is_cancelled()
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

struct Supervisor {
    context: Arc<Context>,
    handler: Option<Arc<dyn Handler>>,
    document: watch::Sender<Arc<Subscription>>,
    leading: watch::Sender<bool>,
    shown: Mutex<Shown>,
    health: Health,
    stopping: CancellationToken,
}

/// The parts that a report describes.
#[derive(Default, Clone)]
struct Shown {
    dispatch: Weak<Dispatch>,
    term: Weak<Term>,
}

impl Supervisor {
    async fn run(self: Arc<Self>, _stopped: DropGuard) {
        let _counted = self.context.store.count_consumer();
        while !self.stopping.is_cancelled() {
            if let Err(crash) = self.run_tasks().await {
                tracing::error!(subscription = %self.context.key, %crash, "a task has crashed; starting again");
                self.health.task_crashed();
                self.stopping.run_until_cancelled(sleep(RESTART_PAUSE)).await;
            }
        }
        timeout(REPORT_REMOVAL, self.context.store.remove_report(&self.context.id)).await.ok();
    }

    /// Runs until the consumer has stopped, or a task has crashed. After a crash nothing in memory
    /// can be trusted, so the claims are left to expire.
    async fn run_tasks(self: &Arc<Self>) -> Result<(), tokio::task::JoinError> {
        let (dispatch, outcomes) = Dispatch::new(self.context.clone(), self.handler.clone());
        self.shown.lock().dispatch = Arc::downgrade(&dispatch);
        dispatch.follow(Some(&self.context.subscription()));
        let (stopping, finished) = (self.stopping.child_token(), CancellationToken::new());

        // These serve the calls in flight, and run until they are dropped.
        let mut serving = JoinSet::new();
        serving.spawn(dispatch.clone().keep_time());
        serving.spawn(dispatch.clone().pass_on_crash());
        serving.spawn(completer::run(dispatch.clone(), outcomes));
        serving.spawn(locks::keep_alive(dispatch.clone()));
        if let Some(handler) = self.handler.clone()
            && self.context.options.is_the_operators()
        {
            serving.spawn(sink_check::start(self.context.clone(), handler));
        }
        // These end by themselves after `stopping`, so that no claim or lease is left half taken.
        let mut claiming = JoinSet::new();
        claiming.spawn(claimer::run(dispatch.clone(), self.leading.subscribe(), stopping.clone()));
        let (this, own, stop) = (self.clone(), dispatch.clone(), stopping.clone());
        claiming.spawn(async move { lease::keep(&this, &own, &stop).await });
        let (this, own, until) = (self.clone(), dispatch.clone(), finished.clone());
        claiming
            .spawn(async move { report::run(&this.context, &own, || this.report(), &until).await });

        let stop = async {
            stopping.cancelled().await;
            dispatch.stop();
            dispatch.idle().await;
        };
        let result = tokio::select! {
            () = stop => Ok(()),
            Err(crash) = first_crash(&mut claiming) => Err(crash),
            Err(crash) = first_crash(&mut serving) => Err(crash),
        };
        dispatch.stop();
        stopping.cancel();
        finished.cancel();
        while claiming.join_next().await.is_some() {}
        self.show_leadership(None);
        result
    }

    fn show_leadership(&self, leadership: Option<&Leadership>) {
        self.shown.lock().term = leadership.map_or_else(Weak::new, Leadership::term);
        self.leading.send_replace(leadership.is_some());
    }

    fn report(&self) -> WorkerReport {
        let Shown { dispatch, term } = self.shown.lock().clone();
        report::current(&self.context, dispatch.upgrade().as_deref(), term.upgrade().as_deref())
    }
}

async fn first_crash(tasks: &mut JoinSet<()>) -> Result<(), tokio::task::JoinError> {
    while let Some(ended) = tasks.join_next().await {
        ended?;
    }
    Ok(())
}
