//! `pulse rollout`: follow a rollout, and make requests of it by annotation.

use std::time::Duration;

use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::Instant;

use super::Failure;
use super::kubernetes::{client, explain, read};
use super::output::{print, printable};
use crate::crd::{
    self, Phase, PulseSubscription, PulseWorkerPool, Requests, RolloutStatus, Status,
};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  pulse rollout status billing-orders -n shop --timeout 600
  pulse rollout status --all -A   # after an upgrade of the operator
  pulse rollout promote billing-orders -n shop
  pulse rollout abort ppool/billing -n shop")]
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
        /// A PulseSubscription, or ppool/NAME for a pool
        #[arg(required_unless_present = "all")]
        name: Option<String>,
        /// Follow every subscription and pool of the namespace
        #[arg(long, conflicts_with = "name")]
        all: bool,
        /// With --all: those of every namespace
        #[arg(short = 'A', long, requires = "all", conflicts_with = "name")]
        all_namespaces: bool,
        /// Print where it stands now, and do not wait
        #[arg(long)]
        no_wait: bool,
        /// Give up after this many seconds
        #[arg(long, value_name = "SECONDS", conflicts_with = "no_wait")]
        timeout: Option<u32>,
    },
    /// Promote the canary as soon as it is ready, without further checks
    Promote {
        /// A PulseSubscription, or ppool/NAME for a pool
        name: String,
    },
    /// Stop the rollout and go back to the stable revision
    Abort {
        /// A PulseSubscription, or ppool/NAME for a pool
        name: String,
    },
    /// Try an aborted revision again, or let a queued upgrade go ahead
    Retry {
        /// A PulseSubscription, or ppool/NAME for a pool
        name: String,
    },
}

/// How long a running operator may need to act on a request, a change of leader included.
const OPERATOR_PATIENCE: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_millis(500);
/// Reading all resources costs the API server more.
const POLL_OF_ALL: Duration = Duration::from_secs(2);
/// A new operator may be ready before it leads, and so before any rollout has begun.
const LEADER_CHANGE: Duration = Duration::from_secs(10);

/// Both kinds are read alike.
#[derive(Clone, Copy)]
enum Kind {
    Subscription,
    Pool,
}

impl Kind {
    fn api(self, client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
        let kind = match self {
            Self::Subscription => ApiResource::erase::<PulseSubscription>(&()),
            Self::Pool => ApiResource::erase::<PulseWorkerPool>(&()),
        };
        match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind),
            None => Api::all_with(client.clone(), &kind),
        }
    }
}

fn parse_name(argument: &str) -> Result<(Kind, &str), Failure> {
    match argument.split_once('/') {
        None => Ok((Kind::Subscription, argument)),
        Some(("psub" | "pulsesubscription", name)) => Ok((Kind::Subscription, name)),
        Some(("ppool" | "pool" | "pulseworkerpool", name)) => Ok((Kind::Pool, name)),
        Some(_) => Err("give a subscription as NAME, and a pool as ppool/NAME".into()),
    }
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let client = client(args.context).await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    let (name, annotation, allowed): (_, _, fn(&RolloutStatus) -> bool) = match args.command {
        Command::Status { name, all_namespaces, no_wait, timeout, .. } => {
            let limit =
                timeout.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
            let follow = async {
                let Some(name) = &name else {
                    let namespace = (!all_namespaces).then_some(&*namespace);
                    return follow_all(&client, namespace, !no_wait).await;
                };
                let (kind, name) = parse_name(name)?;
                follow(&kind.api(&client, Some(&namespace)), name, !no_wait).await
            };
            return tokio::time::timeout(limit, follow).await.unwrap_or_else(|_| {
                let name = name.as_deref().unwrap_or("some resources");
                Err(format!("the rollout of {name} has not ended in time").into())
            });
        }
        Command::Promote { name } => (name, crd::PROMOTE, |rollout| rollout.phase == Phase::Canary),
        Command::Abort { name } => (name, crd::ABORT, RolloutStatus::can_abort),
        Command::Retry { name } => {
            (name, crd::RETRY, |rollout| matches!(rollout.phase, Phase::Aborted | Phase::Queued))
        }
    };
    let (kind, name) = parse_name(&name)?;
    let api = kind.api(&client, Some(&namespace));
    let requested =
        tokio::time::timeout(OPERATOR_PATIENCE, request(&api, name, annotation, allowed)).await;
    requested
        .unwrap_or_else(|_| Err(format!("the operator has not seen {name}; is it running?").into()))
}

