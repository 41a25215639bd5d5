//! Reaping, cleanup and the work against expiry, all outside the hot loop.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::Term;
use crate::{
    consumer::{Tuning, context::Context, policy::outcome_of_lost_lock},
    model::{Outcome, Position},
    store::{Completion, EXPIRY_CHECK_INTERVAL, IndexSet, Result},
};

const REAP_BATCH: usize = 256;
/// Other workers may use shorter locks than ours, so deadlines are looked for this often at least.
const LONGEST_REAP_WAIT: Duration = Duration::from_secs(10);

/// How soon a new dead letter's events are copied, and a topic with a short retention is noticed.
const EXPIRY_POLL: Duration = Duration::from_secs(10);

pub(super) async fn reap(term: Arc<Term>) {
    let mut wait = Duration::ZERO;
    while term.wait(sleep(wait)).await {
        wait = term.or_pause("reaping", reap_once(&term).await);
    }
}

/// Ends expired locks, and returns the time until the next could expire.
async fn reap_once(term: &Term) -> Result<Duration> {
    let context @ Context { store, key, .. } = &*term.context;
    let locked = store.find_earliest_locks(key, REAP_BATCH).await?;
    let now = store.now();
    let mut wait = context.tuning().lock_timeout.min(LONGEST_REAP_WAIT);
    let mut lost = Vec::new();
    for delivery in &locked {
        match &delivery.lock {
            Some((token, until)) if *until <= now => {
                let settings = &context.subscription().settings;
                let outcome = outcome_of_lost_lock(delivery, settings, now, fastrand::f64());
                let completion = Completion::new(delivery.id().clone(), token.clone(), outcome);
                lost.push(Completion { reaping: true, ..completion });
            }
            Some((_, until)) => wait = wait.min(until.saturating_duration_since(now)),
            None => {}
        }
    }
    if !lost.is_empty() {
        tracing::warn!(subscription = %key, count = lost.len(), "reaping expired locks");
        store.complete(key, &lost, context.tuning().history_retention).await?;
        let dead = lost.iter().filter(|it| matches!(it.outcome, Outcome::DeadLetter(_))).count();
        context.stats.dead_letters.inc_by(dead as u64);
        term.dispatch.announce(&lost);
    }
    Ok(if lost.len() == REAP_BATCH { Duration::ZERO } else { wait })
}

/// A query fails if the index that it names is gone, as it is after its collection was dropped.
pub(super) async fn repair_indexes(term: Arc<Term>) {
    const SHORTEST_INTERVAL: Duration = Duration::from_secs(3);
    let context = &term.context;
    while term.wait(context.query_failed.notified()).await {
        let needed = IndexSet::for_settings(&context.subscription().settings);
        // A build goes on in MongoDB, and the next leader joins it.
        if let Some(Err(error)) =
            term.ended.run_until_cancelled(context.store.create_indexes(needed)).await
        {
            context.log_failure("checking the indexes", &error);
        }
        term.wait(sleep(SHORTEST_INTERVAL)).await;
    }
}

pub(super) async fn clean(term: Arc<Term>) {
    let context = &term.context;
    while term.wait(sleep(context.tuning().cleanup_interval)).await {
        if let Err(error) = clean_once(&term).await {
            context.log_failure("cleanup", &error);
        }
    }
}

async fn clean_once(term: &Term) -> Result<()> {
    let Context { store, key, options, .. } = &*term.context;
    if !term.is_prepared() {
        return Ok(());
    }
    // The stored mark never passes the stored cursor. It is read again, since a restore moves it back.
    let Some(subscription) = store.subscription(key).await? else { return Ok(()) };
    let (settled, retention) = (&subscription.settled, options.tuning.history_retention);
    let mut after = Some(Position::start());
    while let Some(from) = after.filter(|_| term.is_certain() && !term.ended.is_cancelled()) {
        after = store.delete_successes(key, &from, settled, retention.is_some()).await?;
    }
    if let Some(retention) = retention
        && store.release_held_expiries(key, settled, retention).await?
    {
        // A released dead letter may be due already, and its copies can follow it only while it exists.
        store.copy_events_of_dead_letters(key).await?;
    }
    Ok(())
}

pub(super) fn expiry_check_interval(tuning: &Tuning) -> Duration {
    tuning.cleanup_interval.min(EXPIRY_CHECK_INTERVAL)
}

/// Puts events that expire while owed on record, and copies those of dead letters before they expire.
pub(super) async fn guard_against_expiry(term: Arc<Term>) {
    let (context, interval) = (&term.context, expiry_check_interval(term.context.tuning()));
    let mut last_run = Instant::now();
    while term.wait(sleep(interval.min(EXPIRY_POLL))).await {
        let subscription = context.subscription();
        // With nothing discovered lately, a round at every poll would only cost queries.
        let quiet = subscription.settled == subscription.cursor;
        if quiet
            && last_run.elapsed() < interval
            && !subscription.needs_expiry_check(context.store.now(), interval, None)
        {
            continue;
        }
        last_run = Instant::now();
        if let Err(error) = context.store.check_expiry(&subscription, interval).await {
            context.log_failure("checking for expired events", &error);
        }
        // Many dead letters must not delay the next check.
        let has_time = || !term.ended.is_cancelled() && last_run.elapsed() < interval / 2;
        while copy_events(context).await && has_time() {}
    }
    // It may be long until another leader starts.
    copy_events(context).await;
}

/// True if there may be more to copy.
async fn copy_events(context: &Context) -> bool {
    let copied = context.store.copy_events_of_dead_letters(&context.key).await;
    copied
        .inspect_err(|error| context.log_failure("copying dead letters' events", error))
        .unwrap_or(false)
}
