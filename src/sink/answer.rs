//! What an HTTP answer means.

use std::time::Duration;

use hyper::{Response, header::RETRY_AFTER};

use super::connections::SendError;
use crate::model::{Cause, Failure, Verdict};

/// A mistaken `Retry-After` must not park an event until it expires.
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(10);

/// What of these header values an answer may repeat, longest first: each whole, its last word, which
/// follows a scheme such as Bearer, and the longer parts of one such as `a=…; b=…`.
pub(super) fn secret_parts(values: &[String]) -> Vec<String> {
    let mut parts = Vec::new();
    for value in values.iter().filter(|value| !value.is_empty()) {
        let long = value.split([' ', ';', ',', '=', '"']).filter(|part| part.len() >= 8);
        parts.extend(long.chain([&**value]).chain(value.split_whitespace().last()));
    }
    parts.sort_by_key(|part| std::cmp::Reverse(part.len()));
    parts.into_iter().map(Into::into).collect()
}

pub(super) fn judge(
    answer: Result<Response<Vec<u8>>, SendError>,
    credentials: &[String],
) -> Verdict {
    let response = match answer {
        Ok(response) => response,
        Err(SendError::NoConnection(error)) => {
            return Verdict::NotSent(Failure::from_error("NoConnection", &error));
        }
        Err(SendError::Timeout) => {
            let failure = Failure::new("Timeout", "no answer within sink.timeoutMs");
            return Verdict::Retry { failure, after: None, cause: Cause::Timeout };
        }
        Err(SendError::Broken(error)) => {
            return Verdict::retry(Failure::from_error("BrokenConnection", &error));
        }
    };
    let status = response.status();
    let failure = || {
        let mask = |text: String, credential: &String| text.replace(credential, "***");
        let body =
            credentials.iter().fold(String::from_utf8_lossy(response.body()).into_owned(), mask);
        Failure::new("HttpStatus", format!("{status} {}", body.trim()).trim_end())
    };
    let after = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    verdict_of(
        status.as_u16(),
        failure,
        after.and_then(|it| retry_after(it, jiff::Timestamp::now())),
    )
}

pub(crate) fn verdict_of(
    status: u16,
    failure: impl FnOnce() -> Failure,
    after: Option<Duration>,
) -> Verdict {
    match status {
        200..300 => Verdict::Success,
        400 | 413 | 415 | 422 => Verdict::Reject(failure()),
        429 | 502 | 503 | 504 => Verdict::Retry { failure: failure(), after, cause: Cause::Busy },
        _ => Verdict::Retry { failure: failure(), after, cause: Cause::Error },
    }
}

/// Seconds, or an HTTP date.
fn retry_after(value: &str, now: jiff::Timestamp) -> Option<Duration> {
    let wait = match value.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            let date = jiff::fmt::rfc2822::parse(value).ok()?;
            date.timestamp().duration_since(now).try_into().ok()?
        }
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_both_forms_and_capped() {
        let now = "2015-10-21T07:27:00Z".parse().unwrap();
        let seconds = |value| retry_after(value, now).map(|wait| wait.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Wed, 21 Oct 2015 07:28:00 GMT"), Some(60));
        assert_eq!(seconds("999999999"), Some(600));
        assert_eq!(seconds("Wed, 21 Oct 2015 07:00:00 GMT"), None);
        assert_eq!(seconds("soon"), None);
    }
}
