//! The deciding core: (state, input, time) to (decision, events). It reads no clock, draws no randomness and does no I/O.
//!
//! A command looks at the state and records facts. Only folding a fact changes the state, so the same fold serves a
//! live gate, a restart and an audit.

pub mod glob;
pub mod policy;

mod approvals;
mod assessment;
mod attenuation;
mod authority;
mod csml;
mod decide;
mod evaluation;
mod fact;
mod gate;
mod hints;
mod identity;
mod intents;
mod keys;
mod learn;
mod mask;
mod memory;
mod path;
mod physics;
mod pins;
mod refusal;
mod replay;
mod requests;
mod retention;
mod ros;
mod safeguards;
mod scope;
mod sensors;
mod state;
mod stops;
mod supervision;
mod trial;
mod upkeep;

pub use approvals::{
    ApprovalStatus, Background, Ballot, CheckedBallot, Choice, GrantTerms, GrantView, LeaseView, PendingApproval,
    QueueEntry, Tally, VoteView, Waiting,
};
pub use assessment::{Assessment, Submission};
pub use authority::Authority;
pub use csml::{ScoreReport, ScoreView, Terms};
pub use decide::{Answer, Decided};
pub use evaluation::Inputs;
pub use fact::{Draft, event_types};
pub use gate::{Gate, Notice};
pub use hints::{Hints, IntentBrief, Objection};
pub use identity::{
    Caller, CheckedDelegation, CheckedSpec, Enrolment, NewOperator, OperatorView, Principal, Renewal, Revocation,
    Subject, TokenStatus, TokenView, check_delegation, check_spec,
};
pub use intents::{
    Acceptance, Account, Acknowledgement, Basis, Conclusion, Confidence, ContractMade, Deal, Ending, FaultCode, Heard,
    IntentFault, IntentKey, Kept, KnownPeer, Minutes, Noted, Obstacle, OpenContract, OpenIntent, Peer, Person, PlanRef,
    Posed, Progress, Prospect, Question, ReceiptRecorded, Reckoning, Refused, Registered, Side, Stage, Swarm,
};
pub use learn::{Learner, LeftOut, Proposal};
pub use mask::KeyedHash;
pub use memory::Journal;
pub use path::resolve as resolve_path;
pub use physics::{Gauge, MapView, MotionView, check_limits};
pub use pins::{Difference, Offer, PinStatus, Review, ReviewStatus, ServerId, ToolChange};
pub use refusal::{Reason, Refusal};
pub use replay::{Change, Replay, Replayed, Ruling, Unknown};
pub use requests::{Effect, Outcome, OutcomeStatus, RequestStatus, Standing};
pub use retention::{Aged, Episode, Hold, HoldTerms, Pruned, Retention, Sweep};
pub use safeguards::Safeguard;
pub use sensors::SensorReport;
pub use state::State;
pub use stops::{ClearRequest, Stop, StopRequest};
pub use supervision::{Bar, Clearance, HaltReport, Halted, Halts, Unconfirmed};
pub use trial::Trial;
pub use upkeep::Condition;
