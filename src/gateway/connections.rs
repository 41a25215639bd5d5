//! Accepts connections. axum's own loop has no time-out, so a client that vanished would keep one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, serve::Listener};
use futures::TryFutureExt;
use hyper::{
    server::conn::http1::Builder,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::metrics::Metrics;

/// Above the 60 s for which most proxies keep an idle connection, so that they close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const MOST_HEAD_BYTES: usize = 64 << 10;
/// Each holds memory before any token is checked. Further ones are closed at once.
const MOST_CONNECTIONS: usize = 4096;

/// After `stopping`, it returns when the requests in flight are answered.
pub(super) async fn serve(
    mut listener: TcpListener,
    routes: Router,
    metrics: Arc<Metrics>,
    stopping: CancellationToken,
) {
    let mut http = Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MOST_HEAD_BYTES);
    let connections = TaskTracker::new();
    while let Some((stream, _)) =
        stopping.run_until_cancelled(Listener::accept(&mut listener)).await
    {
        if connections.len() >= MOST_CONNECTIONS {
            continue;
        }
        stream.set_nodelay(true).ok();
        let (routes, metrics) = (TowerToHyperService::new(routes.clone()), metrics.clone());
        let service = service_fn(move |request| {
            let (began, metrics) = (Instant::now(), metrics.clone());
            let answer = routes.call(request);
            answer.inspect_ok(move |answer| metrics.answered(answer.status(), began.elapsed()))
        });
        let connection = http.serve_connection(TokioIo::new(stream), service);
        let stopping = stopping.child_token();
        connections.spawn(async move {
            tokio::pin!(connection);
            if stopping.run_until_cancelled(&mut connection).await.is_none() {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}
