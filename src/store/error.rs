//! What can go wrong, in words that hold no credential.

use mongodb::error::{ErrorKind, IndexedWriteError, WriteFailure};

use crate::model::{Difference, EventId, Invalid, SubscriptionKey};

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(super) const DUPLICATE_KEY: i32 = 11000;
const UNAUTHORIZED: i32 = 13;

#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("the MongoDB URI is not valid: {0}")]
    BadUri(String),
    #[error(
        "the MongoDB URI names no database; add /DATABASE after the hosts, or set the database"
    )]
    NoDatabase,
    #[error("the MongoDB URI may not {0}")]
    AmbientCredentials(&'static str),
    #[error("the TLS files for MongoDB cannot be used: {0}")]
    Tls(String),
    #[error("MongoDB cannot be reached; check the URI's hosts and the network: {0}")]
    Unreachable(String),
    #[error("MongoDB has not answered in {} s; check the server and the network", .0.as_secs())]
    NoAnswer(std::time::Duration),
    #[error("MongoDB refused the login; check the user, the password and authSource: {0}")]
    LoginRefused(String),
    #[error("the MongoDB user lacks a privilege; grant it readWrite on the database: {0}")]
    Unauthorized(String),
    #[error(
        "index {name} on {collection} is incompatible: {problem}; drop it and Pulse will build the right one"
    )]
    IncompatibleIndex { collection: String, name: String, problem: String },
    #[error(
        "{key} has other settings stored at configVersion {version}: {}; raise configVersion to change them",
        Difference::describe_all(differences)
    )]
    VersionConflict { key: SubscriptionKey, version: i64, differences: Vec<Difference> },
    #[error(
        "batches need transactions, which a standalone MongoDB lacks; use a replica set, or remove batchSize"
    )]
    BatchesNeedTransactions,
    #[error(
        "this server does not stamp an event's sequence, so events would never be delivered; use MongoDB itself, and not a compatible server such as FerretDB"
    )]
    NoStamps,
    #[error("{0} may still be on the format of Node Pulse 4.5.9 to 4.5.13; run `pulse migrate`")]
    MigrationRequired(SubscriptionKey),
    #[error(
        "a worker of Node Pulse 4.5.9 to 4.5.13 still serves {key}: {sign}; stop or upgrade it, and wait for its locks to run out"
    )]
    OldWorker { key: SubscriptionKey, sign: &'static str },
    #[error(
        "a Node consumer leads the discovery of {0}; stop it, or run a worker of ours, with or without a sink"
    )]
    NodeLeads(SubscriptionKey),
    #[error("there is no subscription {0}")]
    NoSubscription(SubscriptionKey),
    #[error("this client is already subscribed to {0}")]
    AlreadySubscribed(SubscriptionKey),
    #[error("the event id {:?} is taken by an event of another topic", .0.as_str())]
    EventIdTaken(EventId),
    #[error("the event id {:?} was published before with other data", .0.as_str())]
    EventIdReused(EventId),
    #[error("a stored document cannot be read: {0}")]
    Undecodable(String),
    #[error("this client is closed")]
    Closed,
    #[error("MongoDB refused a write (code {code}): {message}")]
    WriteRefused { code: i32, message: String },
    #[error("a majority of MongoDB's members did not confirm a write: {0}")]
    Unconfirmed(String),
    /// Shows the kind alone: the driver's own text adds the server's whole reply.
    #[error("MongoDB failed: {}", .0.kind)]
    Mongo(mongodb::error::Error),
}

impl Error {
    /// Whether a unique index refused a write, or its own build.
    pub fn is_duplicate_key(&self) -> bool {
        self.code() == Some(DUPLICATE_KEY)
    }

    /// The server's error code, for a command or the first write that it refused.
    pub(super) fn code(&self) -> Option<i32> {
        let Self::Mongo(error) = self else { return None };
        match &*error.kind {
            ErrorKind::Command(refusal) => Some(refusal.code),
            ErrorKind::Write(WriteFailure::WriteError(refusal)) => Some(refusal.code),
            ErrorKind::InsertMany(_) => Some(self.refused_documents()?.first()?.code),
            _ => None,
        }
    }

    /// The documents that an insert refused, if nothing else went wrong with it.
    pub(super) fn refused_documents(&self) -> Option<&[IndexedWriteError]> {
        let Self::Mongo(error) = self else { return None };
        match &*error.kind {
            ErrorKind::InsertMany(failure) if failure.write_concern_error.is_none() => {
                failure.write_errors.as_deref()
            }
            _ => None,
        }
    }
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        match &*error.kind {
            ErrorKind::Authentication { message, .. } => Self::LoginRefused(message.clone()),
            ErrorKind::InvalidTlsConfig { message, .. } => Self::Tls(message.clone()),
            ErrorKind::ServerSelection { message, .. } | ErrorKind::DnsResolve { message, .. } => {
                Self::Unreachable(message.clone())
            }
            ErrorKind::Command(refusal) if refusal.code == UNAUTHORIZED => {
                // The rest of the message repeats the command.
                Self::Unauthorized(refusal.message.chars().take(160).collect())
            }
            _ => Self::Mongo(error),
        }
    }
}

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Self::Undecodable(error.to_string())
    }
}
