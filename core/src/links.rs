//! The built-in providers as one type.

mod auto;
mod either;
mod sides;

pub use auto::Auto;

either::links! {
    // The Cargo feature that a spec names, a variant, and the driver.
    "ofi" => Bridge(tautline_providers::bridge::Bridge),
    "cxi-direct" => Cxi(crate::Reliable<tautline_providers::cxi::Cxi>),
    "hfi1-direct" => Hfi1(crate::Reliable<tautline_providers::hfi1::Hfi1>),
    "shm" => Shm(tautline_providers::shm::Shm),
    "verbs" => Verbs(tautline_providers::verbs::Verbs),
    "mlx5-direct" => Mlx5Direct(tautline_providers::mlx5_direct::Mlx5Direct),
    "efa-direct" => EfaDirect(crate::Reliable<tautline_providers::efa_direct::EfaDirect>),
    "tcp" => Tcp(tautline_providers::tcp::Tcp),
    "udp" => Udp(crate::Reliable<tautline_providers::udp::Udp>),
    "xdp" => Xdp(crate::Reliable<tautline_providers::xdp::Xdp>),
}
