//! A replica set of one test's own, for fail points, authentication, TLS and outages.

use std::{
    fs,
    net::TcpListener,
    process::{Child, Command},
    sync::atomic::{AtomicU16, Ordering},
};

use bson::{Document, doc};
use mongodb::Client;
use tempfile::TempDir;

use super::{Cmd, NODE_IP, eventually};

/// Below the ports that the kernel hands out, so a stopped server's port stays free for it.
static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);

pub struct Mongod {
    /// `HOST:PORT`, as pods and tests reach it.
    pub address: String,
    /// May do anything on the server.
    pub client: Client,
    port: u16,
    args: Vec<String>,
    folder: TempDir,
    process: Option<Child>,
}

impl Mongod {
    /// With test commands enabled, and no authentication.
    pub async fn start() -> Self {
        Self::start_with(&[], "").await
    }

    /// With more arguments for mongod, and the URI options (`&tls=true&…`) that `client` then needs.
    pub async fn start_with(args: &[&str], client_options: &str) -> Self {
        let mongod = Self::listening(args, client_options).await;
        let config = doc! {"_id": "pulse", "members": [{"_id": 0, "host": &mongod.address}]};
        mongod.admin(doc! {"replSetInitiate": config}).await;
        mongod.wait_role("isWritablePrimary").await;
        mongod
    }

    /// A member with no vote, so that writes go on however far behind it is.
    pub async fn add_secondary(&self) -> Self {
        let secondary = Self::listening(&[], "").await;
        let members = [
            doc! {"_id": 0, "host": &self.address},
            doc! {"_id": 1, "host": &secondary.address, "votes": 0, "priority": 0},
        ];
        let config = doc! {"_id": "pulse", "version": 2, "members": members.as_slice()};
        self.admin(doc! {"replSetReconfig": config, "force": true}).await;
        secondary.wait_role("secondary").await;
        secondary
    }

    /// Keeps index builds on collections that have documents from finishing.
    pub async fn hold_index_builds(&self, hold: bool) {
        let mode = if hold { "alwaysOn" } else { "off" };
        self.admin(
            doc! {"configureFailPoint": "hangAfterStartingIndexBuildUnlocked", "mode": mode},
        )
        .await;
    }

    async fn listening(args: &[&str], client_options: &str) -> Self {
        let ports = std::iter::repeat_with(|| NEXT_PORT.fetch_add(1, Ordering::Relaxed));
        let port = ports.take(1000).find(|port| TcpListener::bind((NODE_IP, *port)).is_ok());
        let port = port.expect("start these with e2e/run.sh");
        let address = format!("{NODE_IP}:{port}");
        let client = connect(&address, client_options).await;
        let args = args.iter().map(ToString::to_string).collect();
        let folder = TempDir::new().unwrap();
        let mut mongod = Self { address, client, port, args, folder, process: None };
        mongod.spawn();
        mongod.wait_listening().await;
        mongod
    }

    /// As [`Self::start_with`], with authentication required. `client` is logged in as root.
    pub async fn start_with_auth(args: &[&str], client_options: &str) -> Self {
        let mut mongod = Self::start_with(args, client_options).await;
        mongod.admin(doc! {"createUser": "root", "pwd": "root", "roles": ["root"]}).await;
        mongod.stop();
        // Members of a replica set need a shared key once logins are required. Temporary files are
        // private to their owner, as mongod demands.
        let (_, key) = tempfile::NamedTempFile::new_in(&mongod.folder).unwrap().keep().unwrap();
        fs::write(&key, "onlyForTests").unwrap();
        mongod.args.push(format!("--keyFile={}", key.display()));
        mongod.client = connect(&format!("root:root@{}", mongod.address), client_options).await;
        mongod.restart().await;
        mongod
    }

    pub fn uri(&self, database: &str) -> String {
        format!("mongodb://{}/{database}?directConnection=true", self.address)
    }

    /// For a user who was created in `database`.
    pub fn uri_as(&self, user: &str, password: &str, database: &str) -> String {
        self.uri(database).replacen("//", &format!("//{user}:{password}@"), 1)
    }

    pub async fn admin(&self, command: Document) -> Document {
        self.client.database("admin").run_command(command).await.unwrap()
    }

    /// Kills the server. Its data stays.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).ok();
        }
    }

    pub async fn restart(&mut self) {
        self.stop();
        self.spawn();
        self.wait_listening().await;
        self.wait_role("isWritablePrimary").await;
    }

    /// Makes it hang: connections stay open and nothing is answered, until [`Self::thaw`].
    pub async fn freeze(&self) {
        self.signal("STOP").await;
    }

    pub async fn thaw(&self) {
        self.signal("CONT").await;
    }

    async fn signal(&self, name: &str) {
        let pid = self.process.as_ref().expect("mongod is stopped").id();
        Cmd::new("sh").args(["-c", &format!("kill -{name} {pid}")]).ok().await;
    }

    fn spawn(&mut self) {
        let log = fs::File::create(self.folder.path().join("log")).unwrap();
        let process = Command::new("mongod")
            .args(["--replSet=pulse", "--nounixsocket", "--wiredTigerCacheSizeGB=0.25"])
            .args(["--setParameter=enableTestCommands=1", "--dbpath"])
            .arg(self.folder.path())
            .args([format!("--bind_ip={NODE_IP}"), format!("--port={}", self.port)])
            .args(&self.args)
            .stderr(log.try_clone().unwrap())
            .stdout(log)
            .spawn();
        self.process = Some(process.unwrap());
    }

    async fn wait_listening(&mut self) {
        eventually("mongod to listen", async || {
            let exit = self.process.as_mut().unwrap().try_wait().unwrap();
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            assert!(exit.is_none(), "mongod ended:\n{log}");
            if log.contains("Waiting for connections") { Ok(()) } else { Err(log) }
        })
        .await
    }

    async fn wait_role(&self, role: &str) {
        eventually(&format!("mongod to report {role}"), async || {
            match self.client.database("admin").run_command(doc! {"hello": 1}).await {
                Ok(hello) if hello.get_bool(role).unwrap_or(false) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        })
        .await
    }
}

impl Drop for Mongod {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn connect(authority: &str, options: &str) -> Client {
    let uri = format!("mongodb://{authority}/?directConnection=true{options}");
    Client::with_uri_str(uri).await.unwrap()
}
