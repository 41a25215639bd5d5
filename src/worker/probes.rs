//! `/healthz`, `/readyz` and `/metrics`, as the worker, the gateway and the operator serve them.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// Where to listen: `ADDRESS:PORT`, or `:PORT` for every address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Listen {
    On(SocketAddr),
    Everywhere(u16),
}

impl std::str::FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(Self::Everywhere),
            None => text.parse().ok().map(Self::On),
        }
        .ok_or("expected an address such as 127.0.0.1:8080, or :8080 for every address")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {0}: {1}")]
pub struct ListenError(SocketAddr, io::Error);

impl Listen {
    pub(crate) async fn bind(self, purpose: &str) -> Result<TcpListener, ListenError> {
        let addresses = match self {
            Self::On(address) => [address; 2],
            // The first takes both families, on a host that has IPv6.
            Self::Everywhere(port) => {
                [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
        };
        let failed = |error| ListenError(addresses[1], error);
        let listener = TcpListener::bind(&addresses[..]).await.map_err(failed)?;
        tracing::info!(address = %listener.local_addr().map_err(failed)?, "serving {purpose}");
        Ok(listener)
    }
}

pub(crate) trait Probes: Send + Sync + 'static {
    /// The error says what the process is waiting for.
    fn readiness(&self) -> Result<(), String>;

    /// Fails only when a restart would help, and never merely because a server is down.
    fn liveness(&self) -> Result<(), String> {
        Ok(())
    }

    /// Called for each scrape.
    fn metrics(self: Arc<Self>) -> Registry;
}

/// Serves until the handle is dropped.
pub(crate) async fn serve_probes(
    listen: Listen,
    probes: Arc<impl Probes>,
) -> Result<AbortOnDropHandle<io::Result<()>>, ListenError> {
    let listener = listen.bind("health and metrics").await?;
    let (scraped, checked) = (probes.clone(), probes.clone());
    let metrics = async move || {
        let mut body = String::new();
        encode(&mut body, &scraped.metrics()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        let form = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        Ok::<_, StatusCode>(([(CONTENT_TYPE, form)], body))
    };
    let routes = Router::new()
        .route("/healthz", get(async move || answer(checked.liveness())))
        .route("/readyz", get(async move || answer(probes.readiness())))
        .route("/metrics", get(metrics));
    Ok(AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())))
}

fn answer(check: Result<(), String>) -> Result<&'static str, (StatusCode, String)> {
    check.map(|()| "ok\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why))
}
