//! `pulse history`.

use bson::DateTime;
use serde::Serialize;

use super::{
    Failure,
    output::{self, remark, shortened, table},
    target,
    time::{Moment, stamp},
};
use crate::{
    admin::{
        AttemptRecord, AttemptStatus, EventReport, HistoryPage, HistoryQuery, LockState, ShownEvent,
    },
    model::json::Plain,
};

/// List attempts, newest first, or show where one event stands
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse history billing-orders --status error --since 15m
  pulse history --event 019ce9f1-7c20-7d5e-a1b2-3c4d5e6f7a8b
  pulse history --group billing --lock-state expired -o json

A delivery keeps its last ten attempts. Successes are cleaned up within minutes.")]
pub struct Args {
    /// This event alone: where it stands in each group, and its attempts
    #[arg(short, long, value_name = "ID")]
    event: Option<String>,
    /// Attempts with this outcome
    #[arg(long)]
    status: Option<AttemptStatus>,
    /// Pending attempts in this state
    #[arg(long, value_name = "STATE")]
    lock_state: Option<LockState>,
    /// Attempts made since a time, or an age such as 15m
    #[arg(long, visible_alias = "from", value_name = "TIME")]
    since: Option<Moment>,
    /// Attempts made up to a time, or an age
    #[arg(long, visible_alias = "to", value_name = "TIME")]
    until: Option<Moment>,
    /// Go on after the page that gave this cursor
    #[arg(long)]
    cursor: Option<String>,
    /// Attempts a page, up to 500
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=i64::from(crate::store::MAX_HISTORY_LIMIT)))]
    limit: u32,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    target: target::Args,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    report: Option<EventReport>,
    #[serde(flatten)]
    page: HistoryPage,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let target::Scope { store, pair } = self.target.scope().await?;
        let query = HistoryQuery {
            topic: pair.topic,
            event_id: self.event.as_deref().map(Into::into),
            consumer_group: pair.group,
            status: self.status,
            lock_state: self.lock_state,
            from: self.since.map(|it| it.resolve(store.now())),
            to: self.until.map(|it| it.resolve(store.now())),
            cursor: self.cursor,
            limit: Some(self.limit),
        };
        let mut answer = Answer { report: None, page: store.history(&query).await? };
        if let Some(id) = &query.event_id {
            let report = EventReport::read(&store, id, query.consumer_group.as_deref()).await?;
            if report.event.is_none() && report.groups.is_empty() && answer.page.records.is_empty()
            {
                return Err(format!(
                    "there is no trace of the event {:?}; it may have expired",
                    id.as_str()
                )
                .into());
            }
            answer.report = Some(report);
        }
        let Answer { report, page } = &answer;
        self.output.print(&answer, || {
            let mut parts = report.iter().flat_map(describe_report).collect::<Vec<_>>();
            parts.push(attempts_table(&page.records, report.is_some()));
            parts.retain(|part| !part.is_empty());
            parts.join("\n\n")
        })?;
        if !self.output.is_json() {
            if page.records.is_empty() {
                remark("No attempts found.");
            }
            if let Some(cursor) = &page.next_cursor {
                remark(format_args!("There are more: add --cursor {}", output::printable(cursor)));
            }
        }
        if page.partial {
            remark(
                "Too many deliveries match to read them all, so attempts of older ones may be missing. Narrow the search, or move it back with --until.",
            );
        }
        Ok(())
    }
}

fn describe_report(report: &EventReport) -> [String; 2] {
    let event = report
        .event
        .as_ref()
        .map_or_else(|| "The event has expired.".into(), |it| describe(it, 200));
    let groups = report
        .groups
        .iter()
        .map(|it| vec![it.key.consumer_group.clone(), format!("{:?}", it.state)]);
    [event, table(&["GROUP", "STATE"], groups)]
}

/// Shows `data_width` characters of its data.
pub fn describe(ShownEvent(event): &ShownEvent, data_width: usize) -> String {
    let data =
        serde_json::to_string(&Plain(event.payload(None))).unwrap_or_else(|it| it.to_string());
    let mut rows = vec![
        ("Event:", event.id.to_string()),
        ("Topic:", event.topic.clone()),
        ("Published:", stamp(event.created_at)),
        ("Expires:", event.expires_at.map_or("never".into(), stamp)),
    ];
    rows.extend(event.publisher.clone().map(|group| ("Publisher:", group)));
    rows.extend(event.headers.iter().map(|(name, value)| ("Header:", format!("{name}={value}"))));
    rows.push(("Data:", shortened(&data, data_width)));
    let lines =
        rows.into_iter().map(|(name, value)| format!("{name:12}{}", output::printable(&value)));
    lines.collect::<Vec<_>>().join("\n")
}

/// The attempts of one event need no column for it.
pub fn attempts_table(records: &[AttemptRecord], one_event: bool) -> String {
    let mut header = vec!["TIME", "GROUP", "TOPIC", "EVENT", "ATTEMPT", "STATUS", "TOOK", "DETAIL"];
    let skipped = if one_event { 2..4 } else { 0..0 };
    header.drain(skipped.clone());
    let rows = records.iter().map(|record| {
        let at = |what, time: Option<DateTime>| time.map(|it| format!("{what} {}", stamp(it)));
        let (status, detail) = match record.lock_state {
            Some(LockState::Queued) => ("queued", at("due", record.next_attempt_at)),
            Some(LockState::Active) => ("active", at("locked until", record.locked_until)),
            Some(LockState::Expired) => ("expired", at("lock ran out", record.locked_until)),
            None => (record.status.as_str(), record.error.as_ref().map(ToString::to_string)),
        };
        let mut row = vec![
            stamp(record.started_at.unwrap_or(record.created_at)),
            record.consumer_group.clone(),
            record.topic.clone(),
            batch_name(record.event_id.as_str(), record.event_count.unwrap_or(1)),
            record.attempt.to_string(),
            status.into(),
            record.duration_ms.map_or("-".into(), |millis| format!("{millis}ms")),
            shortened(&detail.unwrap_or_default(), 160),
        ];
        row.drain(skipped.clone());
        row
    });
    table(&header, rows)
}

pub fn batch_name(last: &str, events: u64) -> String {
    if events > 1 { format!("{last} (+{})", events - 1) } else { last.into() }
}
