//! What the default way of waiting costs.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rustix::time::{ClockId, clock_gettime};
use tautline::{Error, Wait};

use crate::rally::rally;
use crate::{config, pin};

const IDLE: Duration = Duration::from_secs(2);
const ROUND_TRIPS: u32 = 10_000;

pub fn measure() -> Result<()> {
    pin(0)?;
    for provider in ["shm", "tcp"] {
        let config = config(provider, Wait::Adaptive);
        let (mut here, mut there) = (config.open()?, config.open()?);
        let (far, near) = (here.peer(&there.address())?, there.peer(&here.address())?);
        let other =
            std::thread::spawn(move || rally(&mut there, near, false, ROUND_TRIPS).map(|_| there));
        let total = rally(&mut here, far, true, ROUND_TRIPS)? * f64::from(2 * ROUND_TRIPS) / 1e9;
        let _still_connected = other
            .join()
            .map_err(|_| anyhow!("the partner panicked"))??;

        let processor_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
        let before = processor_time()?;
        ensure!(matches!(
            here.within(IDLE, |here| here.recv(0, &mut [])),
            Err(Error::TimedOut(_))
        ));
        let share = (processor_time()? - before).div_duration_f64(IDLE) * 100.0;
        println!(
            "{provider}: {ROUND_TRIPS} round trips on one core take {total:.2} s; an idle waiter uses {share:.3}% of a core"
        );
    }
    Ok(())
}
