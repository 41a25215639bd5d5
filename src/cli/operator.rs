//! `pulse operator`

use std::num::NonZeroUsize;

use super::Failure;
use crate::operator::{self, Options};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The workers' default image
    #[arg(long, env = "PULSE_WORKER_IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    worker_image: String,
    /// The pull policy of that image
    #[arg(long, env = "PULSE_WORKER_IMAGE_PULL_POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    worker_image_pull_policy: Option<String>,
    /// The namespaces to serve, separated by commas [default: all]
    #[arg(long, env = "PULSE_WATCH_NAMESPACES", value_delimiter = ',')]
    watch_namespaces: Vec<String>,
    /// Tells this cluster's resources from another's in a shared database [default: the UID of kube-system]
    #[arg(long, env = "PULSE_CLUSTER_NAME")]
    cluster_name: Option<String>,
    /// How many subscriptions and pools move to a new default image at a time
    #[arg(long, env = "PULSE_MAX_CONCURRENT_ROLLOUTS", default_value = "5")]
    max_concurrent_rollouts: NonZeroUsize,
    /// Let a MongoDB URI in a Secret use this process's files and cloud identity
    #[arg(long, env = "PULSE_ALLOW_AMBIENT_CREDENTIALS")]
    allow_ambient_credentials: bool,
    /// This replica's name in leader election [default: a random one]
    #[arg(long, env = "POD_NAME")]
    identity: Option<String>,
    /// Where the leader's Lease is kept [default: the kubeconfig's namespace]
    #[arg(long, env = "POD_NAMESPACE")]
    lease_namespace: Option<String>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, default_value = ":8080", value_name = "ADDR")]
    listen: crate::worker::Listen,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let names = args
        .watch_namespaces
        .iter()
        .map(|name| name.trim().to_owned())
        .filter(|name| !name.is_empty());
    let options = Options {
        worker_image: args.worker_image,
        worker_image_pull_policy: args.worker_image_pull_policy,
        namespaces: std::collections::BTreeSet::from_iter(names).into_iter().collect(),
        cluster_name: args.cluster_name.filter(|name| !name.is_empty()),
        max_concurrent_rollouts: args.max_concurrent_rollouts.get(),
        allow_ambient_credentials: args.allow_ambient_credentials,
        identity: args
            .identity
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| uuid::Uuid::now_v7().to_string()),
        lease_namespace: args.lease_namespace,
    };
    let shutdown = crate::worker::shutdown_signal();
    Ok(operator::run(kube::Config::infer().await?, options, args.listen, shutdown).await?)
}
