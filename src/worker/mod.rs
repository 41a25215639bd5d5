//! The worker process: its configuration, health and metrics.

mod config;
mod secrets;

pub use config::{
    CONFIG_ENV, CONFIG_VERSION, HEALTH_PORT, HeaderSource, MongoConfig, SECRETS_DIR, SecretKey,
    SinkConfig, WorkerConfig,
};
pub use secrets::Secrets;
