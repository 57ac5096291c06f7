//! Stopping. A stop takes effect first and is recorded after.

use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{Caller, ClearRequest, Gate, HaltReport, Stop, StopRequest, Unconfirmed};
use countersign_protocol::{Did, Id, Problem};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::engine::{ledger_down, overloaded, unavailable};
use crate::keys::fresh_id;
use crate::sequencer::{Admission, Lane};
use crate::watchers::News;
use crate::{Engine, Share};

/// How long a stop waits for the ledger, and then for the latch file. It holds from the start, whatever they do.
const DISK_PATIENCE: Duration = Duration::from_millis(400);

/// A sequencer that has been at one step for this long is not waited for at all.
const LONG_STEP: Duration = Duration::from_millis(200);

/// Whoever waits for a stop is told from the latch if the gate has not answered by now.
const LATCH_PATIENCE: Duration = Duration::from_millis(50);

/// A stop that holds.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stopped {
    pub stopped: bool,
    /// Null for an agent's stop that one which it has just made stands for.
    pub stop_id: Option<Id>,
    /// Whom it covers, with their descendants. Null for everything.
    #[serde(rename = "agentDID")]
    pub agent_did: Option<Did>,
    /// It is in the ledger. If not, it will be the first event once the ledger can be written.
    pub recorded: bool,
    /// It will outlast a restart.
    pub durable: bool,
    /// It binds every gateway of the ledger. If not, the database is out of reach, and it binds this one for now.
    pub everywhere: bool,
    /// How many live tokens it covers, if that is known. It also covers those issued while it holds.
    pub tokens: Option<usize>,
}

/// The stops that hold.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StopStatus {
    pub stopped: bool,
    pub stops: Vec<Stop>,
    /// How many more there are. The list has only so many of those that one tree's agents have made.
    #[serde(default)]
    pub unlisted: usize,
    /// What was told to halt, by a stop or otherwise, and may still be moving.
    #[serde(default)]
    pub unconfirmed: Vec<Unconfirmed>,
}

/// What a clear did.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cleared {
    /// How many stops were cleared.
    pub cleared: usize,
    /// Those that still hold.
    #[serde(flatten)]
    pub remaining: StopStatus,
}

impl StopStatus {
    fn of(gate: &Gate, caller: &Caller) -> Self {
        let stops = gate.stops(caller);
        Self { unlisted: gate.unlisted_stops(caller, &stops), unconfirmed: gate.unconfirmed(caller), ..stops.into() }
    }
}

impl From<Vec<Stop>> for StopStatus {
    fn from(stops: Vec<Stop>) -> Self {
        Self { stopped: !stops.is_empty(), stops, unlisted: 0, unconfirmed: Vec::new() }
    }
}

impl Engine {
    /// Stops agents. It works when the queue is full and when the ledger is down.
    pub async fn stop(&self, caller: &Arc<Caller>, request: StopRequest) -> Result<Stopped, Problem> {
        // A task of its own, so that a caller who hangs up cannot leave a stop half made.
        let (engine, caller) = (self.clone(), caller.clone());
        tokio::spawn(async move { engine.make_stop(caller, request).await }).await.map_err(unavailable)?
    }

    /// Clears stops.
    pub async fn clear_stops(&self, caller: &Arc<Caller>, request: ClearRequest) -> Result<Cleared, Problem> {
        let clear = self.write(caller, move |gate, caller| {
            let before = gate.stops(caller);
            Ok((gate.clear_stop(caller, &request)?, before, StopStatus::of(gate, caller)))
        });
        let (cleared, before, remaining) = clear.await?;
        self.shared.halt_reports.forget(&before, &remaining.stops);
        Ok(Cleared { cleared, remaining: self.with_reports(caller, remaining) })
    }

    /// For an operator: every stop on one agent, and every halt that is not confirmed.
    pub async fn stops_of(&self, caller: &Arc<Caller>, agent: Did) -> Result<StopStatus, Problem> {
        let look =
            self.read(caller, move |gate, caller| Ok((gate.stops_of(caller, &agent)?, StopStatus::of(gate, caller))));
        let (stops, all) = look.await?;
        Ok(StopStatus { unconfirmed: self.with_reports(caller, all).unconfirmed, ..stops.into() })
    }

    /// Takes a bridge's word on a halt that it pursues.
    pub fn report_halt(&self, caller: &Caller, report: &HaltReport) -> Result<(), Problem> {
        caller.require_agent().map(|authority| self.shared.halt_reports.take(authority, report, self.now()))
    }

