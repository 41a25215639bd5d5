//! MongoDB deployments of one test's own, on loopback.

use std::{
    fs,
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use bson::{Document, doc};
use mongodb::Client;
use tempfile::TempDir;

use super::eventually;

pub fn signal(pid: u32, name: &str) {
    let sent = Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status();
    assert!(sent.unwrap().success());
}

pub fn libfaketime() -> std::path::PathBuf {
    let path = std::env::var_os("PATH").unwrap();
    let mut beside =
        std::env::split_paths(&path).map(|bin| bin.join("../lib/faketime/libfaketimeMT.so.1"));
    beside.find(|library| library.exists()).expect("run these through `make test-mongodb`")
}

/// Below the range that outgoing connections use, so it is still free after a restart.
fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 10_000 + (std::process::id() % 200) as u16 * 100;
    let mut ports = std::iter::repeat_with(|| base + NEXT.fetch_add(1, Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

struct Server {
    port: u16,
    command: Command,
    child: Child,
    _dir: TempDir,
}

impl Server {
    fn start(program: &str, args: &[&str]) -> Self {
        Self::start_with(program, args, |_| {})
    }

    fn start_with(program: &str, args: &[&str], adjust: impl FnOnce(&mut Command)) -> Self {
        let (port, dir) = (free_port(), TempDir::new().unwrap());
        let mut command = Command::new(program);
        command.args(["--bind_ip", "127.0.0.1", "--nounixsocket", "--port", &port.to_string()]);
        command.args(["--setParameter", "enableTestCommands=1"]).args(args);
        command
            .args(["--logappend", "--logpath"])
            .arg(dir.path().join("log"))
            .stdout(Stdio::null());
        if program == "mongod" {
            fs::create_dir(dir.path().join("data")).unwrap();
            command.args(["--wiredTigerCacheSizeGB", "4", "--dbpath"]).arg(dir.path().join("data"));
        }
        adjust(&mut command);
        let child = command.spawn().expect("run these through `make test-mongodb`");
        Self { port, command, child, _dir: dir }
    }

    fn host(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    async fn run(&self, command: Document) -> mongodb::error::Result<Document> {
        let uri = format!(
            "mongodb://{}/?directConnection=true&serverSelectionTimeoutMS=1000",
            self.host()
        );
        Client::with_uri_str(uri).await?.database("admin").run_command(command).await
    }

    async fn wait_up(&self) {
        eventually("a server to start", async || self.run(doc! {"ping": 1}).await).await;
    }

    fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Servers {
    /// For [`super::TestDb::on`].
    pub uri: String,
    members: Vec<Server>,
    _behind: Vec<Servers>,
}

impl Servers {
    async fn behind(server: Server, behind: Vec<Self>) -> Self {
        server.wait_up().await;
        Self {
            uri: format!("mongodb://{}/?retryWrites=true", server.host()),
            members: vec![server],
            _behind: behind,
        }
    }

    pub async fn standalone() -> Self {
        Self::behind(Server::start("mongod", &[]), Vec::new()).await
    }

    /// Its time of day is off by what the file says at each moment, such as `-1h`.
    pub async fn standalone_with_clock(offset: &std::path::Path) -> Self {
        let server = Server::start_with("mongod", &[], |command| {
            command.env("LD_PRELOAD", libfaketime()).env("FAKETIME_TIMESTAMP_FILE", offset);
            command.env("FAKETIME_CACHE_DURATION", "1").env("DONT_FAKE_MONOTONIC", "1");
        });
        Self::behind(server, Vec::new()).await
    }

    pub async fn replica_set(members: usize) -> Self {
        Self::named_set("set", members, &[]).await
    }

    async fn named_set(name: &str, members: usize, role: &[&str]) -> Self {
        let args = [&["--replSet", name, "--oplogSize", "990"], role].concat();
        let members: Vec<_> = (0..members).map(|_| Server::start("mongod", &args)).collect();
        futures::future::join_all(members.iter().map(Server::wait_up)).await;
        let hosts: Vec<_> = members.iter().map(Server::host).collect();
        let listed: Vec<_> =
            (0..).zip(&hosts).map(|(id, host)| doc! {"_id": id, "host": host}).collect();
        let settings = doc! {"electionTimeoutMillis": 3000, "heartbeatIntervalMillis": 500};
        let config = doc! {"_id": name, "members": listed, "settings": settings};
        members[0].run(doc! {"replSetInitiate": config}).await.unwrap();
        let uri = format!("mongodb://{}/?replicaSet={name}", hosts.join(","));
        let set = Self { uri, members, _behind: Vec::new() };
        set.primary().await;
        set
    }

    /// A `mongos` over the shards `a` and `b`.
    pub async fn sharded() -> Self {
        let (config, a, b) = tokio::join!(
            Self::named_set("config", 1, &["--configsvr"]),
            Self::named_set("a", 1, &["--shardsvr"]),
            Self::named_set("b", 1, &["--shardsvr"]),
        );
        let address = |name, set: &Self| format!("{name}/{}", set.members[0].host());
        let router = Server::start("mongos", &["--configdb", &address("config", &config)]);
        router.wait_up().await;
        for shard in [address("a", &a), address("b", &b)] {
            router.run(doc! {"addShard": shard}).await.unwrap();
        }
        Self::behind(router, vec![config, a, b]).await
    }

    async fn primary(&self) -> usize {
        eventually("a primary", async || {
            for (index, member) in self.members.iter().enumerate() {
                let hello = member.run(doc! {"hello": 1}).await;
                if hello.is_ok_and(|hello| hello.get_bool("isWritablePrimary").unwrap()) {
                    return Ok(index);
                }
            }
            Err("none")
        })
        .await
    }

    /// Runs an `admin` command on the primary, or on the `mongos`.
    pub async fn admin(&self, command: Document) -> Document {
        let run = async || self.members[self.primary().await].run(command.clone()).await;
        eventually(&command.to_string(), run).await
    }

    /// While the secondaries copy nothing, no write reaches a majority.
    pub async fn stop_replication(&self, stop: bool) {
        let (primary, mode) = (self.primary().await, if stop { "alwaysOn" } else { "off" });
        for (_, member) in self.members.iter().enumerate().filter(|(index, _)| *index != primary) {
            let state = async || {
                member.run(doc! {"hello": 1}).await.unwrap().get_bool("secondary").unwrap()
            };
            super::until_equal("a secondary", true, state).await;
            member
                .run(doc! {"configureFailPoint": "stopReplProducer", "mode": mode})
                .await
                .unwrap();
        }
    }

    /// Kills the primary with SIGKILL, waits for another, and starts the old one again.
    pub async fn crash_primary(&mut self) {
        let primary = self.primary().await;
        self.members[primary].kill();
        self.primary().await;
        let member = &mut self.members[primary];
        member.child = member.command.spawn().unwrap();
        member.wait_up().await;
    }
}
