//! The locks that this worker holds, and the heartbeat that keeps them.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::shared::{ERROR_PAUSE, Shared};
use crate::{
    model::{EventId, LockToken},
    store::Completion,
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

/// Renews every third of the lock's time. Young claims mostly end before they need it.
pub(super) async fn heartbeat(shared: &Shared, until: &CancellationToken) {
    let timeout = shared.tuning().lock_timeout;
    let mut wait = timeout / 3;
    while until.run_until_cancelled(tokio::time::sleep(wait)).await.is_some() {
        let locks = shared.locks.older_than(timeout / 10);
        wait = timeout / 3;
        if let Err(error) = shared.store.renew_locks(&shared.key, &locks, timeout).await {
            shared.log_failure("renewing locks", &error);
            wait = wait.min(ERROR_PAUSE);
        }
    }
}
