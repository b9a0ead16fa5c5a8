//! Tautline's built-in providers, one Cargo feature each.
//!
//! A provider is one spec and one module. It moves bytes, and cannot see the engine.

#[cfg(feature = "rdma")]
#[doc(hidden)]
pub mod rdma;

#[cfg(feature = "ofi")]
pub mod bridge;
#[cfg(feature = "cxi-direct")]
pub mod cxi;
#[cfg(feature = "efa-direct")]
pub mod efa_direct;
#[cfg(feature = "hfi1-direct")]
pub mod hfi1;
#[cfg(feature = "mlx5-direct")]
pub mod mlx5_direct;
#[cfg(feature = "shm")]
pub mod shm;
#[cfg(feature = "tcp")]
pub mod tcp;
#[cfg(feature = "udp")]
pub mod udp;
#[cfg(feature = "verbs")]
pub mod verbs;
#[cfg(feature = "verbs")]
pub mod verbs_ud;
#[cfg(feature = "xdp")]
pub mod xdp;

tautline_macros::builtin_registry!(tautline_transport);
