//! `pulse crd`

use super::{Failure, output::print};

pub fn run() -> Result<(), Failure> {
    print(crate::crd::definitions_yaml()?.trim_end())
}
