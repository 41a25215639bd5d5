//! The work that only the holder of the discovery lease does.

mod discovery;
mod legacy;
mod look_ahead;
mod maintenance;
mod materialize;
mod prepare;
mod sequencer;
mod sweep;
mod unsettled;

use std::{sync::Arc, time::Duration};

pub(super) use look_ahead::LOOK_AHEAD;
pub(super) use materialize::CANARY_RESERVATION;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::shared::{ERROR_PAUSE, Shared};
use crate::{
    model::LockToken,
    store::{LEASE_DURATION, Result, Subscription},
};

/// The leader's tasks, for as long as one token holds the lease.
pub(super) struct Leadership {
    term: Arc<Term>,
    tasks: TaskTracker,
}

struct Term {
    shared: Arc<Shared>,
    token: LockToken,
    /// When the last answered renewal was sent.
    renewed: Mutex<Instant>,
    ended: CancellationToken,
    /// Events with no sequence come first, so ordering waits until their first page is queued.
    legacy_queued: CancellationToken,
    /// Cancelled when discovery has begun. Until then the settled mark may still move back.
    prepared: CancellationToken,
}

impl Leadership {
    pub fn begin(shared: &Arc<Shared>, subscription: Subscription, asked: Instant) -> Option<Self> {
        let term = Arc::new(Term {
            shared: shared.clone(),
            token: subscription.lease.token.clone()?,
            renewed: Mutex::new(asked),
            ended: shared.stopping.child_token(),
            legacy_queued: CancellationToken::new(),
            prepared: CancellationToken::new(),
        });
        shared.flags.leading.set(true);
        let tasks = TaskTracker::new();
        tasks.spawn(legacy::run(term.clone(), subscription.legacy_cursor()));
        tasks.spawn(discovery::run(term.clone()));
        tasks.spawn(sequencer::run(term.clone()));
        tasks.spawn(maintenance::reap(term.clone()));
        tasks.spawn(maintenance::clean(term.clone()));
        tasks.spawn(maintenance::guard_against_expiry(term.clone()));
        if shared.tuning().change_stream {
            // Not waited for: it only rings, and notices the end up to a second late.
            tokio::spawn(discovery::watch(term.clone()));
        }
        tasks.close();
        Some(Self { term, tasks })
    }

    pub fn token(&self) -> &LockToken {
        &self.term.token
    }

    pub fn renewed(&self, asked: Instant) {
        *self.term.renewed.lock() = asked;
    }

    pub async fn end(self) -> LockToken {
        self.term.ended.cancel();
        self.tasks.wait().await;
        let flags = &self.term.shared.flags;
        for flag in [&flags.leading, &flags.discovery_feeds, &flags.key_blocked] {
            flag.set(false);
        }
        self.term.shared.claimer.ring();
        self.term.token.clone()
    }
}

impl Term {
    /// False while the lease may have run out. If a renewal then succeeds, nobody came between.
    fn is_certain(&self) -> bool {
        self.renewed.lock().elapsed() < LEASE_DURATION
    }

    /// Waits for `signal`, and for the lease to be certain. False once the term has ended.
    async fn wait(&self, signal: impl Future<Output = ()>) -> bool {
        let wait = async {
            signal.await;
            while !self.is_certain() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        self.ended.run_until_cancelled(wait).await.is_some()
    }

    /// The wait that a step asked for, or a pause after its failure.
    fn or_pause(&self, task: &str, step: Result<Duration>) -> Duration {
        step.unwrap_or_else(|error| {
            self.shared.log_failure(task, &error);
            ERROR_PAUSE
        })
    }
}
