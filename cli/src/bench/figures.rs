//! Results, as JSON and as a table that grows by a row for each size.

use std::fmt;

use serde::{Deserialize, Serialize};
use tautline::bench::{Test, Timing, Traffic};

use super::size;
use crate::pair::Carrier;

const WIDTH: usize = 10;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Latency {
    latency_ns: f64,
    p50_ns: f64,
    p99_ns: f64,
    p999_ns: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Throughput {
    mmsg_per_s: f64,
    gb_per_s: f64,
    window: usize,
}

/// What was measured at one size.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Figures {
    #[serde(flatten)]
    latency: Option<Latency>,
    #[serde(flatten)]
    throughput: Option<Throughput>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_ns: Option<f64>,
    registrations: u64,
}

impl Figures {
    pub fn add(&mut self, test: &Test, timing: Timing) {
        self.registrations += timing.registrations;
        match timing.percentiles {
            Some([p50_ns, p99_ns, p999_ns]) => {
                self.latency = Some(Latency {
                    latency_ns: timing.median,
                    p50_ns,
                    p99_ns,
                    p999_ns,
                });
            }
            None if test.traffic != Traffic::Stream => self.message_ns = Some(timing.median),
            None => {
                // Of two streams, the first gives the rate and the second the bandwidth.
                self.throughput = Some(Throughput {
                    mmsg_per_s: self
                        .throughput
                        .map_or(1e3 / timing.median, |first| first.mmsg_per_s),
                    gb_per_s: test.size as f64 / timing.median,
                    window: test.window(),
                });
            }
        }
    }
}

#[derive(Serialize)]
pub struct Row<'a> {
    #[serde(flatten)]
    carrier: &'a Carrier,
    size: usize,
    #[serde(flatten)]
    figures: Figures,
    pairs: usize,
}

impl<'a> Row<'a> {
    /// Takes the latency of the slowest pair, and the throughput of all together.
    pub fn new(carrier: &'a Carrier, size: usize, pairs: &[Figures]) -> Self {
        let latencies = pairs.iter().filter_map(|pair| pair.latency);
        let throughputs = pairs.iter().filter_map(|pair| pair.throughput);
        let figures = Figures {
            registrations: pairs.iter().map(|pair| pair.registrations).sum(),
            message_ns: pairs
                .iter()
                .filter_map(|pair| pair.message_ns)
                .reduce(f64::max),
            latency: latencies.max_by(|a, b| a.latency_ns.total_cmp(&b.latency_ns)),
            throughput: throughputs.reduce(|a, b| Throughput {
                mmsg_per_s: a.mmsg_per_s + b.mmsg_per_s,
                gb_per_s: a.gb_per_s + b.gb_per_s,
                ..a
            }),
        };
        Self {
            carrier,
            size,
            figures,
            pairs: pairs.len(),
        }
    }

    pub fn heading(&self) -> String {
        let pairs = match self.pairs {
            1 => String::new(),
            pairs => format!(", {pairs} pairs"),
        };
        let titles = self.cells().into_iter().map(|(title, _)| title);
        format!("{}{pairs}\n\n{}", self.carrier, line(titles))
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        let mut cells = vec![("size", size::show(self.size))];
        if let Some(latency) = self.figures.latency {
            let times = [
                ("latency ns", latency.latency_ns),
                ("p50", latency.p50_ns),
                ("p99", latency.p99_ns),
                ("p99.9", latency.p999_ns),
            ];
            cells.extend(times.map(|(title, time)| (title, format!("{time:.0}"))));
        }
        cells.extend(
            self.figures
                .message_ns
                .map(|time| ("message ns", format!("{time:.0}"))),
        );
        if let Some(throughput) = self.figures.throughput {
            cells.push(("Mmsg/s", format!("{:.3}", throughput.mmsg_per_s)));
            cells.push(("GB/s", format!("{:.3}", throughput.gb_per_s)));
        }
        cells
    }
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&line(self.cells().into_iter().map(|(_, cell)| cell)))
    }
}

fn line(cells: impl Iterator<Item: fmt::Display>) -> String {
    cells.map(|cell| format!(" {cell:>WIDTH$}")).collect()
}
