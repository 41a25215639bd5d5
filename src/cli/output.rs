//! Results go to standard output, and remarks, questions and progress to standard error.

use std::{
    fmt::Display,
    io::{ErrorKind, IsTerminal, Write, stderr, stdin, stdout},
    time::Duration,
};

use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::Failure;

/// The reader has gone, as `head` does. It ends the command with no message.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The form of the result
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Args {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    pub fn print(
        &self,
        result: &impl Serialize,
        for_people: impl FnOnce() -> String,
    ) -> Result<(), Failure> {
        let text =
            if self.is_json() { serde_json::to_string_pretty(result)? } else { for_people() };
        if text.is_empty() { Ok(()) } else { print(text) }
    }
}

pub fn print(text: impl Display) -> Result<(), Failure> {
    match writeln!(stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => Ok(written?),
    }
}

pub fn remark(text: impl Display) {
    // With standard error closed there is nobody left to tell.
    text.to_string()
        .split('\n')
        .try_for_each(|line| writeln!(stderr(), "{}", printable(line)))
        .ok();
}

/// Stored text, made safe for a terminal: one line, with no control or direction character.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// At most `width` characters of it.
pub fn shortened(text: &str, width: usize) -> String {
    text.char_indices().nth(width).map_or(text.into(), |(end, _)| format!("{}…", &text[..end]))
}

/// `1 event`, `2 events`.
pub fn counted(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        (_, None) => format!("{count} {noun}s"),
    }
}

/// Columns as kubectl prints them. With no rows it is empty.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    for row in rows {
        table.add_row(row.iter().map(|cell| printable(cell)));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    if table.is_empty() { String::new() } else { table.trim_fmt() }
}

/// Drawn only on a terminal, and cleared when dropped.
pub fn progress(message: impl Into<String>, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {percent}%, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {msg} {human_pos}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = bar.with_style(style).with_message(message.into());
    bar.enable_steady_tick(Duration::from_millis(200));
    bar.with_finish(ProgressFinish::AndClear)
}

/// The options of a command that destroys or repeats something.
#[derive(clap::Args)]
#[group(skip)]
pub struct Consent {
    /// Say what would happen, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    pub yes: bool,
}

impl Consent {
    /// Fails unless `--yes` was given or the person at the terminal agrees.
    pub fn ask(&self, action: &str) -> Result<(), Failure> {
        if self.yes {
            return Ok(());
        }
        if !stdin().is_terminal() {
            return Err(format!("this would {action}; add --yes to go on").into());
        }
        write!(stderr(), "This will {action}. Go on? [y/N] ")?;
        let mut answer = String::new();
        stdin().read_line(&mut answer)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err("cancelled; nothing was changed".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_move_the_cursor_or_add_a_row() {
        let rows = [vec!["a\u{1b}[2J\nb\u{202e}".to_owned(), "é".to_owned()]];
        let printed = table(&["X", "Y"], rows);
        assert_eq!(printed.lines().skip(1).collect::<Vec<_>>(), [r"a\u{1b}[2J\nb\u{202e}   é"]);
    }
}
