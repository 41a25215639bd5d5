use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    body::Bytes,
    extract::DefaultBodyLimit,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
    serve::ListenerExt,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::eventually;

#[derive(Debug, Clone)]
pub struct Request {
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("no header {name}")).to_str().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Of a `{"n": N}` body.
    pub fn n(&self) -> u32 {
        self.json()["n"].as_u64().unwrap() as u32
    }
}

/// An HTTP service on loopback that records its requests.
pub struct Sink {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
    _server: AbortOnDropHandle<()>,
}

impl Sink {
    pub async fn accepting() -> Self {
        Self::start(async |_| StatusCode::OK).await
    }

    pub async fn start<Answer>(
        answer: impl Fn(Request) -> Answer + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output: IntoResponse> + Send + 'static,
    {
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), answer)
    }

    pub fn on<Answer>(
        listener: TcpListener,
        answer: impl Fn(Request) -> Answer + Clone + Send + Sync + 'static,
    ) -> Self
    where
        Answer: Future<Output: IntoResponse> + Send + 'static,
    {
        let (address, requests) = (listener.local_addr().unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let recorded = Arc::downgrade(&requests);
        let record = move |headers, body| {
            let request = Request { headers, body };
            if let Some(recorded) = recorded.upgrade() {
                recorded.lock().push(request.clone());
            }
            answer(request)
        };
        let router = Router::new().fallback(record).layer(DefaultBodyLimit::disable());
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let server = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { address, requests, _server: AbortOnDropHandle::new(server) }
    }

    /// Records nothing, for a long run.
    pub fn forgetful(self) -> Self {
        Self { requests: Arc::default(), ..self }
    }

    pub fn url(&self) -> String {
        format!("http://{}/events", self.address)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }

    pub async fn wait_requests(&self, least: usize) -> Vec<Request> {
        eventually(&format!("{least} requests"), async || {
            let count = self.requests.lock().len();
            if count >= least { Ok(self.requests()) } else { Err(count) }
        })
        .await
    }
}

/// Ends the connection's task, without the message of a panic, so that no answer is sent.
pub fn reset_connection() -> ! {
    std::panic::resume_unwind(Box::new(()))
}
