//! Runs subscriptions until the process is told to stop.

use std::{num::NonZeroU32, path::Path, sync::Arc, time::Instant};

use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use super::{
    CONFIG_ENV, HEALTH_PORT, Listen, ListenError, MEMBER_ENV_PREFIX, PoolConfig, Readiness,
    SECRETS_DIR, WorkerConfig,
    metrics::Metrics,
    runner::{Assignment, Context, Runner},
    serve_probes,
};
use crate::{
    consumer::{Handler, Pool},
    model::{Invalid, SubscriptionKey},
    store::Error,
};

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{0}: {1}")]
    Start(SubscriptionKey, Box<Error>),
}

/// A worker process.
#[derive(Default)]
pub struct Worker {
    pub assignments: Vec<Assignment>,
    /// Takes the place of the sinks.
    pub handler: Option<Arc<dyn Handler>>,
    /// Caps the calls in flight over all subscriptions.
    pub worker_count: Option<NonZeroU32>,
    /// Where to serve `/healthz`, `/readyz` and `/metrics`.
    pub listen: Option<Listen>,
    /// Fail if no subscription can start, rather than wait for the cause to be mended.
    pub fail_fast: bool,
    pub readiness: Readiness,
}

impl Worker {
    /// The worker that the operator asked this pod to be.
    pub fn in_pod() -> Result<Self, Invalid> {
        let json = std::env::var(CONFIG_ENV).map_err(|_| {
            Invalid::new(
                CONFIG_ENV,
                "is not set; outside the operator's pods, give manifests with -f",
            )
        })?;
        let listen = Some(Listen::Everywhere(HEALTH_PORT));
        let Some(PoolConfig { worker_count, .. }) = PoolConfig::from_json(&json) else {
            return Ok(Self {
                assignments: vec![assignment_in_pod(&json)?],
                listen,
                ..Self::default()
            });
        };
        let members = std::env::vars_os().filter_map(|(name, json)| {
            name.to_str().filter(|name| name.starts_with(MEMBER_ENV_PREFIX))?;
            assignment_in_pod(&json.to_string_lossy())
                .inspect_err(|error| tracing::error!(?name, %error, "cannot run this member"))
                .ok()
        });
        let (assignments, readiness) = (members.collect(), Readiness::ThoseThatCan);
        Ok(Self { assignments, worker_count, listen, readiness, ..Self::default() })
    }

    /// A subscription that cannot start is tried again and again, and holds up no other. After
    /// `shutdown`, calls in flight finish and their outcomes are stored.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), WorkerError> {
        let stopping = CancellationToken::new();
        let context =
            Arc::new(Context::new(self.handler, Pool::new(self.worker_count), stopping.clone()));
        let runner_of = |assignment| Arc::new(Runner::new(assignment, context.clone()));
        let runners: Arc<[_]> = self.assignments.into_iter().map(runner_of).collect();
        let metrics = Metrics {
            runners: runners.clone(),
            readiness: self.readiness,
            started: Instant::now(),
        };
        let _probes = match self.listen {
            Some(listen) => Some(serve_probes(listen, metrics.into()).await?),
            None => None,
        };
        let running: Vec<_> = runners.iter().map(|it| tokio::spawn(it.clone().run())).collect();
        let none_started = async {
            let failures = join_all(runners.iter().map(|it| it.first_failure())).await;
            failures.into_iter().collect::<Option<Vec<_>>>()?.into_iter().next()
        };
        let result = tokio::select! {
            () = shutdown => Ok(()),
            Some((key, error)) = none_started, if self.fail_fast => Err(WorkerError::Start(key, error.into())),
        };
        stopping.cancel();
        join_all(running).await;
        result
    }
}

fn assignment_in_pod(json: &str) -> Result<Assignment, Invalid> {
    let config = WorkerConfig::from_json(json)?;
    config.validate()?;
    let (declared, paused, secrets, pool) = Default::default();
    let secrets_dir = Some(Path::new(SECRETS_DIR).into());
    Ok(Assignment { config, declared, paused, secrets, secrets_dir, pool })
}

/// Runs a Rust handler as the `image` of a subscription's workers or of a pool, until SIGTERM. The operator's
/// configuration says what to consume, and its rollouts and canaries work as they do for a sink.
///
/// ```no_run
/// use pulse::Received;
///
/// #[tokio::main]
/// async fn main() -> Result<(), pulse::worker::WorkerError> {
///     pulse::worker::serve(pulse::handler(None, async |order: Received<serde_json::Value>| {
///         println!("{}", order.data);
///         Ok(())
///     }))
///     .await
/// }
/// ```
pub async fn serve(handler: Arc<dyn Handler>) -> Result<(), WorkerError> {
    Worker { handler: Some(handler), ..Worker::in_pod()? }.run(shutdown_signal()).await
}

/// Resolves on SIGTERM or Ctrl-C. It listens from the moment that it is called.
pub fn shutdown_signal() -> impl Future<Output = ()> {
    use tokio::signal::unix::{SignalKind, signal};
    let kinds = [SignalKind::terminate(), SignalKind::interrupt()];
    let [terminate, interrupt] = kinds.map(|kind| {
        let listener = signal(kind);
        async { listener.ok()?.recv().await }
    });
    async {
        tokio::select! {
            Some(()) = terminate => {}
            Some(()) = interrupt => {}
            else => std::future::pending().await,
        }
    }
}
