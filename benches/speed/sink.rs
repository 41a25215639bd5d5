//! An HTTP sink on loopback, with a thread of its own. A call costs it one read and one write.

use std::{net::SocketAddr, process::Command, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    sync::mpsc::UnboundedSender,
    time::Instant,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{http::Connection, lab::Handled};

const ACCEPTED: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";
const UNAVAILABLE: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n";

/// By default a sink accepts every call at once, without TLS.
#[derive(Default)]
pub struct Behaviour {
    /// How long each call takes.
    pub delay: Duration,
    /// The share of calls, chosen at random, that get a 503.
    pub failing: f64,
    pub tls: Option<TlsAcceptor>,
    /// Receives each call's time of arrival and its body.
    pub arrivals: Option<UnboundedSender<(Instant, Vec<u8>)>>,
}

/// Dropping it stops it.
pub struct Sink {
    pub address: SocketAddr,
    pub url: String,
    /// Counts the calls that it accepts.
    pub handled: Handled,
    _stop: DropGuard,
}

struct State {
    behaviour: Behaviour,
    handled: Handled,
}

impl Sink {
    pub fn accepting() -> Self {
        Self::start(Behaviour::default())
    }

    pub fn start(behaviour: Behaviour) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = {
            let _entered = runtime.enter();
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            // Thousands of calls may connect at the same moment.
            socket.listen(4096).unwrap()
        };
        let scheme = if behaviour.tls.is_some() { "https" } else { "http" };
        let address = listener.local_addr().unwrap();
        let url = format!("{scheme}://{address}/");
        let handled = Handled::default();
        let state = Arc::new(State { behaviour, handled: handled.clone() });
        let stop = CancellationToken::new();
        let serving = stop.clone().run_until_cancelled_owned(accept(listener, state));
        std::thread::spawn(move || runtime.block_on(serving));
        Self { address, url, handled, _stop: stop.drop_guard() }
    }
}

async fn accept(listener: TcpListener, state: Arc<State>) {
    loop {
        let (stream, state) = (listener.accept().await.unwrap().0, state.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            match &state.behaviour.tls {
                Some(tls) => answer(tls.accept(stream).await?, &state).await,
                None => answer(stream, &state).await,
            }
        });
    }
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, state: &State) -> std::io::Result<()> {
    let Behaviour { delay, failing, arrivals, .. } = &state.behaviour;
    let mut connection = Connection::new(stream);
    while let Some((_, body)) = connection.read().await {
        if let Some(arrivals) = arrivals {
            arrivals.send((Instant::now(), body.into())).ok();
        }
        if !delay.is_zero() {
            tokio::time::sleep(*delay).await;
        }
        let fails = fastrand::f64() < *failing;
        state.handled.add(usize::from(!fails));
        connection.write(if fails { UNAVAILABLE } else { ACCEPTED }).await?;
    }
    Ok(())
}

/// TLS with a new self-signed certificate, and that certificate as PEM.
pub fn self_signed() -> (TlsAcceptor, String) {
    let args = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=sink \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt";
    let dir = tempfile::tempdir().unwrap();
    let made = Command::new("openssl").args(args.split(' ')).current_dir(&dir).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let pem = std::fs::read_to_string(dir.path().join("crt")).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_file(dir.path().join("key")).unwrap();
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    (Arc::new(config.unwrap()).into(), pem)
}
