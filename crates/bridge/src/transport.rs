//! How one token's holder reaches the gate.

use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{Clearance, HaltReport, Halts, Outcome, RequestStatus};
use countersign_protocol::{Code, Label, Period, Problem, State, Timestamp, Token};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

/// The gate's reply to a call.
pub type Reply<'a, T> = BoxFuture<'a, Result<T, Problem>>;

/// All that follows a decision. How the decision is asked for differs by bridge.
pub trait Transport: Send + Sync {
    /// The time. It goes on while the machine sleeps.
    fn now(&self) -> Timestamp;

    /// Taken before the gate is asked.
    fn mark(&self) -> u64;

    /// Whether an ALLOW that was asked for at `mark` can be used with no second look.
    fn is_fresh(&self, mark: u64) -> bool;

    /// How a request stands, once it no longer waits for a person or after `wait`.
    fn status<'a>(&'a self, id: &'a Label, wait: Duration) -> Reply<'a, RequestStatus>;

    /// Whether an allowed request may go on, with any velocity `lasting` from now.
    fn recheck<'a>(&'a self, id: &'a Label, lasting: Option<Period>) -> Reply<'a, Clearance>;

    /// Records an outcome.
    fn finish<'a>(&'a self, id: &'a Label, outcome: Outcome) -> Reply<'a, State>;

    /// Withdraws a request.
    fn cancel<'a>(&'a self, id: &'a Label) -> Reply<'a, State>;

    /// Tells operators whether a halt is confirmed.
    fn report_halt(&self, report: HaltReport) -> Reply<'_, ()>;

    /// Renews the token.
    fn renew(&self) -> Reply<'_, Arc<Token>>;

    /// Opens the token's stream of halts.
    fn halts(&self) -> Reply<'_, BoxStream<'static, Result<Halts, Problem>>>;
}

/// Whether the same call may succeed in a moment.
pub(crate) fn is_passing(problem: &Problem) -> bool {
    matches!(problem.code, Code::TooMany | Code::Unavailable | Code::TimedOut)
}
