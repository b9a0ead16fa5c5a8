//! Checked traffic between two hosts, for the lab to take their paths away under.
//!
//! `paths_trial serve PLACE` echoes. `paths_trial call PLACE LENGTH [STOP]` sends, puts, gets and adds: for a
//! few rounds, or until the file `STOP` exists. It prints a line for each thing that befalls its route.
//! A place is a `HOST:PORT`, or a file for the server's address.

use std::path::Path;
use std::time::{Duration, Instant};

use tautline::{Access, Atomic, Config, Endpoint, Error, Event, Filter, Key, Result, Target, Wait};
use tautline_tests::endpoints::pattern;

const ASK_KEY: u64 = 1;
const ECHO: u64 = 2;
const WINDOW: usize = 4 << 20;

fn serve(mut endpoint: Endpoint, place: &str) -> Result<()> {
    if place.starts_with('/') {
        std::fs::write(format!("{place}.new"), endpoint.address().to_string()).unwrap();
        std::fs::rename(format!("{place}.new"), place).unwrap();
    } else {
        endpoint.listen(place, None)?;
    }
    let window = endpoint.alloc(8 + WINDOW)?;
    let key = u64::from(endpoint.register(&window, Access::ReadWrite));
    println!("serving");
    let mut buffer = vec![0; WINDOW];
    loop {
        let outcome = endpoint
            .recv(Filter::tag(0).ignoring(u64::MAX), &mut buffer)
            .and_then(|message| match message.tag {
                ASK_KEY => endpoint.send(message.peer, ASK_KEY, &key.to_le_bytes()),
                _ => endpoint.send(message.peer, ECHO, &buffer[..message.len]),
            });
        match outcome {
            Err(Error::PeerGone(gone)) => println!("{gone}"),
            other => other?,
        }
    }
}

fn call(mut endpoint: Endpoint, place: &str, len: usize, stop: Option<&Path>) -> Result<()> {
    let server = match place.starts_with('/') {
        true => endpoint.peer(&std::fs::read_to_string(place).unwrap().parse().unwrap())?,
        false => endpoint.dial(place, None)?,
    };
    let (from, mut key) = (|tag| Filter::tag(tag).from_peer(server), [0; 8]);
    endpoint.send(server, ASK_KEY, &[])?;
    endpoint.recv(from(ASK_KEY), &mut key)?;
    let at = |offset| Target::new(server, Key::from(u64::from_le_bytes(key))).at(offset);
    let first: u64 = endpoint.atomic(at(0), Atomic::Load)?;
    let bodies = [len, 8, len / 3, 3000].map(|len| pattern(len as u64, len.max(8)));
    let (mut buffer, mut longest, mut route) =
        (vec![0; len.max(3000)], Duration::ZERO, String::new());
    for round in 0u64.. {
        let began = Instant::now();
        let stamped = bodies.clone().map(|mut body| {
            body[..8].copy_from_slice(&round.to_le_bytes());
            body
        });
        for body in &stamped {
            let ticket = endpoint.post_send(server, ECHO, body.clone());
            endpoint.detach(ticket);
        }
        assert_eq!(
            endpoint.atomic(at(0), Atomic::Add(1))?,
            first + round,
            "an add was lost or repeated"
        );
        for body in &stamped {
            let len = endpoint.recv(from(ECHO), &mut buffer)?.len;
            assert!(
                buffer[..len] == *body,
                "a message was lost, changed or reordered"
            );
        }
        endpoint.put(at(8), &stamped[2])?;
        endpoint.get(at(8), &mut buffer[..stamped[2].len()])?;
        assert!(buffer.starts_with(&stamped[2]), "a put or a get was wrong");
        longest = longest.max(began.elapsed());

        while let Some(event) = endpoint.try_next_event() {
            if let Event::Rerouted(to) = event {
                let what = to.failure.as_ref().map_or("back", |_| "failover");
                println!("{what} to {} on {}", to.provider, to.device);
            }
        }
        let now = endpoint
            .route(server)
            .map(|it| format!("{} on {}", it.provider, it.device))?;
        if now != route {
            println!("route {now}");
            route = now;
        }
        if stop.map_or(round == 7, Path::exists) {
            println!(
                "done: {} rounds, the longest {longest:.2?}, {} failovers",
                round + 1,
                endpoint.counters().failovers
            );
            break;
        }
        // It leaves the processor to others.
        std::thread::sleep(began.elapsed().min(Duration::from_millis(5)));
    }
    endpoint.close()
}

fn main() -> Result<()> {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .without_time()
        .init();
    let words = Vec::from_iter(std::env::args().skip(1));
    let config = Config::new().wait(Wait::Block);
    match &words[..] {
        [verb, place] if verb == "serve" => serve(config.open()?, place),
        [_, place, len, stop @ ..] => call(
            config.timeout(Duration::from_secs(60)).open()?,
            place,
            len.parse().unwrap(),
            stop.first().map(Path::new),
        ),
        _ => panic!("unknown arguments {words:?}"),
    }
}
