//! How much a worker may hold: calls in flight, claims made ahead of them, and bytes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// Claims are made ahead for this much work, well within the second after which they go back.
const AHEAD_TIME: Duration = Duration::from_millis(250);
/// With this much claimed ahead, the order in which the backlog is taken no longer shows.
const FAST_AHEAD: usize = 256;
/// Nothing is claimed ahead, and nothing at all, while this many bytes of events are held.
const AHEAD_BYTES: usize = 16 << 20;
const MOST_BYTES: usize = 64 << 20;
/// Claiming waits for MongoDB once a window of outcomes does, and half a window is claimed ahead. A
/// crash repeats those calls, and past the widest, a write is no cheaper for each document.
const NARROWEST_WINDOW: usize = 64;
const FIRST_WINDOW: usize = 512;
const WIDEST_WINDOW: usize = 2048;

/// What the subscriptions of one process take turns at.
#[derive(Clone)]
pub struct Pool {
    calls: Arc<Semaphore>,
}

impl Pool {
    /// `worker_count` caps the calls in flight over all subscriptions.
    pub fn new(worker_count: Option<std::num::NonZeroU32>) -> Self {
        let calls = worker_count.map_or(Semaphore::MAX_PERMITS, |count| count.get() as usize);
        Self { calls: Arc::new(Semaphore::new(calls)) }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(None)
    }
}

pub(super) struct Slots {
    max_concurrency: usize,
    calls: Arc<Semaphore>,
    pool: Pool,
    state: Mutex<State>,
    roomy: Notify,
}

#[derive(Default)]
struct State {
    /// Below `max_concurrency` while resuming after an outage.
    limit: usize,
    taken: usize,
    bytes: usize,
    unrecorded: usize,
    window: usize,
    call_time: Option<Duration>,
    /// Deliveries that may not be claimed ahead are waiting for a free slot.
    draining: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Room {
    /// Calls that could start at once.
    pub now: usize,
    /// Those, and the claims that may be made ahead.
    pub total: usize,
    /// Enough to be worth a write.
    pub ample: bool,
    pub fast: bool,
    pub draining: bool,
}

impl Slots {
    pub fn new(max_concurrency: usize, pool: Pool) -> Arc<Self> {
        Arc::new(Self {
            max_concurrency,
            calls: Arc::new(Semaphore::new(max_concurrency)),
            pool,
            state: Mutex::new(State {
                limit: max_concurrency,
                window: FIRST_WINDOW,
                ..State::default()
            }),
            roomy: Notify::new(),
        })
    }

    fn room_in(&self, state: &State) -> Room {
        let ahead = match state.call_time {
            Some(time) if state.limit == self.max_concurrency => {
                AHEAD_TIME.div_duration_f64(time) * state.limit as f64
            }
            _ => 0.0,
        } as usize;
        let (fast, draining) = (ahead >= FAST_AHEAD, state.draining);
        if state.bytes >= MOST_BYTES || state.unrecorded >= state.window {
            return Room { fast, draining, ..Room::default() };
        }
        let ahead =
            if draining || state.bytes >= AHEAD_BYTES { 0 } else { ahead.min(state.window / 2) };
        let total = (state.limit + ahead).saturating_sub(state.taken);
        let now = state.limit.saturating_sub(state.taken);
        Room { now, total, ample: total > ahead / 2, fast, draining }
    }

    pub fn room(&self) -> Room {
        self.room_in(&self.state.lock())
    }

    pub async fn ample_room(&self) {
        loop {
            let roomy = self.roomy.notified();
            if self.room().ample {
                return;
            }
            roomy.await;
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        let was_ample = self.room_in(&state).ample;
        change(&mut state);
        if !was_ample && self.room_in(&state).ample {
            self.roomy.notify_waiters();
        }
    }

    pub fn set_limit(&self, limit: usize) {
        self.change(|state| state.limit = limit.min(self.max_concurrency));
    }

    pub fn set_draining(&self, draining: bool) {
        self.change(|state| state.draining = draining);
    }

    pub fn awaiting_record(&self) {
        self.change(|state| state.unrecorded += 1);
    }

    /// A slow write narrows the window: a busy MongoDB could not renew so many locks in time.
    pub fn recorded(&self, count: usize, slowly: bool) {
        self.change(|state| {
            let window = if slowly { state.window / 2 } else { state.window + count };
            state.window = window.clamp(NARROWEST_WINDOW, WIDEST_WINDOW);
            state.unrecorded -= count;
        });
    }

    /// Stops claiming ahead until a call has been timed again.
    pub fn forget_call_time(&self) {
        self.change(|state| state.call_time = None);
    }

    /// Waits in line with the process's other subscriptions.
    pub async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.pool.calls.clone().acquire_owned().await.ok()
    }

    /// A slot whose call can start at once or, if `ahead` allows it, one that has to wait.
    pub fn take(
        self: &Arc<Self>,
        bytes: usize,
        ahead: bool,
        turn: &mut Option<OwnedSemaphorePermit>,
    ) -> Option<Slot> {
        let mut state = self.state.lock();
        let room = self.room_in(&state);
        let mut free = || {
            let own = self.calls.clone().try_acquire_owned().ok()?;
            let pool = turn.take().or_else(|| self.pool.calls.clone().try_acquire_owned().ok())?;
            Some([own, pool])
        };
        let permits = if room.now > 0 { free() } else { None };
        if permits.is_none() && !(ahead && room.total > room.now) {
            return None;
        }
        state.taken += 1;
        state.bytes += bytes;
        Some(Slot { slots: self.clone(), permits, bytes, waited: Duration::ZERO })
    }
}

/// The right to hold one delivery. Dropping it makes room.
pub(super) struct Slot {
    slots: Arc<Slots>,
    permits: Option<[OwnedSemaphorePermit; 2]>,
    bytes: usize,
    waited: Duration,
}

impl Slot {
    /// Whether its call can start at once.
    pub fn is_free(&self) -> bool {
        self.permits.is_some()
    }

    /// Returns when the call may start. Time spent behind other subscriptions counts as the call's.
    pub async fn free(&mut self) {
        let own = self.slots.calls.clone().acquire_owned().await.ok();
        let asked = Instant::now();
        self.permits = own.zip(self.slots.turn().await).map(Into::into);
        self.waited = asked.elapsed();
    }

    /// Ends the slot of a call that took this long.
    pub fn finish(self, took: Duration) {
        let time = self.waited + took;
        self.slots.change(|state| {
            state.call_time = Some(state.call_time.map_or(time, |usual| (usual * 15 + time) / 16));
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.permits = None;
        self.slots.change(|state| {
            state.taken -= 1;
            state.bytes -= self.bytes;
        });
    }
}

#[test]
fn a_worker_holds_less_while_its_outcomes_are_stored_slowly() {
    let slots = Slots::new(16, Pool::default());
    slots.take(0, false, &mut None).unwrap().finish(Duration::ZERO);
    let room_after = |writes, slowly| {
        for _ in 0..writes {
            (0..500).for_each(|_| slots.awaiting_record());
            slots.recorded(500, slowly);
        }
        slots.room().total - 16
    };
    let seen = [(0, false), (9, false), (1, true), (9, true), (9, false)];
    assert_eq!(seen.map(|(writes, slowly)| room_after(writes, slowly)), [256, 1024, 512, 32, 1024]);
}
