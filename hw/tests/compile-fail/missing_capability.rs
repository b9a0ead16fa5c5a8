use tautline_descriptor::native;

mod mlx5 {
    tautline_hw::provider!(builtin = "mlx5-direct");
}

fn needs_hardware_matching<P: native::Tagged + native::KernelBypass>() {}

fn main() {
    needs_hardware_matching::<mlx5::Provider>();
}
