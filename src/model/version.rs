//! The version rules: the highest `configVersion` wins, and one version means one set of settings.

use std::fmt;

use serde_json::Value;

use super::{DeclaredSettings, Settings};

/// What declared settings mean for the stored ones.
#[derive(Debug, Clone, PartialEq)]
pub enum VersionDecision {
    /// The same version and the same settings.
    InSync,
    /// A higher version: store these.
    Replace(Settings),
    /// A lower version: the stored settings stay. The list is empty if only the version differs.
    Superseded(Vec<Difference>),
    /// Other settings at the same version.
    Conflict(Vec<Difference>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Difference {
    pub field: String,
    pub declared: String,
    pub stored: String,
}

impl Difference {
    pub fn describe_all(differences: &[Self]) -> String {
        differences.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {} (stored: {})", self.field, self.declared, self.stored)
    }
}

pub fn decide_version(declared: &DeclaredSettings, stored: &Settings) -> VersionDecision {
    let wanted = declared.resolve(Some(stored));
    if wanted.config_version > stored.config_version {
        return VersionDecision::Replace(wanted);
    }
    let differences: Vec<_> = std::iter::zip(wanted.fields(), stored.fields())
        .filter(|(declared, stored)| declared != stored)
        .map(|((field, declared), (_, stored))| Difference {
            field,
            declared: describe(declared),
            stored: describe(stored),
        })
        .collect();
    if wanted.config_version < stored.config_version {
        VersionDecision::Superseded(differences)
    } else if differences.is_empty() {
        VersionDecision::InSync
    } else {
        VersionDecision::Conflict(differences)
    }
}

fn describe(value: Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*};

    use super::*;

    fn declared() -> impl Strategy<Value = DeclaredSettings> {
        (0..4i64, option::of(2..4u32), option::of(any::<bool>()), option::of(1..3u32)).prop_map(
            |(config_version, max_retries, ordered, batch_size)| DeclaredSettings {
                config_version,
                max_retries,
                ordered,
                batch_size,
                ..Default::default()
            },
        )
    }

    #[test]
    fn an_absent_ordered_keeps_the_stored_value() {
        let stored = Settings { ordered: true, ..Default::default() };
        assert_eq!(decide_version(&DeclaredSettings::default(), &stored), VersionDecision::InSync);
        let bump = DeclaredSettings { config_version: 1, ..Default::default() };
        let expected = Settings { config_version: 1, ..stored.clone() };
        assert_eq!(decide_version(&bump, &stored), VersionDecision::Replace(expected));
    }

    #[test]
    fn a_conflict_names_the_fields_that_differ() {
        let declared = DeclaredSettings { max_retries: Some(5), ..Default::default() };
        let VersionDecision::Conflict(found) = decide_version(&declared, &Settings::default())
        else {
            panic!("expected a conflict");
        };
        assert_eq!(Difference::describe_all(&found), "maxRetries is 5 (stored: 3)");
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn the_first_of_the_highest_version_wins_in_any_order(
            all in proptest::collection::vec(declared(), 1..8),
        ) {
            let mut stored = all[0].resolve(None);
            for declared in &all {
                if let VersionDecision::Replace(next) = decide_version(declared, &stored) {
                    prop_assert!(next.config_version > stored.config_version);
                    stored = next;
                }
            }
            let winner = all.iter().rev().max_by_key(|d| d.config_version).unwrap();
            prop_assert_eq!(decide_version(winner, &stored), VersionDecision::InSync);
        }

        #[test]
        fn it_is_a_conflict_exactly_when_one_version_has_two_meanings(
            first in declared(), second in declared(),
        ) {
            let stored = first.resolve(None);
            let conflict = matches!(decide_version(&second, &stored), VersionDecision::Conflict(_));
            let same_version = second.config_version == stored.config_version;
            prop_assert_eq!(conflict, same_version && second.resolve(Some(&stored)) != stored);
        }
    }
}
