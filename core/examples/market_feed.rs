//! A feed of ticks for three processes: one that keeps up, one that is slow, and one that dials in
//! late, as it would from another host. None of them holds up the publisher.

use std::error::Error;
use std::process::Command;
use std::time::Duration;

use tautline::End;
use tautline::topic::{Subscriber, Topic};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const TICKS: u64 = 20_000;

#[derive(Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Tick {
    symbol: [u8; 8],
    cents: u64,
}

fn tick(number: u64) -> Tick {
    Tick {
        symbol: *b"ACME    ",
        cents: 10_000 + number % 97,
    }
}

fn follow(role: &str, mut subscriber: Subscriber) -> tautline::Result<()> {
    let (mut first, mut got, mut missed) = (None, 0, 0);
    loop {
        let sample = match subscriber.recv() {
            Err(tautline::Error::Ended(End::Closed)) => break,
            sample => sample?,
        };
        assert_eq!(sample.get(0), Some(tick(sample.sequence())));
        first.get_or_insert(sample.sequence() - sample.missed());
        (got, missed) = (got + 1, missed + sample.missed());
        if role == "slow" && got % 4 == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let first = first.expect("even the latest gets the history");
    assert_eq!(first + got + missed, TICKS);
    println!("{role}: joined at {first}, got {got}, missed {missed}");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    if let [role, name, at] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        let topic = Topic::new(name);
        let subscriber = if role == "late" {
            topic.dial(at, None)?
        } else {
            topic.subscriber()?
        };
        return Ok(follow(role, subscriber)?);
    }
    let name = format!("ticks {}", std::process::id());
    let mut publisher = Topic::new(&name).depth(1024).history(100).publisher()?;
    let (at, program) = (
        publisher.listen("127.0.0.1:0", None)?.to_string(),
        std::env::current_exe()?,
    );
    let start = |role: &str| Command::new(&program).args([role, &name, &at]).spawn();

    let mut followers = vec![start("prompt")?, start("slow")?];
    for number in 0..TICKS {
        if number == TICKS / 2 {
            followers.push(start("late")?);
        }
        if number % 100 == 0 {
            publisher.wait_for_subscribers(followers.len())?;
            std::thread::sleep(Duration::from_millis(1));
        }
        publisher.publish(&tick(number))?;
    }
    drop(publisher);
    for mut follower in followers {
        assert!(follower.wait()?.success());
    }
    println!("every tick was received or counted");
    Ok(())
}
