//! What the subscriptions of one process share: a number of calls, and memory for events.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, futures::Notified};
use tokio::time::timeout;

use super::offer::MemoryUse;

/// Events in memory, over all subscriptions. A call needs about as much again for its request.
const MEMORY_BYTES: usize = 32 << 20;
/// Each subscription may hold this much whatever the others hold, so that none can starve the rest.
const GUARANTEED_BYTES: usize = 1 << 20;
/// A read asks for a number of events. If they are larger than those before, MongoDB answers with up
/// to 16 MiB whatever memory is free. So only this many reads of many events run at a time.
const LARGE_READS: usize = 2;
/// After this wait a read begins anyway, since those in front of it may have stalled.
const LONGEST_READ_WAIT: Duration = Duration::from_secs(2);

/// The limits that the subscriptions of one process share. Clones share them too.
#[derive(Clone)]
pub struct Pool {
    calls: Arc<Semaphore>,
    large_reads: Arc<Semaphore>,
    memory: Arc<SharedMemory>,
}

#[derive(Default)]
struct SharedMemory {
    bytes: AtomicUsize,
    freed: Notify,
}

fn calls(worker_count: Option<NonZeroU32>) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(worker_count.map_or(Semaphore::MAX_PERMITS, |it| it.get() as usize)))
}

impl Pool {
    /// `worker_count` caps the calls in flight over all subscriptions.
    pub fn new(worker_count: Option<NonZeroU32>) -> Self {
        let large_reads = Arc::new(Semaphore::new(LARGE_READS));
        Self { calls: calls(worker_count), large_reads, memory: Arc::default() }
    }

    /// Limits that share the memory with these, and have a cap of their own on calls.
    pub fn with_own_calls(&self, worker_count: Option<NonZeroU32>) -> Self {
        Self { calls: calls(worker_count), ..self.clone() }
    }

    /// Waits for the right to make a call. Those who wait are served in order.
    pub(super) async fn call_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.calls.clone().acquire_owned().await.ok()
    }

    pub(super) fn free_call_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.calls.clone().try_acquire_owned().ok()
    }

    pub(super) async fn large_read_permit(&self) -> Option<OwnedSemaphorePermit> {
        timeout(LONGEST_READ_WAIT, self.large_reads.clone().acquire_owned()).await.ok()?.ok()
    }

    pub(super) fn memory(&self) -> Arc<Memory> {
        Arc::new(Memory { all: self.memory.clone(), own: AtomicUsize::new(0) })
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(None)
    }
}

/// One subscription's part of the memory.
pub(in crate::consumer) struct Memory {
    all: Arc<SharedMemory>,
    own: AtomicUsize,
}

impl Memory {
    pub(super) fn usage(&self) -> MemoryUse {
        let (all, held) = (self.all.bytes.load(Relaxed), self.own.load(Relaxed));
        let free = MEMORY_BYTES.saturating_sub(all).max(GUARANTEED_BYTES.saturating_sub(held));
        MemoryUse { held, free }
    }

    /// Resolves when any subscription gives back bytes while the memory is full.
    pub(super) fn freed(&self) -> Notified<'_> {
        self.all.freed.notified()
    }

    pub(super) fn hold(self: &Arc<Self>, bytes: usize) -> HeldBytes {
        self.all.bytes.fetch_add(bytes, Relaxed);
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
        let Memory { all, own } = &*self.memory;
        own.fetch_sub(self.bytes, Relaxed);
        if all.bytes.fetch_sub(self.bytes, Relaxed) >= MEMORY_BYTES {
            all.freed.notify_waiters();
        }
    }
}

#[test]
fn a_subscription_with_no_memory_hears_when_another_gives_some_back() {
    use futures::FutureExt;
    let pool = Pool::default();
    let (own, other) = (pool.memory(), pool.memory());
    let (_held, held_by_other) = (own.hold(GUARANTEED_BYTES), other.hold(MEMORY_BYTES));
    let freed = own.freed();
    assert_eq!(own.usage().free, 0);
    drop(held_by_other);
    assert_eq!(freed.now_or_never(), Some(()));
    assert_eq!(own.usage().free, MEMORY_BYTES - GUARANTEED_BYTES);
}
