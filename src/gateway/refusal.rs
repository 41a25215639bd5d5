//! Every answer that is not a success, as an RFC 9457 problem.

use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::model::Invalid;

#[derive(Debug)]
pub(super) struct Refusal {
    pub status: StatusCode,
    pub detail: String,
}

impl Refusal {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self { status, detail: detail.to_string() }
    }

    pub fn malformed(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    /// Names the part of a batch that is to blame.
    pub fn at(self, part: &str, number: impl std::fmt::Display) -> Self {
        Self { detail: format!("{part} {number}: {}", self.detail), ..self }
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Self {
        Self::malformed(invalid)
    }
}

impl From<serde_json::Error> for Refusal {
    fn from(error: serde_json::Error) -> Self {
        Self::malformed(format_args!("the JSON cannot be read: {error}"))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self { status, detail } = self;
        let title = status.canonical_reason();
        let body = json!({"status": status.as_u16(), "title": title, "detail": detail}).to_string();
        // hyper may close a connection whose request was not read to its end. A client that has not
        // been told would send its next request there, and that one would fail.
        let headers = [(CONTENT_TYPE, "application/problem+json"), (CONNECTION, "close")];
        let mut response = (status, headers, body).into_response();
        let (name, value) = match status {
            StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
