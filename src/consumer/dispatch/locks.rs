//! The locks that this worker holds, and the heartbeat that keeps them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::Dispatch;
use crate::{
    consumer::context::ERROR_PAUSE,
    model::{EventId, LockToken},
    store::{Completion, Error},
};

#[derive(Default)]
pub(super) struct Locks(Mutex<HashMap<LockToken, Claimed>>);

struct Claimed {
    at: Instant,
    ids: HashSet<EventId>,
}

impl Locks {
    pub fn hold(&self, token: &LockToken, at: Instant, ids: HashSet<EventId>) {
        if !ids.is_empty() {
            self.0.lock().insert(token.clone(), Claimed { at, ids });
        }
    }

    pub fn release(&self, recorded: &[Completion]) {
        let mut claims = self.0.lock();
        for completion in recorded {
            if let Some(claimed) = claims.get_mut(&completion.token) {
                claimed.ids.remove(&completion.event_id);
            }
        }
        claims.retain(|_, claimed| !claimed.ids.is_empty());
    }

    pub fn count(&self) -> usize {
        self.0.lock().values().map(|claimed| claimed.ids.len()).sum()
    }

    fn older_than(&self, age: Duration) -> Vec<(LockToken, Vec<EventId>)> {
        let claims = self.0.lock();
        let old = claims.iter().filter(|(_, claimed)| claimed.at.elapsed() >= age);
        old.map(|(token, claimed)| (token.clone(), claimed.ids.iter().cloned().collect())).collect()
    }
}

/// Renews the locks every third of their time, and never returns. Young claims mostly end before they
/// need it.
pub async fn keep_alive(dispatch: Arc<Dispatch>) {
    let context = &dispatch.context;
    let lifetime = context.tuning().lock_timeout;
    let mut wait = lifetime / 3;
    loop {
        sleep(wait).await;
        let locks = dispatch.locks.older_than(lifetime / 10);
        // If its connection has stalled, there is still time to try another.
        let renewal =
            timeout(lifetime / 3, context.store.renew_locks(&context.key, &locks, lifetime));
        wait = lifetime / 3;
        if let Err(error) = renewal.await.unwrap_or(Err(Error::NoAnswer(lifetime / 3))) {
            context.log_failure("renewing locks", &error);
            wait = ERROR_PAUSE.min(lifetime / 10);
        }
    }
}
