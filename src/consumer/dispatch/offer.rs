//! What the dispatcher and the sources of deliveries tell each other.

use std::{sync::Arc, time::Instant};

use crate::model::{Selection, Settings};

/// No direct call is taken on further than this many events past the stored cursor.
const MOST_UNRECORDED: usize = 5000;

/// Bytes of events: those that this subscription holds, and those that it may still read.
#[derive(Debug, Clone, Copy)]
pub struct MemoryUse {
    pub held: usize,
    pub free: usize,
}

/// What the leader needs to know, to decide how many deliveries to leave pending.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub stock: Stock,
    /// How many writes have claimed pending deliveries here.
    pub pending_claims: u64,
    /// How often to double the usual number, so that probes reach past a long run of bad events.
    pub doublings: u32,
}

/// For whom the leader leaves deliveries pending.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stock {
    /// This worker calls new events directly, and other replicas could not help it.
    Nobody,
    /// This worker calls new events directly, and is not known to be slow.
    OtherReplicas,
    AllReplicas,
}

/// What does not change while a worker runs.
#[derive(Debug, Clone, Copy)]
pub struct Role {
    pub max_concurrency: usize,
    pub is_canary: bool,
}

impl Role {
    /// How many deliveries the leader may hold past the stored cursor.
    pub fn most_unrecorded(&self, settings: &Settings) -> usize {
        let deliveries = MOST_UNRECORDED / settings.batch_size.unwrap_or(1) as usize;
        deliveries.max(4 * self.max_concurrency).min(MOST_UNRECORDED)
    }
}

/// Where deliveries come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    /// The leader calls them directly, before anything is stored. `overtaking` says that pending
    /// deliveries are due, which these would get ahead of.
    NewEvents { overtaking: bool },
    /// The leader claims the next delivery of each ordering key as it becomes the head.
    NewHeads,
    /// Any worker claims them: retries, probes, and what the leader had no room for.
    Pending,
}

impl Source {
    pub(super) fn is_direct(self) -> bool {
        matches!(self, Self::NewEvents { .. })
    }
}

/// How many deliveries a source may claim now.
#[derive(Debug, Clone, Default)]
pub struct Offer {
    /// Those whose calls could begin at once.
    pub calls: usize,
    /// Those, and the ones that may be taken ahead.
    pub total: usize,
    /// What to look for among pending deliveries. The first that finds any is taken.
    pub selections: Vec<Selection>,
    pub is_probe: bool,
    pub(super) is_direct: bool,
    /// When to ask again, if time alone will make the offer better.
    pub better_at: Option<Instant>,
}

/// The room for one delivery, from its admission until its call has ended.
#[derive(Debug)]
#[must_use]
pub struct Admission {
    /// Its call may have to wait, for a free call or for the rate limit.
    pub may_wait: bool,
    pub(super) is_probe: bool,
    pub(super) is_direct: bool,
    pub(super) settings: Arc<Settings>,
}
