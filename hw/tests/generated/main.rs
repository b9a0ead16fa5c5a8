//! The code that `provider!` generates, run on plain memory.

mod compile_fail;
mod entries;
mod fifo;
mod indexed;
mod mlx5;
mod plain;
mod registers;
mod rings;

mod nics {
    tautline_hw::provider!(path = "tests/generated/nics.toml");
}
