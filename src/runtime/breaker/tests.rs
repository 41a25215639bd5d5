use bson::Timestamp;

use super::*;

/// Drives a breaker on a clock of its own.
struct Bench {
    breaker: Breaker,
    now: DateTime,
}

impl Bench {
    fn new() -> Self {
        Self { breaker: Breaker::new(), now: DateTime::from_millis(0) }
    }

    fn opened() -> Self {
        let mut bench = Self::new();
        (0..5).for_each(|event| drop(bench.fail(event, None)));
        assert!(bench.breaker.outage().is_some());
        bench
    }

    /// Waits for the next probe, if the breaker is open.
    fn begin(&mut self, event: u32, suspect_since: Option<DateTime>) -> Trial {
        let wait = self.breaker.next_probe(self.now).map_or(Duration::ZERO, |(_, wait)| wait);
        assert!(wait <= Duration::from_secs(10));
        self.now = self.now.saturating_add_duration(wait + Duration::from_millis(1));
        let probe = self.breaker.next_probe(self.now).map(|(probe, _)| probe);
        let sequence = Timestamp { time: 1, increment: event };
        let position = Position { sequence, event_id: event.to_string().as_str().into() };
        self.breaker.begin(&position, suspect_since, probe, self.now).unwrap()
    }

    fn fail(&mut self, event: u32, suspect_since: Option<DateTime>) -> (Judgement, DateTime) {
        let trial = self.begin(event, suspect_since);
        self.breaker.failed(&trial, "500", false, self.now)
    }

    fn succeed(&mut self, event: u32, suspect_since: Option<DateTime>) {
        let trial = self.begin(event, suspect_since);
        self.breaker.succeeded(&trial, self.now);
    }
}

fn resolved((judgement, _): (Judgement, DateTime)) -> Option<bool> {
    let Judgement::Unclear(mut verdict) = judgement else { panic!("{judgement:?}") };
    verdict.try_recv().ok()
}

#[test]
fn one_event_failing_again_and_again_opens_nothing() {
    let mut bench = Bench::new();
    for _ in 0..20 {
        assert_eq!(resolved(bench.fail(1, None)), None);
    }
    assert!(bench.breaker.outage().is_none());
}

#[test]
fn a_failure_that_is_enough_opens_it_unless_another_event_has_succeeded_since_the_first() {
    for another_succeeds in [false, true] {
        let mut bench = Bench::new();
        let (_, since) = bench.fail(1, None);
        if another_succeeds {
            bench.succeed(2, None);
        }
        let trial = bench.begin(1, Some(since));
        bench.breaker.failed(&trial, "503", true, bench.now);
        assert_eq!(bench.breaker.outage().is_none(), another_succeeds);
    }
}

#[test]
fn a_call_that_began_before_a_failure_does_not_prove_it_poison() {
    let mut bench = Bench::new();
    let earlier = bench.begin(0, None);
    let (_, since) = bench.fail(1, None);
    bench.breaker.succeeded(&earlier, bench.now);
    assert!(matches!(bench.fail(1, Some(since)).0, Judgement::Unclear(_)));
}

#[test]
fn held_failures_are_refunded_by_an_opening_and_charged_by_a_success() {
    let mut bench = Bench::new();
    let before_success = bench.fail(0, None);
    bench.succeed(1, None);
    assert_eq!(resolved(before_success), Some(false));

    let before_opening = bench.fail(2, None);
    (3..7).for_each(|event| drop(bench.fail(event, None)));
    assert_eq!(resolved(before_opening), Some(true));
}

#[test]
fn two_hours_of_outage_charge_one_attempt_every_ten_minutes() {
    let mut bench = Bench::opened();
    let mut tolls = 0;
    for event in 5.. {
        match bench.fail(event, None).0 {
            Judgement::Toll => tolls += 1,
            Judgement::Outage => {}
            other => panic!("{other:?}"),
        }
        if bench.now > DateTime::from_millis(2 * 3_600_000) {
            break;
        }
    }
    assert!((11..=12).contains(&tolls), "{tolls}");
}

#[test]
fn a_run_overtaken_by_a_probe_is_poison_to_its_last_retry() {
    let mut bench = Bench::opened();
    bench.succeed(1000, None);
    for event in 5..1000 {
        let (first, since) = bench.fail(event, None);
        assert!(matches!(first, Judgement::Poison));
        assert!(matches!(bench.fail(event, Some(since)).0, Judgement::Poison));
    }
    assert!(bench.breaker.outage().is_none());
}

#[test]
fn failures_in_a_real_outage_are_no_evidence_in_the_next() {
    let mut bench = Bench::opened();
    let refunded: Vec<_> = (10..20).map(|event| (event, bench.fail(event, None).1)).collect();
    bench.succeed(1000, None);
    bench.succeed(10, Some(refunded[0].1));
    for (event, since) in &refunded[1..] {
        assert!(!matches!(bench.fail(*event, Some(*since)).0, Judgement::Poison));
    }
    assert!(bench.breaker.outage().is_some());
}

#[test]
fn calls_resume_one_more_at_a_time() {
    let mut bench = Bench::new();
    let trial = bench.begin(0, None);
    bench.breaker.not_sent(&trial, "refused", bench.now);
    let limits = (1..4).map(|event| {
        let before = bench.breaker.limit();
        bench.succeed(event, None);
        before
    });
    assert_eq!(limits.collect::<Vec<_>>(), [1, 2, 3]);
}
