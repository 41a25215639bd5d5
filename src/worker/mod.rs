//! The worker process: its configuration, health and metrics.

mod config;
mod metrics;
mod probes;
mod process;
mod runner;
mod secrets;

pub use config::{
    CONFIG_ENV, CONFIG_VERSION, HEALTH_PORT, HeaderSource, MongoConfig, SECRETS_DIR, SecretKey,
    SinkConfig, WorkerConfig,
};
pub use probes::{Listen, ListenError};
pub(crate) use probes::{Probes, serve_probes};
pub use process::{Worker, WorkerError, serve, shutdown_signal};
pub use runner::{Assignment, SECRETS_CHECK_INTERVAL};
pub use secrets::Secrets;
