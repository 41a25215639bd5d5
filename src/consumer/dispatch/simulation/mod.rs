//! The real policy and dispatcher, against seeded models of sinks that fail in the ways that real ones
//! do. `SIMULATION_SEEDS` makes it run longer.

mod database;
mod scenarios;
mod sinks;
mod world;

use std::time::Duration;

use self::{
    scenarios::*,
    sinks::{Limiter, RESET, answer, with_status},
    world::{Record, Scenario, run},
};
use crate::{
    consumer::policy::BUSY_GRACE,
    model::{Cause, DeliveryMode, Failure, Ordering, Settings, Verdict},
};

/// Asserts that every event has ended, that the status is clean again, and how many deliveries died.
#[track_caller]
fn assert_ends(record: &Record, most_dead: usize, context: impl std::fmt::Debug) {
    let Record { dead, unfinished_events, trouble_at_the_end, lasted, .. } = record;
    assert!(
        dead.len() <= most_dead && *unfinished_events == 0 && !trouble_at_the_end,
        "{} died, the first being {:?}; {unfinished_events} unfinished after {lasted:?}; {context:?}",
        dead.len(),
        dead.first(),
    );
}

#[test]
fn rare_successes_in_an_outage_kill_no_event() {
    // Whether the call of this number is lucky: once, at a fixed step, in bursts, or at random.
    let luck: [fn(u32, &mut fastrand::Rng) -> bool; 5] = [
        |call, _| call == 2,
        |call, _| call == 25,
        |call, _| call % 40 == 0,
        |call, _| call % 100 >= 95,
        |_, random| random.u32(..50) == 0,
    ];
    let traffic = [backlog(500), trickle(SECOND / 2, 200)];
    for scenario in scenarios(every_shape(), &traffic) {
        for (status, (pattern, is_lucky)) in [503, 500, 422]
            .into_iter()
            .flat_map(|it| luck.iter().enumerate().map(move |luck| (it, luck)))
        {
            // With one event at a time, nothing else is tried during the first one's retries.
            let is_ordered = scenario.settings.ordering() == Some(Ordering::Total);
            if is_ordered && status == 422 {
                continue;
            }
            let mut calls = 0;
            let sink = with_status(|request| {
                calls += 1;
                if request.at > 2 * MINUTE || is_lucky(calls, request.random) {
                    200
                } else {
                    status
                }
            });
            let record = run(&scenario, sink);
            assert_ends(
                &record,
                usize::from(is_ordered && status == 500),
                (status, pattern, &scenario),
            );
            assert!(record.reported_outage);
        }
    }
}

#[test]
fn one_tenants_events_wait_out_its_503s_while_the_rest_flow_at_full_speed() {
    let traffic = [backlog(10_000), trickle(SECOND / 10, 300), trickle(5 * SECOND, 100)];
    for scenario in scenarios(vec![plain(), keyed()], &traffic) {
        // A slower sink, so that the backlog lasts as long as the trouble.
        let scenario = Scenario { max_concurrency: 4, ..scenario };
        let is_keyed = scenario.settings.ordering().is_some();
        let of_tenant = |event: u32| event % if is_keyed { database::KEYS } else { 5 } == 3;
        let run_with = |status| {
            let fails = |it: &world::Request| it.at < 30 * SECOND && of_tenant(it.events.start);
            run(&scenario, with_status(|request| if fails(request) { status } else { 200 }))
        };
        let others_done = |record: &Record| {
            let others = record.delivered.iter().filter(|it| !of_tenant(it.events.start));
            others.filter(|it| it.at < 30 * SECOND).count()
        };
        let at_full_speed = others_done(&run_with(200));
        for status in [429, 502, 503, 504] {
            let record = run_with(status);
            assert_ends(&record, 0, &scenario);
            // Under ordering a blocked key fills the look-ahead in the end, which holds up the others.
            if !is_keyed || scenario.backlog == 0 {
                let done = others_done(&record);
                assert!(done * 10 >= at_full_speed * 9, "{done} of {at_full_speed}: {scenario:?}");
            }
        }
    }
}

