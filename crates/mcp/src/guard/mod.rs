//! The gate as a session sees it: the engine itself in the gateway, and its HTTP API in a wrapper.

mod checkpoint;
mod folder;
mod keyring;
mod links;
mod remote;

use std::sync::Arc;

use countersign_bridge::{Gated, Http, Permit, Running, Supervisor, Ticket};
use countersign_engine::{InProcess, Share};
use countersign_gate::{Caller, Outcome, OutcomeStatus, ServerId};
use countersign_protocol::{PolicyDecision, Problem};

pub(crate) use checkpoint::{APPROVAL_TIMEOUT, Kind, LARGE_BYTES, RESUME_TOOL};
pub use checkpoint::{Checkpoint, Listing, Question, Screened};
pub use keyring::Keyring;
pub use remote::Identity;
pub(crate) use remote::Remote;

pub(crate) struct Guard {
    way: Way,
    supervisor: Arc<Supervisor>,
}

enum Way {
    Local(Arc<Checkpoint>, Arc<InProcess>),
    Remote(Arc<Http>),
}

/// Why a request does not run.
pub(crate) struct Refusal {
    /// The decision's `matchedRule`, or one of the constants below.
    pub(crate) rule: String,
    pub(crate) message: String,
    pub(crate) retry_after_ms: Option<u64>,
}

/// A request under way. Dropping it withdraws the request.
pub(crate) struct Run {
    running: Running,
    /// The gate's name for the tool.
    tool: String,
}

impl Refusal {
    pub(crate) const UNAVAILABLE: &str = "gateway_unavailable";
    pub(crate) const HALTED: &str = "halted";

    pub(crate) fn new(rule: &str, message: impl ToString) -> Self {
        Self { rule: rule.into(), message: message.to_string(), retry_after_ms: None }
    }

    pub(crate) fn of(decision: &PolicyDecision) -> Self {
        let grounds = &decision.rationale;
        Self { retry_after_ms: decision.retry_after_ms, ..Self::new(&grounds.matched_rule, grounds.explanation()) }
    }

    fn unavailable(cause: impl ToString) -> Self {
        Self::new(Self::UNAVAILABLE, cause)
    }
}

impl Guard {
    pub(crate) fn local(checkpoint: Arc<Checkpoint>, caller: Arc<Caller>) -> Arc<Self> {
        let transport = InProcess::new(checkpoint.engine.clone(), caller);
        Arc::new(Self { supervisor: Supervisor::new(transport.clone()), way: Way::Local(checkpoint, transport) })
    }

    pub(crate) fn remote(remote: Arc<Remote>) -> Arc<Self> {
        let transport = remote.transport();
        Arc::new(Self { supervisor: Supervisor::new(transport.clone()), way: Way::Remote(transport) })
    }

    /// An agent that holds a key gets a new credential every so often, and the ledger names the one in use.
    pub(crate) fn seen_as(&self, caller: &Arc<Caller>) {
        if let Way::Local(_, transport) = &self.way {
            transport.seen_as(caller);
        }
    }

    /// Whether other tokens reach the same servers, under the same secrets.
    pub(crate) fn shares_servers(&self) -> bool {
        matches!(self.way, Way::Local(..))
    }

    /// Whether it stands for a token in the gateway that can never act again.
    pub(crate) async fn is_spent(&self) -> bool {
        matches!(&self.way, Way::Local(checkpoint, own) if checkpoint.is_spent(&own.caller()).await == Ok(true))
    }

    /// The threads for work on something large that this token has sent.
    pub(crate) fn heavy_share(&self) -> Share {
        match &self.way {
            Way::Local(_, own) => Share::heavy(&own.caller()),
            Way::Remote(_) => Share::own(),
        }
    }

    /// Which items of a list the client may be shown. A list of tools is also compared with the pins.
    pub(crate) async fn screen(&self, listing: Listing) -> Result<Screened, Refusal> {
        let screened = match &self.way {
            Way::Local(checkpoint, own) => {
                checkpoint.screen(&own.caller(), ServerId::configured(listing.server.label()), listing).await
            }
            Way::Remote(gateway) => gateway.post("/v1/mcp/lists", &listing).await,
        };
        screened.map_err(Refusal::unavailable)
    }

    /// Asks the gate.
    pub(crate) async fn ask(self: &Arc<Self>, question: Question) -> Result<Gated, Refusal> {
        // A task of its own, so that a decision that nobody waits for any more is withdrawn, not left open.
        let (guard, unsettled) = (self.clone(), self.supervisor.hold_open());
        let asking = tokio::spawn(async move {
            let (_unsettled, question) = (unsettled, Arc::new(question.with_links(guard.heavy_share()).await?));
            guard.supervisor.ask(|| guard.decide(&question)).await
        });
        asking.await.map_err(Refusal::unavailable)?.map_err(Refusal::unavailable)
    }

    /// Returns when every request has had its end recorded.
    pub(crate) async fn settled(&self) {
        self.supervisor.settled().await;
    }

    async fn decide(&self, question: &Arc<Question>) -> Result<PolicyDecision, Problem> {
        match &self.way {
            Way::Local(checkpoint, own) => {
                checkpoint.decide_for(&own.caller(), ServerId::configured(question.server.label()), question).await
            }
            Way::Remote(gateway) => gateway.post("/v1/mcp/calls", question).await,
        }
    }
}

/// Waits for the people's answer, however long that takes.
pub(crate) async fn approved(ticket: Ticket) -> Result<Permit, Refusal> {
    match ticket.decided().await.map_err(Refusal::unavailable)? {
        Gated::Allowed(permit) => Ok(permit),
        other => Err(Refusal::of(other.decision())),
    }
}

impl Run {
    /// Uses the ALLOW, unless a stop, a revocation or the end of its budget has come first.
    pub(crate) async fn begin(permit: Permit, tool: String) -> Result<Self, Refusal> {
        permit.begin().await.map(|running| Self { running, tool }).map_err(|why| Refusal::new("lapsed", why))
    }

    /// Returns when the request must be cancelled. MCP has no way for a server to say that it has been.
    pub(crate) async fn halted(&mut self) -> Refusal {
        Refusal::new(Refusal::HALTED, self.running.halted_unconfirmed(&self.tool).await)
    }

    /// Records the outcome. If that fails the effect has happened all the same, so its result is not withheld.
    pub(crate) async fn finish(self, failure: Option<String>) {
        let status = if failure.is_some() { OutcomeStatus::Failed } else { OutcomeStatus::Completed };
        let request = self.running.decision().request_id.clone();
        if let Err(error) = self.running.finish(Outcome { status, message: failure, result: None }).await {
            tracing::warn!(%error, %request, "the outcome of a call was not recorded");
        }
    }
}
