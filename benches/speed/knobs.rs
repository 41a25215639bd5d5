//! The environment variables that change a run. docs/contributing.md describes them.

use std::{fmt::Debug, path::PathBuf, str::FromStr};

pub const RIVALS: &str = "BENCH_RIVALS";
pub const RELEASE_BINARY: &str = "PULSE_RELEASE_BINARY";
pub const NODE_MODULE: &str = "PULSE_NODE_MODULE";

/// An empty variable counts as one that is not set.
fn read<T: FromStr<Err: Debug>>(variable: &str) -> Option<T> {
    let text = std::env::var(variable).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|error| panic!("{variable} cannot be {text}: {error:?}")))
}

pub fn is_quick() -> bool {
    read::<String>("BENCH_QUICK").is_some()
}

pub fn runs(usual: usize) -> usize {
    read("BENCH_RUNS").unwrap_or(if is_quick() { 1 } else { usual })
}

pub fn scale() -> Option<f64> {
    read("BENCH_SCALE")
}

/// A number of events, multiplied by `BENCH_SCALE`.
pub fn scaled(count: usize) -> usize {
    (count as f64 * scale().unwrap_or(1.0)).ceil() as usize
}

pub fn plot() -> Option<PathBuf> {
    read("BENCH_PLOT")
}

/// Where the contender that this variable names is, unless it is left out.
pub fn contender(variable: &str) -> Option<PathBuf> {
    let path: PathBuf = read(variable).filter(|_| !is_quick())?;
    assert!(path.exists(), "{variable} names {}, which does not exist", path.display());
    Some(path)
}
