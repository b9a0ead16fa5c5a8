//! The tautline command: query providers, check specs and links, and measure speed.

fn main() {}
