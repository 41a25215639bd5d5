//! The options that name a Pulse installation.

use super::Failure;
use crate::store::{Connection, DEFAULT_PREFIX, Store};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "MongoDB")]
pub struct Args {
    // Read from the environment by hand: there it must yield to a resource's Secret.
    /// The connection URI [env: PULSE_MONGODB_URI]
    #[arg(long, value_name = "URI")]
    pub mongodb_uri: Option<String>,
    /// The database, if not the URI's
    #[arg(long, env = "PULSE_DATABASE")]
    pub database: Option<String>,
    /// What the collections' names start with
    #[arg(long, env = "PULSE_COLLECTION_PREFIX", default_value = DEFAULT_PREFIX, value_name = "PREFIX")]
    pub collection_prefix: String,
}

impl Args {
    pub fn connection(&self) -> Result<Connection, Failure> {
        let uri = self.mongodb_uri.clone().or_else(|| std::env::var("PULSE_MONGODB_URI").ok());
        let uri = uri.ok_or("no MongoDB is named; pass --mongodb-uri or set PULSE_MONGODB_URI")?;
        Ok(Connection {
            database: self.database.clone(),
            collection_prefix: self.collection_prefix.clone(),
            ..Connection::new(uri)
        })
    }

    pub async fn connect(&self) -> Result<Store, Failure> {
        Ok(Store::connect(&self.connection()?).await?)
    }
}
