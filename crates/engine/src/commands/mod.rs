//! The commands that need more than one step in the order. For the rest, see [`crate::Engine::read`] and `write`.

mod approvals;
mod asking;
mod decisions;
mod evidence;
mod identity;
mod intents;
mod ledger;
mod oversight;
mod pruning;
mod stops;
mod supervision;

pub use approvals::Covers;
pub use identity::{Challenge, Issued, NewCredential, PasskeyProof, Proof, SignedIn};

pub use ledger::Health;
pub use oversight::{Briefing, DecisionCount, DecisionTally, Overview};
pub use stops::{Cleared, StopStatus, Stopped};
