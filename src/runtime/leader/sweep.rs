//! Finds events that became visible after the cursor had passed them.
//!
//! `sequence` is stamped before a write commits, so a lower one can appear after a higher one.

use std::collections::HashSet;

use tokio::time::Instant;

use super::{
    discovery::Discovery,
    materialize::Order,
    span::{SWEEP_EVENTS, Stretch, fingerprint},
};
use crate::{
    model::Position,
    runtime::shared::Shared,
    store::{Result, Subscription},
};

/// What a Node leader left above the mark. It deletes successes as soon as its cursor passes them,
/// so an event that is visible at the take-over counts as done whether it has a delivery or not.
pub(super) struct Inheritance {
    through: Position,
    done: HashSet<u64>,
}

impl Inheritance {
    pub async fn read(shared: &Shared, subscription: &Subscription) -> Result<Self> {
        let through = subscription.inherited.clone().unwrap_or_else(Position::start);
        let through = through.min(subscription.cursor.clone());
        let (mut after, mut done) = (subscription.settled.clone(), HashSet::new());
        while after < through {
            let topic = &shared.key.topic;
            let mut page =
                shared.store.read_positions(topic, &after, &through, SWEEP_EVENTS).await?;
            done.extend(page.iter().map(|position| fingerprint(&position.event_id)));
            after = page.pop().unwrap_or_else(|| through.clone());
        }
        Ok(Self { through, done })
    }
}

impl Discovery {
    /// False if the lease is in doubt.
    pub(super) async fn sweep(&mut self, stretch: Stretch) -> Result<bool> {
        let shared = self.term.shared.clone();
        let Shared { store, key, .. } = &*shared;
        let began = Instant::now();
        let Stretch { after, through, limit, .. } = &stretch;
        let found = store.read_positions(&key.topic, after, through, *limit).await?;
        let findings = self.span.divide(&stretch, &found);

        let unexpected = findings.iter().filter(|it| !it.as_expected).flat_map(|it| it.events);
        let done = &self.inheritance.done;
        let doubtful: Vec<_> =
            unexpected.filter(|it| !done.contains(&fingerprint(&it.event_id))).collect();
        let late = store.without_delivery(key, &doubtful).await?;
        if !late.is_empty() {
            let mut events = store.load_event_times(&late.iter().collect::<Vec<_>>()).await?;
            events.sort_by(|left, right| left.position.cmp(&right.position));
            let (subscription, cursor) = (shared.subscription(), self.span.cursor());
            let order = Order { subscription, events, feed: false, late: true, cursor };
            let Some(written) = self.materializer.write(order).await? else { return Ok(false) };
            self.look_ahead.added(written.pending);
            shared.stats.late_events.inc_by(late.len() as u64);
            tracing::debug!(subscription = %key, count = late.len(), "found late events");
        }
        self.span.swept(&findings, began);
        if *self.span.settled() >= self.inheritance.through {
            self.inheritance.done = HashSet::new();
        }
        Ok(true)
    }

    /// For ordered subscriptions: the position up to which pages may be read. Once an event is
    /// visible, so is every publish that ended before it began. So after noting the newest event
    /// and then sweeping the whole span, nothing earlier than a page up to it can still appear.
    pub(super) async fn safe_end(&mut self) -> Result<Option<Position>> {
        /// These sweeps take at most one part in this many of the time.
        const DUTY: u32 = 4;
        if self.swept_through > *self.span.cursor() {
            return Ok(Some(self.swept_through.clone()));
        }
        let shared = self.term.shared.clone();
        let newest = shared.store.newest_position(&shared.key.topic).await?;
        let Some(newest) = newest.filter(|newest| newest > self.span.cursor()) else {
            return Ok(None);
        };
        let noted = Instant::now();
        while let Some(stretch) = self.span.unswept_since(noted) {
            if self.term.ended.is_cancelled() || !self.sweep(stretch).await? {
                return Ok(None);
            }
        }
        self.rest_until = noted + noted.elapsed() * DUTY;
        self.swept_through = newest.clone();
        Ok(Some(newest))
    }
}
