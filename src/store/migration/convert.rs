//! From an old delivery and its history rows to a delivery that holds its own attempts.

use bson::{Bson, DateTime, Document, doc};

use crate::{
    model::{Failure, FailureCode, Settings, new_uuid, truncate},
    store::{
        DeliveryStatus::{self, DeadLetter, Pending, Success},
        Lock,
        outcomes::EXPIRY_HELD,
        query::node_number,
    },
};

fn whole(document: &Document, name: &str) -> u32 {
    match document.get(name) {
        Some(Bson::Int32(number)) => *number as u32,
        Some(Bson::Int64(number)) => *number as u32,
        Some(Bson::Double(number)) => *number as u32,
        _ => 0,
    }
}

fn has_status(document: &Document, status: &str) -> bool {
    document.get_str("status").is_ok_and(|it| it == status)
}

fn lost() -> Bson {
    let Failure { code, name, message, .. } = Failure::worker_lost();
    doc! {"code": code.as_str(), "name": name, "message": message}.into()
}

/// Old versions did not limit an error's size.
fn bounded(error: &Bson) -> Bson {
    let mut error = error.as_document().cloned().unwrap_or_default();
    for (name, most) in [("name", 256), ("message", 2048), ("stack", 4096)] {
        if let Some(Bson::String(text)) = error.get_mut(name) {
            *text = truncate(text, most);
        }
    }
    error.into()
}

/// An entry of `attempts`. A row that was started and never ended lost its worker.
fn attempt_entry(row: &Document, now: DateTime) -> Document {
    let kept = ["_id", "attempt", "status", "createdAt", "nextAttemptAt", "endedAt", "durationMs"];
    let kept = kept.into_iter().chain(Lock::field_names());
    let mut entry: Document =
        kept.filter_map(|it| Some((it.into(), row.get(it)?.clone()))).collect();
    if has_status(row, "pending") {
        let ended = row.get_datetime("lockedUntil").map_or(now, |until| now.min(*until));
        let started = row.get_datetime("startedAt").map_or(ended, |started| *started);
        let took = ended.saturating_duration_since(started).as_millis() as f64;
        entry.extend(doc! {"status": "error", "endedAt": ended, "durationMs": node_number(took), "error": lost()});
    } else if let Some(error) = row.get("error") {
        entry.insert("error", bounded(error));
    }
    entry
}

