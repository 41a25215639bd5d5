//! `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{
    metrics::Metrics,
    supervisor::{State, Supervisor},
};

pub(super) async fn serve(
    listener: TcpListener,
    supervisors: Arc<[Arc<Supervisor>]>,
    until: CancellationToken,
) {
    if let Ok(address) = listener.local_addr() {
        tracing::info!(%address, "serving health and metrics");
    }
    let mut registry = Registry::with_prefix("pulse_worker");
    registry.register_collector(Box::new(Metrics(supervisors.clone())));
    let registry = Arc::new(registry);
    let metrics = async move || {
        let mut body = String::new();
        encode(&mut body, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        let form = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        Ok::<_, StatusCode>(([(CONTENT_TYPE, form)], body))
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async move || readiness(&supervisors)))
        .route("/metrics", get(metrics));
    if let Err(error) =
        axum::serve(listener, routes).with_graceful_shutdown(until.cancelled_owned()).await
    {
        tracing::error!(%error, "health and metrics are no longer served");
    }
}

/// Ready once every subscription has connected and validated its indexes. Later trouble with
/// MongoDB or the sink does not change that: no restart or rollout would mend it.
fn readiness(supervisors: &[Arc<Supervisor>]) -> (StatusCode, String) {
    let problem = |supervisor: &Arc<Supervisor>| match supervisor.state() {
        State::Running(_) => None,
        State::Starting => Some(format!("{}: starting\n", supervisor.key())),
        State::Failed(error) => Some(format!("{}: {error}\n", supervisor.key())),
    };
    match supervisors.iter().filter_map(problem).collect::<String>() {
        problems if problems.is_empty() => (StatusCode::OK, "ok\n".into()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems),
    }
}
