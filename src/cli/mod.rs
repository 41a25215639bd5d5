//! The `pulse` command: one file a command, for parsing and printing only.

mod crd;
mod database;
mod logging;
mod manifests;
mod operator;
#[allow(dead_code)]
mod output;
mod publish;
mod rollout;
#[allow(dead_code)]
mod time;
mod validate;
mod worker;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// What a command fails with. It is printed once, here.
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Durable pub/sub on MongoDB.
#[derive(Parser)]
#[command(name = "pulse", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Args,
}

#[derive(Subcommand)]
enum Command {
    Worker(worker::Args),
    Publish(publish::Args),
    Validate(validate::Args),
    /// Run the Kubernetes controller, in a pod or on a kubeconfig
    Operator(operator::Args),
    /// Follow, promote, abort or retry a PulseSubscription's rollout
    Rollout(rollout::Args),
    /// Print the CustomResourceDefinition
    Crd,
}

impl Command {
    async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Worker(args) => args.run().await,
            Self::Publish(args) => args.run().await,
            Self::Validate(args) => args.run(),
            Self::Operator(args) => operator::run(args).await,
            Self::Rollout(args) => rollout::run(args).await,
            Self::Crd => crd::run(),
        }
    }
}

pub async fn main() -> ExitCode {
    let Cli { command, logging } = Cli::parse();
    logging.start();
    match command.run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) if failure.is::<output::ClosedPipe>() => ExitCode::SUCCESS,
        Err(failure) => {
            output::remark(format_args!("error: {failure}"));
            ExitCode::FAILURE
        }
    }
}
