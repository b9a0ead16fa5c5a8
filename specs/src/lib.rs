//! Tautline's provider descriptors, with their schema and validator.
