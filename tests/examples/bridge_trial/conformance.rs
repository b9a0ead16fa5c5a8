//! The conformance suite between two processes. Threads will not do: within one process,
//! libfabric's shm writes to a peer's memory even after that peer has unmapped it.

use std::io::{BufRead, BufReader, Write, stdin, stdout};
use std::process::{Command, Stdio};

use tautline::Config;
use tautline::conformance::{Options, Ranks, Session};

use crate::peer::Process;
use crate::{AnySpec, Bridge, Result, Trial};

/// The launcher that marks the second process.
const SECOND: &str = "second";

struct Pipes(usize, Box<dyn Write>, Box<dyn BufRead>);

impl Ranks for Pipes {
    fn rank(&self) -> usize {
        self.0
    }

    fn gather(&mut self, mine: String) -> Result<Vec<String>> {
        write!(self.1, "{mine}\0")?;
        self.1.flush()?;
        let mut theirs = Vec::new();
        self.2.read_until(0, &mut theirs)?;
        theirs.pop().ok_or("the other process has gone")?;
        let mut both = vec![mine, String::from_utf8(theirs)?];
        both.rotate_left(self.0);
        Ok(both)
    }
}

impl Trial {
    pub fn conformance(&self, name: &str) -> Result {
        let mut second = None;
        let mut pipes = if self.launcher == [SECOND] {
            Pipes(1, Box::new(stdout()), Box::new(stdin().lock()))
        } else {
            let mut command = Command::new(std::env::current_exe()?);
            let command = command.args([self.spec.name, name, SECOND]);
            let child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            let Process(child) = second.insert(Process(child));
            let (to, from) = child
                .stdin
                .take()
                .zip(child.stdout.take())
                .ok_or("no pipes")?;
            Pipes(0, Box::new(to), Box::new(BufReader::new(from)))
        };
        let open = |config: &Config| config.open_as::<Bridge<AnySpec>>(self.spec);
        let options = Options::default().quick(name.starts_with("quick"));
        let mut session = Session::open(&self.config, &open, &mut pipes, options)?;
        while session.run_next()?.is_some() {}
        let summary = session.finish();
        assert!(summary.conforms(), "{summary}");
        Ok(())
    }
}