#[test]
fn refusals_that_no_lower_rate_would_prevent_do_not_slow_the_other_events_for_long() {
    for scenario in scenarios(vec![plain()], &[trickle(SECOND / 20, 6000)]) {
        for one_in in [3, 10, 30, 100] {
            for by_tenant in [true, false] {
                let record = run(
                    &scenario,
                    with_status(|it| {
                        let refused = if by_tenant {
                            it.events.start % one_in
                        } else {
                            it.random.u32(..one_in)
                        };
                        if refused == 0 && it.at < 5 * MINUTE { 503 } else { 200 }
                    }),
                );
                assert_ends(&record, 0, (one_in, by_tenant, &scenario));
                let at_once = record.delivered.iter().filter(|it| it.calls == 1);
                let longest_wait =
                    at_once.map(|it| it.at - scenario.trickle.0 * it.events.start).max();
                assert!(
                    longest_wait < Some(10 * SECOND),
                    "{longest_wait:?} {one_in} {by_tenant} {scenario:?}"
                );
            }
        }
    }
}

#[test]
fn an_event_that_gets_503_for_good_lasts_ten_minutes_and_then_dies() {
    for scenario in scenarios(every_shape(), &[trickle(MINUTE, 90), trickle(SECOND, 900)]) {
        let record =
            run(&scenario, with_status(|it| if it.events.contains(&3) { 503 } else { 200 }));
        assert_ends(&record, 1, &scenario);
        assert!(record.dead[0].at - record.dead[0].first_call > BUSY_GRACE, "{scenario:?}");
    }
}

#[test]
fn a_worker_settles_near_the_rate_that_a_sink_allows() {
    for (rate, events) in [(10.0, 900), (3.0, 300), (200.0, 9000)] {
        for scenario in scenarios(every_shape(), &[backlog(events)]) {
            let calls = events * scenario.settings.batch_size.unwrap_or(1);
            let scenario = Scenario { backlog: calls, ..scenario };
            for limiter in [Limiter::Window, Limiter::Bucket(rate), Limiter::Bucket(2.0)] {
                let record = run(&scenario, sinks::rate_limited(rate, limiter));
                let context = (rate, limiter, &scenario);
                assert_ends(&record, 0, context);
                let refused = record.calls.iter().filter(|call| !call.accepted).count();
                assert!(refused < record.delivered.len(), "{refused} refused: {context:?}");
                let middle = &record.delivered[events as usize / 3..events as usize * 9 / 10];
                let settled = middle.len() as f64
                    / (middle[middle.len() - 1].at - middle[0].at).as_secs_f64();
                // One call at a time cannot reach the highest rate.
                if rate < 100.0 || scenario.settings.ordering().is_none() {
                    assert!(settled >= 0.8 * rate, "{settled} a second: {context:?}");
                }
            }
        }
    }
}

#[test]
fn delivery_goes_on_while_nine_calls_in_ten_get_503() {
    for scenario in
        scenarios(every_shape(), &[backlog(300), trickle(5 * SECOND, 100), trickle(MINUTE, 60)])
    {
        let record =
            run(&scenario, with_status(|it| if it.random.u8(..10) == 0 { 200 } else { 503 }));
        assert_ends(&record, record.delivered.len() / 10, &scenario);
        assert!(record.dead.iter().all(|it| it.at - it.first_call > BUSY_GRACE), "{scenario:?}");
        let most_done = record.delivered[record.delivered.len() * 9 / 10].at;
        assert!(
            most_done < scenario.trickle.0 * scenario.trickle.1 + 10 * MINUTE,
            "{most_done:?}: {scenario:?}"
        );
    }
}

