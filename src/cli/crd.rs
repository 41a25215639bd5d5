//! `pulse crd`

use super::{Failure, output::print};

pub fn run() -> Result<(), Failure> {
    print(crate::crd::definition_yaml()?.trim_end())
}
