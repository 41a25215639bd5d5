//! The worker process: its configuration, health and metrics.

mod config;
mod metrics;
mod probes;
mod process;
mod readiness;
mod runner;
mod secrets;

pub use config::{
    CONFIG_ENV, CONFIG_VERSION, HEALTH_PORT, HeaderSource, MEMBER_ENV_PREFIX, MongoConfig,
    POOL_CONFIG_VERSION, PoolConfig, SECRETS_DIR, SecretKey, SinkConfig, WorkerConfig,
};
pub use probes::{Listen, ListenError};
pub(crate) use probes::{Probes, serve_probes};
pub use process::{Worker, WorkerError, serve, shutdown_signal};
pub use readiness::Readiness;
pub use runner::{Assignment, SECRETS_CHECK_INTERVAL};
pub use secrets::Secrets;
