//! What an HTTP answer means.

use std::time::Duration;

use reqwest::{Response, header::RETRY_AFTER};

use crate::model::{Cause, Failure, Verdict};

/// A mistaken `Retry-After` must not park an event until it expires.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);
/// A body is read so that its connection can be used again. An endless one is cut off.
const BODY_LIMIT: usize = 64 * 1024;
const BODY_WAIT: Duration = Duration::from_secs(1);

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

pub(super) async fn judge(answer: reqwest::Result<Response>, credentials: &[String]) -> Verdict {
    let mut response = match answer {
        Ok(response) => response,
        Err(error) => {
            // The URL may hold a credential.
            let error = error.without_url();
            return if error.is_connect() {
                Verdict::NotSent(Failure::from_error("NoConnection", &error))
            } else if error.is_timeout() {
                let failure = Failure::new("Timeout", "no answer within sink.timeoutMs");
                Verdict::Retry { failure, after: None, cause: Cause::Timeout }
            } else {
                Verdict::retry(Failure::from_error("BrokenConnection", &error))
            };
        }
    };
    let mut body = Vec::new();
    let read = async {
        while let Ok(Some(chunk)) = response.chunk().await
            && body.len() < BODY_LIMIT
        {
            body.extend_from_slice(&chunk);
        }
    };
    // The status is the answer, however the body ends.
    tokio::time::timeout(BODY_WAIT, read).await.ok();

    let status = response.status();
    let failure = || {
        let mask = |text: String, credential: &String| text.replace(credential, "***");
        let body = credentials.iter().fold(String::from_utf8_lossy(&body).into_owned(), mask);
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
