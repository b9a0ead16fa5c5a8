//! A key-value store that clients work on with one-sided operations alone.
//!
//! The table is a window of slots, each a key and a value, with linear probing. A client takes a
//! slot by compare-and-swap. The server hands out the window's key and is otherwise idle.

use tautline::{Access, Atomic, Endpoint, Event, Result, Target};

const SLOTS: u64 = 1024;
const SLOT_SIZE: u64 = 16;
const VALUE_OFFSET: u64 = 8;
const FREE: u64 = 0;
const WINDOW_KEY: u64 = 1;
const CLIENTS: u64 = 3;

struct Table {
    endpoint: Endpoint,
    window: Target,
}

impl Table {
    /// The place of a key's value, which is created if need be. `None` if the table is full.
    fn find(&mut self, key: u64) -> Result<Option<Target>> {
        for step in 0..SLOTS {
            let slot = (key + step) % SLOTS * SLOT_SIZE;
            let take = Atomic::CompareSwap {
                expected: FREE,
                new: key,
            };
            if [FREE, key].contains(&self.endpoint.atomic(self.window.at(slot), take)?) {
                return Ok(Some(self.window.at(slot + VALUE_OFFSET)));
            }
        }
        Ok(None)
    }
}

fn client(at: std::net::SocketAddr, number: u64) -> Result<()> {
    let mut endpoint = Endpoint::open()?;
    let server = endpoint.dial(at, None)?;
    let mut key = [0; 8];
    endpoint.recv(WINDOW_KEY, &mut key)?;
    let window = Target::new(server, u64::from_le_bytes(key));
    let mut table = Table { endpoint, window };

    // These keys all start at one slot, so the clients compete for it.
    let own = table.find(number * SLOTS)?.expect("the table has room");
    table.endpoint.put(own, b"a value!")?;
    let mut value = [0; 8];
    table.endpoint.get(own, &mut value)?;
    assert_eq!(&value, b"a value!");

    let counter = table.find(42)?.expect("the table has room");
    for _ in 0..1000 {
        table.endpoint.atomic(counter, Atomic::Add(1u64))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut server = Endpoint::open()?;
    let slots = server.alloc((SLOTS * SLOT_SIZE) as usize)?;
    let key = server.register(&slots, Access::ReadWrite);
    let at = server.listen("127.0.0.1:0", None)?;
    let clients: Vec<_> = (1..=CLIENTS)
        .map(|number| std::thread::spawn(move || client(at, number)))
        .collect();

    let mut gone = 0;
    while gone < CLIENTS {
        match server.next_event()? {
            Event::Arrived(peer) => server.send(peer, WINDOW_KEY, &u64::from(key).to_le_bytes())?,
            Event::Gone(_) => gone += 1,
            _ => {}
        }
    }
    for client in clients {
        client.join().expect("a client panicked")?;
    }
    let count: u64 = slots.atomic((42 * SLOT_SIZE + VALUE_OFFSET) as usize, Atomic::Load)?;
    println!("{CLIENTS} clients counted to {count}");
    Ok(())
}
