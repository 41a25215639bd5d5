//! Every MongoDB query, the indexes and the stored format, which Node Pulse shares.
//!
//! Writes but lock renewals wait for a majority, and reads go to the primary. The driver's futures are not
//! cancel-safe, so neither are these: await them to the end, or spawn them.

mod activity;
mod attempts;
mod backlog;
mod claims;
mod cleanup;
mod clock;
mod connection;
mod dead_letters;
mod deliveries;
mod error;
mod events;
mod history;
mod indexes;
mod lease;
mod legacy;
mod migration;
mod outcomes;
mod ownership;
mod publishing;
mod query;
mod reports;
mod seek;
mod settings;
mod subscriptions;
mod survey;

use std::sync::Arc;

pub(crate) use attempts::as_rfc3339;
pub use attempts::{AttemptError, AttemptRecord, AttemptStatus, LockState};
pub use backlog::{BACKLOG_COUNT_LIMIT, Backlog};
use bson::{DateTime, Document};
pub(crate) use claims::{Lock, Pick};
pub use connection::{Connection, DEFAULT_PREFIX, TlsFiles};
pub(crate) use connection::{check_database, check_prefix};
pub use dead_letters::{DeadLetter, DeadLetterFilter};
pub use deliveries::DeliveryStatus;
pub(crate) use deliveries::{Fence, NewDelivery, OpenDelivery};
pub use error::{Error, Result};
pub(crate) use events::{READ_BUDGET_BYTES, StoredEvent};
pub use history::{HISTORY_BUDGET, HistoryPage, HistoryQuery, MAX_HISTORY_LIMIT};
pub use indexes::{IndexReport, IndexSet, IndexState};
pub use lease::LEASE_DURATION;
pub(crate) use legacy::LegacyPosition;
pub use migration::Converted;
pub(crate) use migration::{OLD_FINISHED, OLD_PENDING, OLD_STATUSES};
use mongodb::{Client, Collection, Database};
pub(crate) use outcomes::{Completion, Outcome};
pub use ownership::Owner;
pub use publishing::EventDocument;
pub use reports::{Outage, WorkerReport};
pub use seek::Seek;
pub use subscriptions::{Control, Lease, Subscription};

/// One Pulse installation: a database and a collection prefix. Clones share the connections.
#[derive(Clone)]
pub struct Store {
    client: Client,
    database: Database,
    events: Collection<Document>,
    subscriptions: Collection<Document>,
    deliveries: Collection<Document>,
    workers: Collection<Document>,
    clock: Arc<clock::ServerClock>,
    supports_transactions: bool,
    /// Absent where the caller brought the client.
    for_streams: Option<Arc<(Connection, tokio::sync::OnceCell<Client>)>>,
    /// Subscriptions take turns at cleanup, a batch each.
    cleanup_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Store {
    /// The server's time, which leases and locks go by.
    pub fn now(&self) -> DateTime {
        self.clock.now()
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn database_name(&self) -> &str {
        self.database.name()
    }

    /// False on a standalone server.
    pub fn supports_transactions(&self) -> bool {
        self.supports_transactions
    }
}
