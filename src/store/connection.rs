//! From a URI and TLS files to a connected [`Store`].

use std::{fmt, io::Write, sync::Arc, time::Duration};

use mongodb::{
    Client,
    options::{
        Acknowledgment, AuthMechanism, ClientOptions, ConnectionString, DatabaseOptions, HostInfo,
        ReadConcern, ReadPreference, ServerAddress, Tls, TlsOptions, WriteConcern,
    },
};
use tempfile::NamedTempFile;
use tokio::time::timeout;

use super::{
    Collection, Error, Result, Store,
    clock::ServerClock,
    link::{CALL_DEADLINE, Link},
};
use crate::model::Invalid;

pub const DEFAULT_PREFIX: &str = "orionjs.pulse";

/// Outlasts an election, which MongoDB puts at 12 s, at half the driver's default.
const SERVER_SELECTION_TIMEOUT: Duration = Duration::from_secs(15);

/// Without it, each write would wait in the server for as long as the secondaries are behind.
const MAJORITY_TIMEOUT: Duration = Duration::from_secs(15);

/// As in other drivers. With this one's ten, writes that wait for a majority hold up lock renewals.
const POOL_SIZE: u32 = 100;
/// What a burst has opened is closed again.
const LONGEST_IDLE: Duration = Duration::from_mins(2);

/// How to reach one Pulse installation.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Connection {
    pub uri: String,
    /// Overrides the URI's.
    pub database: Option<String>,
    pub collection_prefix: String,
    pub tls: TlsFiles,
    /// Whether the URI may use this process's files, sockets and cloud identity. Turn it off for
    /// a URI that somebody else wrote.
    pub allow_ambient_credentials: bool,
}

/// PEM contents. Any of them turns TLS on, unless the URI says `tls=false`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct TlsFiles {
    pub ca: Option<Vec<u8>>,
    pub certificate: Option<Vec<u8>>,
    pub key: Option<Vec<u8>>,
}

impl TlsFiles {
    /// The keys that a Kubernetes Secret gives these files.
    pub const KEYS: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

    pub fn from_secret(get: impl FnMut(&str) -> Option<Vec<u8>>) -> Self {
        let [ca, certificate, key] = Self::KEYS.map(get);
        Self { ca, certificate, key }
    }

    /// The client certificate and its key in one PEM.
    pub fn identity(&self) -> Result<Option<Vec<u8>>, Invalid> {
        match (&self.certificate, &self.key) {
            (Some(certificate), Some(key)) => Ok(Some([certificate, &b"\n"[..], key].concat())),
            (None, None) => Ok(None),
            (Some(_), None) => Err(Invalid::new("tls.key", "must be given with tls.crt")),
            (None, Some(_)) => Err(Invalid::new("tls.crt", "must be given with tls.key")),
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("database", &self.database).finish_non_exhaustive()
    }
}

impl Connection {
    pub fn new(uri: impl Into<String>) -> Self {
        Self {
            uri: uri.into(),
            database: None,
            collection_prefix: DEFAULT_PREFIX.into(),
            tls: TlsFiles::default(),
            allow_ambient_credentials: true,
        }
    }

    /// The database that this names, found without connecting.
    pub fn database_name(&self) -> Result<String> {
        let in_uri = self.parse()?.default_database;
        self.database.clone().or(in_uri).ok_or(Error::NoDatabase)
    }

    fn parse(&self) -> Result<ConnectionString> {
        // A Secret made from a file ends in a newline, and may start with a byte-order mark.
        let uri = self.uri.trim_start_matches('\u{feff}').trim();
        let mut parsed = ConnectionString::parse(uri).map_err(bad_uri)?;
        // Common in URIs that Node shares, and this driver would refuse it.
        #[expect(deprecated)]
        parsed.socket_timeout.take();
        if !self.allow_ambient_credentials {
            refuse_ambient_credentials(&parsed)?;
        }
        Ok(parsed)
    }

