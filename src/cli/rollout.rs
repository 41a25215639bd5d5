//! `pulse rollout`: follow a rollout, and make requests of it by annotation.

use std::time::Duration;

use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::Failure;
use super::kubernetes::{client, explain, read};
use super::output::{print, printable};
use crate::crd::{self, Phase, PulseSubscription, RolloutStatus, Status};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  pulse rollout status billing-orders -n shop --timeout 600
  pulse rollout promote billing-orders -n shop")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The resource's namespace, if not the kubeconfig's
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The kubeconfig's context, if not the current one
    #[arg(long, global = true)]
    context: Option<String>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Follow the rollout until it ends; fails if it is aborted or stalled
    Status {
        /// The PulseSubscription
        name: String,
        /// Print where it stands now, and do not wait
        #[arg(long)]
        no_wait: bool,
        /// Give up after this many seconds
        #[arg(long, value_name = "SECONDS", conflicts_with = "no_wait")]
        timeout: Option<u32>,
    },
    /// Promote the canary as soon as it is ready, without further checks
    Promote {
        /// The PulseSubscription
        name: String,
    },
    /// Stop the rollout and go back to the stable revision
    Abort {
        /// The PulseSubscription
        name: String,
    },
    /// Try an aborted revision again, or let a queued upgrade go ahead
    Retry {
        /// The PulseSubscription
        name: String,
    },
}

/// How long a running operator may need to act on a request, a change of leader included.
const OPERATOR_PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);

pub async fn run(args: Args) -> Result<(), Failure> {
    let client = client(args.context).await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let api = Api::namespaced(client, &namespace);
    let (name, annotation, allowed): (_, _, fn(&RolloutStatus) -> bool) = match args.command {
        Command::Status { name, no_wait, timeout } => {
            let limit =
                timeout.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
            let followed = tokio::time::timeout(limit, follow(&api, &name, !no_wait)).await;
            return followed.unwrap_or_else(|_| {
                Err(format!("the rollout of {name} has not ended in time").into())
            });
        }
        Command::Promote { name } => (name, crd::PROMOTE, |rollout| rollout.phase == Phase::Canary),
        Command::Abort { name } => (name, crd::ABORT, RolloutStatus::can_abort),
        Command::Retry { name } => {
            (name, crd::RETRY, |rollout| matches!(rollout.phase, Phase::Aborted | Phase::Queued))
        }
    };
    let requested =
        tokio::time::timeout(OPERATOR_PATIENCE, request(&api, &name, annotation, allowed)).await;
    requested
        .unwrap_or_else(|_| Err(format!("the operator has not seen {name}; is it running?").into()))
}

/// The status, if it describes the latest spec and has answered every abort and retry.
async fn current(api: &Api<PulseSubscription>, name: &str) -> Result<Option<Status>, Failure> {
    let resource = read(|| api.get(name)).await?;
    let (asked, observed) = (resource.requests(), resource.is_observed());
    Ok(resource.status.filter(|status| {
        let handled = status.handled.clone().unwrap_or_default();
        let answered = (asked.abort, asked.retry) == (handled.abort, handled.retry);
        // An operator that cannot reach MongoDB leaves a retry for later, and says why.
        let held = !status.is("IndexesReady")
            || status.condition("Stalled").is_some_and(|it| it.reason != "RolloutAborted");
        observed && (answered || held)
    }))
}

async fn request(
    api: &Api<PulseSubscription>,
    name: &str,
    annotation: &str,
    allowed: fn(&RolloutStatus) -> bool,
) -> Result<(), Failure> {
    let status = loop {
        match current(api, name).await? {
            Some(status) => break status,
            None => tokio::time::sleep(POLL).await,
        }
    };
    let verb = annotation.rsplit('/').next().unwrap_or_default();
    let Some(rollout) = status.rollout.as_ref().filter(|rollout| allowed(rollout)) else {
        return Err(format!("{name} has nothing to {verb}. {}", describe(&status)).into());
    };
    // Each value acts once, so the time makes this one new.
    let value = format!("{}/{}", rollout.revision, jiff::Timestamp::now());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {annotation: value}}}));
    api.patch(name, &PatchParams::default(), &patch).await.map_err(explain)?;
    print(format!("Asked the operator to {verb} revision {} of {name}.", rollout.revision))
}

async fn follow(api: &Api<PulseSubscription>, name: &str, wait: bool) -> Result<(), Failure> {
    let mut last = String::new();
    loop {
        let status = current(api, name).await?;
        let line = status.as_ref().map_or("Waiting for the operator".into(), describe);
        if status.as_ref().is_some_and(|status| status.is("Stalled")) {
            return Err(line.into());
        }
        if line != last {
            print(&line)?;
            last = line;
        }
        let complete = |status: Status| {
            status.is("Ready") && status.rollout.is_some_and(|it| it.phase == Phase::Complete)
        };
        if !wait || status.is_some_and(complete) {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}

fn describe(status: &Status) -> String {
    let phase =
        status.rollout.as_ref().map_or("NotStarted".into(), |rollout| rollout.phase.to_string());
    let trouble = status
        .condition("Ready")
        .filter(|ready| ready.status != "True")
        .map(|ready| &ready.message);
    let message = trouble.or(status.rollout.as_ref().map(|rollout| &rollout.message));
    let mut line = format!("{phase}: {}", message.map_or("", String::as_str));
    if let Some(rollout) = &status.rollout {
        for (name, percent) in
            rollout.indexes.iter().filter_map(|index| Some((&index.name, index.percent?)))
        {
            line += &format!(" [{name} {percent}%]");
        }
        if let Some(canary) = rollout.canary.as_ref().filter(|_| rollout.phase == Phase::Canary) {
            for (who, tally) in [("canary", canary.tally), ("stable", canary.stable)] {
                line += &format!(" [{who}: {} ok, {} failed]", tally.successes, tally.failures);
            }
        }
    }
    // A message may quote a sink's answer, which must not drive the terminal.
    printable(&line)
}
