//! `pulse migrate`.

use serde_json::json;

use super::{
    Failure,
    output::{self, counted, progress, remark, table},
    target,
};
use crate::admin::MigrationPlan;

/// Convert subscriptions of Node Pulse 4.5.9 to 4.5.13 to the current format
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse migrate                # the plan, for every subscription
  pulse migrate --group billing --topic order.created --yes

Stop or upgrade the old workers first. It may be interrupted and run again.
Exits with 1 if a subscription was refused; the others are still converted.")]
pub struct Args {
    /// Carry the plan out
    #[arg(short, long)]
    yes: bool,
    /// Only show the plan, as without --yes
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let (scope, act) = (self.target.scope().await?, self.yes && !self.dry_run);
        let (mut plans, mut refusals, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for (key, subscription) in scope.find().await? {
            match subscription {
                Ok(it) => plans.push(MigrationPlan::new(&scope.store, &it, u64::MAX).await?),
                Err(error) => refusals.push(format!("{key}: {error}")),
            }
        }
        // One with nothing to convert is still refused while an old worker could make more.
        plans.retain(|plan| !plan.is_empty() || plan.old_worker.is_some());
        let say = |text: String| {
            if !self.output.is_json() {
                output::print(text).unwrap_or(())
            }
        };
        say(if plans.is_empty() {
            "Nothing needs migrating.".into()
        } else {
            plan_table(&plans) + "\n"
        });
        for plan in &plans {
            if let Err(refusal) = plan.check() {
                refusals.push(refusal.to_string());
            } else if act {
                let bar = progress(plan.key.to_string(), Some(plan.stranded + plan.finished));
                let outcome = plan.carry_out(&scope.store, |count| bar.inc(count)).await;
                drop(bar);
                match outcome {
                    Ok(converted) => {
                        let (pending, successes, dead) =
                            (converted.pending, converted.successes, converted.dead_letters);
                        say(format!(
                            "Migrated {}: {pending} to deliver, {successes} delivered, {}.",
                            plan.key,
                            counted(dead, "dead letter")
                        ));
                        results.push(json!({"consumerGroup": plan.key.consumer_group, "topic": plan.key.topic, "converted": converted}));
                    }
                    Err(error) => refusals.push(format!("{}: {error}", plan.key)),
                }
            }
        }
        if !act && !plans.is_empty() {
            say("Nothing was changed. Stop every Node Pulse worker before 4.5.14, idle ones too, then add --yes.".into());
        }
        if self.output.is_json() {
            self.output
                .print(
                    &json!({"plan": plans, "migrated": results, "refused": refusals}),
                    String::new,
                )
                .ok();
        }
        refusals.iter().for_each(|refusal| remark(output::printable(refusal)));
        match refusals.len() as u64 {
            0 => Ok(()),
            count => {
                Err(format!("{} cannot be migrated yet", counted(count, "subscription")).into())
            }
        }
    }
}

fn plan_table(plans: &[MigrationPlan]) -> String {
    let rows = plans.iter().map(|plan| {
        let fields = Some(plan.obsolete_fields.join(",")).filter(|it| !it.is_empty());
        vec![
            plan.key.consumer_group.clone(),
            plan.key.topic.clone(),
            plan.stranded.to_string(),
            plan.finished.to_string(),
            plan.ordered.to_string(),
            plan.old_worker.map_or("not seen", |_| "running").into(),
            fields.unwrap_or("-".into()),
        ]
    });
    table(
        &["GROUP", "TOPIC", "UNFINISHED", "FINISHED", "ORDERED", "OLD WORKER", "OBSOLETE FIELDS"],
        rows,
    )
}
