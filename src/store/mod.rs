//! Every MongoDB query, the indexes and the stored format, which Node Pulse shares.
//!
//! Reads go to the primary, and every write but a lock's renewal waits for a majority. Each call has
//! a deadline, and its future may be dropped. A write that is dropped or fails may still be carried out.

mod activity;
mod attempts;
mod backlog;
mod change_stream;
mod checkpoints;
mod claims;
mod cleanup;
mod clock;
mod collection;
mod connection;
mod dead_letters;
mod deliveries;
mod error;
mod event_copies;
mod events;
mod expiry;
mod history;
mod indexes;
mod lease;
mod legacy;
mod link;
mod migration;
mod node_traces;
mod outcomes;
#[cfg(feature = "kubernetes")]
mod overview;
mod ownership;
mod polls;
mod publishing;
mod query;
mod reports;
mod restore;
mod seek;
mod settings;
mod shared_query;
mod stamps;
mod subscriptions;
mod success_lists;
mod survey;
mod take_over;
mod transaction;

use std::sync::Arc;

pub(crate) use attempts::as_rfc3339;
pub use attempts::{AttemptError, AttemptRecord, AttemptStatus, LockState};
pub use backlog::{BACKLOG_COUNT_LIMIT, Backlog};
use bson::DateTime;
pub(crate) use change_stream::TopicListener;
pub(crate) use checkpoints::Checkpoint;
pub(crate) use claims::Lock;
use collection::Collection;
pub use connection::{Connection, DEFAULT_PREFIX, TlsFiles};
pub(crate) use connection::{check_database, check_prefix};
pub use dead_letters::{DeadLetter, DeadLetterFilter};
pub use deliveries::DeliveryStatus;
pub use error::{Error, Result};
pub(crate) use events::{READ_BUDGET_BYTES, StoredEvent, WithData};
pub use expiry::EXPIRY_CHECK_INTERVAL;
pub use history::{HISTORY_BUDGET, HistoryPage, HistoryQuery, MAX_HISTORY_LIMIT};
pub use indexes::{IndexReport, IndexSet, IndexState};
pub use lease::LEASE_DURATION;
pub(crate) use legacy::LegacyPosition;
pub use link::CALL_DEADLINE;
use link::Link;
pub use migration::Converted;
pub(crate) use migration::{OLD_FINISHED, OLD_PENDING, OLD_STATUSES};
use mongodb::Client;
pub(crate) use outcomes::Completion;
#[cfg(feature = "kubernetes")]
pub(crate) use overview::{Overview, Quiet};
pub use ownership::Owner;
pub(crate) use polls::Deliveries;
pub use publishing::EventDocument;
pub use reports::WorkerReport;
pub use restore::RestoreProblem;
pub use seek::Seek;
pub use subscriptions::{Control, Lease, Subscription};
pub(crate) use transaction::LeaderSession;

/// One Pulse installation: a database and a collection prefix. Clones share the connections.
#[derive(Clone)]
pub struct Store {
    link: Arc<Link>,
    events: Collection,
    subscriptions: Collection,
    deliveries: Collection,
    workers: Collection,
    clock: Arc<clock::ServerClock>,
    is_replica_set: bool,
    supports_transactions: bool,
    /// Whether the server stamps `sequence`, once it has been asked.
    server_stamps: Arc<tokio::sync::OnceCell<bool>>,
    change_stream: Arc<change_stream::ChangeStream>,
    polls: Arc<polls::Polls>,
    routines: Arc<Routines>,
    /// Subscriptions take turns at cleanup, a batch each.
    cleanup_turn: Arc<tokio::sync::Mutex<()>>,
}

/// What every subscription does at intervals, whether or not it has events.
#[derive(Default)]
struct Routines {
    subscription_reads: subscriptions::Reads,
    lease_renewals: lease::Renewals,
    report_renewals: reports::Renewals,
    expiry_check_renewals: expiry::Renewals,
}

impl Store {
    /// The server's time, which leases and locks go by.
    pub fn now(&self) -> DateTime {
        self.clock.now()
    }

    /// For the application's own queries and sessions, which get no deadline from the store.
    pub fn client(&self) -> &Client {
        self.link.first_database().client()
    }

    pub fn database_name(&self) -> &str {
        self.link.first_database().name()
    }

    /// False on a standalone server, and through `mongos`.
    pub(crate) fn is_replica_set(&self) -> bool {
        self.is_replica_set
    }

    /// False on a standalone server.
    pub fn supports_transactions(&self) -> bool {
        self.supports_transactions
    }
}
