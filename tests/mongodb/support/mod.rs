mod database;
mod inbox;
mod proxy;
mod servers;
mod sink;
#[path = "../../../e2e/support/wait.rs"]
mod wait;
mod worker;

use std::time::Duration;

use bson::Document;
pub use database::{GROUP, TestDb};
pub use inbox::{Inbox, Numbered};
pub use proxy::Proxy;
use pulse::Listener;
pub use servers::{Servers, libfaketime, signal};
pub use sink::{Request, Sink, reset_connection};
pub use wait::{PATIENCE, eventually};
pub use worker::WorkerProcess;

pub const TOPIC: &str = "orders";

/// A listener from the earliest event, with short waits.
pub fn quick() -> Listener {
    quick_on(TOPIC)
}

pub fn quick_on(topic: &str) -> Listener {
    let mut listener = Listener::new(topic).from_earliest().retry_delay(Duration::from_millis(10));
    listener.tuning.poll_interval = Duration::from_millis(50);
    listener
}

/// For a test that waits for the settled mark, or for cleanup.
pub fn settling_in(lag: Duration) -> Listener {
    let mut listener = quick();
    listener.tuning.settle_lag = lag;
    listener.tuning.cleanup_interval = Duration::from_millis(200);
    listener
}

pub fn attempts(delivery: &Document) -> Vec<&Document> {
    delivery.get_array("attempts").unwrap().iter().map(|it| it.as_document().unwrap()).collect()
}

/// A field of the `error` of a delivery or an attempt.
pub fn error_field<'a>(holder: &'a Document, name: &str) -> &'a str {
    holder.get_document("error").unwrap().get_str(name).unwrap()
}

/// Waits until `read` gives `expected`.
pub async fn until_equal<T: PartialEq + std::fmt::Debug>(
    what: &str,
    expected: T,
    mut read: impl AsyncFnMut() -> T,
) {
    eventually(&format!("{what} to be {expected:?}"), async || {
        let seen = read().await;
        if seen == expected { Ok(()) } else { Err(format!("{seen:?}")) }
    })
    .await
}
