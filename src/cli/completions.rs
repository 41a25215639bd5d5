//! `pulse completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Failure, output};

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  source <(pulse completions bash)
  pulse completions zsh > "${fpath[1]}/_pulse"
  pulse completions fish > ~/.config/fish/completions/pulse.fish"#)]
pub struct Args {
    shell: Shell,
}

impl Args {
    pub fn run(self) -> Result<(), Failure> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "pulse", &mut script);
        output::print(String::from_utf8_lossy(&script))
    }
}
