//! `c_abi LIBRARY` prints C++ that compiles only if our mirror agrees with that library's headers.

use tautline::providers::{bridge, cxi, efa_direct, mlx5_direct, rdma};
use tautline_abi::libfabric;

const LIBFABRIC: &[&str] = &[
    "rdma/fabric.h",
    "rdma/fi_atomic.h",
    "rdma/fi_cm.h",
    "rdma/fi_collective.h",
    "rdma/fi_ext.h",
    "rdma/fi_tagged.h",
    "rdma/providers/fi_prov.h",
];

fn main() {
    let (headers, conditions): (&[&str], _) = match std::env::args().nth(1).as_deref() {
        Some("verbs") => {
            let union = rdma::abi::SEND_UNION.map(String::from).into();
            (
                &["infiniband/verbs.h"],
                [
                    rdma::abi::c_conditions(),
                    rdma::abi::dma_buf::c_conditions(),
                    union,
                ]
                .concat(),
            )
        }
        Some("mlx5dv") => (&["infiniband/mlx5dv.h"], mlx5_direct::abi::c_conditions()),
        Some("efadv") => (&["infiniband/efadv.h"], efa_direct::abi::c_conditions()),
        Some("libcxi") => (&["time.h", "libcxi.h"], cxi::c_conditions()),
        Some("cuda") => (&["cuda.h"], tautline_cuda::abi::all_conditions()),
        Some("pmix") => (&["pmix.h"], tautline::launch::c_conditions()),
        Some("libfabric-1") => (
            LIBFABRIC,
            [libfabric::c_conditions(1), bridge::c_conditions()].concat(),
        ),
        Some("libfabric-2") => (
            LIBFABRIC,
            [libfabric::c_conditions(2), bridge::c_conditions()].concat(),
        ),
        other => panic!("unknown library {other:?}"),
    };
    print!("{}", tautline_abi::source(headers, &conditions));
}
