//! Prints C source that checks the mirror against libfabric's headers.

fn main() {
    print!("{}", tautline_ofi_abi::c_assertions());
}
