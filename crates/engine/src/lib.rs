//! The running gate: one order for all decisions, each on disk before it is answered.
//!
//! Open an [`Engine`] on a data folder, [`Engine::authenticate`] a credential, and ask with [`Engine::request`]. Only
//! the [`Permit`] that comes back can act.

mod commands;
mod duty;
mod engine;
mod folder;
mod halt_reports;
mod hardware;
mod keys;
mod last_seen;
mod latch;
mod local_stops;
mod permit;
mod relocation;
mod safeguards;
mod secrets;
mod sequencer;
mod signing;
mod stats;
mod upkeep;
mod watchers;
mod workers;

pub use commands::{
    Briefing, Challenge, Cleared, Covers, DecisionCount, DecisionTally, Health, Issued, NewCredential, Overview,
    PasskeyProof, Proof, SignedIn, StopStatus, Stopped,
};
pub use duty::{Duty, Pulse};
pub use engine::{Clock, Engine, OpenError, Options};
pub use folder::{Address, DataFolder, write_private};
pub use hardware::{HardwareConfig, KeyConfig};
pub use local_stops::LocalStops;
pub use permit::{Gated, InProcess, Permit, Running, Ticket};
pub use relocation::{Moved, Relocation};
pub use secrets::Sealed;
pub use signing::public_keys;
pub use stats::Stats;
pub use upkeep::{LedgerConfig, Upkeep};
pub use workers::{Share, dispose, run_large, without_panic};
