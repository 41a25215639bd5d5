//! `pulse doctor`.

use serde_json::json;

use super::{
    Failure,
    output::{self, counted, printable},
    target,
};
use crate::admin::{Finding, Severity, diagnose};

/// Find what is wrong with an installation, and say how to fix it. Changes nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse doctor --mongodb-uri URI
  pulse doctor billing-orders -o json

Exits with 1 if it finds an error; warnings and notes do not count.")]
pub struct Args {
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let target::Scope { store, pair } = self.target.scope().await?;
        let findings = diagnose(&store, pair.group.as_deref(), pair.topic.as_deref()).await?;
        let printed = self.output.print(&json!({"findings": findings}), || {
            let all = findings.iter().map(describe).collect::<Vec<_>>().join("\n\n");
            if all.is_empty() { "No problems found.".into() } else { all }
        });
        match findings.iter().filter(|it| it.severity == Severity::Error).count() as u64 {
            0 => printed,
            errors => Err(format!("found {}", counted(errors, "error")).into()),
        }
    }
}

fn describe(Finding { severity, check, subject, problem, fix }: &Finding) -> String {
    let [subject, problem, fix] = [subject, problem, fix].map(|text| printable(text));
    format!("{severity:?}: {check} in {subject}\n  {problem}\n  Fix: {fix}")
}
