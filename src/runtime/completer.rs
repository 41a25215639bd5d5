//! Records outcomes, in groups, repeating each write until it is answered.

use std::{sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    grouping::write_in_groups,
    shared::{ERROR_PAUSE, Shared},
};
use crate::store::{Completion, Error, Outcome};

pub(super) async fn run(
    shared: Arc<Shared>,
    queue: mpsc::UnboundedReceiver<Completion>,
    until: CancellationToken,
) {
    write_in_groups(queue, until.cancelled(), |group| record(shared.clone(), group)).await;
}

async fn record(shared: Arc<Shared>, group: Vec<Completion>) {
    let tuning = shared.tuning();
    let began = Instant::now();
    while let Err(error) =
        shared.store.complete(&shared.key, &group, tuning.history_retention).await
    {
        shared.log_failure("recording outcomes", &error);
        // Left unrecorded, the locks expire and the deliveries are tried again.
        let hopeless =
            shared.stopping.is_cancelled() || matches!(error, Error::WriteRefused { .. });
        if hopeless && began.elapsed() > tuning.lock_timeout {
            break;
        }
        tokio::time::sleep(ERROR_PAUSE).await;
    }
    shared.locks.release(&group);
    shared.slots.recorded(group.len(), began.elapsed() > tuning.lock_timeout / 10);
    announce(&shared, &group);
}

/// Wakes the tasks for which these outcomes make work.
pub(super) fn announce(shared: &Shared, recorded: &[Completion]) {
    /// Covers the rounding of the clock, and lets retries that are due together share a claim.
    const SLACK: Duration = Duration::from_millis(2);
    let now = shared.store.now();
    for completion in recorded {
        match completion.outcome {
            Outcome::Retry { at, .. } => {
                shared.claimer.ring_in(at.saturating_duration_since(now) + SLACK);
            }
            Outcome::HandBack => shared.claimer.ring(),
            Outcome::Success | Outcome::DeadLetter(_) => {}
        }
    }
    shared.sequencer.ring();
}
