//! What the cluster tests share. Each test has its own namespace, database, sink and operator, so
//! tests run side by side and may break what they were given.

mod api_proxy;
mod command;
mod env;
mod mongod;
mod operator;
mod prometheus;
mod rollout;
mod sink;
mod subscription;
mod traffic;
mod wait;

use std::net::Ipv4Addr;

pub use api_proxy::ApiProxy;
pub use command::{Cmd, Output};
pub use env::TestEnv;
pub use mongod::Mongod;
pub use operator::Operator;
pub use prometheus::Prometheus;
pub use rollout::{http_get, manual, quick};
pub use sink::{Received, Sink};
pub use subscription::{condition, merged};
pub use traffic::{Traffic, insert_events};
pub use wait::{PATIENCE, eventually};

/// The node's bridge. Pods reach the servers that tests start at this address.
pub const NODE_IP: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 1);

pub const IMAGE: &str = "localhost/pulse:e2e";
/// The same image under another name, to upgrade to.
pub const NEXT_IMAGE: &str = "localhost/pulse:e2e-next";
/// `sh`, `httpd`, `nc` and the other applets, running as a non-root user.
pub const BUSYBOX_IMAGE: &str = "localhost/busybox:e2e";
