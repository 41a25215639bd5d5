//! What the tasks of one consumer share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    ConsumerOptions, Handler, Stats, Tuning, breaker::Breaker, locks::Locks, pacer::Alarm,
    slots::Slots,
};
use crate::{
    model::{SubscriptionKey, WorkerId},
    store::{Completion, Error, Store, Subscription},
};

/// How long a task waits after a failed query.
pub(super) const ERROR_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Shared {
    pub store: Store,
    pub key: SubscriptionKey,
    pub id: WorkerId,
    pub options: ConsumerOptions,
    /// Without one, the consumer only leads.
    pub handler: Option<Arc<dyn Handler>>,
    /// As last read.
    pub subscription: Mutex<Arc<Subscription>>,
    pub slots: Arc<Slots>,
    pub locks: Locks,
    pub breaker: Mutex<Breaker>,
    pub stats: Stats,
    pub flags: Flags,
    pub jobs: TaskTracker,
    /// Held by the oldest claim that still has jobs to start.
    pub line: tokio::sync::Mutex<()>,
    pub completions: mpsc::UnboundedSender<Completion>,
    pub claimer: Alarm,
    pub sequencer: Alarm,
    pub discovery: Notify,
    pub stopping: CancellationToken,
}

/// Hints between tasks. A stale one costs time, never correctness.
#[derive(Default)]
pub(super) struct Flags {
    pub leading: Flag,
    /// The document is gone, so there are no settings to claim by.
    pub orphaned: Flag,
    /// Discovery keeps this worker busy by itself, through the cheaper path.
    pub discovery_feeds: Flag,
    /// This worker has claimed pending deliveries since discovery last counted them.
    pub claimed_pending: Flag,
    /// A change stream is open, and rings for each new event.
    pub streaming: Flag,
    pub look_ahead_full: Flag,
    pub key_blocked: Flag,
    /// The breaker is open, but no delivery is: other replicas have ended them all.
    pub nothing_to_probe: Flag,
    /// A query has failed since the indexes were last checked.
    pub query_failed: Flag,
}

#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Returns the value before.
    pub fn set(&self, value: bool) -> bool {
        self.0.swap(value, Relaxed)
    }
}

impl Shared {
    pub fn tuning(&self) -> &Tuning {
        &self.options.tuning
    }

    pub fn subscription(&self) -> Arc<Subscription> {
        self.subscription.lock().clone()
    }

    /// The stored flag outlives its resource, so only the operator's own workers heed it.
    pub fn paused(&self) -> bool {
        self.options.paused
            || self.options.declared.is_none() && self.subscription.lock().control.paused
    }

    pub fn may_claim(&self) -> bool {
        let on_trial = || {
            let subscription = self.subscription();
            // A canary's failures are refunded, which at-most-once does not allow.
            subscription.control.canary_revision == self.options.revision
                && !subscription.settings.at_most_once()
        };
        self.handler.is_some()
            && !self.stopping.is_cancelled()
            && !self.flags.orphaned.get()
            && !self.paused()
            && (!self.options.canary || on_trial())
    }

    /// Queues an outcome for the completer.
    pub fn complete(&self, completion: Completion) {
        self.slots.awaiting_record();
        // Fails only once the consumer has stopped, and then the lock expires.
        self.completions.send(completion).ok();
    }

    pub fn wake_all(&self) {
        self.claimer.ring();
        self.sequencer.ring();
        self.discovery.notify_one();
    }

    pub fn log_failure(&self, task: &str, error: &Error) {
        self.flags.query_failed.set(true);
        tracing::warn!(subscription = %self.key, %error, "{task} failed and will be tried again");
    }
}
