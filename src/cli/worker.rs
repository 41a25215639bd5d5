//! `pulse worker`.

use std::{collections::HashMap, num::NonZeroU32, path::PathBuf};

use super::{
    Failure,
    manifests::{Declared, Manifests},
};
use crate::consumer::Pool;
use crate::worker::{Assignment, Listen, Worker, shutdown_signal};

/// Deliver events, from manifests and with no cluster
///
/// Runs every PulseSubscription in the files, and applies the version rules itself. The Secrets
/// that they name come from the same files, or from --secrets-dir. Of a PulseWorkerPool in the files,
/// only workerCount is used, for its members. With no files, it runs what the
/// operator has put in this pod's environment.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse worker -f subscription.yaml -f secret.yaml
  kubectl kustomize overlays/dev | pulse worker -f - --listen 127.0.0.1:9464")]
pub struct Args {
    /// Files or folders of manifests; - is standard input
    #[arg(short, long = "filename", value_name = "FILE|DIR", num_args = 1..)]
    files: Vec<PathBuf>,
    /// A folder with a file SECRET/KEY for each value, read again when it changes
    #[arg(long, value_name = "DIR", requires = "files")]
    secrets_dir: Option<PathBuf>,
    /// The most calls in flight over all subscriptions, in place of any pool's workerCount [default: no cap]
    #[arg(long, value_name = "N")]
    worker_count: Option<NonZeroU32>,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let worker = if self.files.is_empty() { Worker::in_pod()? } else { self.on_manifests()? };
        let _traces = super::traces::export()?;
        let listen = self.listen.or(worker.listen);
        Ok(Worker { listen, worker_count: self.worker_count.or(worker.worker_count), ..worker }
            .run(shutdown_signal())
            .await?)
    }

    fn on_manifests(&self) -> Result<Worker, Failure> {
        let manifests = Manifests::read(&self.files)?;
        if manifests.subscriptions.is_empty() {
            return Err("there is no PulseSubscription in these files, only pools".into());
        }
        let whole_process = Pool::new(self.worker_count);
        let with_own_limit = manifests.pools.iter().filter_map(|Declared { resource, .. }| {
            let count = resource.spec.worker_count.filter(|_| self.worker_count.is_none())?;
            let name = (&resource.metadata.namespace, &resource.metadata.name);
            Some((name, whole_process.with_own_calls(count.try_into().ok())))
        });
        let pools: HashMap<_, _> = with_own_limit.collect();
        let assignments = manifests.subscriptions.iter().map(|declared| {
            let spec = &declared.resource.spec;
            let pool = pools.get(&(&declared.resource.metadata.namespace, &spec.workers.pool));
            Assignment {
                config: spec.worker_config(None, false),
                declared: Some(spec.declared_settings()),
                paused: spec.paused,
                secrets: manifests.secrets(&declared.resource),
                secrets_dir: self.secrets_dir.clone(),
                pool: Some(pool.unwrap_or(&whole_process).clone()),
            }
        });
        Ok(Worker { assignments: assignments.collect(), fail_fast: true, ..Worker::default() })
    }
}
