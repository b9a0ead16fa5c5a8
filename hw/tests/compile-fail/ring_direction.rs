use tautline_hw::ring::{Consumer, IndexProducer, Producer};

mod mlx5 {
    tautline_hw::provider!(builtin = "mlx5-direct");
}

struct Driver {
    reads_its_sends: Consumer<mlx5::SendQueue>,
    writes_completions: Producer<mlx5::CompletionQueue>,
    has_no_indices: IndexProducer<mlx5::ReceiveQueue>,
}

fn main() {}
