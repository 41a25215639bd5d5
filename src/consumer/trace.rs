//! W3C trace context, carried in events' headers. Spans go to OpenTelemetry's global tracer; with
//! none installed, the publisher's context passes through unchanged.

use std::collections::HashMap;

use opentelemetry::{
    Context, KeyValue, global,
    propagation::TextMapPropagator,
    trace::{Link, SpanBuilder, SpanKind, Status, TraceContextExt},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::Call;
use crate::model::{Headers, Verdict};

pub const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// The context that these headers carry, if it is valid.
fn carried_by(headers: &Headers) -> Option<Context> {
    headers.get(TRACE_HEADERS[0])?;
    let own = TRACE_HEADERS.iter().filter_map(|name| headers.get_key_value(*name));
    let own: HashMap<_, _> = own.map(|(name, value)| (name.clone(), value.clone())).collect();
    let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &own);
    context.has_active_span().then_some(context)
}

/// The headers that continue the current trace; none outside one.
pub fn current_trace_headers() -> impl Iterator<Item = (String, String)> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject(&mut headers);
    headers.into_iter().filter(|(_, value)| !value.is_empty())
}

/// A span for a call with a traced event: that event's child, or for a batch a root with links.
pub(super) fn begin(call: Call) -> Option<Context> {
    let mut traced: Vec<_> = call.events.iter().filter_map(|it| carried_by(&it.headers)).collect();
    let first = call.events.first().filter(|_| !traced.is_empty())?;
    let mut attributes = vec![
        KeyValue::new("messaging.system", "pulse"),
        KeyValue::new("messaging.operation.name", "process"),
        KeyValue::new("messaging.operation.type", "process"),
        KeyValue::new("messaging.destination.name", first.topic.clone()),
        KeyValue::new("messaging.consumer.group.name", call.consumer_group.to_owned()),
        KeyValue::new("pulse.attempt", i64::from(call.attempt)),
    ];
    let parent = if let [event] = call.events {
        attributes.push(KeyValue::new("messaging.message.id", event.id.to_string()));
        traced.pop()?
    } else {
        attributes.push(KeyValue::new("messaging.batch.message_count", call.events.len() as i64));
        Context::new()
    };
    let links = traced.iter().map(|it| Link::with_context(it.span().span_context().clone()));
    let span = SpanBuilder::from_name(format!("process {}", first.topic))
        .with_kind(SpanKind::Consumer)
        .with_attributes(attributes)
        .with_links(links.collect())
        .start_with_context(&global::tracer("pulse"), &parent);
    Some(parent.with_span(span))
}

pub(super) fn end(context: &Context, verdict: &Verdict) {
    if let Some(failure) = verdict.failure() {
        context.span().set_status(Status::error(failure.to_string()));
    }
    context.span().end();
}
