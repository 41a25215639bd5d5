//! A proxy on loopback between one client and MongoDB, whose connections can stall without closing.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::until_equal;

/// Dropping it closes every connection, so that MongoDB seems to be down.
pub struct Proxy {
    /// The URI that it was given, with the proxy's address in place of the server's.
    pub uri: String,
    state: Arc<State>,
    _server: AbortOnDropHandle<()>,
}

struct State {
    rewrite: fn(&mut [u8]),
    stalls: Mutex<Stalls>,
    resumed: CancellationToken,
}

#[derive(Default)]
struct Stalls {
    /// This many further requests that contain `text` stall their connections.
    wanted: usize,
    text: &'static str,
    begun: usize,
    /// Cancelling it stalls the connections that are open now.
    open_connections: CancellationToken,
    spare_monitors: bool,
}

impl Proxy {
    /// `uri` names one server.
    pub async fn start(uri: &str) -> Self {
        Self::rewriting(uri, |_| {}).await
    }

    /// `rewrite` may change each request.
    pub async fn rewriting(uri: &str, rewrite: fn(&mut [u8])) -> Self {
        let server = uri.split('/').nth(2).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut uri = uri.replace(&server, &listener.local_addr().unwrap().to_string());
        if uri.contains("replicaSet=") {
            // The driver would otherwise learn the server's own address, and use that.
            uri += "&directConnection=true";
        }
        let state =
            Arc::new(State { rewrite, stalls: Mutex::default(), resumed: Default::default() });
        let shared = state.clone();
        let accept = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(&server).await.unwrap();
                connections.spawn(shared.clone().forward(client, server));
            }
        });
        Self { uri, state, _server: AbortOnDropHandle::new(accept) }
    }

    /// The next `count` requests that contain `text` do not reach the server, and get no answer.
    pub fn stall_requests(&self, count: usize, text: &'static str) {
        let mut stalls = self.state.stalls.lock();
        (stalls.wanted, stalls.text) = (count, text);
    }

    /// Waits until exactly this many requests have met [`Self::stall_requests`].
    pub async fn wait_stalled(&self, count: usize) {
        until_equal("stalled requests", count, async || self.state.stalls.lock().begun).await
    }

    /// Sends the stalled requests on, and stalls no more of them.
    pub fn resume_requests(&self) {
        self.state.resumed.cancel();
    }

    /// Nothing passes on these connections ever again, as when a firewall has forgotten them. New
    /// connections work.
    pub fn stall_open_connections(&self) {
        std::mem::take(&mut self.state.stalls.lock().open_connections).cancel();
    }

    /// The same, but the driver's monitoring goes on, so the driver notices nothing.
    pub fn stall_pooled_connections(&self) {
        self.state.stalls.lock().spare_monitors = true;
        self.stall_open_connections();
    }
}

impl State {
    async fn forward(
        self: Arc<Self>,
        mut client: TcpStream,
        mut server: TcpStream,
    ) -> std::io::Result<()> {
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let stalled = self.stalls.lock().open_connections.clone();
        let is_pooled = AtomicBool::new(false);
        let stalled = async {
            stalled.cancelled().await;
            if self.stalls.lock().spare_monitors && !is_pooled.load(Relaxed) {
                std::future::pending().await
            }
        };
        let ((mut requests, mut to_client), (mut replies, mut to_server)) =
            (client.split(), server.split());
        let send_requests = async {
            loop {
                let length = requests.read_u32_le().await?;
                let mut message = vec![0; length as usize - 4];
                requests.read_exact(&mut message).await?;
                (self.rewrite)(&mut message);
                // Monitoring uses no session.
                is_pooled.fetch_or(contains(&message, "lsid"), Relaxed);
                if self.should_stall(&message) {
                    self.resumed.cancelled().await;
                }
                to_server.write_all(&[&length.to_le_bytes()[..], &message].concat()).await?;
            }
        };
        tokio::select! {
            biased;
            () = stalled => std::future::pending().await,
            ended = send_requests => ended,
            ended = copy(&mut replies, &mut to_client) => ended.map(drop),
        }
    }

    fn should_stall(&self, request: &[u8]) -> bool {
        let mut stalls = self.stalls.lock();
        let matches = stalls.wanted > 0 && contains(request, stalls.text);
        if matches {
            stalls.wanted -= 1;
            stalls.begun += 1;
        }
        matches
    }
}

fn contains(request: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(request).contains(text)
}
