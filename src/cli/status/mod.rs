//! `pulse status`.

mod view;

use std::time::Duration;

use console::Term;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::json;

use self::view::Trends;
use super::{
    Failure,
    output::{self, counted, printable, remark},
    target::{self, Scope},
    time::{parse_duration, stamp},
};
use crate::{
    admin::{State, SubscriptionStatus},
    crd::Status,
};

const READS_AT_ONCE: usize = 8;

/// Show each subscription's backlog, rates, workers and last error
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse status -n shop            # the namespace's PulseSubscriptions
  pulse status --mongodb-uri URI  # every subscription in a database, Node's included
  pulse status billing-orders --watch

Rates are events a second, over the last minute; with --watch, over the last 10 seconds.
Exits with 1 if a subscription could not be read.")]
pub struct Args {
    /// Keep the view up to date, with the recent trend
    #[arg(short, long)]
    watch: bool,
    /// The wait between two readings
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = parse_duration, requires = "watch")]
    interval: Duration,
    /// The PulseSubscriptions of every namespace
    #[arg(short = 'A', long, conflicts_with_all = ["name", "namespace"])]
    all_namespaces: bool,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

#[derive(Serialize)]
struct Row {
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// The resource's reason, if that is worse than the state that MongoDB shows.
    #[serde(rename = "resourceProblem", skip_serializing_if = "Option::is_none")]
    resource_problem: Option<String>,
    #[serde(flatten)]
    status: SubscriptionStatus,
}

#[derive(Default, Serialize)]
struct Reading {
    subscriptions: Vec<Row>,
    /// For those that could not be read.
    errors: Vec<String>,
}

impl Reading {
    fn warnings(&self) -> impl Iterator<Item = String> {
        self.subscriptions.iter().flat_map(|Row { status, .. }| {
            status.warnings.iter().map(|warning| printable(&format!("{}: {warning}.", status.key)))
        })
    }
}

/// MongoDB's own state is fresher, so it stands unless it says little, or a person is needed.
fn worse_than(state: State, status: &Status) -> Option<String> {
    let says_little = matches!(state, State::Running | State::Throttled | State::Unserved);
    status.trouble().filter(|_| says_little || status.is("Stalled")).map(Into::into)
}

enum Source {
    Database(Box<Scope>),
    /// Read again each time, for the resources' rollouts.
    Resources(target::Cluster),
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let mut source = if self.all_namespaces || self.target.means_cluster() {
            Source::Resources(self.target.cluster().await?)
        } else {
            Source::Database(Box::new(self.target.scope().await?))
        };
        let reading = self.read(&mut source).await?;
        if self.watch {
            return self.follow(source, reading).await;
        }
        self.output
            .print(&reading, || view::table(&reading.subscriptions, self.all_namespaces, None))?;
        if !self.output.is_json() {
            reading.warnings().for_each(remark);
        }
        reading.errors.iter().for_each(|error| remark(printable(error)));
        match (reading.subscriptions.len(), reading.errors.len()) {
            (0, 0) if !self.output.is_json() => remark("No subscriptions found."),
            (_, 0) => {}
            (_, failed) => {
                return Err(format!(
                    "{} could not be read",
                    counted(failed as u64, "subscription")
                )
                .into());
            }
        }
        Ok(())
    }

    async fn read(&self, source: &mut Source) -> Result<Reading, Failure> {
        let (mut reading, mut wanted) = (Reading::default(), Vec::new());
        match source {
            Source::Database(scope) => wanted
                .extend(scope.find().await?.into_iter().map(|it| (scope.store.clone(), None, it))),
            Source::Resources(cluster) => {
                for resource in self.target.resources(cluster, self.all_namespaces).await? {
                    let find = async {
                        let scope = self.target.scope_of(cluster, &resource).await?;
                        Ok::<_, Failure>((scope.find().await?.remove(0), scope.store))
                    };
                    match find.await {
                        Ok((found, store)) => wanted.push((store, Some(resource), found)),
                        Err(error) => {
                            reading.errors.push(format!("{}: {error}", resource.name_any()))
                        }
                    }
                }
            }
        }
        let window = Duration::from_secs(if self.watch { 10 } else { 60 });
        let reads = stream::iter(wanted).map(async |(store, resource, (key, subscription))| {
            let read = async { SubscriptionStatus::read(&store, &subscription?, window).await };
            let mut status = read.await.map_err(|error| format!("{key}: {error}"))?;
            let rollout = resource.as_ref().and_then(|it| it.status.as_ref()?.rollout.as_ref());
            status.rollout = rollout.map(|it| it.phase.to_string()).or(status.rollout);
            let known = resource.as_ref().and_then(|it| it.status.as_ref());
            let resource_problem = known.and_then(|known| worse_than(status.state, known));
            let (namespace, name) =
                resource.map(|it| (it.metadata.namespace, it.metadata.name)).unwrap_or_default();
            Ok(Row { namespace, name, resource_problem, status })
        });
        for row in reads.buffered(READS_AT_ONCE).collect::<Vec<_>>().await {
            match row {
                Ok(row) => reading.subscriptions.push(row),
                Err(error) => reading.errors.push(error),
            }
        }
        Ok(reading)
    }

    /// Redraws a terminal. Anywhere else one reading follows another, as JSON one a line.
    async fn follow(&self, mut source: Source, mut reading: Reading) -> Result<(), Failure> {
        let (terminal, mut trends) = (Term::stdout(), Trends::default());
        let (interval, mut clear) = (self.interval.max(Duration::from_millis(100)), "\x1b[2J");
        loop {
            trends.add(&reading.subscriptions);
            let table = view::table(&reading.subscriptions, self.all_namespaces, Some(&trends));
            let mut lines = vec![format!("{}, every {interval:?}", stamp(bson::DateTime::now()))];
            lines.extend(reading.errors.iter().map(|error| printable(error)));
            lines.extend(reading.warnings());
            lines.extend(table.lines().map(Into::into));
            if self.output.is_json() {
                output::print(json!(reading))?;
            } else if terminal.is_term() {
                output::print(format_args!("{clear}{}", view::screen(lines, terminal.size())))?;
                clear = "";
            } else {
                output::print(lines.join("\n") + "\n")?;
            }
            tokio::time::sleep(interval).await;
            // An outage is when this view is wanted most, so it outlasts one.
            reading = self.read(&mut source).await.unwrap_or_else(|error| Reading {
                errors: vec![error.to_string()],
                ..Default::default()
            });
        }
    }
}
