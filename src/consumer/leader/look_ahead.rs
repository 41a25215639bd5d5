//! Bounds the pending deliveries, so that a huge backlog stays in `events`.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::Instant;

use super::Term;
use crate::{
    consumer::dispatch::{Demand, Stock},
    model::{LOOK_AHEAD, Settings},
    store::Result,
};

const FEWEST_BATCHES: usize = 32;
/// A leader that calls directly leaves this many at first, to see whether other replicas take them.
const FIRST_FOR_OTHERS: usize = 8;
/// It leaves none in its first moments, and for a while after it has had to take them itself.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_secs(1);
const RECOUNT_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct LookAhead {
    /// Due and pending: the last count, and what was added since.
    waiting: usize,
    counted: Option<Instant>,
    /// What other replicas have shown that they take.
    taken_by_others: usize,
    leaves_none_until: Instant,
    /// This worker's claims of pending deliveries, at the last count.
    pending_claims: u64,
}

impl LookAhead {
    pub fn new() -> Self {
        Self {
            waiting: 0,
            counted: None,
            taken_by_others: FIRST_FOR_OTHERS,
            leaves_none_until: Instant::now() + FIRST_PAUSE,
            pending_claims: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    /// How many pending deliveries to add. A leader that calls directly adds only what other replicas
    /// take, since a pending delivery costs MongoDB three writes and a direct call almost none.
    pub async fn room(
        &mut self,
        term: &Term,
        settings: &Settings,
        demand: Demand,
    ) -> Result<usize> {
        self.waiting += term.added_pending.swap(0, Relaxed);
        let usual = (LOOK_AHEAD / settings.batch_size.unwrap_or(1) as usize).max(FEWEST_BATCHES);
        let full = usual << demand.doublings;
        let claimed_here = demand.pending_claims != self.pending_claims;
        let stale = |at: Instant| {
            !self.is_empty()
                && (at.elapsed() >= RECOUNT_INTERVAL
                    || claimed_here && demand.stock == Stock::AllReplicas)
        };
        if self.counted.is_none_or(stale) {
            let left = self.waiting;
            self.waiting = term.context.store.count_due(&term.context.key, full).await?;
            (self.counted, self.pending_claims) = (Some(Instant::now()), demand.pending_claims);
            if claimed_here && self.taken_by_others == FIRST_FOR_OTHERS {
                self.leaves_none_until = Instant::now() + PAUSE;
            } else if claimed_here {
                self.taken_by_others = (self.taken_by_others / 2).max(FIRST_FOR_OTHERS);
            } else if self.waiting < left / 2 {
                self.taken_by_others = (self.taken_by_others * 4).min(usual);
            }
        }
        let target = match demand.stock {
            Stock::Nobody => 0,
            Stock::OtherReplicas if Instant::now() < self.leaves_none_until => 0,
            Stock::OtherReplicas => self.taken_by_others,
            Stock::AllReplicas => full,
        };
        let room = target.saturating_sub(self.waiting);
        // It is topped up by quarters, so that inserts stay grouped.
        let room = if room >= target / 4 { room } else { 0 };
        term.look_ahead_is_full.store(room == 0 && target > 0, Relaxed);
        Ok(room)
    }
}
