//! The connections to a sink: when one is used again, and when it is replaced.

use std::{
    cell::Cell,
    error::Error,
    net::IpAddr,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, RequestBuilder, Response};
use tower::util::MapResponseLayer;

use super::{SinkOptions, parse_url};
use crate::model::{Failure, Invalid};

/// A Kubernetes Service chooses a pod for each connection, and DNS is read for each connection.
/// So a new pod or address gets calls only when connections are replaced.
const MAX_POOL_AGE: Duration = Duration::from_secs(15);
/// Below the 5 s at which Node's and Apache's servers close an idle connection.
const MAX_IDLE: Duration = Duration::from_secs(4);
/// Under at-most-once, an event is lost if the sink closes an idle connection just as we use it.
/// Servers wait a second or more before they close one.
const MAX_IDLE_AT_MOST_ONCE: Duration = Duration::from_millis(250);

pub(super) struct Connections {
    options: SinkOptions,
    pool: Mutex<Pool>,
    /// Opens a connection for each request.
    unpooled: Client,
}

/// reqwest cannot limit the age of one connection, so the whole client is replaced. Calls in
/// flight finish on the old one.
struct Pool {
    client: Client,
    created: Instant,
    max_idle: Duration,
}

impl Connections {
    pub fn new(options: &SinkOptions) -> Result<Self, Invalid> {
        let pooled = client(options, Some(MAX_IDLE))?;
        Ok(Self {
            options: options.clone(),
            pool: Mutex::new(Pool { client: pooled, created: Instant::now(), max_idle: MAX_IDLE }),
            unpooled: client(options, None)?,
        })
    }

    /// The client for a call that starts at `now`.
    pub fn pooled(&self, now: Instant, at_most_once: bool) -> Client {
        let max_idle = if at_most_once { MAX_IDLE_AT_MOST_ONCE } else { MAX_IDLE };
        let mut pool = self.pool.lock();
        if now.duration_since(pool.created) >= MAX_POOL_AGE || pool.max_idle != max_idle {
            // The options were accepted before, so only reading the system's roots can fail.
            let client = client(&self.options, Some(max_idle)).unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot renew the connection pool; each call connects anew");
                self.unpooled.clone()
            });
            *pool = Pool { client, created: now, max_idle };
        }
        pool.client.clone()
    }

    pub fn unpooled(&self) -> &Client {
        &self.unpooled
    }
}

tokio::task_local! {
    /// Whether the request that is being sent has opened a connection for itself.
    static OPENED_CONNECTION: Cell<bool>;
}

/// reqwest does not say whether a connection was reused, but it connects within the future of the
/// request. If a pooled connection becomes free first, the connecting moves to a task of its own,
/// which has no flag to set.
fn note_new_connection<C>(connection: C) -> C {
    OPENED_CONNECTION.try_with(|opened| opened.set(true)).ok();
    connection
}

pub(super) enum SendError {
    /// A connection from the pool closed before any answer. Most likely the sink closed it for
    /// being idle, and never saw the request.
    ReusedConnectionClosed(reqwest::Error),
    Other(reqwest::Error),
}

pub(super) async fn send(request: RequestBuilder) -> Result<Response, SendError> {
    let sending = async {
        request.send().await.map_err(|error| {
            if !OPENED_CONNECTION.with(Cell::get) && closed_without_answer(&error) {
                SendError::ReusedConnectionClosed(error)
            } else {
                SendError::Other(error)
            }
        })
    };
    OPENED_CONNECTION.scope(Cell::new(false), sending).await
}

fn closed_without_answer(error: &reqwest::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let malformed_answer =
        causes.any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_parse));
    error.is_request() && !error.is_connect() && !error.is_timeout() && !malformed_answer
}

/// A connection that has been idle for `max_idle` is not used again. With `None`, none ever is.
fn client(options: &SinkOptions, max_idle: Option<Duration>) -> Result<Client, Invalid> {
    let url = parse_url(&options.url)?;
    let invalid = |error: reqwest::Error| {
        Invalid::new("sink.tlsSecretRef", Failure::from_error("", &error).message)
    };
    let mut builder = Client::builder()
        .user_agent(concat!("pulse/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        // A repeat that we did not decide on would break at-most-once.
        .retry(reqwest::retry::never())
        .timeout(options.timeout)
        // Shorter, so that a host that never answers shows as "nothing was sent".
        .connect_timeout(options.timeout.min(Duration::from_secs(20)) / 2)
        .connector_layer(MapResponseLayer::new(note_new_connection));
    builder = match max_idle {
        Some(max_idle) => builder.pool_idle_timeout(max_idle),
        None => builder.pool_max_idle_per_host(0),
    };
    // A proxy from the environment would reach its own loopback, not a sidecar.
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        builder = builder.no_proxy();
    }
    let tls = options.tls.clone().unwrap_or_default();
    if let Some(ca) = &tls.ca {
        let roots = Certificate::from_pem_bundle(ca).map_err(invalid)?;
        Invalid::unless(!roots.is_empty(), "sink.tlsSecretRef", "ca.crt holds no certificate")?;
        builder = builder.tls_certs_only(roots);
    } else if url.scheme() == "http" {
        builder = builder.tls_certs_only([]); // an image need not have the system's roots
    }
    if let Some(pem) = tls.identity()? {
        builder = builder.identity(Identity::from_pem(&pem).map_err(invalid)?);
    }
    builder.build().map_err(invalid)
}