    /// The driver reads TLS material from files only, once, as the client is made.
    pub(super) async fn client(&self) -> Result<Client> {
        // This asks DNS about a `mongodb+srv` URI. No client exists yet, so it is safe to drop.
        let lookup = timeout(CALL_DEADLINE, ClientOptions::parse(self.parse()?)).await;
        let mut options = lookup.map_err(|_| {
            Error::Unreachable(format!("DNS has not answered in {} s", CALL_DEADLINE.as_secs()))
        })??;
        // One more, since a change stream holds a connection all the time.
        options.max_pool_size = Some(options.max_pool_size.unwrap_or(POOL_SIZE).saturating_add(1));
        options.max_idle_time.get_or_insert(LONGEST_IDLE);
        options.app_name.get_or_insert_with(|| "pulse".into());
        options.server_selection_timeout.get_or_insert(SERVER_SELECTION_TIMEOUT);
        let ca = self.tls.ca.as_deref().map(temporary_file).transpose()?;
        let identity = self.tls.identity()?.as_deref().map(temporary_file).transpose()?;
        if (ca.is_some() || identity.is_some())
            && let Tls::Enabled(tls) = options.tls.get_or_insert(TlsOptions::default().into())
        {
            let path = |file: &NamedTempFile| file.path().to_owned();
            tls.ca_file_path = ca.as_ref().map(path).or(tls.ca_file_path.take());
            tls.cert_key_file_path = identity.as_ref().map(path).or(tls.cert_key_file_path.take());
        }
        Client::with_options(options).map_err(|error| match Error::from(error) {
            Error::Mongo(error) => bad_uri(error),
            other => other,
        })
    }
}

fn bad_uri(error: mongodb::error::Error) -> Error {
    Error::BadUri(match *error.kind {
        mongodb::error::ErrorKind::InvalidArgument { message, .. } => message,
        other => other.to_string(),
    })
}

fn refuse_ambient_credentials(uri: &ConnectionString) -> Result<()> {
    if let Some(Tls::Enabled(tls)) = &uri.tls
        && (tls.ca_file_path.is_some() || tls.cert_key_file_path.is_some())
    {
        let what = "name a file; put ca.crt, tls.crt and tls.key in its Secret";
        return Err(Error::AmbientCredentials(what));
    }
    if let HostInfo::HostIdentifiers(hosts) = &uri.host_info
        && hosts.iter().any(|host| !matches!(host, ServerAddress::Tcp { .. }))
    {
        return Err(Error::AmbientCredentials("name a local socket; use a host and a port"));
    }
    use AuthMechanism::{MongoDbX509, Plain, ScramSha1, ScramSha256};
    match uri.credential.as_ref().and_then(|credential| credential.mechanism.as_ref()) {
        None | Some(ScramSha1 | ScramSha256 | MongoDbX509 | Plain) => Ok(()),
        Some(_) => Err(Error::AmbientCredentials(
            "use a cloud or service-account identity; use a password or a client certificate",
        )),
    }
}

fn temporary_file(contents: &[u8]) -> Result<NamedTempFile> {
    NamedTempFile::new()
        .and_then(|mut file| file.write_all(contents).map(|()| file))
        .map_err(|error| Error::Tls(error.to_string()))
}

pub(crate) fn check_database(database: &str) -> Result<(), Invalid> {
    Invalid::unless(
        (1..64).contains(&database.len())
            && !database.contains(['/', '\\', '.', ' ', '"', '$', '\0']),
        "database",
        "must be 1 to 63 bytes, with no space and none of / \\ . \" $",
    )
}

pub(crate) fn check_prefix(prefix: &str) -> Result<(), Invalid> {
    Invalid::unless(
        (1..=150).contains(&prefix.len())
            && !prefix.contains(['$', '\0'])
            && !prefix.starts_with('.')
            && !format!("{prefix}.").starts_with("system."),
        "collectionPrefix",
        "must be 1 to 150 bytes, with no $, and not start with a dot or `system.`",
    )
}

pub(super) fn majority() -> WriteConcern {
    WriteConcern::builder().w(Acknowledgment::Majority).w_timeout(MAJORITY_TIMEOUT).build()
}

/// Delivery rests on these, so the URI cannot change them.
pub(super) fn guarantees() -> DatabaseOptions {
    DatabaseOptions::builder()
        .write_concern(majority())
        .read_concern(ReadConcern::local())
        .selection_criteria(Some(ReadPreference::Primary.into()))
        .build()
}

impl Store {
    /// Connects and logs in. Creates nothing.
    pub async fn connect(connection: &Connection) -> Result<Self> {
        check_database(&connection.database_name()?)?;
        let link = Link::open(connection.clone()).await?;
        Self::on(link, &connection.collection_prefix).await
    }

