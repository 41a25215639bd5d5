//! Opens a connection to a sink: TCP, then a proxy's tunnel and TLS where the route has them.

use std::{sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    body::Bytes,
    client::conn::http1::{self, SendRequest},
    rt::{Read, Write},
};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use rustls::ClientConfig;
use tower::{BoxError, ServiceExt};

use super::{SinkOptions, route::Route, tls};
use crate::model::Invalid;

const LONGEST_CONNECT: Duration = Duration::from_secs(10);
/// With these, the kernel ends a connection whose peer has vanished, however long a call may take.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEPALIVE_PROBES: u32 = 3;
#[cfg(target_os = "linux")]
const LONGEST_UNACKNOWLEDGED: Duration = Duration::from_secs(30);

/// Sends requests on one connection. The connection closes when this is dropped.
pub(super) type Sender = SendRequest<Full<Bytes>>;

trait Stream: Read + Write + Send + Unpin {}
impl<T: Read + Write + Send + Unpin> Stream for T {}

pub(super) struct Connector {
    route: Route,
    tcp: HttpConnector,
    tls: Arc<ClientConfig>,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectError {
    #[error("cannot connect")]
    Direct(#[source] BoxError),
    #[error("cannot connect through the proxy")]
    Proxied(#[source] BoxError),
}

impl Connector {
    pub fn new(route: Route, options: &SinkOptions) -> Result<Self, Invalid> {
        let tls = tls::client_config(&options.tls.clone().unwrap_or_default(), route.uses_tls())?;
        // Shorter than a call, so that a host that never answers shows as "nothing was sent".
        let timeout = LONGEST_CONNECT.min(options.timeout / 2);
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // This time is divided among a host's addresses, so that a dead one leaves time for the next.
        tcp.set_connect_timeout(Some(timeout));
        tcp.set_keepalive(Some(KEEPALIVE_INTERVAL));
        tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
        tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(LONGEST_UNACKNOWLEDGED));
        Ok(Self { route, tcp, tls: Arc::new(tls), timeout })
    }

    pub async fn connect(&self) -> Result<Sender, ConnectError> {
        // Boxed, so that the calls that open no connection do not carry this large future.
        let opened = tokio::time::timeout(self.timeout, Box::pin(self.open())).await;
        let timed_out = |_| Err(format!("timed out after {:?}", self.timeout).into());
        opened.unwrap_or_else(timed_out).map_err(match self.route.proxy {
            Some(_) => ConnectError::Proxied,
            None => ConnectError::Direct,
        })
    }

    async fn open(&self) -> Result<Sender, BoxError> {
        let Route { sink, proxy, .. } = &self.route;
        // This uses TLS only for an `https` URL.
        let first_hop = HttpsConnector::from((self.tcp.clone(), self.tls.clone()));
        let stream: Box<dyn Stream> = if let Some((proxy, headers)) = self.route.tunnel() {
            let tunnel = Tunnel::new(proxy, first_hop).with_headers(headers);
            Box::new(HttpsConnector::from((tunnel, self.tls.clone())).oneshot(sink.clone()).await?)
        } else {
            let peer = proxy.as_ref().map_or(sink, |proxy| proxy.uri());
            Box::new(first_hop.oneshot(peer.clone()).await?)
        };
        let (sender, connection) = http1::handshake(stream).await?;
        // An error of the connection also reaches the request that it affects.
        tokio::spawn(connection);
        Ok(sender)
    }
}
