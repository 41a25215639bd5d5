//! `pulse resume-after-restore`.

use serde_json::json;

use super::{
    Failure,
    output::{self, Consent},
    target,
    time::Moment,
};
use crate::admin::{RestoreProblem, Resume};

/// Deliver new events again, where a subscription has stopped after a restore
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse resume-after-restore billing-orders -n shop
  pulse resume-after-restore --group billing --topic order.created --since 2h --yes

`pulse status` shows such a subscription as ClockBehind, and says why it has stopped.")]
pub struct Args {
    /// When the restore began, by MongoDB's clock, or an age such as 2h. Restored events that are
    /// stamped since then may be delivered again
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let (store, subscription) = self.target.subscription().await?;
        let since = self.since.map(|moment| moment.resolve(store.now()));
        let resume = Resume::new(&store, &subscription, since)?;
        let risk = match resume.problem {
            RestoreProblem::Ordering => "new events may overtake restored ones",
            _ => "some restored events may be delivered again",
        };
        let (what, dry_run) =
            (format!("{}, although {risk}", subscription.key), self.consent.dry_run);
        if !dry_run {
            self.consent.ask(&format!("resume {what}"))?;
            resume.carry_out().await?;
        }
        self.output.print(&json!({"dryRun": dry_run}), || {
            format!("{} {what}.", if dry_run { "Would resume" } else { "Resumed" })
        })
    }
}
