//! What the property tests share. `PROPTEST_CASES` makes them run longer.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The sample, with a few stretches replaced by syntax, odd text or any bytes.
pub(crate) fn damaged(sample: &'static str) -> impl Strategy<Value = Vec<u8>> {
    const PIECES: &[&str] = &[
        "",
        "\n",
        "\r",
        "\t",
        "\0",
        " ",
        "\"",
        "\\",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "#",
        "- ",
        "\n---\n",
        "&a ",
        "*a",
        "<<: ",
        "!!",
        "|",
        "$",
        ".",
        "\u{feff}",
        "\u{1b}[2J",
        "日本",
        "-1",
        "1e999",
        "18446744073709551616",
        "null",
    ];
    let piece = prop_oneof![4 => select(PIECES).prop_map(Vec::from), 1 => vec(any::<u8>(), 1..4)];
    vec((any::<Index>(), 0..4usize, piece), 1..4).prop_map(move |edits| {
        let mut bytes = Vec::from(sample);
        for (place, length, piece) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), piece);
        }
        bytes
    })
}
