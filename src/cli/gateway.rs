//! `pulse gateway`.

use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser as Within;

use super::{Failure, database, publish::Stamps};
use crate::{
    gateway::{self, Options},
    model::{Invalid, MAX_EVENT_BYTES},
    store::Connection,
    worker::{Listen, MongoConfig, SecretKey, Secrets, shutdown_signal},
};

/// Take events over HTTP, at POST /v1/topics/TOPIC/events
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  echo "shop $(openssl rand -hex 24) order.*" > tokens
  pulse gateway --tokens-file tokens
  curl localhost:8080/v1/topics/order.created/events --json '{"orderId": 7}' --oauth2-bearer TOKEN"#)]
pub struct Args {
    /// Where to serve the API; :PORT is every address
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: Listen,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<Listen>,
    /// Lines of NAME TOKEN [TOPIC…], read again when they change
    #[arg(long, value_name = "FILE", required_unless_present = "allow_anonymous")]
    tokens_file: Option<PathBuf>,
    /// Let anybody who can reach the gateway publish to any topic
    #[arg(long, conflicts_with = "tokens_file")]
    allow_anonymous: bool,
    /// Larger bodies get 413
    #[arg(long, default_value_t = 1 << 20, value_name = "N")]
    #[arg(value_parser = Within::<usize>::new().range(1..=MAX_EVENT_BYTES as u64))]
    max_body_bytes: usize,
    /// Further requests get 429. A large one counts once for each 128 KiB
    #[arg(long, default_value_t = 512, value_name = "N")]
    #[arg(value_parser = Within::<usize>::new().range(1..=1_000_000))]
    max_in_flight: usize,
    #[command(flatten)]
    stamps: Stamps,
    #[command(flatten)]
    database: database::Args,
    /// The URI's file in a mounted Secret, beside any ca.crt, tls.crt and tls.key; read again when they change
    #[arg(long, value_name = "FILE", conflicts_with = "mongodb_uri")]
    mongodb_uri_file: Option<PathBuf>,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let shutdown = shutdown_signal();
        let database = self.database;
        let options = Options {
            connection: match self.mongodb_uri_file {
                Some(file) => Box::new(move || mounted(&file, &database)),
                None => {
                    let connection = database.connection()?;
                    Box::new(move || Ok(connection.clone()))
                }
            },
            listen: self.listen,
            metrics_listen: self.metrics_listen,
            tokens_file: self.tokens_file,
            max_body_bytes: self.max_body_bytes,
            max_in_flight: self.max_in_flight,
            envelope: self.stamps.envelope(),
            retention: self.stamps.retention(),
        };
        Ok(gateway::run(options, shutdown).await?)
    }
}

fn mounted(file: &Path, database: &database::Args) -> Result<Connection, Invalid> {
    let unreadable = |error| Invalid::new(file.display().to_string(), error);
    let file = std::path::absolute(file).map_err(unreadable)?;
    let folder = file.parent().unwrap_or(&file);
    let name = folder.display().to_string();
    let key = file.file_name().unwrap_or_default().display().to_string();
    let mut secrets = Secrets::default();
    secrets.read_mounted(&name, folder, &[&key]).map_err(unreadable)?;
    secrets.connection(&MongoConfig {
        uri: SecretKey { name, key },
        database: database.database.clone(),
        collection_prefix: database.collection_prefix.clone(),
    })
}
