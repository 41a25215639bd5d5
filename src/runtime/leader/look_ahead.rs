//! Bounds the pending deliveries, so that a huge backlog stays in `events`.

use std::time::Duration;

use tokio::time::Instant;

use crate::{model::Settings, runtime::shared::Shared, store::Result};

/// Due deliveries that discovery keeps ready for all replicas.
pub(in crate::runtime) const LOOK_AHEAD: usize = 1024;
/// The fewest batches, and the fewest deliveries kept for others by a leader that feeds itself.
const SMALLEST: usize = 32;
/// In an outage it doubles this many times, to reach past a long run of poison.
const OUTAGE_DOUBLINGS: u32 = 4;
const RECOUNT_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct LookAhead {
    /// Due and pending: the last count, and what was added since.
    waiting: usize,
    counted: Option<Instant>,
    /// What other replicas have shown that they take.
    demand: usize,
}

impl LookAhead {
    pub fn new() -> Self {
        Self { waiting: 0, counted: None, demand: SMALLEST }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    pub fn added(&mut self, deliveries: usize) {
        self.waiting += deliveries;
    }

    /// How many pending deliveries to add. A `self_feeding` leader adds only what others take,
    /// since claiming one back costs it a write more than inserting it claimed.
    pub async fn room(
        &mut self,
        shared: &Shared,
        settings: &Settings,
        self_feeding: bool,
    ) -> Result<usize> {
        let usual = (LOOK_AHEAD / settings.batch_size.unwrap_or(1) as usize).max(SMALLEST);
        let full = usual << shared.breaker.lock().failed_probes().min(OUTAGE_DOUBLINGS);
        let claimed_here = || shared.flags.claimed_pending.get() && !self_feeding;
        let stale =
            |at: Instant| !self.is_empty() && (at.elapsed() >= RECOUNT_INTERVAL || claimed_here());
        if self.counted.is_none_or(stale) {
            let claimed_here = shared.flags.claimed_pending.set(false);
            self.waiting = shared.store.count_due(&shared.key, full).await?;
            self.counted = Some(Instant::now());
            if claimed_here {
                self.demand = (self.demand / 2).max(SMALLEST);
            } else if self.waiting < self.demand / 2 {
                self.demand = (self.demand * 2).min(usual);
            }
        }
        let target = if self_feeding { self.demand } else { full };
        let room = target.saturating_sub(self.waiting);
        // Topped up by quarters, so that inserts stay grouped.
        let room = if room >= target / 4 { room } else { 0 };
        shared.flags.look_ahead_full.set(room == 0);
        Ok(room)
    }
}
