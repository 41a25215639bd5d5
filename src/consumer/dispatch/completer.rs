//! Stores outcomes, in groups, and repeats each write until it is answered.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::Instant};

use super::Dispatch;
use crate::{
    consumer::context::ERROR_PAUSE,
    grouping::write_in_groups,
    model::Outcome,
    store::{Completion, Error},
};

/// It never returns.
pub async fn run(dispatch: Arc<Dispatch>, queue: mpsc::UnboundedReceiver<Completion>) {
    write_in_groups(queue, std::future::pending(), |group| store(dispatch.clone(), group)).await;
}

async fn store(dispatch: Arc<Dispatch>, group: Vec<Completion>) {
    let (context, began) = (&dispatch.context, Instant::now());
    let tuning = context.tuning();
    while let Err(error) =
        context.store.complete(&context.key, &group, tuning.history_retention).await
    {
        context.log_failure("storing outcomes", &error);
        // If they are not stored, the locks expire and the deliveries are tried again.
        let hopeless = dispatch.state.lock().dispatcher.is_stopping()
            || matches!(error, Error::WriteRefused { .. });
        if hopeless && began.elapsed() > tuning.lock_timeout {
            break;
        }
        tokio::time::sleep(ERROR_PAUSE).await;
    }
    dispatch.locks.release(&group);
    let slowly = began.elapsed() > tuning.lock_timeout / 10;
    dispatch.with(|dispatcher, _| dispatcher.stored(group.len(), slowly));
    dispatch.announce(&group);
}

impl Dispatch {
    /// Wakes the tasks for which these stored outcomes make work.
    pub fn announce(&self, stored: &[Completion]) {
        /// Covers the rounding of the clock, and lets retries that are due together share a claim.
        const SLACK: Duration = Duration::from_millis(2);
        let now = self.context.store.now();
        for completion in stored {
            match completion.outcome {
                Outcome::Retry { at, .. } => {
                    self.pending_due.ring_in(at.saturating_duration_since(now) + SLACK)
                }
                Outcome::HandBack => self.pending_due.ring(),
                Outcome::Success | Outcome::DeadLetter(_) => {}
            }
        }
        // The last open delivery may have ended, and the outage with it.
        if self.state.lock().dispatcher.is_probing() {
            self.pending_due.ring();
        }
        self.heads_changed.ring();
    }
}