#[test]
fn a_sink_that_slows_down_with_each_call_delivers_at_least_half_of_what_it_can() {
    // Each does 50 a second at best.
    let slowdowns: [fn(f64) -> f64; 3] =
        [|calls| calls, |calls| calls.powf(1.5), |calls| calls * calls];
    for scenario in scenarios(vec![plain(), batched(plain()), keyed()], &[backlog(4500)]) {
        for (model, slowdown) in slowdowns.into_iter().enumerate() {
            let scenario =
                Scenario { max_concurrency: scenario.max_concurrency * 4, ..scenario.clone() };
            let record = run(&scenario, sinks::overloadable(slowdown));
            assert_ends(&record, 0, (model, &scenario));
            let per_second = record.delivered.len() as f64 / record.lasted.as_secs_f64();
            // The few keys keep the calls below the number at which they would time out.
            if scenario.settings.ordering().is_none() {
                assert!(per_second >= 25.0, "{per_second} a second: {model} {scenario:?}");
            }
        }
    }
}

#[test]
fn events_that_time_out_by_themselves_do_not_lower_the_concurrency() {
    for scenario in scenarios(vec![plain()], &[backlog(5000)]) {
        let record = run(&scenario, |mut it| match it.events.start % 5 {
            3 => sinks::timed_out(),
            _ => answer(200, &mut it),
        });
        assert_ends(&record, 1000, &scenario);
        let at_best = sinks::TIMEOUT * 4 * 1000 / scenario.max_concurrency as u32;
        assert!(record.lasted < at_best * 3 / 2, "{:?}: {scenario:?}", record.lasted);
    }
}

#[test]
fn a_short_outage_at_a_trickle_kills_one_event_at_most_and_only_if_no_other_was_tried() {
    let traffic = [trickle(5 * SECOND, 30), trickle(9 * SECOND, 20), trickle(SECOND, 100)];
    for scenario in with_replicas(scenarios(every_shape(), &traffic)) {
        for status in [500, 404, 401, RESET] {
            let outage = 22 * SECOND..52 * SECOND;
            let record = run(
                &scenario,
                with_status(|it| if outage.contains(&it.at) { status } else { 200 }),
            );
            assert_ends(&record, 1, (status, &scenario));
            for dead in &record.dead {
                let mut meanwhile =
                    record.calls.iter().filter(|it| (dead.first_call..dead.at).contains(&it.at));
                assert!(meanwhile.all(|call| call.events == dead.events), "{dead:?} {scenario:?}");
            }
        }
    }
}

#[test]
fn under_ordered_each_rejection_is_believed_within_ten_seconds_of_the_one_before() {
    for scenario in with_replicas(scenarios(vec![ordered()], &[backlog(100), trickle(SECOND, 100)]))
    {
        for bad in [10..15, 10..60] {
            let record = run(
                &scenario,
                with_status(|it| if bad.contains(&it.events.start) { 422 } else { 200 }),
            );
            assert_ends(&record, bad.len(), &scenario);
            assert!(record.dead.len() == bad.len() && record.dead.iter().all(|it| it.calls == 1));
            assert!(record.dead.is_sorted_by(|one, next| next.at - one.at <= 10 * SECOND));
            assert!(record.reported_rejecting && !record.reported_outage, "{scenario:?}");
        }
    }
}

#[test]
fn an_event_that_crashes_its_sink_runs_out_of_retries() {
    for scenario in
        scenarios(every_shape(), &[backlog(200), trickle(SECOND, 200), trickle(MINUTE, 30)])
    {
        let mut down_until = Duration::ZERO;
        let record = run(&scenario, |mut request| {
            if request.at < down_until {
                return sinks::refused();
            }
            let crashes = request.events.contains(&20);
            if crashes {
                down_until = request.at + 3 * SECOND;
            }
            answer(if crashes { RESET } else { 200 }, &mut request)
        });
        assert_ends(&record, 1, &scenario);
        assert!(
            record.dead[0].events.contains(&20) && record.dead[0].calls == 4,
            "{:?} {scenario:?}",
            record.dead
        );
    }
}

