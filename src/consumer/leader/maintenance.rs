//! Reaping, cleanup and the work against expiry, all outside the hot loop.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Term;
use crate::{
    consumer::{Tuning, context::Context, policy::outcome_of_lost_lock},
    model::{Outcome, Position},
    store::{Completion, Deliveries, EXPIRY_CHECK_INTERVAL, IndexSet, Result},
};

const REAP_BATCH: usize = 256;
/// Other workers may use shorter locks than ours, so deadlines are looked for this often at least.
const LONGEST_REAP_WAIT: Duration = Duration::from_secs(10);

/// How soon a new dead letter's events are copied, and a topic with a short retention is noticed.
const EXPIRY_POLL: Duration = Duration::from_secs(10);

pub(super) async fn reap(term: Arc<Term>) {
    let context @ Context { store, key, .. } = &*term.context;
    let longest_wait = context.tuning().lock_timeout.min(LONGEST_REAP_WAIT);
    let mut wait = Some(Duration::ZERO);
    loop {
        let is_time = async {
            match wait {
                Some(wait) => sleep(wait.min(longest_wait)).await,
                None => store.until_deliveries(key, Deliveries::Locked, || longest_wait).await,
            }
        };
        if !term.wait(is_time).await {
            return;
        }
        wait = reap_once(&term).await.transpose().map(|step| term.or_pause("reaping", step));
    }
}

/// Ends expired locks. Returns the time until the next expires, if any is left.
async fn reap_once(term: &Term) -> Result<Option<Duration>> {
    let context @ Context { store, key, .. } = &*term.context;
    let locked = store.find_earliest_locks(key, REAP_BATCH).await?;
    let now = store.now();
    let mut next_expiry = None;
    let mut lost = Vec::new();
    for delivery in &locked {
        match &delivery.lock {
            Some((token, until)) if *until <= now => {
                let settings = &context.subscription().settings;
                let outcome = outcome_of_lost_lock(delivery, settings, now, fastrand::f64());
                let completion = Completion::new(delivery.id().clone(), token.clone(), outcome);
                lost.push(Completion { reaping: true, ..completion });
            }
            Some((_, until)) => next_expiry = next_expiry.or(Some(*until)),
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
    let next_expiry = if lost.len() == REAP_BATCH { Some(now) } else { next_expiry };
    Ok(next_expiry.map(|time| time.saturating_duration_since(now)))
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
    let context @ Context { store, key, .. } = &*term.context;
    let until = |kind| store.until_deliveries(key, kind, || context.tuning().cleanup_interval);
    let has_work = async || {
        tokio::select! {
            () = until(Deliveries::Successes) => {}
            () = until(Deliveries::WithHeldExpiry) => {}
        }
    };
    while term.wait(has_work()).await {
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

/// Puts events that expire while they are owed on record.
pub(super) async fn check_expiry(term: Arc<Term>) {
    let (context, interval) = (&term.context, expiry_check_interval(term.context.tuning()));
    while term.wait(sleep(interval.min(EXPIRY_POLL))).await {
        let subscription = context.subscription();
        // New events may have a shorter retention, which makes a check due sooner.
        let has_new_events = subscription.settled != subscription.cursor;
        if (has_new_events || subscription.needs_expiry_check(context.store.now(), interval, None))
            && let Err(error) = context.store.check_expiry(&subscription, interval).await
        {
            context.log_failure("checking for expired events", &error);
        }
    }
}

/// On a quiet topic this comes before each check is due, and takes its place.
pub(super) async fn renew_expiry_check(term: Arc<Term>) {
    let context @ Context { store, key, .. } = &*term.context;
    let renew = async || {
        let interval = expiry_check_interval(context.tuning()) * 2 / 3;
        if let Err(error) = store.renew_expiry_check_within(key, interval).await {
            context.log_failure("checking for expired events", &error);
        }
    };
    while term.wait(renew()).await {}
}

/// Copies the events of dead letters before they expire.
pub(super) async fn copy_events_of_dead_letters(term: Arc<Term>) {
    let context @ Context { store, key, .. } = &*term.context;
    let interval = expiry_check_interval(context.tuning()).min(EXPIRY_POLL);
    while term.wait(store.until_deliveries(key, Deliveries::Uncopied, || interval)).await {
        while copy_events(context).await && !term.ended.is_cancelled() {}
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
