//! What the actions of one token share: its line to the gate, its renewal, and the stream that ends them.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{HaltReport, RequestStatus};
use countersign_protocol::{Code, Label, Period, PolicyDecision, Problem, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::follow::Listeners;
use crate::{Condition, Gated, Transport};

const RENEW_AGAIN: Period = Period::seconds(1);

/// A halt that is confirmed within this time is not reported. One that is not is reported this often, so that a gateway
/// that has restarted hears of it too.
const CONFIRMATION_DUE: Duration = Duration::from_millis(100);
const REPORT_EVERY: Duration = Duration::from_secs(1);

/// Sees the actions of one token through.
pub struct Supervisor {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) listeners: Mutex<Listeners>,
    pub(crate) condition: watch::Sender<Condition>,
    /// Rises whenever the end of a running action may have been missed.
    pub(crate) missed: watch::Sender<u64>,
    /// Has a receiver for each request whose end is not yet on the record. `None` leaves that to the caller.
    pub(crate) unsettled: Option<watch::Sender<()>>,
    renew_at: Mutex<Timestamp>,
}

/// How things stood before the gate was asked.
#[derive(Clone, Copy)]
pub struct Mark {
    pub(crate) at: Timestamp,
    transport: u64,
    news: u64,
}

impl Supervisor {
    /// For a bridge. It keeps the token renewed, and withdraws any request that is dropped before its end.
    pub fn new(transport: Arc<dyn Transport>) -> Arc<Self> {
        Self::with(transport, Some(watch::Sender::new(())), Timestamp::default())
    }

    /// For a caller whose requests outlast it: it renews nothing, and withdraws nothing.
    pub fn passive(transport: Arc<dyn Transport>) -> Arc<Self> {
        Self::with(transport, None, Timestamp::MAX)
    }

    fn with(transport: Arc<dyn Transport>, unsettled: Option<watch::Sender<()>>, renew_at: Timestamp) -> Arc<Self> {
        let (listeners, condition, missed) = Default::default();
        Arc::new(Self { transport, listeners, condition, missed, unsettled, renew_at: renew_at.into() })
    }

    /// Asks the gate by `decide`. A token that has expired, as it does while a machine sleeps, is renewed if it may be.
    pub async fn ask<F>(self: &Arc<Self>, decide: impl Fn() -> F) -> Result<Gated, Problem>
    where
        F: Future<Output = Result<PolicyDecision, Problem>>,
    {
        self.keep_alive().await;
        let (mut mark, mut decision) = (self.mark(), decide().await?);
        if decision.rationale.matched_rule == "token_expired" && self.renew().await {
            (mark, decision) = (self.mark(), decide().await?);
        }
        Ok(self.gated(decision, Some(mark), ()))
    }

    /// For a caller that asks the gate itself: take it before, and give it to [`Self::gated`].
    pub fn mark(&self) -> Mark {
        Mark { at: self.transport.now(), transport: self.transport.mark(), news: self.listeners.lock().news }
    }

    /// What a decision on `action` comes to. It must be on disk, and no other permit may have come of it. With no
    /// mark, a permit is checked again when it is used.
    pub fn gated<A>(self: &Arc<Self>, decision: PolicyDecision, mark: Option<Mark>, action: A) -> Gated<A> {
        Gated::new(self, decision, mark, action)
    }

    /// How a request stands now.
    pub async fn status(&self, id: &Label) -> Result<RequestStatus, Problem> {
        self.transport.status(id, Duration::ZERO).await
    }

    /// Renews the token halfway through its life, so that its expiry cuts short no action and no wait.
    pub async fn keep_alive(&self) {
        if self.is_renewal_due() {
            // Whoever comes meanwhile goes on under the token as it is.
            *self.renew_at.lock() = self.transport.now() + RENEW_AGAIN;
            self.renew().await;
        }
    }

    /// Shows operators that `what` has not confirmed its halt, for as long as `confirmation` takes.
    pub async fn pursue<T>(&self, what: &str, confirmation: impl Future<Output = T>) -> T {
        let mut confirmation = pin!(confirmation);
        if let Ok(value) = timeout(CONFIRMATION_DUE, &mut confirmation).await {
            return value;
        }
        let keep_reporting = async {
            loop {
                self.report_halt(what, false).await;
                sleep(REPORT_EVERY).await;
            }
        };
        let value = tokio::select! {
            value = confirmation => value,
            never = keep_reporting => never,
        };
        self.report_halt(what, true).await;
        value
    }

    /// Returns when every request has had its end recorded.
    pub async fn settled(&self) {
        if let Some(unsettled) = &self.unsettled {
            unsettled.closed().await;
        }
    }

    /// Keeps [`Self::settled`] waiting for as long as it is held.
    pub fn hold_open(&self) -> Option<watch::Receiver<()>> {
        self.unsettled.as_ref().map(watch::Sender::subscribe)
    }

    pub(crate) async fn report_halt(&self, what: &str, confirmed: bool) {
        let reported = self.transport.report_halt(HaltReport { what: what.into(), confirmed }).await;
        let _ = reported.inspect_err(|problem| tracing::warn!(%problem, what, confirmed, "a halt was not reported"));
    }

    pub(crate) fn is_fresh(&self, mark: Mark) -> bool {
        self.listeners.lock().news == mark.news && self.transport.is_fresh(mark.transport)
    }

    pub(crate) fn is_renewal_due(&self) -> bool {
        let renew_at = *self.renew_at.lock();
        renew_at != Timestamp::MAX && self.transport.now() >= renew_at
    }

    async fn renew(&self) -> bool {
        let (renewed, now) = (self.transport.renew().await, self.transport.now());
        *self.renew_at.lock() = match &renewed {
            Ok(token) if Some(token.expires_at) >= token.extensions.renew_until => Timestamp::MAX,
            Ok(token) => now + Period::millis(token.expires_at.since(now).as_millis() / 2).max(Period::millis(100)),
            Err(problem) if problem.code == Code::Forbidden => Timestamp::MAX,
            Err(_) => now + RENEW_AGAIN,
        };
        renewed.is_ok()
    }
}
