//! Times and durations as people type and read them.

use std::time::Duration;

use bson::DateTime;
use jiff::{Span, SpanRelativeTo, Timestamp};

/// `90s`, `15m`, `1h30m`, `7d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let expected = || "expected a duration such as 90s, 15m, 2h or 7d".to_owned();
    let span: Span = text.parse().map_err(|_| expected())?;
    let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| expected())?;
    duration.try_into().map_err(|_| expected())
}

/// A time, or how long ago by the server's clock.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Moment {
    At(DateTime),
    Ago(Duration),
}

impl Moment {
    pub fn resolve(self, now: DateTime) -> DateTime {
        match self {
            Self::At(time) => time,
            Self::Ago(ago) => now.saturating_add_millis(-(ago.as_millis() as i64)),
        }
    }
}

impl std::str::FromStr for Moment {
    type Err = &'static str;

    /// A time needs its offset: a guess could be hours out.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.parse::<Timestamp>(), parse_duration(text)) {
            (Ok(time), _) => Ok(Self::At(DateTime::from_millis(time.as_millisecond()))),
            (_, Ok(ago)) => Ok(Self::Ago(ago)),
            _ => Err(
                "expected a time with its offset, such as 2026-03-14T09:00:00Z, or an age such as 15m",
            ),
        }
    }
}

/// The two largest units: `45s`, `3m20s`, `2d4h`.
pub fn brief(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let pair = |large: u64, large_unit, small: u64, small_unit| match seconds % large / small {
        0 => format!("{}{large_unit}", seconds / large),
        rest => format!("{}{large_unit}{rest}{small_unit}", seconds / large),
    };
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => pair(60, 'm', 1, 's'),
        3600..86_400 => pair(3600, 'h', 60, 'm'),
        _ => pair(86_400, 'd', 3600, 'h'),
    }
}

/// To the second, in UTC.
pub fn stamp(time: DateTime) -> String {
    match Timestamp::from_millisecond(time.timestamp_millis()) {
        Ok(time) => format!("{time:.0}"),
        Err(_) => time.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_a_time_with_its_offset_or_an_age() {
        let now = DateTime::parse_rfc3339_str("2026-03-14T12:00:00Z").unwrap();
        for (typed, meant) in [
            ("2026-03-14T09:00:00-02:00", "2026-03-14T11:00:00Z"),
            ("2026-03-14 09:00Z", "2026-03-14T09:00:00Z"),
            ("1h30m", "2026-03-14T10:30:00Z"),
            ("7d", "2026-03-07T12:00:00Z"),
        ] {
            assert_eq!(stamp(typed.parse::<Moment>().unwrap().resolve(now)), meant);
        }
        for unclear in ["2026-03-14T09:00:00", "2026-03-14", "15", "-1h", "1mo", ""] {
            assert!(unclear.parse::<Moment>().is_err(), "{unclear}");
        }
    }

    #[test]
    fn an_age_shows_its_two_largest_units() {
        let shown = [59, 60, 200, 7260, 187_200].map(|it| brief(Duration::from_secs(it)));
        assert_eq!(shown, ["59s", "1m", "3m20s", "2h1m", "2d4h"]);
    }
}
