//! The `pulse` command: one file a command, for parsing and printing only.

mod completions;
mod crd;
mod database;
mod dead_letters;
mod doctor;
mod gateway;
mod history;
mod import;
mod kubernetes;
mod logging;
mod manifests;
mod migrate;
mod operator;
mod output;
mod publish;
mod resume_after_restore;
mod rollout;
mod seek;
mod status;
mod target;
mod time;
mod traces;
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
    Gateway(gateway::Args),
    Validate(validate::Args),
    Status(status::Args),
    History(history::Args),
    DeadLetters(dead_letters::Args),
    Seek(seek::Args),
    ResumeAfterRestore(resume_after_restore::Args),
    Import(import::Args),
    Doctor(doctor::Args),
    Migrate(migrate::Args),
    Completions(completions::Args),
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
            Self::Gateway(args) => args.run().await,
            Self::Validate(args) => args.run(),
            Self::Status(args) => args.run().await,
            Self::History(args) => args.run().await,
            Self::DeadLetters(args) => args.run().await,
            Self::Seek(args) => args.run().await,
            Self::ResumeAfterRestore(args) => args.run().await,
            Self::Import(args) => args.run().await,
            Self::Doctor(args) => args.run().await,
            Self::Migrate(args) => args.run().await,
            Self::Completions(args) => args.run(),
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
