//! A reading that many reconciles share.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

pub struct Cached<T>(Mutex<Option<(Instant, T)>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Cached<T> {
    /// A reading that began at most `max_age` before this call. Callers that wait together share one.
    pub async fn get(&self, max_age: Duration, read: impl Future<Output = T>) -> T {
        let asked = Instant::now();
        let mut slot = self.0.lock().await;
        if let Some((_, value)) = slot.as_ref().filter(|(began, _)| *began + max_age >= asked) {
            return value.clone();
        }
        let began = Instant::now();
        slot.insert((began, read.await)).1.clone()
    }
}
