//! Keeping running actions told of what must halt them. The latch feeds the stream, so a stop waits for no disk.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use countersign_gate::{Authority, Bar, Caller, Clearance, Halted, Halts, Stop};
use countersign_protocol::{Label, Period, Problem, Timestamp};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::{FutureExt, Stream, stream};
use tokio::time::{Instant, sleep_until};

use crate::Engine;
use crate::engine::{LEDGER_DOWN, ledger_down};
use crate::sequencer::{Admission, Lane};
use crate::watchers::{News, Subscription};

/// A watcher hears at least this often, so that it can tell silence from a lost gateway.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// A sequencer that has been at one step for this long is taking no sensor's report.
const STALLED_AFTER: Duration = Duration::from_millis(400);

/// One token's stream of halts.
struct Watch {
    engine: Engine,
    caller: Arc<Caller>,
    news: Subscription,
    bar: Bar,
    expires_at: Timestamp,
    /// A look at the gate that began after the latest change.
    look: Option<BoxFuture<'static, Result<(Bar, Timestamp), Problem>>>,
    has_looked: bool,
    due: Instant,
}

impl Engine {
    /// What must halt the caller's actions: at once on any change, and ten times a second. It ends after a problem.
    pub fn halts(&self, caller: &Arc<Caller>) -> Result<impl Stream<Item = Result<Halts, Problem>> + use<>, Problem> {
        let authority = caller.require_agent()?;
        let mut watch = Watch {
            engine: self.clone(),
            caller: caller.clone(),
            news: self.shared.watchers.subscribe(Some(authority)),
            bar: Bar { stop: self.latched_objection(authority), ended: None },
            expires_at: Timestamp::MAX,
            look: None,
            // Until the first look it has nothing to say, unless that takes so long that the gateway has stalled.
            due: Instant::now()
                + if self.shared.latch.covering(authority).is_some() { Duration::ZERO } else { STALLED_AFTER },
            has_looked: false,
        };
        watch.look_again();
        Ok(stream::unfold(Some(watch), async |watch| {
            let mut watch = watch?;
            let halts = watch.next().await;
            let watch = Some(watch).filter(|_| halts.is_ok());
            Some((halts, watch))
        }))
    }

    /// Whether the caller's allowed action may go on, with any velocity `lasting` from now. Motion that may not is
    /// rolled back.
    pub async fn recheck(
        &self,
        caller: &Arc<Caller>,
        id: Label,
        lasting: Option<Period>,
    ) -> Result<Clearance, Problem> {
        if let Some(objection) = self.latched_objection(caller.require_agent()?) {
            return Ok(Clearance { objection: Some(objection), budget_ms: 0 });
        }
        let own = caller.clone();
        self.run(Lane::of(caller), move |turn| match turn.outage {
            // Nothing can be rolled back just now, and what is not physical needs no rollback.
            Some(_) if turn.gate.is_supervised(&own, &id) => Err(ledger_down()),
            _ => turn.gate.recheck(&own, &id, lasting),
        })
        .await
    }

    /// Halts physical actions from now on, for a gateway that takes no more sensor reports. Others may finish.
    pub fn drain(&self) {
        self.shared.is_draining.store(true, Ordering::Relaxed);
    }

    fn latched_objection(&self, authority: &Authority) -> Option<String> {
        self.shared.latch.covering(authority).as_ref().map(Stop::explanation)
    }
}

impl Watch {
    async fn next(&mut self) -> Result<Halts, Problem> {
        let mut halts = Halts::default();
        loop {
            tokio::select! {
                biased;
                news = self.news.next() => match news {
                    News::Stop(stop) => {
                        self.bar.stop = Some(stop.explanation());
                        self.look_again();
                        break;
                    }
                    News::Halted(halted) => break halts.halted.push(Halted::clone(&halted)),
                    News::Changed => self.look_again(),
                    News::ApprovalClosed(_) => {}
                },
                Some(seen) = OptionFuture::from(self.look.as_mut()) => {
                    (self.look, (self.bar, self.expires_at), self.has_looked) = (None, seen?, true);
                    // A stop may have come and been cleared since the last look.
                    break halts.missed = true;
                }
                () = sleep_until(self.due) => break,
            }
        }
        self.due = Instant::now() + HEARTBEAT;
        if self.look.is_none() && self.engine.now() >= self.expires_at {
            self.look_again();
        }
        let shared = &self.engine.shared;
        let busy_for = shared.progress.busy_for();
        // A gateway that others may have left behind cannot say that nothing bars the agent.
        let is_behind = self.engine.is_out_of_touch() || busy_for > shared.options.takeover_after;
        if self.bar.reason().is_none() && self.engine.is_shared() && is_behind {
            return Err(ledger_down());
        }
        self.engine.check_running()?;
        let stalled = match shared.progress.is_writing() || self.engine.has_other_writer() {
            true => (busy_for > STALLED_AFTER || !self.has_looked).then_some("its ledger is slow to write"),
            false => Some(LEDGER_DOWN),
        };
        let stalled = stalled.or(shared.is_draining.load(Ordering::Relaxed).then_some("it is shutting down"));
        let stalled = stalled.map(|cause| format!("the gateway cannot check motion: {cause}"));
        Ok(Halts { bar: self.bar.clone(), stalled, ..halts })
    }

    fn look_again(&mut self) {
        let (engine, caller) = (self.engine.clone(), self.caller.clone());
        let admission = Admission::urgent(Lane::of(&caller));
        self.look =
            Some(async move { engine.submit(admission, move |turn| turn.gate.bar(&caller)).await?.value }.boxed());
    }
}
