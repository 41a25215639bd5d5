//! Finds events that became visible after the cursor had passed them.
//!
//! `sequence` is stamped before a write commits, so a lower one can appear after a higher one.

use tokio::time::Instant;

use super::{discovery::Discovery, unsettled::SweepRange};
use crate::{consumer::context::Context, model::Position, store::Result};

impl Discovery {
    /// False if the lease is in doubt.
    pub(super) async fn sweep(&mut self, range: SweepRange) -> Result<bool> {
        let context = self.term.context.clone();
        let Context { store, key, .. } = &*context;
        let began = Instant::now();
        let SweepRange { after, through, limit, .. } = &range;
        let found = store.read_positions(&key.topic, after, through, *limit).await?;
        let findings = self.unsettled.divide(&range, &found);

        let unexpected = findings.iter().filter(|it| !it.as_expected).flat_map(|it| it.events);
        let mut doubtful: Vec<_> = unexpected.collect();
        if !doubtful.is_empty() {
            let Some(unrecorded) = self.term.unrecorded_ids().await? else { return Ok(false) };
            doubtful.retain(|event| !unrecorded.contains(&event.event_id));
        }
        let late = store.without_delivery(key, &doubtful).await?;
        if !late.is_empty() {
            let mut events = store.load_event_times(&late.iter().collect::<Vec<_>>()).await?;
            events.sort_by(|left, right| left.position.cmp(&right.position));
            let subscription = context.subscription();
            let work = self.materializer.deliveries(&subscription, &events).await?;
            self.term.dispatch.add_late(work, subscription.settings.ordering().is_some());
            context.stats.late_events.inc_by(late.len() as u64);
            tracing::debug!(subscription = %key, count = late.len(), "found late events");
            self.awaits_checkpoint = true;
            if !self.store_pending().await? {
                return Ok(false);
            }
        }
        self.unsettled.swept(&findings, began);
        self.term.mark_may_move_to(self.unsettled.settled());
        self.term.discovery_step.advanced();
        Ok(true)
    }

    /// For ordered subscriptions: the position up to which pages may be read. Once an event is
    /// visible, so is every publish that ended before it began. So after noting the newest event
    /// and then sweeping all that is unsettled, nothing earlier than a page up to it can still appear.
    pub(super) async fn safe_end(&mut self) -> Result<Option<Position>> {
        /// These sweeps take at most one part in this many of the time.
        const DUTY: u32 = 4;
        if self.swept_through > *self.unsettled.cursor() {
            return Ok(Some(self.swept_through.clone()));
        }
        let context = self.term.context.clone();
        let newest = context.store.newest_position(&context.key.topic).await?;
        let Some(newest) = newest.filter(|newest| newest > self.unsettled.cursor()) else {
            return Ok(None);
        };
        let noted = Instant::now();
        while let Some(range) = self.unsettled.unswept_since(noted) {
            if self.term.ended.is_cancelled() || !self.sweep(range).await? {
                return Ok(None);
            }
        }
        self.rest_until = noted + noted.elapsed() * DUTY;
        self.swept_through = newest.clone();
        Ok(Some(newest))
    }
}
