//! The status as a table, and as a live screen.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use super::Row;
use crate::{
    cli::{output, time::brief},
    model::SubscriptionKey,
};

const TREND_LENGTH: usize = 12;

type RowId = (Option<String>, Option<String>, SubscriptionKey);

/// Each row's recent backlogs and delivery rates.
#[derive(Default)]
pub struct Trends(HashMap<RowId, VecDeque<[f64; 2]>>);

impl Row {
    fn id(&self) -> RowId {
        (self.namespace.clone(), self.name.clone(), self.status.key.clone())
    }
}

impl Trends {
    pub fn add(&mut self, rows: &[Row]) {
        for row in rows {
            let trend = self.0.entry(row.id()).or_default();
            trend.push_back([row.status.backlog.total as f64, row.status.delivered_per_second]);
            trend.drain(..trend.len().saturating_sub(TREND_LENGTH));
        }
    }

    fn sparkline(&self, row: &Row, series: usize) -> String {
        let values: Vec<_> =
            self.0.get(&row.id()).into_iter().flatten().map(|it| it[series]).collect();
        format!("{:>TREND_LENGTH$} ", sparkline(&values))
    }
}

/// Scaled from zero, which alone gets the lowest bar.
fn sparkline(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let highest = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    values.iter().map(|value| BARS[(value / highest * 7.0).ceil() as usize]).collect()
}

fn rate(per_second: f64) -> String {
    match per_second {
        0.0 => "0".into(),
        ..0.1 => "<0.1".into(),
        ..10.0 => format!("{per_second:.1}"),
        _ => format!("{per_second:.0}"),
    }
}

/// A live view has errors on lines of their own, since it cannot wrap.
pub fn table(rows: &[Row], namespaces: bool, trends: Option<&Trends>) -> String {
    let named = rows.iter().any(|row| row.name.is_some());
    let mut header = match (namespaces, named) {
        (true, _) => vec!["NAMESPACE", "NAME"],
        (_, true) => vec!["NAME"],
        _ => vec!["GROUP", "TOPIC"],
    };
    header.extend([
        "STATE", "BACKLOG", "OLDEST", "IN/S", "OUT/S", "RETRYING", "DEAD", "WORKERS", "ROLLOUT",
        "LEADER",
    ]);
    header.extend(trends.is_none().then_some("LAST ERROR"));
    let (age, dash) = (|seconds| brief(Duration::from_secs(seconds)), || "-".to_owned());
    let (mut cells, mut errors) = (Vec::new(), Vec::new());
    for row in rows {
        let (status, backlog) = (&row.status, &row.status.backlog);
        let mut line: Vec<_> = match &row.name {
            Some(name) => {
                row.namespace.iter().filter(|_| namespaces).chain([name]).cloned().collect()
            }
            None => vec![status.key.consumer_group.clone(), status.key.topic.clone()],
        };
        let error = status.last_error.as_ref().map(|error| {
            let when = error.age_seconds.map(|it| format!("{} ago: ", age(it))).unwrap_or_default();
            output::shortened(&format!("{when}{}", error.message), 160)
        });
        errors.extend(error.clone().map(|error| vec![line.join("/"), error]));
        let trend = |series| trends.map(|it| it.sparkline(row, series)).unwrap_or_default();
        let about = |count: u64| {
            if backlog.approximate && count > 0 { format!("{count}+") } else { count.to_string() }
        };
        line.extend([
            row.resource_problem.clone().unwrap_or_else(|| format!("{:?}", status.state)),
            trend(0) + &about(backlog.total),
            backlog.oldest_event_age_seconds.map_or_else(dash, age),
            rate(status.published_per_second),
            trend(1) + &rate(status.delivered_per_second),
            backlog.retrying.to_string(),
            about(backlog.dead_letters),
            format!(
                "{}{}",
                status.workers.len(),
                if status.node_consumer_active.is_some() { "+node" } else { "" }
            ),
            status.rollout.clone().unwrap_or_else(dash),
            status.leader.clone().unwrap_or_else(dash),
        ]);
        line.extend(trends.is_none().then(|| error.unwrap_or_else(dash)));
        cells.push(line);
    }
    let table = output::table(&header, cells);
    if trends.is_none() || errors.is_empty() {
        return table;
    }
    format!("{table}\n\n{}", output::table(&["SUBSCRIPTION", "LAST ERROR"], errors))
}

/// Draws over the last screen without clearing it first, which would flicker.
pub fn screen(mut lines: Vec<String>, (height, width): (u16, u16)) -> String {
    let room = usize::from(height).max(3) - 1;
    if lines.len() > room {
        let hidden = lines.split_off(room - 1).len();
        lines.push(format!("{hidden} more lines; narrow the view with --group or --topic"));
    }
    // In the last column, erasing the rest of the line would take a character with it.
    let fitted =
        lines.iter().map(|line| console::truncate_str(line, usize::from(width).max(2) - 1, "…"));
    format!("\x1b[H{}\x1b[J", fitted.collect::<Vec<_>>().join("\x1b[K\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_tells_little_from_nothing() {
        assert_eq!(sparkline(&[0.0, 1.0, 500.0, 1000.0]), "▁▂▅█");
        assert_eq!(sparkline(&[0.0, 0.0]), "▁▁");
    }

    #[test]
    fn a_screen_never_scrolls_or_wraps() {
        let drawn = screen(vec!["日本語のトピック".repeat(9); 30], (10, 40));
        let lines: Vec<_> = drawn.lines().map(console::measure_text_width).collect();
        assert!(lines.len() == 9 && lines.iter().all(|width| *width < 40), "{lines:?}");
        assert!(drawn.contains("22 more lines"));
    }
}
