//! `pulse dead-letters`.

use serde_json::json;

use super::{
    Failure,
    history::{attempts_table, batch_name, describe},
    output::{self, Consent, counted, printable, progress, remark, shortened, table},
    target,
    time::{Moment, stamp},
};
use crate::{
    Error,
    admin::{DeadLetter, DeadLetterFilter, DeadLetters, HistoryQuery, Retried, ShownEvent},
    store::{Store, Subscription},
};

/// List, show, retry or discard the events that were given up on
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    List(List),
    Show(Show),
    /// Deliver dead letters again, with their event ids and all their retries
    #[command(after_help = "Examples:
  pulse dead-letters retry billing-orders --all --dry-run
  pulse dead-letters retry billing-orders --error 'HttpStatus: 422' --since 2h --yes

One whose event expired before it was copied is reported, and stays a dead letter. A batch is retried whole.")]
    Retry(Change),
    /// Drop dead letters for this group. Their events stay for the others
    #[command(after_help = "Examples:
  pulse dead-letters discard billing-orders --id 019ce9f1-7c20-7d5e-a1b2-3c4d5e6f7a8b
  pulse dead-letters discard --group billing --topic order.created --error event_expired --yes

A batch is discarded whole.")]
    Discard(Change),
}

#[derive(clap::Args)]
#[group(skip)]
struct Filters {
    /// Those that failed since a time, or an age such as 2h
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Those that failed up to a time, or an age
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
    /// Those with this text in their error
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    error: Option<String>,
}

impl Filters {
    fn resolve(&self, store: &Store) -> DeadLetterFilter {
        let time = |moment: Option<Moment>| moment.map(|it| it.resolve(store.now()));
        DeadLetterFilter {
            ids: None,
            since: time(self.since),
            until: time(self.until),
            error: self.error.clone(),
        }
    }
}

/// List dead letters, those of the newest events first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse dead-letters list billing-orders --since 2h
  pulse dead-letters list --error timeout -o json")]
struct List {
    #[command(flatten)]
    filters: Filters,
    /// The most to list for each subscription
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

/// Show a dead letter's error, attempts and events
#[derive(clap::Args)]
#[command(after_help = "Example:
  pulse dead-letters show billing-orders --id 019ce9f1-7c20-7d5e-a1b2-3c4d5e6f7a8b")]
struct Show {
    /// The id of the event, or of its delivery
    #[arg(long)]
    id: String,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true).args(["id", "since", "until", "error", "all"]))]
struct Change {
    /// The id of an event, or of its delivery; may be repeated
    #[arg(long)]
    id: Vec<String>,
    #[command(flatten)]
    filters: Filters,
    /// Every dead letter of the subscription
    #[arg(long, conflicts_with_all = ["id", "since", "until", "error"])]
    all: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        match self.command {
            Command::List(list) => list.run().await,
            Command::Show(show) => show.run().await,
            Command::Retry(change) => change.retry().await,
            Command::Discard(change) => change.discard().await,
        }
    }
}

impl List {
    async fn run(self) -> Result<(), Failure> {
        let scope = self.target.scope().await?;
        let filter = self.filters.resolve(&scope.store);
        let (mut letters, mut more) = (Vec::new(), false);
        for (key, subscription) in scope.find().await? {
            if let Ok(subscription) = subscription
                && scope.store.needs_migration(&subscription).await?
            {
                remark(format_args!(
                    "Some may be missing: {}.",
                    Error::MigrationRequired(key.clone())
                ));
            }
            let found = scope.store.dead_letters(&key, &filter, self.limit + 1).await?;
            more |= found.len() > self.limit as usize;
            letters.extend(found.into_iter().take(self.limit as usize));
        }
        let row = |letter: &DeadLetter| {
            vec![
                letter.ended_at.map_or("-".into(), stamp),
                letter.key.consumer_group.clone(),
                letter.key.topic.clone(),
                batch_name(letter.event_id.as_str(), letter.event_ids.len() as u64),
                letter.attempts.to_string(),
                shortened(&letter.error.to_string(), 160),
            ]
        };
        self.output.print(&json!({"deadLetters": letters, "more": more}), || {
            table(
                &["FAILED", "GROUP", "TOPIC", "EVENT", "ATTEMPTS", "ERROR"],
                letters.iter().map(row),
            )
        })?;
        if more {
            remark("There are more: raise --limit, or narrow the list with --until or --error.");
        } else if letters.is_empty() && !self.output.is_json() {
            remark("No dead letters found.");
        }
        Ok(())
    }
}

