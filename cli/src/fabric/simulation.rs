//! Runs whole surveys on modelled fabrics, whose figures are made up.

use fastrand::Rng;
use serde_json::{Value, json};
use zerocopy::{IntoBytes, TryFromBytes};

use super::heat_map::HeatMap;
use super::reading::{Failure, Place, Reading};
use super::report::Report;
use super::{schedule, survey};

const RATE: f32 = 12e9;

fn hosts(count: usize, ranks_on_each: usize) -> Vec<Place> {
    let place = |rank| Place {
        name: format!("node{}", rank / ranks_on_each),
        host: rank - rank % ranks_on_each,
        machine: rank - rank % ranks_on_each,
    };
    (0..count * ranks_on_each).map(place).collect()
}

fn at(rate: f32) -> Reading {
    Reading {
        latency: 2e-6,
        rate,
        ..Reading::failed(Failure::None)
    }
}

struct Outcome {
    json: Value,
    text: String,
    svg: String,
}

impl Outcome {
    fn bad_hosts(&self) -> Value {
        let hosts = self.json["bad_hosts"].as_array().unwrap().iter();
        hosts.map(|it| json!([it["host"], it["verdict"]])).collect()
    }

    fn faults(&self) -> Vec<&Value> {
        let pairs = self.json["pairs"].as_array().unwrap().iter();
        pairs.filter(|pair| pair["verdict"] != "ok").collect()
    }
}

/// `link` is given the sender, the receiver and all the pairs of their round.
fn run(places: &[Place], mut link: impl FnMut(usize, usize, &[[usize; 2]]) -> Reading) -> Outcome {
    let first = schedule::first_pass(places.len(), None).unwrap();
    let survey = survey::run(places, first, None, |rounds| {
        let pairs = (rounds.iter()).flat_map(|round| round.iter().map(move |pair| (pair, round)));
        let both_ways =
            |(&[a, b], round): (&[usize; 2], &Vec<_>)| [link(a, b, round), link(b, a, round)];
        Ok(pairs.map(both_ways).collect())
    });
    let survey = survey.unwrap();
    let report = Report::new(&survey, places, &[]);
    Outcome {
        json: serde_json::to_value(&report).unwrap(),
        text: format!("{}\n{report}", HeatMap::text(&survey, places, false)),
        svg: HeatMap::svg(&survey, places),
    }
}

#[test]
fn ten_thousand_hosts_are_sampled() {
    let (half_speed, dead, rack) = ([17, 4242, 9999], [300, 7001], 5120..5152);
    let mut rng = Rng::with_seed(1);
    let outcome = run(&hosts(10_000, 1), |from, to, _| {
        let mut rate = RATE * (0.9 + 0.1 * rng.f32());
        if dead.contains(&from) || dead.contains(&to) {
            return Reading::failed(Failure::Silent);
        } else if half_speed.contains(&from) || half_speed.contains(&to) {
            rate /= 2.0;
        } else if rack.contains(&from) != rack.contains(&to) {
            rate /= 4.0;
        }
        // Other jobs disturb one measurement in 200.
        at(if rng.u8(..200) == 0 { rate / 3.0 } else { rate })
    });
    println!("{}", outcome.text);
    let mut planted = Vec::from_iter(half_speed.into_iter().chain(dead).chain(rack.clone()));
    planted.sort();
    let verdict = |host| {
        if dead.contains(host) {
            "unreachable"
        } else {
            "slow"
        }
    };
    let named = planted
        .iter()
        .map(|host| json!([format!("node{host}"), verdict(host)]));
    assert_eq!(outcome.bad_hosts(), Value::from_iter(named));
    for pair in outcome.faults() {
        let is_planted = |side: usize| planted.iter().any(|host| pair["ranks"][side] == *host);
        assert!(is_planted(0) || is_planted(1), "{pair}");
    }
    assert_eq!(outcome.json["sampled"], true);
    assert_eq!(outcome.json["pairs"].as_array().unwrap().len(), 160_000);
    assert!(outcome.json["rounds"].as_u64().unwrap() <= 140);
    assert!(outcome.text.lines().count() < 80 && outcome.svg.len() < 4 << 20);
}

#[test]
fn a_host_is_named_even_if_it_is_in_most_pairs() {
    for count in 3..9 {
        let outcome = run(&hosts(count, 1), |from, _, _| match from {
            1 => at(RATE / 2.0),
            _ => at(RATE),
        });
        assert_eq!(outcome.bad_hosts(), json!([["node1", "slow"]]));
        assert_eq!(outcome.faults().len(), count - 1);
        assert!(outcome.text.contains("slow host: node1 (rank 1)"));
    }
}

