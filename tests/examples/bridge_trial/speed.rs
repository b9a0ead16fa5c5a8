//! One measurement of `tautline bench`, also for the providers that only a test spec names.
//!
//! `SPEED` holds `lat`, `rate` or `bw`, the bytes and the seconds. It prints nanoseconds a message.

use std::time::Duration;

use tautline::bench::{Bench, Test, Traffic};
use tautline::{Address, Wait};

use crate::peer::GREETING;
use crate::{Endpoint, Result, Trial};

fn test() -> Result<Test> {
    let words = std::env::var("SPEED").unwrap_or_default();
    let [kind, size, seconds] = Vec::from_iter(words.split_whitespace())[..] else {
        return Err("set SPEED, as in SPEED='lat 8 0.5'".into());
    };
    Ok(Test {
        traffic: if kind == "lat" {
            Traffic::PingPong
        } else {
            Traffic::Stream
        },
        size: size.parse()?,
        time: Duration::try_from_secs_f64(seconds.parse()?)?,
        verify: kind == "bw",
        batch: false,
        alloc: false,
    })
}

impl Trial {
    fn open_spinning(&self) -> Result<Endpoint> {
        Ok(self.config.clone().wait(Wait::Spin).open_as(self.spec)?)
    }

    pub fn speed(&self) -> Result {
        let (test, mut here) = (test()?, self.open_spinning()?);
        let (_process, peer, _) = self.start(&mut here, "follow")?;
        println!("{}", Bench::new(here, peer).lead(&test)?.median);
        Ok(())
    }

    pub fn follow(&self, parent: Address) -> Result {
        let mut here = self.open_spinning()?;
        let peer = here.peer(&parent)?;
        here.send(peer, GREETING, &[0; 8])?;
        Ok(Bench::new(here, peer).follow(&test()?)?)
    }
}