impl Show {
    async fn run(self) -> Result<(), Failure> {
        let (store, subscription) = self.target.subscription().await?;
        let ids = DeadLetters::new(&store, &subscription).resolve(&[self.id]).await?;
        let filter = DeadLetterFilter { ids: Some(ids), ..Default::default() };
        let letter = store.dead_letters(&subscription.key, &filter, 1).await?.pop();
        let letter = letter.ok_or("it has just been retried or discarded")?;
        let query = HistoryQuery {
            consumer_group: Some(letter.key.consumer_group.clone()),
            topic: Some(letter.key.topic.clone()),
            event_id: Some(letter.event_id.clone()),
            ..Default::default()
        };
        let attempts = store.history(&query).await?.records;
        let mut events = Vec::new();
        for id in &letter.event_ids {
            events.push(
                store.event_or_copy(&letter.key, id).await?.map(|(event, _)| ShownEvent(event)),
            );
        }
        self.output.print(
            &json!({"deadLetter": letter, "attempts": attempts, "events": events}),
            || {
                let error = &letter.error;
                let texts =
                    [format!("{error} ({})", error.code), error.stack.clone().unwrap_or_default()];
                let lines: Vec<_> =
                    texts.iter().flat_map(|text| text.lines()).map(printable).collect();
                let mut parts = vec![format!("Error:      {}", lines.join("\n            "))];
                parts.extend(letter.event_ids.iter().zip(&events).map(|(id, event)| match event {
                    Some(event) => describe(event, usize::MAX),
                    None => format!("Event:      {} has expired", printable(id.as_str())),
                }));
                parts.push(attempts_table(&attempts, true));
                parts.join("\n\n")
            },
        )
    }
}

impl Change {
    /// Also counts the events, and asks.
    async fn select(
        &self,
        verb: &str,
    ) -> Result<(Store, Subscription, DeadLetterFilter, u64), Failure> {
        let (store, subscription) = self.target.subscription().await?;
        let (letters, mut filter) =
            (DeadLetters::new(&store, &subscription), self.filters.resolve(&store));
        if !self.id.is_empty() {
            filter.ids = Some(letters.resolve(&self.id).await?);
        }
        let counted_at = store.now();
        let count = letters.count(&filter).await?;
        if count > 0 && !self.consent.dry_run && !self.consent.yes {
            self.consent.ask(&format!(
                "{verb} {} of {}",
                counted(count, "event"),
                subscription.key
            ))?;
            // The answer does not cover what has failed since.
            filter.until = Some(filter.until.map_or(counted_at, |until| until.min(counted_at)));
        } else if count == 0 {
            filter.ids = Some(Vec::new());
        }
        Ok((store, subscription, filter, count))
    }

    async fn retry(self) -> Result<(), Failure> {
        let (store, subscription, filter, count) = self.select("retry").await?;
        let (letters, dry_run) = (DeadLetters::new(&store, &subscription), self.consent.dry_run);
        let bar = progress(if dry_run { "Checking" } else { "Retrying" }, Some(count));
        let Retried { retried, expired, expired_event_ids } =
            letters.retry(&filter, dry_run, |events| bar.inc(events)).await?;
        drop(bar);
        let result = json!({"retried": retried, "expired": expired, "expiredEventIds": expired_event_ids, "dryRun": dry_run});
        self.output.print(&result, || {
            let verb = if dry_run { "Would retry" } else { "Retried" };
            let mut lines = vec![format!("{verb} {}.", counted(retried, "event"))];
            if expired > 0 {
                const NAMED: usize = 20;
                lines.push(format!(
                    "{} expired, and cannot be delivered:",
                    counted(expired, "event")
                ));
                lines.extend(
                    expired_event_ids
                        .iter()
                        .take(NAMED)
                        .map(|id| format!("  {}", printable(id.as_str()))),
                );
                lines.extend(
                    (expired > NAMED as u64)
                        .then(|| format!("  and {} more", expired - NAMED as u64)),
                );
            }
            lines.join("\n")
        })
    }

    async fn discard(self) -> Result<(), Failure> {
        let (store, subscription, filter, mut count) = self.select("discard").await?;
        let dry_run = self.consent.dry_run;
        if !dry_run {
            let bar = progress("Discarding", Some(count));
            count = DeadLetters::new(&store, &subscription)
                .discard(&filter, |events| bar.inc(events))
                .await?;
        }
        self.output.print(&json!({"discarded": count, "dryRun": dry_run}), || {
            format!(
                "{} {}.",
                if dry_run { "Would discard" } else { "Discarded" },
                counted(count, "event")
            )
        })
    }
}