#[test]
fn an_event_that_always_gets_500_dies_after_exactly_its_retries() {
    let traffic = [backlog(4), backlog(3000), trickle(SECOND / 10, 600), trickle(MINUTE, 300)];
    for scenario in with_replicas(scenarios(every_shape(), &traffic)) {
        // With keys they all have the same one. If every key were blocked, nothing would succeed.
        let step = if scenario.settings.ordering_key.is_some() { 5 * database::KEYS } else { 30 };
        let is_bad = |event: u32| event % step == 3;
        let record =
            run(&scenario, with_status(|it| if it.events.clone().any(is_bad) { 500 } else { 200 }));
        let bad = (0..scenario.backlog + scenario.trickle.1).filter(|it| is_bad(*it)).count();
        assert_ends(&record, bad, &scenario);
        let other_calls = record.dead.iter().find(|it| it.calls != 4);
        assert!(record.dead.len() == bad && other_calls.is_none(), "{other_calls:?} {scenario:?}");
    }
}

#[test]
fn bad_events_at_the_head_of_every_key_do_not_stop_delivery_for_good() {
    for scenario in with_replicas(scenarios(vec![keyed()], &[backlog(500)])) {
        let bad = 70..70 + database::KEYS;
        let record = run(
            &scenario,
            with_status(|it| if bad.contains(&it.events.start) { 500 } else { 200 }),
        );
        assert_ends(&record, bad.len(), &scenario);
        assert!(record.lasted < HOUR, "{:?} {scenario:?}", record.lasted);
    }
}

#[test]
fn a_long_run_of_bad_events_drains_and_the_good_ones_behind_it_flow() {
    let traffic = [
        (12, backlog(60)),
        (1000, backlog(1030)),
        (2500, backlog(4000)),
        (1000, (1000, (5 * SECOND, 30))),
    ];
    for (bad, traffic) in traffic {
        for scenario in scenarios(vec![plain(), batched(plain())], &[traffic]) {
            for status in [500, 422] {
                let record = run(
                    &scenario,
                    with_status(|it| if it.events.start < bad { status } else { 200 }),
                );
                assert_ends(&record, bad as usize, (bad, status, &scenario));
                assert!(record.lasted < 5 * MINUTE, "{:?} {bad} {scenario:?}", record.lasted);
            }
        }
    }
}

#[test]
fn a_two_hour_outage_makes_a_handful_of_dead_letters_and_few_calls() {
    for scenario in with_replicas(scenarios(every_shape(), &[backlog(2000), trickle(MINUTE, 150)]))
    {
        for (status, most_dead) in [(Some(500), 4), (Some(503), 3), (None, 0)] {
            let record = run(&scenario, |mut request| match status {
                _ if request.at > 2 * HOUR => answer(200, &mut request),
                Some(status) => answer(status, &mut request),
                None => sinks::refused(),
            });
            assert_ends(&record, most_dead * scenario.replicas, (status, &scenario));
            let failed = record.calls.iter().filter(|call| !call.accepted).count();
            assert!(failed < 1700 * scenario.replicas, "{failed} calls: {scenario:?}");
            let resumed = record.delivered[0].at - 2 * HOUR;
            assert!(resumed < 11 * SECOND, "{resumed:?}: {scenario:?}");
        }
    }
}

#[test]
fn at_most_once_never_calls_twice_and_loses_little_to_an_outage() {
    let mut settings = Settings { delivery: DeliveryMode::AtMostOnce, ..plain() };
    settings.retry.max_retries = 0;
    for scenario in
        scenarios(vec![settings.clone(), batched(settings)], &[backlog(2000), trickle(SECOND, 200)])
    {
        for status in [500, 503, 422, RESET] {
            let record =
                run(&scenario, with_status(|it| if it.at < MINUTE { status } else { 200 }));
            assert_ends(&record, scenario.max_concurrency + 25, (status, &scenario));
            assert_eq!(record.calls.len(), record.delivered.len() + record.dead.len());
        }
    }
}

#[test]
fn bad_events_side_by_side_among_slow_calls_are_no_outage() {
    for scenario in scenarios(vec![plain()], &[backlog(1000)]) {
        let record = run(&scenario, |mut request| match request.events.start {
            event if event > 100 && event % 50 < 2 => answer(500, &mut request),
            _ => (Verdict::Success, MINUTE),
        });
        assert_ends(&record, 35, &scenario);
        assert!(!record.reported_outage, "{scenario:?}");
    }
}