/// The status, if it describes the latest spec and has answered every abort and retry.
fn current(resource: &DynamicObject) -> Option<Status> {
    let status: Status = serde_json::from_value(resource.data["status"].clone()).ok()?;
    let (asked, handled) = (Requests::on(resource), status.handled.clone().unwrap_or_default());
    let answered = (asked.abort, asked.retry) == (handled.abort, handled.retry);
    // An operator that cannot reach MongoDB leaves a retry for later, and says why.
    let held = status.condition("IndexesReady").is_some_and(|it| it.status != "True")
        || status.condition("Stalled").is_some_and(|it| it.reason != "RolloutAborted");
    let is_observed = Some(status.observed_generation) == resource.metadata.generation;
    (is_observed && (answered || held)).then_some(status)
}

async fn request(
    api: &Api<DynamicObject>,
    name: &str,
    annotation: &str,
    allowed: fn(&RolloutStatus) -> bool,
) -> Result<(), Failure> {
    let status = loop {
        match current(&read(|| api.get(name)).await?) {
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

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    UnderWay,
    Complete,
    Failed,
    /// It waits for a person to deal with an upgrade that has failed elsewhere.
    Held,
}

/// With a line that says more.
fn progress(resource: &DynamicObject) -> (Progress, String) {
    let Some(status) = current(resource) else {
        return (Progress::UnderWay, "Waiting for the operator".into());
    };
    let progress = match &status.rollout {
        _ if status.is("Stalled") => Progress::Failed,
        Some(rollout) if rollout.has_failed() => Progress::Failed,
        Some(rollout) if rollout.reason == "UpgradeHeld" => Progress::Held,
        Some(rollout) if rollout.phase == Phase::Complete && status.is("Ready") => {
            Progress::Complete
        }
        _ => Progress::UnderWay,
    };
    (progress, describe(&status))
}

async fn follow(api: &Api<DynamicObject>, name: &str, wait: bool) -> Result<(), Failure> {
    let mut last = String::new();
    loop {
        let (progress, line) = progress(&read(|| api.get(name)).await?);
        if progress == Progress::Failed {
            return Err(line.into());
        }
        if line != last {
            print(&line)?;
            last = line;
        }
        if !wait || progress == Progress::Complete {
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
    }
}

/// It waits for all that can still end by themselves, and then fails if any has not completed.
async fn follow_all(client: &Client, namespace: Option<&str>, wait: bool) -> Result<(), Failure> {
    let (began, everything, mut last) = (Instant::now(), ListParams::default(), String::new());
    loop {
        let mut all = Vec::new();
        for (kind, prefix) in [(Kind::Pool, "ppool/"), (Kind::Subscription, "")] {
            let api = kind.api(client, namespace);
            all.extend(read(|| api.list(&everything)).await?.iter().map(|resource| {
                let ((progress, line), name) = (progress(resource), resource.name_any());
                let namespace = resource.namespace().unwrap_or_default();
                (progress, format!("{prefix}{name} in {namespace}: {line}"))
            }));
        }
        let with = |wanted| all.iter().filter(move |it| it.0 == wanted).map(|it| it.1.as_str());
        let waiting = with(Progress::UnderWay).next();
        let example = waiting.map(|line| format!("; waiting for {line}")).unwrap_or_default();
        let line =
            format!("{} of {} complete{example}", with(Progress::Complete).count(), all.len());
        if line != last {
            print(&line)?;
            last = line;
        }
        if !wait || waiting.is_none() && began.elapsed() > LEADER_CHANGE {
            let failed: Vec<_> =
                with(Progress::Failed).chain(with(Progress::Held).take(1)).collect();
            return if failed.is_empty() { Ok(()) } else { Err(failed.join("\n").into()) };
        }
        tokio::time::sleep(POLL_OF_ALL).await;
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
