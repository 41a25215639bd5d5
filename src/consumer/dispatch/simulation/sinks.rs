//! Models of sinks. Each returns its answer, and how long that takes.

use std::time::Duration;

use super::world::Request;
use crate::model::{Cause, Failure, Verdict};

pub type Answer = (Verdict, Duration);

/// Stands for a connection that is reset.
pub const RESET: u16 = 0;
pub const TIMEOUT: Duration = Duration::from_secs(1);

pub fn answer(status: u16, request: &mut Request) -> Answer {
    let verdict = match status {
        RESET => Verdict::retry(Failure::new("BrokenConnection", "reset")),
        _ => {
            crate::sink::verdict_of(status, || Failure::new("HttpStatus", status.to_string()), None)
        }
    };
    // Failures are often quicker than successes, so the answers come out of order.
    let millis = if status == 200 { 5..30 } else { 1..10 };
    (verdict, Duration::from_millis(request.random.u64(millis)))
}

pub fn with_status(mut status: impl FnMut(&mut Request) -> u16) -> impl FnMut(Request) -> Answer {
    move |mut request| answer(status(&mut request), &mut request)
}

pub fn refused() -> Answer {
    (Verdict::NotSent(Failure::new("NoConnection", "refused")), Duration::from_millis(1))
}

pub fn timed_out() -> Answer {
    (
        Verdict::Retry { failure: Failure::new("Timeout", ""), after: None, cause: Cause::Timeout },
        TIMEOUT,
    )
}

#[derive(Debug, Clone, Copy)]
pub enum Limiter {
    /// Counts the calls of each second.
    Window,
    /// A token bucket of this size.
    Bucket(f64),
}

/// Answers the calls over its rate with 429 and `Retry-After: 1`.
pub fn rate_limited(per_second: f64, limiter: Limiter) -> impl FnMut(Request) -> Answer {
    let (mut tokens, mut last) = (per_second, Duration::ZERO);
    move |mut request| {
        tokens = match limiter {
            Limiter::Window if request.at.as_secs() > last.as_secs() => per_second,
            Limiter::Window => tokens,
            Limiter::Bucket(size) => {
                size.min(tokens + (request.at - last).as_secs_f64() * per_second)
            }
        };
        last = request.at;
        if tokens < 1.0 {
            let failure = || Failure::new("HttpStatus", "429");
            let verdict = crate::sink::verdict_of(429, failure, Some(Duration::from_secs(1)));
            return (verdict, Duration::from_millis(2));
        }
        tokens -= 1.0;
        answer(200, &mut request)
    }
}

/// Takes 20 ms for a lone call, and `slowdown(n)` times that with n calls at once. It goes on working
/// on a call that has timed out.
pub fn overloadable(slowdown: fn(f64) -> f64) -> impl FnMut(Request) -> Answer {
    let mut busy_until = Vec::new();
    move |request| {
        busy_until.retain(|end| *end > request.at);
        let takes = Duration::from_millis(20).mul_f64(slowdown(busy_until.len() as f64 + 1.0));
        busy_until.push(request.at + takes.min(TIMEOUT * 5));
        if takes < TIMEOUT { (Verdict::Success, takes) } else { timed_out() }
    }
}
