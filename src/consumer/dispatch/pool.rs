//! What the subscriptions of one process share: a number of calls, and memory for events.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::dispatcher::MemoryUse;

/// Events in memory, over all subscriptions. A call needs about as much again for its request.
const MEMORY_BYTES: usize = 32 << 20;
/// Each subscription may hold this much whatever the others hold, so that none can starve the rest.
const GUARANTEED_BYTES: usize = 1 << 20;

/// The limits that the subscriptions of one process share. Clones share them too.
#[derive(Clone)]
pub struct Pool {
    calls: Arc<Semaphore>,
    bytes: Arc<AtomicUsize>,
}

impl Pool {
    /// `worker_count` caps the calls in flight over all subscriptions.
    pub fn new(worker_count: Option<std::num::NonZeroU32>) -> Self {
        let calls = worker_count.map_or(Semaphore::MAX_PERMITS, |count| count.get() as usize);
        Self { calls: Arc::new(Semaphore::new(calls)), bytes: Arc::default() }
    }

    /// Waits for the right to make a call. Those who wait are served in order.
    pub(super) async fn call_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.calls.clone().acquire_owned().await.ok()
    }

    pub(super) fn free_call_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.calls.clone().try_acquire_owned().ok()
    }

    pub(super) fn memory(&self) -> Arc<Memory> {
        Arc::new(Memory { all: self.bytes.clone(), own: AtomicUsize::new(0) })
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(None)
    }
}

/// One subscription's part of the memory.
pub(in crate::consumer) struct Memory {
    all: Arc<AtomicUsize>,
    own: AtomicUsize,
}

impl Memory {
    pub(super) fn usage(&self) -> MemoryUse {
        let (all, held) = (self.all.load(Relaxed), self.own.load(Relaxed));
        let free = MEMORY_BYTES.saturating_sub(all).max(GUARANTEED_BYTES.saturating_sub(held));
        MemoryUse { held, free }
    }

    pub(super) fn hold(self: &Arc<Self>, bytes: usize) -> HeldBytes {
        self.all.fetch_add(bytes, Relaxed);
        self.own.fetch_add(bytes, Relaxed);
        HeldBytes { memory: self.clone(), bytes }
    }
}

/// These bytes count as used until this is dropped.
pub(in crate::consumer) struct HeldBytes {
    memory: Arc<Memory>,
    bytes: usize,
}

impl Drop for HeldBytes {
    fn drop(&mut self) {
        self.memory.all.fetch_sub(self.bytes, Relaxed);
        self.memory.own.fetch_sub(self.bytes, Relaxed);
    }
}
