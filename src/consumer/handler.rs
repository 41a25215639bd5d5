//! What the runtime calls.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::model::{Event, Verdict};

/// One call of a handler.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub consumer_group: &'a str,
    /// Counts from 1.
    pub attempt: u32,
    /// A request that may have reached the receiver must not be sent again.
    pub at_most_once: bool,
    /// Never empty, and a single event unless the handler takes batches.
    pub events: &'a [Arc<Event>],
}

/// Receives events. The HTTP sink and the library's closures both come down to this.
pub trait Handler: Send + Sync + 'static {
    fn call<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Verdict>;

    /// Whether a stored batch is given in one call, rather than event by event.
    fn takes_batches(&self) -> bool;

    /// Tries whether a call would find a connection, without making one. The error says why not.
    fn check_connection(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(std::future::ready(Ok(())))
    }
}
