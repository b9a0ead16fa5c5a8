//! The program's memory, as links see it.
//!
//! A process has one [`Domain`], which knows every region: memory that is worth pinning because it
//! stays where it is. A link keeps its pins and its peers' permissions in a [`Table`].

mod domain;
mod heap;
mod regions;
mod table;

pub use domain::{Block, Domain};
pub use regions::{Backing, Entry, RegionInfo};
pub use table::Table;
