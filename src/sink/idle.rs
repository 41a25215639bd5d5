//! The connections that wait for a call: which one is used again, and when one is closed.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::connector::Sender;

/// A Kubernetes Service chooses a pod for each connection, and DNS is read for each connection.
/// So a new pod or address gets calls only when connections are replaced.
const MAX_AGE: Duration = Duration::from_secs(15);
/// Below the 5 s at which Node's and Apache's servers close an idle connection.
const MAX_IDLE: Duration = Duration::from_secs(4);
/// Under at-most-once, an event is lost if the sink closes an idle connection just as we use it.
/// Servers wait a second or more before they close one.
const MAX_IDLE_AT_MOST_ONCE: Duration = Duration::from_millis(250);

pub(super) struct Connection {
    pub sender: Sender,
    pub opened: Instant,
}

#[derive(Default)]
pub(super) struct IdleConnections(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Each with the time at which it became idle. The latest is last and is taken first, so
    /// that connections which are no longer needed stay idle and are closed.
    stack: Vec<(Connection, Instant)>,
    /// Whether a task runs [`close_expired`].
    watched: bool,
}

impl IdleConnections {
    /// A connection for a call that starts at `now`.
    pub fn take(&self, now: Instant, at_most_once: bool) -> Option<Connection> {
        let max_idle = if at_most_once { MAX_IDLE_AT_MOST_ONCE } else { MAX_IDLE };
        let stack = &mut self.0.lock().stack;
        std::iter::from_fn(|| stack.pop())
            .find(|(connection, since)| {
                now - *since < max_idle && now - connection.opened < MAX_AGE
            })
            .map(|(connection, _)| connection)
    }

    pub fn put(&self, connection: Connection) {
        let (now, mut state) = (Instant::now(), self.0.lock());
        state.stack.push((connection, now));
        if !std::mem::replace(&mut state.watched, true) {
            tokio::spawn(close_expired(Arc::downgrade(&self.0)));
        }
    }
}

/// Closes each connection that has been idle for too long. Returns when none is left.
async fn close_expired(state: Weak<Mutex<State>>) {
    let next_expiry = || {
        let state = state.upgrade()?;
        let mut state = state.lock();
        state.stack.retain(|(_, since)| since.elapsed() < MAX_IDLE);
        state.watched = !state.stack.is_empty();
        state.stack.first().map(|(_, since)| *since + MAX_IDLE)
    };
    while let Some(expiry) = next_expiry() {
        tokio::time::sleep_until(expiry).await;
    }
}
