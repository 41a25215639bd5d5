//! `pulse crd`

use std::io::Write;

use super::Failure;

pub fn run() -> Result<(), Failure> {
    Ok(std::io::stdout().write_all(crate::crd::definition_yaml()?.as_bytes())?)
}
