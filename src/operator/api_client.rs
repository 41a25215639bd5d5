//! A client of the API server that never waits without a deadline. The operator and the commands
//! both use it.

use std::time::Duration;

use kube::client::ClientBuilder;
use kube::{Client, Config};
use tower::timeout::TimeoutLayer;

/// The longest wait for an answer, or for the next part of one.
pub const API_DEADLINE: Duration = Duration::from_secs(15);

pub fn api_client(mut config: Config) -> kube::Result<Client> {
    // kube sets no limit on reading. This one also closes the idle connections in the pool, so
    // those that have stalled are all gone by the time that one of them has failed a call.
    config.read_timeout = Some(API_DEADLINE);
    // Otherwise the time that a connection spent idle would count against its next call.
    config.reset_reader_on_write = true;
    // This covers connecting, writing, and kube's own retries of a 429, 503 or 504, which can
    // take minutes. It ends where the body of the answer begins.
    Ok(ClientBuilder::try_from(config)?.with_layer(&TimeoutLayer::new(API_DEADLINE)).build())
}
