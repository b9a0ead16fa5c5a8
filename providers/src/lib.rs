//! Tautline's built-in providers, one Cargo feature each.
