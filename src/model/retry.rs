//! When a failed attempt is tried again.

use std::time::Duration;

use super::{Invalid, limits};

/// Node refuses a schedule that passes the last JavaScript date, 8.64e15 ms after 1970.
const LONGEST_DELAY_MS: f64 = 8.6e15;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RetryPolicy {
    pub max_retries: u32,
    pub delay_ms: f64,
    pub backoff_multiplier: f64,
    /// No delay is longer than this.
    pub max_delay_ms: Option<f64>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_retries: limits::DEFAULT_MAX_RETRIES,
            delay_ms: limits::DEFAULT_RETRY_DELAY_MS as f64,
            backoff_multiplier: limits::DEFAULT_RETRY_BACKOFF_MULTIPLIER,
            max_delay_ms: None,
        }
    }
}

impl RetryPolicy {
    /// The wait after failed attempt `attempt` (from 1), or `None` if that was the last.
    pub fn delay_after(&self, attempt: u32) -> Option<Duration> {
        (attempt <= self.max_retries).then(|| {
            Duration::from_millis(self.delay_ms_after(attempt).min(LONGEST_DELAY_MS) as u64)
        })
    }

    fn delay_ms_after(&self, attempt: u32) -> f64 {
        if self.delay_ms == 0.0 {
            return 0.0; // even where the power is infinite
        }
        let grown = self.delay_ms * self.backoff_multiplier.powf(attempt.saturating_sub(1).into());
        self.max_delay_ms.map_or(grown, |most| grown.min(most))
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let Self { max_retries, delay_ms, backoff_multiplier: multiplier, max_delay_ms } = *self;
        limits::RETRY_DELAY_MS.check_float(delay_ms)?;
        if let Some(most) = max_delay_ms {
            limits::RETRY_MAX_DELAY_MS.check_float(most)?;
            Invalid::unless(most.fract() == 0.0, "retryMaxDelayMs", "must be a whole number")?;
        }
        let multiplier_valid = multiplier.is_finite() && multiplier > 0.0;
        Invalid::unless(multiplier_valid, "retryBackoffMultiplier", "must be more than 0")?;
        let longest = self.delay_ms_after(1).max(self.delay_ms_after(max_retries));
        Invalid::unless(
            max_retries == 0 || longest <= LONGEST_DELAY_MS,
            "maxRetries",
            format_args!(
                "the retry schedule is impossible: retry {max_retries} would be due after the last \
                 date that can be stored; set retryMaxDelayMs, or lower maxRetries, retryDelayMs or \
                 retryBackoffMultiplier"
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_default_schedule_is_one_two_and_four_seconds() {
        let delays: Vec<_> = (1..=4).map(|n| RetryPolicy::default().delay_after(n)).collect();
        let seconds = |n| Some(Duration::from_secs(n));
        assert_eq!(delays, [seconds(1), seconds(2), seconds(4), None]);
    }

    #[test]
    fn a_schedule_past_the_last_date_is_refused() {
        let policy = |max_retries| RetryPolicy { max_retries, ..Default::default() };
        assert_eq!(policy(43).validate(), Ok(()));
        assert_eq!(policy(44).validate().unwrap_err().field, "maxRetries");
        assert_eq!(RetryPolicy { delay_ms: 0.0, ..policy(u32::MAX) }.validate(), Ok(()));
    }

    #[test]
    fn delays_stop_growing_at_the_limit_so_any_number_of_retries_is_possible() {
        let policy =
            RetryPolicy { max_retries: 5000, max_delay_ms: Some(3000.0), ..Default::default() };
        assert_eq!(policy.validate(), Ok(()));
        let seconds = [1, 2, 3, 5000, 5001].map(|n| policy.delay_after(n).map(|it| it.as_secs()));
        assert_eq!(seconds, [Some(1), Some(2), Some(3), Some(3), None]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn each_delay_is_the_one_before_times_the_multiplier(
            max_retries in 0..12u32, delay in 0..5000u32, multiplier in 1..5u32,
        ) {
            let policy = RetryPolicy {
                max_retries, delay_ms: delay.into(), backoff_multiplier: multiplier.into(),
                max_delay_ms: None,
            };
            let mut expected = Duration::from_millis(delay.into());
            for attempt in 1..=max_retries {
                prop_assert_eq!(policy.delay_after(attempt), Some(expected));
                expected *= multiplier;
            }
            prop_assert_eq!(policy.delay_after(max_retries + 1), None);
        }

        #[test]
        fn any_stored_numbers_give_a_delay_that_fits_a_date(
            delay_ms in proptest::num::f64::ANY,
            backoff_multiplier in proptest::num::f64::ANY,
            max_delay_ms in proptest::option::of(proptest::num::f64::ANY),
            attempt: u32,
        ) {
            let policy =
                RetryPolicy { max_retries: u32::MAX, delay_ms, backoff_multiplier, max_delay_ms };
            prop_assert!(policy.delay_after(attempt).unwrap().as_millis() < 8_640_000_000_000_000);
        }
    }
}
