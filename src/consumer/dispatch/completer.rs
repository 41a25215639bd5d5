//! Stores outcomes, in groups, and repeats each write until it is answered.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{sync::mpsc, time::Instant};

use super::{Dispatch, State, unrecorded::EntryNumber};
use crate::{
    consumer::context::ERROR_PAUSE,
    grouping::write_in_groups,
    model::{NewDelivery, Outcome},
    store::{Completion, Error},
};

/// The outcomes that wait to be stored.
pub struct Outcomes {
    pub(super) of_claims: mpsc::UnboundedReceiver<Completion>,
    /// Direct calls under ordering that have succeeded.
    pub(super) ordered_successes: mpsc::UnboundedReceiver<(EntryNumber, NewDelivery)>,
}

/// It never returns.
pub async fn run(dispatch: Arc<Dispatch>, outcomes: Outcomes) {
    let Outcomes { of_claims, ordered_successes } = outcomes;
    tokio::join!(
        write_in_groups(of_claims, pending(), |group| store(dispatch.clone(), group)),
        write_in_groups(ordered_successes, pending(), |group| insert(dispatch.clone(), group)),
    );
}

/// After a failure, the next checkpoint stores these, and the events behind them become pending.
async fn insert(dispatch: Arc<Dispatch>, group: Vec<(EntryNumber, NewDelivery)>) {
    let (context, (numbers, deliveries)): (_, (Vec<_>, Vec<_>)) =
        (&dispatch.context, group.into_iter().unzip());
    let (store, tuning) = (&context.store, context.tuning());
    let lock = store.new_lock(&context.id, tuning.lock_timeout);
    // After a long pause of this process, a replay may have begun that these would spoil.
    let all_new = dispatch.with(|dispatcher, now| dispatcher.leads(now))
        && store
            .insert_deliveries(&context.key, &deliveries, &lock, tuning.history_retention)
            .await
            .inspect_err(|error| context.log_failure("storing outcomes", error))
            .unwrap_or(false);
    dispatch.with_state(|State { dispatcher, unrecorded, .. }, now| match all_new {
        true => {
            let keys =
                numbers.into_iter().filter_map(|number| unrecorded.inserted(number, now.instant));
            keys.for_each(|key| dispatcher.key_is_free(&key, now));
        }
        false => unrecorded.not_inserted(now.instant),
    });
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