    /// The stops that the caller may see, waiting up to `wait` for there to be one.
    pub async fn stops(&self, caller: &Arc<Caller>, wait: Duration) -> Result<StopStatus, Problem> {
        let (mut news, deadline) = (self.shared.watchers.subscribe(caller.authority()), Instant::now() + wait);
        loop {
            let (status, is_sure) = tokio::select! {
                biased;
                known = self.known_stops(caller) => known?,
                latched = self.latched_stops(caller) => (self.with_reports(caller, latched.into()), false),
            };
            if status.stopped || (is_sure && Instant::now() >= deadline) {
                return Ok(status);
            }
            if Instant::now() >= deadline {
                return Err(ledger_down());
            }
            // Its holder must hear even of a stop that is cleared before the gate is asked again.
            if let Some(News::Stop(stop)) = news.wait_for(deadline, |news| matches!(news, News::Stop(_))).await
                && stop.ended_token.is_none()
            {
                return Ok(self.with_reports(caller, vec![Stop::clone(&stop)].into()));
            }
        }
    }

    /// Adds what bridges have reported.
    fn with_reports(&self, caller: &Caller, mut status: StopStatus) -> StopStatus {
        self.shared.halt_reports.add_to(&mut status.unconfirmed, caller.authority(), &status.stops, self.now());
        status
    }

    /// The stops that the gate has, and whether there can be no others.
    async fn known_stops(&self, caller: &Arc<Caller>) -> Result<(StopStatus, bool), Problem> {
        let (own, admission) = (caller.clone(), self.shared.queue.admit(Lane::of(caller), 1).ok_or_else(overloaded)?);
        let look = self.submit(admission.queued(), move |turn| (StopStatus::of(turn.gate, &own), turn.is_current));
        let done = look.await?;
        let (status, is_current) = done.value;
        Ok((self.with_reports(caller, status), is_current && done.committed))
    }

    /// Returns once the latch has stops for the caller, so that a store that hangs cannot hide them.
    async fn latched_stops(&self, caller: &Caller) -> Vec<Stop> {
        loop {
            // An operator is to see every stop, so the gate gets longer.
            sleep(if caller.authority().is_some() { LATCH_PATIENCE } else { DISK_PATIENCE }).await;
            let mut stops = self.shared.latch.stops();
            stops.retain(|stop| stop.ended_token.is_none() && caller.authority().is_none_or(|own| stop.covers(own)));
            if !stops.is_empty() {
                return stops;
            }
        }
    }

    async fn make_stop(&self, caller: Arc<Caller>, request: StopRequest) -> Result<Stopped, Problem> {
        let lane = Lane::of(&caller);
        if let Some(stop) = Stop::by_operator(&caller, &request, fresh_id(), self.now()) {
            return Ok(self.engage(lane, stop).await);
        }
        let agent_did = request.agent_did.clone().or(Some(caller.did().clone()));
        let planned = self
            .submit(Admission::urgent(lane), move |turn| {
                (turn.gate.plan_own_stop(&caller, &request, turn.outage.is_none()), turn.outage.is_none())
            })
            .await?;
        let recorded = planned.committed && planned.value.1;
        Ok(match planned.value.0? {
            Some(stop) => self.engage(lane, stop).await,
            None => {
                let (durable, everywhere) =
                    (recorded || self.save_latch(lane, None).await, recorded || !self.is_shared());
                Stopped { stopped: true, stop_id: None, agent_did, recorded, durable, everywhere, tokens: None }
            }
        })
    }

    async fn engage(&self, lane: Lane, stop: Stop) -> Stopped {
        let (id, agent_did) = (self.shared.latch.engage(stop.clone()), stop.agent_did.clone());
        self.shared.announce_stop(&stop);
        // The sequencer takes the latch before any job, so this one only has to come after.
        let reach = self.submit(Admission::urgent(lane), move |turn| {
            (turn.gate.reach(&stop), turn.outage.is_none(), turn.binds_all(id))
        });
        let patience = if self.shared.progress.busy_for() < LONG_STEP { DISK_PATIENCE } else { Duration::ZERO };
        let done = timeout(patience, reach).await.ok().and_then(Result::ok);
        let recorded = done.as_ref().is_some_and(|done| done.committed && done.value.1);
        Stopped {
            stopped: true,
            stop_id: Some(id),
            agent_did,
            recorded,
            durable: recorded || self.save_latch(lane, Some(id)).await,
            everywhere: recorded || !self.is_shared() || done.as_ref().is_some_and(|done| done.value.2),
            tokens: done.map(|done| done.value.0),
        }
    }

    /// Whether the latch file now has this stop, or with `None` every one. On a slow disk the write goes on.
    async fn save_latch(&self, lane: Lane, stop: Option<Id>) -> bool {
        let shared = self.shared.clone();
        let saving = tokio::spawn(Share::light_for(lane).compute(move || shared.latch.save().map_err(unavailable)));
        let saved =
            timeout(DISK_PATIENCE, saving).await.map_err(unavailable).and_then(|saved| saved.map_err(unavailable)?);
        let left_out =
            saved.inspect_err(|error| tracing::error!(%error, "a stop holds, but may not outlast a restart"));
        left_out.is_ok_and(|left_out| stop.map_or(left_out.is_empty(), |id| !left_out.contains(&id)))
    }
}
