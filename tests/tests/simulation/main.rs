//! The reliability layer: under the real engine in simulation, and over real UDP sockets.

mod chaos;
mod mangled_sessions;
mod paths;
mod situations;
mod sockets;
mod whole_api;

#[global_allocator]
static HEAP: tautline_tests::simulation::heap::Counting =
    tautline_tests::simulation::heap::Counting;
