//! The two cables between the hosts, and ways to cut them.

use std::net::Ipv4Addr;
use std::process::Command;

use fastrand::Rng;
use tautline_tests::endpoints::eventually;

/// Each rail's subnet, as `two_rails` in `tests/lab/paths/lib.sh` makes them.
const SUBNETS: [[u8; 3]; 2] = [[192, 0, 2], [198, 51, 100]];

/// What befalls a rail, and at which host.
#[derive(Clone, Copy, Debug)]
pub enum Cut {
    Down(usize),
    /// What arrives there is dropped.
    Swallow(usize),
    Reset(usize),
}

impl Cut {
    pub fn silent(rng: &mut Rng) -> Self {
        rng.choice([Self::Down, Self::Swallow]).unwrap()(rng.usize(..2))
    }
}

pub struct Rails {
    /// Their network namespaces.
    pub hosts: [String; 2],
    cuts: [Option<Cut>; 2],
}

impl Rails {
    pub fn new(hosts: [String; 2]) -> Self {
        let cuts = [None; 2];
        Self { hosts, cuts }
    }

    /// A host's address on the first rail that is whole.
    pub fn address(&self, host: usize) -> Ipv4Addr {
        let [a, b, c] = SUBNETS[usize::from(self.cuts[0].is_some())];
        Ipv4Addr::new(a, b, c, host as u8 + 1)
    }

    fn run(&self, host: usize, command: &str) {
        let mut ip = Command::new("ip");
        ip.args(["netns", "exec", &self.hosts[host]]);
        let status = ip.args(command.split_whitespace()).status().unwrap();
        assert!(status.success(), "{command}");
    }

    fn block(&self, host: usize, rail: usize, verdict: &str) {
        let command = format!(
            "nft add table inet rail{rail} {{ chain wall {{
                type filter hook input priority 0; iifname eth{rail} {verdict}; }}; }}"
        );
        self.run(host, &command);
    }

    pub fn cut(&mut self, rail: usize, cut: Cut) {
        self.cuts[rail] = Some(cut);
        match cut {
            Cut::Down(host) => self.run(host, &format!("ip link set eth{rail} down")),
            Cut::Swallow(host) => self.block(host, rail, "drop"),
            Cut::Reset(host) => self.block(host, rail, "reject with tcp reset"),
        }
    }

    fn mend_one(&mut self, rail: usize) {
        match self.cuts[rail].take() {
            Some(Cut::Down(host)) => {
                self.run(host, &format!("ip link set eth{rail} up"));
                eventually(|| (0..2).all(|host| self.is_up(host, rail)).then_some(()));
            }
            Some(Cut::Swallow(host) | Cut::Reset(host)) => {
                self.run(host, &format!("nft delete table inet rail{rail}"));
            }
            None => {}
        }
    }

    fn is_up(&self, host: usize, rail: usize) -> bool {
        let words = ["-n", &self.hosts[host], "-brief", "link", "show"];
        let output = Command::new("ip")
            .args(words)
            .arg(format!("eth{rail}"))
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout).contains(" UP ")
    }

    /// Mends `rail` if both are cut.
    pub fn keep_one_cut_at_most(&mut self, rail: usize) {
        if self.cuts.iter().all(Option::is_some) {
            self.mend_one(rail);
        }
    }

    pub fn mend(&mut self) {
        (0..2).for_each(|rail| self.mend_one(rail));
    }
}
