//! Reaping, cleanup and the work against expiry, all outside the hot loop.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::Term;
use crate::{
    model::{Failure, Position},
    runtime::{Tuning, completer, shared::Shared},
    store::{Completion, EXPIRY_CHECK_INTERVAL, IndexSet, OpenDelivery, Outcome, Result},
};

const REAP_BATCH: usize = 256;
/// Other workers may use shorter locks than ours, so deadlines are looked for this often at least.
const LONGEST_REAP_WAIT: Duration = Duration::from_secs(10);

/// How soon a new dead letter's events are copied, and a topic with a short retention is noticed.
const EXPIRY_POLL: Duration = Duration::from_secs(10);

pub(super) async fn reap(term: Arc<Term>) {
    let mut wait = Duration::ZERO;
    while term.wait(sleep(wait)).await {
        wait = term.or_pause("reaping", reap_once(&term.shared).await);
    }
}

/// Ends expired locks, and returns the time until the next could expire.
async fn reap_once(shared: &Shared) -> Result<Duration> {
    let Shared { store, key, .. } = shared;
    let locked = store.find_earliest_locks(key, REAP_BATCH).await?;
    let now = store.now();
    let mut wait = shared.tuning().lock_timeout.min(LONGEST_REAP_WAIT);
    let mut lost = Vec::new();
    for delivery in &locked {
        match &delivery.lock {
            Some((token, until)) if *until <= now => {
                let outcome = outcome_of_lost(
                    shared,
                    delivery,
                    delivery.canary_token.as_ref() == Some(token),
                );
                let completion = Completion::new(delivery.id().clone(), token.clone(), outcome);
                lost.push(Completion { reaping: true, ..completion });
            }
            Some((_, until)) => wait = wait.min(until.saturating_duration_since(now)),
            None => {}
        }
    }
    if !lost.is_empty() {
        tracing::warn!(subscription = %key, count = lost.len(), "reaping expired locks");
        store.complete(key, &lost, shared.tuning().history_retention).await?;
        let dead = lost.iter().filter(|it| matches!(it.outcome, Outcome::DeadLetter(_))).count();
        shared.stats.dead_letters.inc_by(dead as u64);
        completer::announce(shared, &lost);
    }
    Ok(if lost.len() == REAP_BATCH { Duration::ZERO } else { wait })
}

/// An expired lock is a failed attempt, except that a canary's costs nothing.
fn outcome_of_lost(shared: &Shared, delivery: &OpenDelivery, by_canary: bool) -> Outcome {
    let (failure, settings) = (Failure::worker_lost(), &shared.subscription().settings);
    let refund = by_canary && !settings.at_most_once();
    let delay =
        if refund { Some(Duration::ZERO) } else { settings.retry.delay_after(delivery.attempt) };
    match delay {
        Some(delay) => {
            let at = shared.store.now().saturating_add_duration(delay);
            Outcome::Retry { failure, at, refund, suspect_since: None }
        }
        None => Outcome::DeadLetter(failure),
    }
}

pub(super) async fn clean(term: Arc<Term>) {
    let shared = &term.shared;
    while term.wait(sleep(shared.tuning().cleanup_interval)).await {
        if let Err(error) = clean_once(&term).await {
            shared.log_failure("cleanup", &error);
        }
    }
}

async fn clean_once(term: &Term) -> Result<()> {
    let Shared { store, key, options, flags, .. } = &*term.shared;
    let subscription = term.shared.subscription();
    if flags.query_failed.set(false) {
        // A dropped index fails every query that names it.
        store.create_indexes(IndexSet::for_settings(&subscription.settings)).await?;
    }
    if !term.prepared.is_cancelled() {
        return Ok(());
    }
    // The stored mark never passes the stored cursor. It is read again, since a restore moves it back.
    let Some(subscription) = store.subscription(key).await? else { return Ok(()) };
    let (settled, retention) = (&subscription.settled, options.tuning.history_retention);
    let mut after = Some(Position::start());
    while let Some(from) = after.filter(|_| term.is_certain() && !term.ended.is_cancelled()) {
        after = store.delete_successes(key, &from, settled, retention.is_some()).await?;
    }
    match retention {
        Some(retention) => store.release_held_expiries(key, settled, retention).await,
        None => Ok(()),
    }
}

pub(super) fn expiry_check_interval(tuning: &Tuning) -> Duration {
    tuning.cleanup_interval.min(EXPIRY_CHECK_INTERVAL)
}

/// Puts events that expire while owed on record, and copies those of dead letters before they expire.
pub(super) async fn guard_against_expiry(term: Arc<Term>) {
    let (shared, interval) = (&term.shared, expiry_check_interval(term.shared.tuning()));
    let mut last_run = Instant::now();
    while term.wait(sleep(interval.min(EXPIRY_POLL))).await {
        let subscription = shared.subscription();
        // With nothing discovered lately, a round at every poll would only cost queries.
        let quiet = subscription.settled == subscription.cursor;
        if quiet
            && last_run.elapsed() < interval
            && !subscription.needs_expiry_check(shared.store.now(), interval, None)
        {
            continue;
        }
        last_run = Instant::now();
        if let Err(error) = shared.store.check_expiry(&subscription, interval).await {
            shared.log_failure("checking for expired events", &error);
        }
        // Many dead letters must not delay the next check.
        let has_time = || !term.ended.is_cancelled() && last_run.elapsed() < interval / 2;
        while copy_events(shared).await && has_time() {}
    }
    // It may be long until another leader starts.
    copy_events(shared).await;
}

/// True if there may be more to copy.
async fn copy_events(shared: &Shared) -> bool {
    let copied = shared.store.copy_events_of_dead_letters(&shared.key).await;
    copied
        .inspect_err(|error| shared.log_failure("copying dead letters' events", error))
        .unwrap_or(false)
}