/// The new status, and the update that gives it.
pub(super) fn update(
    delivery: &Document,
    mut rows: Vec<Document>,
    settings: &Settings,
    now: DateTime,
) -> (DeliveryStatus, Document) {
    rows.sort_by_key(|row| whole(row, "attempt"));
    let (queued, started): (Vec<_>, Vec<_>) =
        rows.iter().partition(|row| has_status(row, "pending") && !row.contains_key("lockToken"));
    let attempts: Vec<_> = started.iter().map(|row| attempt_entry(row, now)).collect();
    let (last, next) = (attempts.last(), queued.last());
    let used = whole(delivery, "finalAttempt")
        .max(last.map_or(0, |it| whole(it, "attempt")))
        .max(next.map_or(0, |it| whole(it, "attempt").saturating_sub(1)));
    let success = attempts.iter().find(|it| has_status(it, "success"));
    let error = delivery.get("error").map(bounded).or_else(|| last?.get("error").cloned());
    let code = error.as_ref().and_then(|it| it.as_document()?.get_str("code").ok());
    let delay = settings
        .retry
        .delay_after(used)
        .filter(|_| code != Some(FailureCode::EventExpired.as_str()));
    let status = if success.is_some() || has_status(delivery, "success") {
        Success
    } else if delay.is_none() || has_status(delivery, "error") {
        DeadLetter
    } else {
        Pending
    };

    let mut set = doc! {
        "status": status, "executionVersion": 2, "attempt": node_number(used.into()),
        "attempts": &attempts[attempts.len().saturating_sub(10)..],
    };
    let mut unset = doc! {"needsReconciliation": ""};
    let time = |document: Option<&Document>, name| document?.get_datetime(name).ok().copied();
    if status == Pending {
        let after_delay =
            time(last, "endedAt").zip(delay).map(|(at, wait)| at.saturating_add_duration(wait));
        let next = next.copied();
        set.extend(doc! {
            "attemptId": next.and_then(|it| it.get_str("_id").ok()).map_or_else(new_uuid, Into::into),
            "attemptCreatedAt": time(next, "createdAt").unwrap_or(now),
            "nextAttemptAt": time(next, "nextAttemptAt").or(after_delay).unwrap_or(now),
        });
        unset.extend(doc! {"finalAttempt": "", "endedAt": "", "expiresAt": ""});
    } else {
        let ended = time(Some(delivery), "endedAt").or(time(success.or(last), "endedAt"));
        set.extend(
            doc! {"finalAttempt": node_number(used.into()), "endedAt": ended.unwrap_or(now)},
        );
        // Its retention was never started. A worker's cleanup starts it, if there is to be one.
        let half_done =
            has_status(delivery, "pending") || delivery.contains_key("needsReconciliation");
        if half_done && !delivery.contains_key("expiresAt") {
            set.insert("expiresAt", EXPIRY_HELD);
        }
    }
    match status {
        DeadLetter => set.insert("error", error.unwrap_or_else(lost)),
        _ => unset.insert("error", ""),
    };
    (status, doc! {"$set": set, "$unset": unset})
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows by a letter each: Queued, Locked, Failed, Expired event, Succeeded.
    fn convert(status: &str, rows: &str, max_retries: u32) -> (DeliveryStatus, Document) {
        let row = |(index, kind): (usize, char)| {
            let mut row =
                doc! {"_id": new_uuid(), "attempt": index as f64 + 1.0, "status": "pending"};
            row.extend(match kind {
                'Q' => doc! {},
                'L' => doc! {"lockToken": "t"},
                'F' => doc! {"status": "error", "error": {"message": "é".repeat(9000)}},
                'E' => doc! {"status": "error", "error": {"code": "event_expired"}},
                _ => doc! {"status": "success"},
            });
            row
        };
        let mut settings = Settings::default();
        settings.retry.max_retries = max_retries;
        let rows = rows.char_indices().rev().map(row).collect();
        let (status, update) = update(&doc! {"status": status}, rows, &settings, DateTime::now());
        (status, update.get_document("$set").unwrap().clone())
    }

    #[test]
    fn the_rows_decide_what_a_pending_delivery_becomes() {
        for (rows, max_retries, expected, attempt) in [
            ("", 0, Pending, 0),
            ("Q", 0, Pending, 0),
            ("L", 0, DeadLetter, 1),
            ("L", 1, Pending, 1),
            ("F", 1, Pending, 1),
            ("FQ", 1, Pending, 1),
            ("FL", 1, DeadLetter, 2),
            ("FF", 1, DeadLetter, 2),
            ("E", 3, DeadLetter, 1),
            ("FS", 1, Success, 2),
            ("SQ", 3, Success, 1),
        ] {
            let (status, set) = convert("pending", rows, max_retries);
            assert_eq!((status, whole(&set, "attempt")), (expected, attempt), "{rows}");
            assert_eq!(set.contains_key("error"), status == DeadLetter, "{rows}");
        }
    }

    #[test]
    fn a_finished_delivery_stays_finished_when_its_rows_have_expired() {
        assert_eq!(convert("success", "", 3).0, Success);
        assert_eq!(convert("error", "", 3).0, DeadLetter);
    }

    #[test]
    fn attempts_and_errors_are_cut_to_the_limits_of_the_format() {
        let (_, set) = convert("error", &"F".repeat(12), 11);
        let attempts = set.get_array("attempts").unwrap();
        assert_eq!((attempts.len(), whole(attempts[0].as_document().unwrap(), "attempt")), (10, 3));
        let message = set.get_document("error").unwrap().get_str("message").unwrap();
        assert_eq!(message.chars().count(), 2048);
    }
}
