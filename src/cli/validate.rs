//! `pulse validate`.

use std::path::PathBuf;

use kube::ResourceExt;
use serde_json::json;

use super::{
    Failure,
    manifests::{Declared, Manifests, Problems},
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
        let manifests = match Manifests::read(&self.files) {
            Ok(manifests) => manifests,
            Err(Problems(problems)) => {
                let result = json!({"valid": false, "problems": problems});
                let failure = format!("found {}", counted(problems.len() as u64, "problem"));
                // The verdict stands even if nobody reads the rest.
                self.output.print(&result, || Problems(problems).to_string()).ok();
                return Err(failure.into());
            }
        };
        let (subscriptions, pools) = (listed(&manifests.subscriptions), listed(&manifests.pools));
        self.output.print(
            &json!({"valid": true, "subscriptions": subscriptions, "pools": pools}),
            || {
                let row = |kind: &'static str| {
                    move |it: &Listed| {
                        let place = format!("{}:{}", it.file, it.line);
                        vec![format!("{kind}{}", it.name), place, "valid".into()]
                    }
                };
                let rows = pools.iter().map(row("ppool/")).chain(subscriptions.iter().map(row("")));
                table(&["NAME", "WHERE", "RESULT"], rows)
            },
        )
    }
}

#[derive(serde::Serialize)]
struct Listed {
    file: String,
    line: u64,
    name: String,
}

fn listed(declared: &[Declared<impl kube::Resource>]) -> Vec<Listed> {
    let entry = |Declared { file, line, resource }: &Declared<_>| Listed {
        file: file.clone(),
        line: *line,
        name: ResourceExt::name_any(resource),
    };
    declared.iter().map(entry).collect()
}
