//! The program's memory, as links see it.
//!
//! A process has one [`Domain`], which knows every region: memory that is worth pinning because it
//! stays where it is. Of other memory, the kernel says when it goes. A link keeps its pins and its
//! peers' permissions in a [`Table`], and perhaps in [`Sources`].

mod cache;
mod domain;
mod heap;
mod monitor;
mod regions;
mod sources;
mod table;
#[cfg(test)]
mod tests;

pub use domain::{Block, DmaBufExporter, Domain};
pub use regions::{Backing, Entry, RegionInfo};
pub use sources::Sources;
pub use table::Table;
