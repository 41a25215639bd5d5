use std::{ops::Range, sync::Arc};

use futures::FutureExt;
use parking_lot::Mutex;
use pulse::{HandlerError, Listener, Pulse, Received, Subscription};
use tokio_util::sync::CancellationToken;

use super::eventually;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Numbered {
    pub n: u32,
}

/// Records the calls of library handlers, over any number of replicas.
#[derive(Clone, Default)]
pub struct Inbox(Arc<Mutex<Vec<(u32, u32)>>>);

impl Inbox {
    pub async fn accept_all(&self, pulse: &Pulse, listener: Listener) -> Subscription {
        self.subscribe(pulse, listener, async |_| Ok(())).await
    }

    /// Each call succeeds once `release` is cancelled.
    pub async fn hold_until(
        &self,
        pulse: &Pulse,
        listener: Listener,
        release: &CancellationToken,
    ) -> Subscription {
        let release = release.clone();
        self.subscribe(pulse, listener, move |_| release.clone().cancelled_owned().map(Ok)).await
    }

    pub async fn subscribe<Done>(
        &self,
        pulse: &Pulse,
        listener: Listener,
        answer: impl Fn(Received<Numbered>) -> Done + Send + Sync + 'static,
    ) -> Subscription
    where
        Done: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let inbox = self.clone();
        let record = move |event: Received<Numbered>| {
            inbox.record(&event);
            answer(event)
        };
        pulse.subscribe(listener, record).await.unwrap()
    }

    pub fn record(&self, event: &Received<Numbered>) {
        self.0.lock().push((event.data.n, event.attempt));
    }

    /// Each call's number and attempt, as they began.
    pub fn calls(&self) -> Vec<(u32, u32)> {
        self.0.lock().clone()
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.calls().into_iter().map(|(n, _)| n).collect()
    }

    pub async fn wait_calls(&self, least: usize) {
        eventually(&format!("{least} calls"), async || {
            let count = self.0.lock().len();
            if count >= least { Ok(()) } else { Err(count) }
        })
        .await
    }

    #[track_caller]
    pub fn assert_once_each(&self, numbers: Range<u32>) {
        let mut seen = self.numbers();
        seen.sort();
        assert_eq!(seen, Vec::from_iter(numbers));
    }
}
