//! Other durable queues, which `rivals.mjs` starts, fills and drains.

use serde_json::json;

use crate::{
    contenders,
    knobs::{self, scaled},
    lab::{CALLS, Drain, PAYLOAD_BYTES, text_bytes},
    sink::Sink,
};

/// Each name, and a backlog that takes that rival a few seconds.
const RIVALS: [(&str, usize); 3] =
    [("NATS JetStream", 200_000), ("graphile-worker", 100_000), ("BullMQ", 50_000)];

pub fn is_rival(name: &str) -> bool {
    RIVALS.iter().any(|(rival, _)| *rival == name)
}

/// Without a sink, their handlers do nothing.
pub fn drain_each(has_sink: bool) -> Vec<(&'static str, Drain)> {
    let Some(bin) = knobs::contender(knobs::RIVALS) else { return Vec::new() };
    let sink = has_sink.then(Sink::accepting);
    let drain = |(rival, count)| {
        let job = json!({
            "rival": rival, "bin": bin, "count": scaled(count), "calls": CALLS,
            "textBytes": text_bytes(PAYLOAD_BYTES), "sinkUrl": sink.as_ref().map(|sink| &sink.url),
        });
        (rival, contenders::json_output(contenders::script("rivals.mjs", &job)))
    };
    RIVALS.map(drain).into()
}
