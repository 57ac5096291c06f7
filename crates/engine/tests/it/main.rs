//! The running gate on a real store, in virtual time.
#![expect(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a test fails by panicking")]

mod cases;
mod history;
mod order;
mod permits;
mod replay;
mod retention;
mod store;
mod supervision;
mod workers;
mod world;
