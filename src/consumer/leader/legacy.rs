//! Discovers events with no `sequence`, and cleans up after them. Where a topic has none, this is
//! one shared poll at each cleanup.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::Term;
use crate::{
    consumer::context::Context,
    model::LOOK_AHEAD,
    store::{LegacyPosition, Result},
};

/// The wait for room, while more are known to follow.
const TOP_UP_INTERVAL: Duration = Duration::from_millis(100);

struct Legacy {
    term: Arc<Term>,
    /// As stored.
    cursor: LegacyPosition,
    /// Whether they have an index of their own; `None` while the topic has none of them.
    indexed: Option<bool>,
    /// Deliveries outlive their events, so cleanup runs once more after the last is gone.
    may_have_deliveries: bool,
    next_chores: Instant,
}

pub(super) async fn run(term: Arc<Term>, cursor: LegacyPosition) {
    let next_chores = Instant::now();
    let mut legacy = Legacy {
        term: term.clone(),
        cursor,
        indexed: None,
        may_have_deliveries: true,
        next_chores,
    };
    let mut wait = Duration::ZERO;
    while term.wait(sleep(wait)).await {
        let step = legacy.step().await;
        if step.is_ok() {
            term.legacy_queued.cancel();
        }
        let has_none = step.is_ok() && legacy.indexed.is_none();
        wait = term.or_pause("discovering events with no sequence", step);
        if has_none {
            let context @ Context { store, key, .. } = &*term.context;
            term.wait(store.until_legacy_events(&key.topic, context.tuning().cleanup_interval))
                .await;
            (wait, legacy.next_chores) = (Duration::ZERO, Instant::now());
        }
    }
}

impl Legacy {
    async fn step(&mut self) -> Result<Duration> {
        let term = self.term.clone();
        let (context, tuning) = (&term.context, term.context.tuning());
        let Context { store, key, .. } = &**context;
        if self.next_chores <= Instant::now() {
            self.chores().await?;
            self.next_chores = Instant::now() + tuning.cleanup_interval;
        }
        let until_chores = self.next_chores.saturating_duration_since(Instant::now());
        let Some(indexed) = self.indexed else { return Ok(until_chores) };
        if store.count_pending_legacy(key, LOOK_AHEAD as u64).await? >= LOOK_AHEAD as u64 {
            return Ok(tuning.poll_interval.min(TOP_UP_INTERVAL));
        }
        let page = store.read_legacy_page(&key.topic, &self.cursor, LOOK_AHEAD, indexed).await?;
        let Some(last) = page.last().filter(|_| term.is_certain()) else {
            // With no index, each look reads all of them.
            return Ok(if indexed { tuning.poll_interval } else { until_chores });
        };
        store
            .insert_legacy_deliveries(key, &page, &store.new_lock(&context.id, tuning.lock_timeout))
            .await?;
        term.dispatch.pending_due.ring();
        term.dispatch.heads_changed.ring();
        if !store.save_legacy_cursor(key, &term.token, last).await? {
            return Ok(tuning.poll_interval);
        }
        self.cursor = last.clone();
        Ok(Duration::ZERO)
    }

    async fn chores(&mut self) -> Result<()> {
        let Context { store, key, options, .. } = &*self.term.context;
        self.indexed = match store.count_legacy_events(&key.topic, 1).await? {
            0 => None,
            _ => Some(store.has_legacy_index().await?),
        };
        self.term.has_legacy_events.store(self.indexed.is_some(), Relaxed);
        let require_expiry = options.tuning.history_retention.is_some();
        while self.may_have_deliveries
            && !self.term.ended.is_cancelled()
            && store.delete_legacy_successes(key, &self.cursor, require_expiry).await?
        {}
        self.may_have_deliveries = self.indexed.is_some();
        Ok(())
    }
}
