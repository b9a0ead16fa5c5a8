//! The measurements of `tautline bench`, for the providers that only a test spec names.

use std::time::Duration;

use tautline::bench::{Bench, Test, Traffic};
use tautline::{Address, Wait};

use crate::peer::GREETING;
use crate::{Endpoint, Result, Trial};

fn tests() -> impl Iterator<Item = Test> {
    [8, 4 << 10, 64 << 10, 1 << 20]
        .into_iter()
        .flat_map(|size| {
            [Traffic::PingPong, Traffic::Stream].map(|traffic| Test {
                traffic,
                size,
                time: Duration::from_millis(500),
                verify: false,
                batch: false,
                alloc: false,
            })
        })
}

impl Trial {
    fn open_spinning(&self) -> Result<Endpoint> {
        Ok(self.config.clone().wait(Wait::Spin).open_as(self.spec)?)
    }

    pub fn speed(&self) -> Result {
        let mut here = self.open_spinning()?;
        let (_process, peer, _) = self.start(&mut here, "follow")?;
        let mut bench = Bench::new(here, peer);
        for test in tests() {
            let (size, median) = (test.size, bench.lead(&test)?.median);
            match test.traffic {
                Traffic::PingPong => print!("{size:>8} bytes {median:>10.0} ns"),
                _ => println!("{:>10.3} GB/s", size as f64 / median),
            }
        }
        Ok(())
    }

    pub fn follow(&self, parent: Address) -> Result {
        let mut here = self.open_spinning()?;
        let peer = here.peer(&parent)?;
        here.send(peer, GREETING, &[0; 8])?;
        let mut bench = Bench::new(here, peer);
        Ok(tests().try_for_each(|test| bench.follow(&test))?)
    }
}
