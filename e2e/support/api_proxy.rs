//! A TCP proxy to the API server, whose connections can stall without closing.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::Cmd;

pub struct ApiProxy {
    kubeconfig: NamedTempFile,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    /// Cancelling it stalls the connections that hold it.
    stall: CancellationToken,
    accepted: usize,
}

impl ApiProxy {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let view = ["config", "view", "--minify", "--flatten"];
        let mut config = Cmd::new("kubectl").args(view).json().await;
        let cluster = &mut config["clusters"][0]["cluster"];
        let server = cluster["server"].as_str().unwrap().trim_start_matches("https://").to_owned();
        cluster["tls-server-name"] = json!(server.rsplit_once(':').unwrap().0);
        cluster["server"] = json!(format!("https://{}", listener.local_addr().unwrap()));
        let kubeconfig = NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, config.to_string()).unwrap();

        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let serve = async move {
            loop {
                let (mut client, _) = listener.accept().await.unwrap();
                let mut upstream = TcpStream::connect(&server).await.unwrap();
                let mut state = shared.lock();
                state.accepted += 1;
                let stall = state.stall.clone();
                tokio::spawn(async move {
                    let copy = copy_bidirectional(&mut client, &mut upstream);
                    if stall.run_until_cancelled(copy).await.is_none() {
                        std::future::pending::<()>().await;
                    }
                });
            }
        };
        Self { kubeconfig, state, _server: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }

    /// Makes a command reach the API server through this proxy.
    pub fn route(&self, command: Cmd) -> Cmd {
        command.env("KUBECONFIG", self.kubeconfig.path().to_str().unwrap())
    }

    /// Stalls every connection for good, and each new one until [`Self::serve_new_connections`].
    pub fn stall(&self) {
        self.state.lock().stall.cancel();
    }

    pub fn serve_new_connections(&self) {
        self.state.lock().stall = CancellationToken::new();
    }

    pub fn accepted(&self) -> usize {
        self.state.lock().accepted
    }
}
