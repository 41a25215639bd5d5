//! Publishing over HTTP. Requests that arrive together share a write, and each is answered after a
//! majority has its events.

mod connections;
mod metrics;
mod publishing;
mod refusal;
mod request;
mod tokens;

use std::{fs::File, io::BufReader, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::{get, post},
};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use self::{metrics::Metrics, refusal::Refusal, tokens::Tokens};
use crate::{
    client::Publisher,
    model::{Envelope, Invalid},
    store::{self, Connection, Store},
    worker::{Listen, ListenError, SECRETS_CHECK_INTERVAL, serve_probes},
};

pub struct Options {
    pub listen: Listen,
    pub metrics_listen: Option<Listen>,
    /// Called again and again, so that a rotated Secret takes effect.
    pub connection: Box<dyn Fn() -> Result<Connection, Invalid> + Send + Sync>,
    /// With none, anybody may publish.
    pub tokens_file: Option<PathBuf>,
    pub max_body_bytes: usize,
    pub max_in_flight: usize,
    pub envelope: Option<Envelope>,
    pub retention: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: {1}")]
    Tokens(PathBuf, String),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Store(#[from] store::Error),
}

struct Backend {
    connection: Connection,
    store: Store,
    publisher: Publisher,
}

struct Gateway {
    options: Options,
    tokens: watch::Sender<Option<Arc<Tokens>>>,
    backend: watch::Sender<Arc<Backend>>,
    room: Arc<Semaphore>,
    metrics: Arc<Metrics>,
}

pub async fn run(options: Options, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    let tokens = options.read_tokens()?;
    if let Some(path) = &options.tokens_file
        && tokens.as_ref().is_some_and(|tokens| tokens.is_empty())
    {
        return Err(Error::Tokens(path.clone(), "it holds no token".into()));
    }
    let backend = Backend::connect((options.connection)().map_err(store::Error::from)?).await?;
    let listener = options.listen.bind("the API").await?;
    let metrics = Arc::new(Metrics::new());
    let _probes = match options.metrics_listen {
        Some(listen) => Some(serve_probes(listen, metrics.clone()).await?),
        None => None,
    };
    let gateway = Arc::new(Gateway {
        tokens: watch::Sender::new(tokens),
        backend: watch::Sender::new(backend),
        room: Arc::new(Semaphore::new(options.max_in_flight)),
        metrics: metrics.clone(),
        options,
    });
    // Apart, so that a dead database cannot delay the withdrawal of a token.
    let stopping = CancellationToken::new();
    tokio::spawn(follow(gateway.clone(), stopping.clone(), Gateway::renew_tokens));
    tokio::spawn(follow(gateway.clone(), stopping.clone(), Gateway::renew_backend));
    let stop = async {
        shutdown.await;
        stopping.cancel();
    };
    tokio::join!(stop, connections::serve(listener, routes(gateway), metrics, stopping.clone()));
    Ok(())
}

/// It has no layers, because axum clones and boxes each layer for every request.
fn routes(gateway: Arc<Gateway>) -> Router {
    let description =
        ([(CONTENT_TYPE, "application/yaml")], include_str!("../../docs/openapi.yaml"));
    let usage = |status| async move || Refusal::new(status, "use POST /v1/topics/TOPIC/events");
    Router::new()
        .route("/v1/topics/{topic}/events", post(publishing::post))
        .route("/v1/openapi.yaml", get(description))
        .fallback(usage(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(usage(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(gateway)
}

/// What cannot be renewed stays as it is.
async fn follow<Renewal: Future<Output = Result<(), Error>>>(
    gateway: Arc<Gateway>,
    stopping: CancellationToken,
    renew: impl Fn(Arc<Gateway>) -> Renewal,
) {
    let mut logged = None;
    while stopping.run_until_cancelled(tokio::time::sleep(SECRETS_CHECK_INTERVAL)).await.is_some() {
        let error = renew(gateway.clone()).await.err().map(|error| error.to_string());
        if error.is_some() && error != logged {
            tracing::error!(error, "a change was not taken up");
        }
        logged = error;
    }
}

impl Gateway {
    async fn renew_tokens(self: Arc<Self>) -> Result<(), Error> {
        self.tokens.send_replace(self.options.read_tokens()?);
        Ok(())
    }

    async fn renew_backend(self: Arc<Self>) -> Result<(), Error> {
        let connection = (self.options.connection)().map_err(store::Error::from)?;
        if connection != self.backend.borrow().connection {
            self.backend.send_replace(Backend::connect(connection).await?);
        }
        Ok(())
    }
}

impl Options {
    fn read_tokens(&self) -> Result<Option<Arc<Tokens>>, Error> {
        let Some(path) = &self.tokens_file else { return Ok(None) };
        let file = File::open(path).map_err(|error| error.to_string());
        let tokens = file.and_then(|file| Tokens::read(BufReader::new(file)));
        Ok(Some(Arc::new(tokens.map_err(|problem| Error::Tokens(path.clone(), problem))?)))
    }
}

impl Backend {
    async fn connect(connection: Connection) -> Result<Arc<Self>, Error> {
        let store = Store::connect(&connection).await?;
        Ok(Arc::new(Self { connection, publisher: Publisher::new(store.clone()), store }))
    }
}
