//! What can be measured, and the goals that the project has set.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::ValueEnum;

/// Our figure over the better of UCX's and libfabric's: at most this for latency, at least this otherwise.
const GOALS: [(&str, f64); 5] = [
    ("shm:lat:8", 0.6),
    ("shm:lat:256", 0.8),
    ("shm:rate:8", 2.2),
    ("tcp:lat:8", 0.85),
    ("tcp:rate:8:batch", 10.0),
];

const UNITS: [(&str, u64); 3] = [("M", 1 << 20), ("K", 1 << 10), ("", 1)];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Provider {
    Shm,
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kind {
    Lat,
    Rate,
    Bw,
    Call,
    Feed,
    Halo,
    Overlap,
    Mixed,
    Late,
    Shuffled,
    Put,
    Get,
    Add,
}

impl Kind {
    /// The figure's key in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::Lat | Self::Feed => "latency_ns",
            Self::Rate => "mmsg_per_s",
            Self::Bw => "gb_per_s",
            _ => "message_ns",
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Rate => "M/s",
            Self::Bw => "GB/s",
            _ => "ns",
        }
    }

    /// Whether its figure is a time, and so better if lower.
    pub fn is_time(self) -> bool {
        !matches!(self, Self::Rate | Self::Bw)
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Put | Self::Get | Self::Add)
    }

    /// How many times faster a figure is than another.
    pub fn speedup(self, figure: f64, other: f64) -> f64 {
        if self.is_time() {
            other / figure
        } else {
            figure / other
        }
    }

    pub fn no_worse(self, figure: f64, other: f64) -> bool {
        self.speedup(figure, other) >= 1.0
    }
}

/// A flag of `tautline bench`. The peers have a counterpart only for a window's memory.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Flag {
    Batch,
    Alloc,
}

pub fn name(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no variant is hidden");
    value.get_name().to_owned()
}

fn named<T: ValueEnum>(text: &str) -> Result<T> {
    T::from_str(text, true).map_err(|_| {
        let names: Vec<_> = T::value_variants().iter().cloned().map(name).collect();
        anyhow!("{text:?} is not one of {}", names.join(", "))
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Test {
    pub provider: Provider,
    pub kind: Kind,
    pub size: u64,
    pub flag: Option<Flag>,
}

impl Test {
    pub fn goal(&self) -> Option<f64> {
        let name = self.to_string();
        GOALS.iter().find(|goal| goal.0 == name).map(|goal| goal.1)
    }
}

/// Such as `256` or `4K`.
pub fn short_size(size: u64) -> String {
    let (suffix, unit) = UNITS
        .into_iter()
        .find(|unit| size.is_multiple_of(unit.1))
        .expect("the last unit is one byte");
    format!("{}{suffix}", size / unit)
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (provider, kind) = (name(self.provider), name(self.kind));
        write!(f, "{provider}:{kind}:{}", short_size(self.size))?;
        self.flag
            .map_or(Ok(()), |flag| write!(f, ":{}", name(flag)))
    }
}

/// The tests that one argument stands for.
#[derive(Clone, Debug)]
pub struct Tests(pub Vec<Test>);

impl FromStr for Tests {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(':').map(str::trim).peekable();
        let provider = named(parts.next().unwrap_or_default())?;
        let Some(kind) = parts.next().map(named).transpose()? else {
            return Self::with_goals(provider);
        };
        let sizes = match parts.next_if(|part| part.starts_with(|c: char| c.is_ascii_digit())) {
            Some(text) => vec![size(text)?],
            None => (3..=22).map(|power| 1 << power).collect(),
        };
        let flag = parts.next().map(named).transpose()?;
        ensure!(parts.next().is_none(), "a test ends after its flag");
        let test = |size| Test {
            provider,
            kind,
            size,
            flag,
        };
        Ok(Self(sizes.into_iter().map(test).collect()))
    }
}

impl Tests {
    fn with_goals(provider: Provider) -> Result<Self> {
        let mut tests = Vec::new();
        for (test, _) in GOALS {
            tests.extend(test.parse::<Self>()?.0);
        }
        tests.retain(|test| test.provider == provider);
        let name = name(provider);
        ensure!(
            !tests.is_empty(),
            "{name} has no goals: name a test, such as {name}:lat:8"
        );
        Ok(Self(tests))
    }
}

fn size(text: &str) -> Result<u64> {
    let upper = text.to_ascii_uppercase();
    let bare = upper
        .strip_suffix("IB")
        .or(upper.strip_suffix('B'))
        .unwrap_or(&upper);
    UNITS
        .into_iter()
        .find_map(|(suffix, unit)| {
            let count: u64 = bare.strip_suffix(suffix)?.trim().parse().ok()?;
            count.checked_mul(unit)
        })
        .filter(|size| (8..=64 << 20).contains(size))
        .with_context(|| format!("{text:?} is not a size from 8 to 64M"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Vec<String> {
        let tests: Tests = text.parse().unwrap();
        tests.0.iter().map(Test::to_string).collect()
    }

    #[test]
    fn an_argument_is_one_test_a_sweep_or_the_goals() {
        assert_eq!(names("SHM:bw:65536:alloc"), ["shm:bw:64K:alloc"]);
        assert_eq!(names("udp:lat:1 MiB"), ["udp:lat:1M"]);
        let sweep = names("tcp:rate:batch");
        assert_eq!(
            [&sweep[0], &sweep[19]],
            ["tcp:rate:8:batch", "tcp:rate:4M:batch"]
        );
        assert_eq!(
            [names("shm"), names("tcp")].concat(),
            GOALS.map(|goal| goal.0)
        );
        for bad in [
            "",
            "udp",
            "shm:fast",
            "shm:lat:7",
            "shm:lat:8X",
            "shm:lat:8:batch:alloc",
        ] {
            assert!(bad.parse::<Tests>().is_err(), "{bad}");
        }
    }
}
