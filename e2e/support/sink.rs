//! An HTTP service that pods can reach, and that records what they send.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Bytes,
    extract::{ConnectInfo, State},
    http::{HeaderMap, StatusCode, Uri},
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{NODE_IP, eventually};

#[derive(Clone, Debug)]
pub struct Received {
    /// The sending pod's address.
    pub from: IpAddr,
    pub path: String,
    pub headers: HeaderMap,
    /// Null if it is not JSON.
    pub body: Value,
    pub at: Instant,
    /// What the sink answered, `delay` later. Unset in what [`Sink::answer_with`] is shown.
    pub status: u16,
    pub delay: Duration,
}

struct Recorder {
    received: Vec<Received>,
    answer: Box<dyn FnMut(&Received) -> u16 + Send>,
    delay: Duration,
}

pub struct Sink {
    pub address: SocketAddr,
    recorder: Arc<Mutex<Recorder>>,
    _server: AbortOnDropHandle<()>,
}

impl Sink {
    /// Answers 200 on every path until told otherwise.
    pub async fn start() -> Self {
        let recorder =
            Recorder { received: Vec::new(), answer: Box::new(|_| 200), delay: Duration::ZERO };
        let recorder = Arc::new(Mutex::new(recorder));
        let listener = TcpListener::bind((NODE_IP, 0)).await.expect("start these with e2e/run.sh");
        let address = listener.local_addr().unwrap();
        let router = Router::new().fallback(record).with_state(recorder.clone());
        let service = router.into_make_service_with_connect_info::<SocketAddr>();
        let server = tokio::spawn(async { axum::serve(listener, service).await.unwrap() });
        Self { address, recorder, _server: AbortOnDropHandle::new(server) }
    }

    pub fn url(&self) -> String {
        format!("http://{}/events", self.address)
    }

    pub fn answer(&self, status: u16) {
        self.answer_with(move |_| status);
    }

    pub fn answer_with(&self, answer: impl FnMut(&Received) -> u16 + Send + 'static) {
        self.recorder.lock().answer = Box::new(answer);
    }

    /// Holds each later call open for this long.
    pub fn delay(&self, delay: Duration) {
        self.recorder.lock().delay = delay;
    }

    pub fn received(&self) -> Vec<Received> {
        self.recorder.lock().received.clone()
    }

    /// The `n` of each event that was answered with a success, in order of arrival.
    pub fn accepted(&self) -> Vec<u64> {
        let successes = self.received().into_iter().filter(|call| call.status / 100 == 2);
        successes.filter_map(|call| call.body["n"].as_u64()).collect()
    }

    pub async fn wait_accepted(&self, numbers: Range<u64>) {
        eventually(&format!("events {numbers:?} at the sink"), async || {
            let accepted = BTreeSet::from_iter(self.accepted());
            let missing: Vec<_> = numbers.clone().filter(|n| !accepted.contains(n)).collect();
            if missing.is_empty() { Ok(()) } else { Err(format!("{missing:?} missing")) }
        })
        .await
    }
}

async fn record(
    State(recorder): State<Arc<Mutex<Recorder>>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> StatusCode {
    let (status, delay) = {
        let mut recorder = recorder.lock();
        let delay = recorder.delay;
        let call = Received {
            from: peer.ip(),
            path: uri.path().to_owned(),
            headers,
            body: serde_json::from_slice(&body).unwrap_or_default(),
            at: Instant::now(),
            status: 0,
            delay,
        };
        let status = (recorder.answer)(&call);
        recorder.received.push(Received { status, ..call });
        (status, delay)
    };
    tokio::time::sleep(delay).await;
    StatusCode::from_u16(status).unwrap()
}
