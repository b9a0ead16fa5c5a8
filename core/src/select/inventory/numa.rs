//! How far each NUMA node is from the caller.

use std::collections::{BTreeMap, BTreeSet};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::sysfs::Dir;

/// ACPI's distance from a node to itself, and its usual one to another.
const NEAR: u32 = 10;
const FAR: u32 = 20;

#[derive(Clone, Debug, Default)]
pub(super) struct Numa {
    nodes: BTreeMap<u32, Dir>,
    /// The least distance from any of the caller's nodes.
    distances: BTreeMap<u32, u32>,
}

impl Numa {
    /// Reads the nodes, and places the caller on those whose CPUs it may run on.
    pub fn read(sys: &Dir) -> Self {
        let all = sys.join("devices/system/node");
        let numbered =
            |(name, dir): (String, _)| Some((name.strip_prefix("node")?.parse().ok()?, dir));
        let mut numa = Self {
            nodes: all.children().filter_map(numbered).collect(),
            distances: BTreeMap::new(),
        };
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let mut callers: Vec<_> = (numa.nodes.iter())
            .filter(|(_, dir)| {
                dir.text("cpulist")
                    .is_some_and(|cpus| overlaps(&cpus, &allowed))
            })
            .map(|(&node, _)| node)
            .collect();
        if numa.nodes.is_empty() {
            callers.push(0);
        }
        numa.place_caller(&callers);
        numa
    }

    pub fn place_caller(&mut self, callers: &[u32]) {
        self.distances = callers.iter().map(|&node| (node, NEAR)).collect();
        for dir in callers.iter().filter_map(|node| self.nodes.get(node)) {
            let row = dir.text("distance").unwrap_or_default();
            let row = row.split_whitespace().map_while(|d| d.parse().ok());
            for (&node, distance) in self.nodes.keys().zip(row) {
                let least = self.distances.entry(node).or_insert(distance);
                *least = distance.min(*least);
            }
        }
    }

    /// A kernel without NUMA has no list, and counts as node 0.
    pub fn nodes(&self) -> BTreeSet<u32> {
        match self.nodes.is_empty() {
            true => BTreeSet::from([0]),
            false => self.nodes.keys().copied().collect(),
        }
    }

    pub fn distance(&self, node: Option<u32>) -> u32 {
        let known = node.and_then(|node| self.distances.get(&node));
        known.copied().unwrap_or(FAR)
    }
}

/// Whether a list such as `0-15,32-47` has a CPU of the set.
fn overlaps(list: &str, set: &CpuSet) -> bool {
    list.split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (Ok(first), Ok(last)) = (first.parse(), last.parse::<usize>()) else {
            return false;
        };
        (first..=last.min(CpuSet::MAX_CPU - 1)).any(|cpu| set.is_set(cpu))
    })
}