#[test]
fn a_bad_pair_blames_no_host() {
    let outcome = run(&hosts(6, 1), |from, to, _| match (from, to) {
        (4, 2) => Reading::failed(Failure::Silent),
        (0, 5) | (5, 0) => Reading {
            latency: 1e-3,
            ..at(RATE)
        },
        _ => at(RATE),
    });
    assert_eq!(outcome.bad_hosts(), json!([]));
    let faults = outcome.faults().into_iter();
    let faults =
        Value::from_iter(faults.map(|it| json!([it["ranks"], it["verdict"], it["tries"]])));
    assert_eq!(
        faults,
        json!([[[0, 5], "slow", 3], [[2, 4], "unreachable", 2]])
    );
    let line = "unreachable pair: node2 (rank 2) and node4 (rank 4): no answer";
    assert!(outcome.text.contains(line), "{}", outcome.text);
}

#[test]
fn a_passing_disturbance_is_not_blamed() {
    let mut disturbances = vec![at(RATE / 100.0), Reading::failed(Failure::Silent)];
    let outcome = run(&hosts(5, 1), |from, to, _| match (from, to) {
        (3, 0) => disturbances.pop().unwrap_or(at(RATE)),
        _ => at(RATE),
    });
    assert!(disturbances.is_empty() && outcome.faults().is_empty());
}

#[test]
fn ranks_that_share_a_port_are_not_blamed_for_it() {
    for each in [4, 32] {
        let outcome = run(&hosts(3, each), |from, to, round| {
            let is_here = |rank: usize| rank / each == from / each;
            let leaves = |[a, b]: &&[usize; 2]| is_here(*a) != is_here(*b);
            match is_here(to) {
                true => at(10.0 * RATE),
                false => at(RATE / round.iter().filter(leaves).count() as f32),
            }
        });
        assert!(outcome.faults().is_empty(), "{}", outcome.text);
    }
}

#[test]
fn a_rank_without_a_processor_is_given_more_room() {
    let starved_at = |rate| {
        let link = |from, _, _: &[_]| match from {
            2 => Reading {
                was_crowded: true,
                ..at(rate)
            },
            _ => at(RATE),
        };
        run(&hosts(5, 1), link).faults().len()
    };
    assert_eq!((starved_at(RATE / 3.0), starved_at(RATE / 30.0)), (0, 4));
}

#[test]
fn damaged_readings_still_give_a_report() {
    let mut rng = Rng::with_seed(1);
    let odd = [0.0, -1.0, f32::NAN, f32::INFINITY, f32::MAX, 1e-45];
    for _ in 0..300 {
        let places = hosts(rng.usize(2..6), rng.usize(1..3));
        let outcome = run(&places, |_, _, _| {
            let mut reading = at(RATE);
            match rng.u8(..4) {
                0 => reading.rate = odd[rng.usize(..odd.len())],
                1 => reading.latency = odd[rng.usize(..odd.len())],
                _ => {}
            }
            let mut bytes = reading.as_bytes().to_vec();
            bytes[rng.usize(..size_of::<Reading>())] ^= 1 << rng.u8(..8);
            Reading::try_read_from_bytes(&bytes).unwrap_or(reading)
        });
        let pairs = outcome.json["pairs"].as_array().unwrap();
        assert_eq!(pairs.len(), places.len() * (places.len() - 1) / 2);
        assert!(pairs.iter().all(|pair| pair["tries"].as_u64() <= Some(3)));
    }
}

#[test]
fn a_host_name_stays_text() {
    let mut places = hosts(3, 1);
    places[1].name = "<b>&\x1b[2J".into();
    let outcome = run(&places, |_, _, _| Reading::failed(Failure::Lost));
    assert!(outcome.svg.contains(r"&lt;b&gt;&amp;\u001b[2J") && !outcome.svg.contains("<b>"));
    assert!(!outcome.text.contains('\x1b'));
    assert_eq!(outcome.json["pairs"][0]["hosts"][1], places[1].name);
}

#[test]
fn a_slow_port_is_found_although_its_ranks_share_it() {
    let outcome = run(&hosts(4, 8), |from, to, round| {
        let is_here = |rank: usize| rank / 8 == from / 8;
        let leaves = |[a, b]: &&[usize; 2]| is_here(*a) != is_here(*b);
        let port = if from / 8 == 2 { RATE / 4.0 } else { RATE };
        match is_here(to) {
            true => at(10.0 * RATE),
            false => at(port / round.iter().filter(leaves).count() as f32),
        }
    });
    assert_eq!(outcome.bad_hosts(), json!([["node2", "slow"]]));
}
