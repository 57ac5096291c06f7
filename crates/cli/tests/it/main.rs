//! Tests of the real binary, over HTTP and through its commands.
#![expect(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic, reason = "a test fails by panicking")]

mod api;
mod commands;
mod console;
mod demo;
mod evidence;
mod hints;
mod intents;
mod losses;
mod mcp;
mod passkeys;
mod peers;
mod policies;
mod ros2;
mod serving;
mod stops;
mod support;
