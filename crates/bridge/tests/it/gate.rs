//! A transport whose answers the test chooses.

use std::sync::Arc;
use std::time::Duration;

use countersign_bridge::{Gated, Permit, Reply, Supervisor, Transport};
use countersign_gate::{Clearance, HaltReport, Halts, Outcome, RequestStatus};
use countersign_protocol::{Code, Id, Label, Period, Problem, State, Timestamp, Token};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};

pub(crate) const BUDGET: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Gate {
    started: Instant,
    script: Arc<Mutex<Script>>,
}

#[derive(Default)]
struct Script {
    requests: u32,
    calls: Vec<String>,
    next: Halts,
    objection: Option<String>,
    refusal: Option<Code>,
    is_frozen: bool,
    spoke_at: Option<Instant>,
}

impl Gate {
    pub(crate) fn start() -> (Self, Arc<Supervisor>) {
        let gate = Self { started: Instant::now(), script: Arc::default() };
        (gate.clone(), Supervisor::new(Arc::new(gate)))
    }

    pub(crate) fn permit(&self, supervisor: &Arc<Supervisor>, is_physical: bool) -> Permit {
        self.script.lock().requests += 1;
        let allow = json!({
            "$schema": "", "decisionId": Id::default(), "requestId": self.script.lock().requests.to_string(),
            "timestamp": self.now(), "decision": "ALLOW", "tier": 0, "physical": is_physical,
            "rationale": { "matchedRule": "within_limits" },
            "executionBudget": { "maxDuration_ms": BUDGET.as_millis() as u64, "interruptible": true },
        });
        match supervisor.gated(serde_json::from_value(allow).unwrap(), Some(supervisor.mark()), ()) {
            Gated::Allowed(permit) => permit,
            _ => panic!("an ALLOW gave no permit"),
        }
    }

    /// The next message on the stream.
    pub(crate) fn say(&self, halts: Halts) {
        self.script.lock().next = halts;
    }

    /// The answer to rechecks from now on.
    pub(crate) fn object(&self, why: &str) {
        self.script.lock().objection = Some(why.into());
    }

    /// Ends the stream, and refuses a new one.
    pub(crate) fn refuse(&self, code: Option<Code>) {
        self.script.lock().refusal = code;
    }

    /// Returns when it last spoke.
    pub(crate) fn freeze(&self) -> Instant {
        let mut script = self.script.lock();
        script.is_frozen = true;
        script.spoke_at.unwrap()
    }

    pub(crate) fn calls(&self) -> Vec<String> {
        self.script.lock().calls.clone()
    }

    fn answer<T: Send + 'static>(&self, call: impl Into<String>, value: T) -> Reply<'static, T> {
        self.script.lock().calls.push(call.into());
        async { Ok(value) }.boxed()
    }

    async fn speak(&self) -> Result<Halts, Problem> {
        sleep(Duration::from_millis(100)).await;
        if self.script.lock().is_frozen {
            std::future::pending::<()>().await;
        }
        let mut script = self.script.lock();
        script.spoke_at = Some(Instant::now());
        let refusal = script.refusal.map(|code| Err(Problem::new(code, "refused")));
        refusal.unwrap_or_else(|| Ok(std::mem::take(&mut script.next)))
    }
}

impl Transport for Gate {
    fn now(&self) -> Timestamp {
        Timestamp::default() + Period::millis(self.mark())
    }

    fn mark(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn is_fresh(&self, mark: u64) -> bool {
        mark == self.mark()
    }

    fn status<'a>(&'a self, _: &'a Label, _: Duration) -> Reply<'a, RequestStatus> {
        async { Err(Problem::new(Code::NotFound, "nothing waits")) }.boxed()
    }

    fn recheck<'a>(&'a self, _: &'a Label, _: Option<Period>) -> Reply<'a, Clearance> {
        let objection = self.script.lock().objection.clone();
        self.answer("recheck", Clearance { objection, budget_ms: BUDGET.as_millis() as u64 })
    }

    fn finish<'a>(&'a self, _: &'a Label, _: Outcome) -> Reply<'a, State> {
        self.answer("finish", State::Failed)
    }

    fn cancel<'a>(&'a self, _: &'a Label) -> Reply<'a, State> {
        self.answer("cancel", State::Failed)
    }

    fn report_halt(&self, HaltReport { what, confirmed }: HaltReport) -> Reply<'_, ()> {
        self.answer(format!("{what}: {confirmed}"), ())
    }

    fn renew(&self) -> Reply<'_, Arc<Token>> {
        async { Err(Problem::new(Code::Forbidden, "it is not renewable")) }.boxed()
    }

    fn halts(&self) -> Reply<'_, BoxStream<'static, Result<Halts, Problem>>> {
        let messages = stream::unfold(self.clone(), async |gate| Some((gate.speak().await, gate)));
        async { Ok(messages.boxed()) }.boxed()
    }
}
