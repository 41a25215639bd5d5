//! `pulse seek`.

use serde_json::json;

use super::{
    Failure,
    output::{self, Consent, counted, progress},
    target,
    time::Moment,
};
use crate::admin::{SeekPlan, SeekTarget};

/// Replay a subscription from an earlier time, or skip what it is owed
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse seek billing-orders --to 2026-03-14T09:00:00Z --dry-run
  pulse seek billing-orders --to 2h
  pulse seek billing-orders --to 2h --skip
  pulse seek --group billing --topic order.created --to latest --yes

Only --skip and --to latest drop events. Workers may keep running: it waits for the calls in flight. If it is interrupted, a worker finishes it, and so does running it again.")]
pub struct Args {
    /// A time or an age such as 2h, to replay from; earliest, to replay everything; or latest, to drop all that is owed
    #[arg(long, value_name = "WHERE", value_parser = parse_place)]
    to: Place,
    /// Drop the events that are owed from before that time, and replay nothing
    #[arg(long)]
    skip: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

#[derive(Clone, Copy)]
enum Place {
    End(SeekTarget),
    At(Moment),
}

fn parse_place(text: &str) -> Result<Place, String> {
    match text {
        "earliest" => Ok(Place::End(SeekTarget::Earliest)),
        "latest" => Ok(Place::End(SeekTarget::Latest)),
        _ => text
            .parse()
            .map(Place::At)
            .map_err(|problem| format!("{problem}, or earliest or latest")),
    }
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let (store, subscription) = self.target.subscription().await?;
        let target = match self.to {
            Place::End(SeekTarget::Earliest) if self.skip => {
                return Err("there is nothing to skip before earliest; give --skip a time".into());
            }
            Place::End(end) => end,
            Place::At(moment) if self.skip => SeekTarget::SkipTo(moment.resolve(store.now())),
            Place::At(moment) => SeekTarget::ReplayFrom(moment.resolve(store.now())),
        };
        let plan = SeekPlan::new(&store, &subscription, target).await?;
        let (key, dry_run) = (&subscription.key, self.consent.dry_run);
        let ([will, did], mut what) = if plan.is_forward() {
            (
                ["skip", "Skipped"],
                format!("{} of {key}", counted(plan.skipped, "undelivered event")),
            )
        } else {
            (["replay", "Replaying"], format!("{} to {key}", counted(plan.replayed, "event")))
        };
        if plan.dead_letters_removed > 0 {
            what += &format!(", in place of {}", counted(plan.dead_letters_removed, "dead letter"));
        }
        let mut summary = if plan.has_nothing_to_replay() {
            format!("Nothing to replay: {key} has not reached any event from that time on.")
        } else if dry_run {
            format!("Would {will} {what}.")
        } else {
            self.consent.ask(&format!("{will} {what}"))?;
            let bar = progress(
                "Seeking, once the calls in flight have ended; deliveries removed here:",
                None,
            );
            plan.carry_out(&store, &subscription, |deliveries| bar.inc(deliveries)).await?;
            format!("{did} {what}.")
        };
        if plan.still_owed > 0 {
            summary += &format!(
                "\nIt is still owed {} from before that time. To drop what is owed, add --skip.",
                counted(plan.still_owed, "event")
            );
        }
        if plan.dead_letters_kept > 0 {
            summary += &format!(
                "\nThis leaves {} with expired events. To deliver those, run `pulse dead-letters retry`.",
                counted(plan.dead_letters_kept, "dead letter")
            );
        }
        let mut result = json!(plan);
        result["dryRun"] = dry_run.into();
        self.output.print(&result, || summary)
    }
}