#[test]
fn calls_that_never_end_do_not_stop_the_probes() {
    for scenario in scenarios(vec![plain()], &[trickle(SECOND, 200)]) {
        // One begins before the outage, and one is a probe.
        let (outage, mut hangs_after) = (10 * SECOND..MINUTE, vec![50 * SECOND, 5 * SECOND]);
        let record = run(&scenario, |mut it| match hangs_after.pop_if(|at| it.at > *at) {
            Some(_) => (Verdict::Success, HOUR),
            None => answer(if outage.contains(&it.at) { 500 } else { 200 }, &mut it),
        });
        assert_ends(&record, 0, &scenario);
        assert!(record.delivered[197].at < 4 * MINUTE, "{scenario:?}");
    }
}

#[test]
fn slow_calls_from_before_an_outage_are_no_evidence_against_an_event() {
    for scenario in scenarios(vec![keyed()], &[trickle(2 * SECOND, 30)]) {
        let record = run(&scenario, |mut request| match request.events.start {
            // They all end between the first failure and the second.
            0..3 => (Verdict::Success, 7500 * SECOND / 1000 - request.at),
            _ => answer(if request.at < MINUTE { 500 } else { 200 }, &mut request),
        });
        assert_ends(&record, 0, &scenario);
    }
}

#[test]
fn a_replica_that_only_meets_one_tenants_retries_sees_no_outage() {
    for scenario in scenarios(vec![plain()], &[trickle(SECOND / 10, 600)]) {
        let fails = |it: &world::Request| it.at < 30 * SECOND && it.events.start % 50 == 49;
        let scenario = Scenario { replicas: 12, ..scenario };
        let record = run(&scenario, with_status(|it| if fails(it) { 503 } else { 200 }));
        assert_ends(&record, 0, &scenario);
        assert!(!record.reported_outage, "{scenario:?}");
    }
}

#[test]
fn a_handler_may_ask_for_any_wait() {
    for scenario in scenarios(vec![plain()], &[backlog(1)]) {
        let (failure, after) = (Failure::new("Later", ""), Some(Duration::MAX));
        let verdict = Verdict::Retry { failure, cause: Cause::Busy, after };
        assert_eq!(run(&scenario, |_| (verdict.clone(), SECOND)).calls.len(), 1);
    }
}

/// Outages of every kind and length come and go, with a few bad events among the sound ones.
#[test]
fn thousands_of_hours_of_mixed_trouble_kill_no_sound_event_that_could_be_told_from_a_bad_one() {
    let mut lasted = Duration::ZERO;
    for scenario in scenarios(every_shape(), &[trickle(MINUTE, 210 * 60)]) {
        let (mut trouble, mut status) = (Duration::ZERO..Duration::ZERO, None);
        let (is_bad, mut outages) = (|event: u32| event % 997 == 500, Vec::new());
        let record = run(&scenario, |mut request| {
            if request.at > trouble.end {
                let start = request.at + MINUTE * request.random.u32(60..1200);
                trouble = start..start + SECOND * request.random.u32(1..540);
                status = request
                    .random
                    .choice([Some(429), Some(503), Some(500), Some(RESET), None])
                    .unwrap();
                outages.extend([500, RESET].map(Some).contains(&status).then(|| trouble.clone()));
            }
            match status {
                Some(status) if trouble.contains(&request.at) => answer(status, &mut request),
                None if trouble.contains(&request.at) => sinks::refused(),
                _ => {
                    answer(if request.events.clone().any(is_bad) { 500 } else { 200 }, &mut request)
                }
            }
        });
        assert_eq!(record.unfinished_events, 0, "{scenario:?}");
        // The first event to meet an outage that does not say so is alone during its retries.
        for sound in record.dead.iter().filter(|it| !it.events.clone().any(is_bad)) {
            let outage = outages.iter().position(|outage| outage.contains(&sound.first_call));
            outages.remove(outage.unwrap_or_else(|| panic!("{sound:?} {scenario:?}")));
        }
        lasted += record.lasted;
    }
    assert!(lasted > 2000 * HOUR, "{lasted:?}");
}
