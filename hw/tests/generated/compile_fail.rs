//! Misuse must fail to compile, with a readable message. `TRYBUILD=overwrite` rewrites the snapshots.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile-fail/*.rs");
}
