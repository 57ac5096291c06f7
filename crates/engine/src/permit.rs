//! The life cycle of an action, for a caller in the engine's own process.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use countersign_bridge::{Reply, Supervisor, Transport};
use countersign_gate::{Caller, Clearance, HaltReport, Halts, Outcome, Renewal, RequestStatus, Submission};
use countersign_protocol::{Label, Period, Problem, SintRequest, State, Timestamp, Token};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;

use crate::Engine;
use crate::engine::unavailable;

/// What a request came to.
pub type Gated = countersign_bridge::Gated<Submission>;
/// A request that waits for a person.
pub type Ticket = countersign_bridge::Ticket<Submission>;
/// The right to carry out one action, once.
pub type Permit = countersign_bridge::Permit<Submission>;
/// An action under way.
pub type Running = countersign_bridge::Running<Submission>;

/// The transport of one token's holder in this process.
pub struct InProcess {
    engine: Engine,
    caller: Mutex<Arc<Caller>>,
}

impl Engine {
    /// Asks the gate, for a caller that will act through the permit.
    pub async fn request(&self, caller: &Arc<Caller>, request: SintRequest) -> Result<Gated, Problem> {
        self.request_prepared(caller, self.prepare(caller, request, None)?).await
    }

    /// The same, after [`Engine::prepare`].
    pub async fn request_prepared(&self, caller: &Arc<Caller>, submission: Submission) -> Result<Gated, Problem> {
        self.request_all(caller, vec![submission]).await?.pop().ok_or_else(|| unavailable("no answer"))
    }

    /// The same for several requests, in their order.
    pub async fn request_all(&self, caller: &Arc<Caller>, submissions: Vec<Submission>) -> Result<Vec<Gated>, Problem> {
        let supervisor = self.supervisor(caller);
        let (mark, answers) = (supervisor.mark(), self.ask(caller, submissions).await?);
        let gated = answers.into_iter().map(|(submission, answer)| {
            Ok(supervisor.gated(self.decision(&submission, answer?)?, Some(mark), submission))
        });
        gated.collect()
    }

    pub(crate) fn supervisor(&self, caller: &Arc<Caller>) -> Arc<Supervisor> {
        Supervisor::passive(InProcess::new(self.clone(), caller.clone()))
    }
}

impl InProcess {
    /// The transport of an agent.
    pub fn new(engine: Engine, caller: Arc<Caller>) -> Arc<Self> {
        Arc::new(Self { engine, caller: caller.into() })
    }

    /// The credential that the token was last seen under.
    pub fn caller(&self) -> Arc<Caller> {
        self.caller.lock().clone()
    }

    /// An agent that holds a key gets a new credential every so often, and the ledger names the one in use.
    pub fn seen_as(&self, caller: &Arc<Caller>) {
        *self.caller.lock() = caller.clone();
    }
}

impl Transport for InProcess {
    fn now(&self) -> Timestamp {
        self.engine.now()
    }

    fn mark(&self) -> u64 {
        self.engine.shared.halts.load(Ordering::SeqCst)
    }

    fn is_fresh(&self, mark: u64) -> bool {
        self.mark() == mark && !self.engine.shared.may_be_deposed()
    }

    fn status<'a>(&'a self, id: &'a Label, wait: Duration) -> Reply<'a, RequestStatus> {
        async move { self.engine.status(&self.caller(), id, None, State::Escalating, wait).await }.boxed()
    }

    fn recheck<'a>(&'a self, id: &'a Label, lasting: Option<Period>) -> Reply<'a, Clearance> {
        async move { self.engine.recheck(&self.caller(), id.clone(), lasting).await }.boxed()
    }

    fn finish<'a>(&'a self, id: &'a Label, outcome: Outcome) -> Reply<'a, State> {
        async move { self.engine.finish(&self.caller(), id.clone(), outcome).await }.boxed()
    }

    fn cancel<'a>(&'a self, id: &'a Label) -> Reply<'a, State> {
        async move { self.engine.cancel(&self.caller(), id.clone()).await }.boxed()
    }

    fn report_halt(&self, report: HaltReport) -> Reply<'_, ()> {
        async move { self.engine.report_halt(&self.caller(), &report) }.boxed()
    }

    fn renew(&self) -> Reply<'_, Arc<Token>> {
        async { self.engine.renew(&self.caller(), Renewal::default()).await }.boxed()
    }

    fn halts(&self) -> Reply<'_, BoxStream<'static, Result<Halts, Problem>>> {
        async { Ok(self.engine.halts(&self.caller())?.boxed()) }.boxed()
    }
}
