//! `pulse validate`.

use std::path::PathBuf;

use kube::ResourceExt;
use serde_json::json;

use super::{
    Failure,
    manifests::{Manifests, Problems},
    output::{self, counted, table},
};

/// Check manifests with the cluster's rules, with no cluster and no database
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse validate -f subscriptions/
  helm template shop ./chart | pulse validate -f -

Exits with 1 if a manifest is invalid, or if there is none.")]
pub struct Args {
    /// Files, folders, or - for standard input
    #[arg(short, long = "filename", required = true, num_args = 1.., value_name = "PATH")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: output::Args,
}

impl Args {
    pub fn run(self) -> Result<(), Failure> {
        let found = match Manifests::read(&self.files) {
            Ok(manifests) => manifests.subscriptions,
            Err(Problems(problems)) => {
                let result = json!({"valid": false, "problems": problems});
                let failure = format!("found {}", counted(problems.len() as u64, "problem"));
                // The verdict stands even if nobody reads the rest.
                self.output.print(&result, || Problems(problems).to_string()).ok();
                return Err(failure.into());
            }
        };
        let listed = found
            .iter()
            .map(|it| json!({"file": it.file, "line": it.line, "name": it.resource.name_any()}));
        self.output.print(
            &json!({"valid": true, "subscriptions": listed.collect::<Vec<_>>()}),
            || {
                let rows = found.iter().map(|it| {
                    vec![it.resource.name_any(), format!("{}:{}", it.file, it.line), "valid".into()]
                });
                table(&["NAME", "WHERE", "RESULT"], rows)
            },
        )
    }
}
