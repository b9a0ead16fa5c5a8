//! Prints C source that checks the mirror against libfabric's headers.

fn main() {
    print!("{}", tautline_libfabric::c_assertions());
}
