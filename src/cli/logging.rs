//! Logs go to standard error. `RUST_LOG` filters them.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The form of log lines
    #[arg(long, global = true, env = "PULSE_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Args {
    pub fn start(&self) {
        let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
        let logs =
            tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy()).with_writer(stderr);
        match self.log_format {
            LogFormat::Text => logs.with_ansi(stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
    }
}