    /// Uses a client that the caller already has. If its connections stall, calls fail at their
    /// deadline, but the store cannot replace it.
    pub async fn open(client: Client, database: &str, prefix: &str) -> Result<Self> {
        check_database(database)?;
        Self::on(Link::new(&client, database, None), prefix).await
    }

    async fn on(link: Arc<Link>, prefix: &str) -> Result<Self> {
        check_prefix(prefix)?;
        let (clock, hello) = ServerClock::start(&link).await?;
        let collection = |suffix| Collection::new(&link, &format!("{prefix}.{suffix}"));
        Ok(Self {
            events: collection("events"),
            subscriptions: collection("subscriptions"),
            deliveries: collection("deliveries"),
            workers: collection("workers"),
            change_stream: Default::default(),
            polls: Default::default(),
            routines: Default::default(),
            server_stamps: Default::default(),
            cleanup_turn: Default::default(),
            is_replica_set: hello.contains_key("setName"),
            supports_transactions: hello.contains_key("setName")
                || hello.get_str("msg").is_ok_and(|role| role == "isdbgrid"),
            link,
            clock,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn a_bad_uri_is_refused_without_repeating_its_password() {
        for uri in [
            "user:hunter2@db/app",
            "http://user:hunter2@db/app",
            "mongodb://user:hunter2/app",
            "mongodb://user:hunter2@x@db/app",
            "mongodb://user:hunter2%zz@db/app",
            "mongodb://user:a/hunter2@db/app",
            "mongodb://user:a?hunter2@db/app",
            "mongodb://user:a?hunter2=b@db/app",
            "mongodb://user:12?hunter2=b@db/app",
            "mongodb://user:hunter2@db:port/app",
        ] {
            let error = Connection::new(uri).database_name().unwrap_err();
            assert!(matches!(error, Error::BadUri(_)), "{uri}: {error}");
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{uri}: {error}");
        }
    }

    #[test]
    fn a_uri_saved_by_an_editor_names_the_same_database() {
        let saved = Connection::new("\u{feff}mongodb://db/app\r\n");
        assert_eq!(saved.database_name().unwrap(), "app");
        assert_matches!(Connection::new("mongodb://db").database_name(), Err(Error::NoDatabase));
    }

    #[test]
    fn a_uri_of_somebody_else_cannot_use_our_files_or_identity() {
        for uri in [
            "mongodb://db/app?tlsCAFile=ca.crt",
            "mongodb://db/app?tlsCertificateKeyFile=client.pem",
            "mongodb://%2Ftmp%2Fmongodb.sock/app",
            "mongodb://db/app?authMechanism=MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:k8s",
        ] {
            let own = Connection::new(uri);
            assert_eq!(own.database_name().unwrap(), "app");
            let foreign = Connection { allow_ambient_credentials: false, ..own };
            assert_matches!(foreign.database_name(), Err(Error::AmbientCredentials(_)), "{uri}");
        }
    }
}
