//! What a new leader does before it moves the cursor or deletes a delivery.

use std::{sync::atomic::Ordering::Release, time::Duration};

use tokio::time::sleep;

use super::Term;
use crate::store::{Result, Subscription};

/// How often a leader that has stopped after a restore asks whether it may go on.
const RESUME_POLL: Duration = Duration::from_secs(1);

/// Returns the subscription to discover from, or `None` once the term has ended.
pub(super) async fn run(term: &Term) -> Option<Subscription> {
    let (mut wait, mut warned) = (Duration::ZERO, false);
    while term.wait(sleep(wait)).await {
        wait = match term.discovery_step.run(step(term)).await {
            Ok(Some(subscription)) => {
                let Some(problem) = subscription.stopped_after_restore() else {
                    term.prepared.store(true, Release);
                    return Some(subscription);
                };
                if !std::mem::replace(&mut warned, true) {
                    tracing::error!(subscription = %subscription.key, "{}", problem.cause());
                }
                RESUME_POLL
            }
            Ok(None) => return None,
            Err(error) => term.or_pause("taking over discovery", Err(error)),
        };
    }
    None
}

/// `None` if the term has ended, or the lease has gone to another.
async fn step(term: &Term) -> Result<Option<Subscription>> {
    let (store, tuning) = (&term.context.store, term.context.tuning());
    let go_on = || {
        term.discovery_step.advanced();
        !term.ended.is_cancelled()
    };
    let stored = store.subscription(&term.context.key).await?;
    let Some(leading) = stored.filter(|it| it.lease.token.as_ref() == Some(&term.token)) else {
        return Ok(None);
    };
    // This comes first, because an event that commits before it may be taken for one that Node had.
    let Some(leading) = store.record_earlier_work(leading, tuning.settle_lag, go_on).await? else {
        return Ok(None);
    };
    store.require_stamps().await?;
    // Once the cursor has moved on, nothing shows that events were missing in front of it.
    store.check_expiry(&leading, super::maintenance::expiry_check_interval(tuning)).await?;
    Ok(Some(leading))
}
