//! Spreading a host's ranks over its equal NICs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use super::port::Port;
use super::sysfs::Dir;

/// Where launchers put a process's rank on its host. An inner launcher's comes before Slurm's.
const LOCAL_RANK: [&str; 7] = [
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
];

/// Puts this rank's port first among equals, and the rest in turn after it.
pub(super) fn spread(equals: &mut [&Port], sys: &Dir, variables: &BTreeMap<String, String>) {
    let rank = LOCAL_RANK
        .iter()
        .find_map(|name| variables.get(*name)?.parse::<u32>().ok());
    let (Some(rank), 2..) = (rank.map(|rank| rank as usize), equals.len()) else {
        return;
    };
    let gpu = gpu_of(rank, sys, variables);
    // Two devices are nearer the more PCI bridges they have in common.
    let nearness = |port: &Port| {
        let (gpu, nic) = (
            gpu.as_ref()?,
            port.dir.as_ref()?.0.join("device").canonicalize().ok()?,
        );
        Some(nic.iter().zip(gpu).take_while(|(a, b)| a == b).count())
    };
    equals.sort_by_cached_key(|port| Reverse(nearness(port)));
    let best = nearness(equals[0]);
    let nearest = 1 + equals[1..]
        .iter()
        .take_while(|port| nearness(port) == best)
        .count();
    // The second term keeps it even when a launcher deals ranks to the sockets in turn.
    equals[..nearest].rotate_left((rank + rank / nearest) % nearest);
}

/// The place in the PCI tree of the GPU that a rank customarily takes.
fn gpu_of(rank: usize, sys: &Dir, variables: &BTreeMap<String, String>) -> Option<PathBuf> {
    let drivers = ["nvidia", "amdgpu"].map(|driver| sys.join("bus/pci/drivers").join(driver));
    let gpus = Vec::from_iter(
        drivers
            .iter()
            .flat_map(Dir::children)
            .filter(|(name, _)| name.contains(':')),
    );
    let visible = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
        .iter()
        .find_map(|name| variables.get(*name));
    let ordinal: usize = match visible {
        Some(list) => list
            .split(',')
            .nth(rank % list.split(',').count())?
            .trim()
            .parse()
            .ok()?,
        None => rank.checked_rem(gpus.len())?,
    };
    gpus.get(ordinal)?.1.0.canonicalize().ok()
}
