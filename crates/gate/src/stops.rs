//! The e-stop. It latches, survives a restart, and ends what is running or waiting.

use std::collections::BTreeSet;

use countersign_protocol::{Code, Did, EStopBinding, Id, Label, Period, Problem, Role, Timestamp, text};
use foldhash::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};
use crate::identity::Halt;
use crate::{Authority, Caller, Effect, Gate, Refusal, Safeguard};

/// Longer reasons are cut, never refused: nothing about its wording may hold up a stop.
pub(crate) const MAX_REASON_BYTES: usize = 1000;

/// A stop rolls back everything that it covers, but writes an event each for only this many running requests.
const MAX_ROLLBACK_EVENTS: usize = 1000;

/// An agent's further stop of the same agent takes the place of its oldest.
const MAX_OWN_STOPS: usize = 8;

/// An agent's stop that would replace another this soon after its last adds nothing, so that stopping cannot fill the disk.
const OWN_STOPS_EVERY: Period = Period::seconds(1);

/// An operator's list has this many of the stops that one tree's agents have made, so that no tree can bury the others'.
const MAX_LISTED_OF_TREE: usize = 100;

/// A request to stop.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StopRequest {
    pub reason: Option<String>,
    /// This agent and its descendants. If left out: everything, or for an agent, itself and its descendants.
    #[serde(rename = "agentDID")]
    pub agent_did: Option<Did>,
}

/// A request to clear stops.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ClearRequest {
    pub reason: Option<String>,
    /// Exactly these stops, so that none is lifted unseen.
    pub stop_ids: Option<Vec<Id>>,
    /// Without `stopIds`: every stop on this agent, or if this is left out too, every stop on everything.
    #[serde(rename = "agentDID")]
    pub agent_did: Option<Did>,
}

/// A stop that its author was entitled to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Stop {
    pub stop_id: Id,
    /// Null for everything.
    #[serde(rename = "agentDID")]
    pub agent_did: Option<Did>,
    /// For an agent's own stop: the agents from the root down to the stopped one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lineage: Vec<Did>,
    /// An ended token's stop does not latch. It only ends what that token still has running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_token: Option<Id>,
    pub reason: String,
    pub by: Did,
    pub session_id: Label,
    pub at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Triggered {
    stop: Stop,
    /// The `eStopBinding`s that it fires.
    bindings: BTreeSet<EStopBinding>,
    /// It holds beside any other stop on the same tokens. Without this, it holds only if there is none.
    #[serde(default)]
    separate: bool,
    /// It takes the place of this one, so that a clear which names that one does not lift it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaces: Option<Id>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Cleared {
    stops: Vec<Id>,
    reason: String,
    by: Did,
}

impl Stop {
    /// An operator's stop. It needs nothing from the state, so it never waits for the order.
    pub fn by_operator(caller: &Caller, request: &StopRequest, stop_id: Id, at: Timestamp) -> Option<Self> {
        caller
            .authority()
            .is_none()
            .then(|| Self::new(caller.did().clone(), caller.session_id.clone(), request, stop_id, at))
    }

    /// A stop on the gateway's own authority.
    pub fn by_gateway(gateway: Did, request: &StopRequest, stop_id: Id, at: Timestamp) -> Self {
        Self::new(gateway, Label::gateway(), request, stop_id, at)
    }

    /// Whether the stop applies to a token.
    pub fn covers(&self, authority: &Authority) -> bool {
        match (self.ended_token, &self.agent_did) {
            (Some(token), _) => authority.chain().any(|link| link.token.token_id == token),
            (None, None) => true,
            (None, Some(did)) => authority.chain().any(|link| {
                link.token.agent_did == *did && (self.lineage.is_empty() || link.lineage() == self.lineage)
            }),
        }
    }

    /// Whether two stops say the same: by the same author, on the same tokens, for the same reason.
    pub fn repeats(&self, other: &Self) -> bool {
        self.is_like(other) && (&self.by, &self.reason) == (&other.by, &other.reason)
    }

    /// What whoever it covers is told.
    pub fn explanation(&self) -> String {
        format!("an e-stop holds: {}", self.reason)
    }

    /// Whether two stops cover the same tokens.
    fn is_like(&self, other: &Self) -> bool {
        (&self.agent_did, &self.lineage, self.ended_token) == (&other.agent_did, &other.lineage, other.ended_token)
    }

    fn new(by: Did, session_id: Label, request: &StopRequest, stop_id: Id, at: Timestamp) -> Self {
        let (agent_did, reason) = (request.agent_did.clone(), reason_given(request.reason.as_deref()));
        Self { stop_id, agent_did, lineage: Vec::new(), ended_token: None, reason, by, session_id, at }
    }
}

fn in_order<'a>(stops: impl Iterator<Item = &'a Stop>) -> Vec<Stop> {
    let mut stops: Vec<_> = stops.cloned().collect();
    stops.sort_by_key(|stop| (stop.at, stop.stop_id));
    stops.dedup_by_key(|stop| stop.stop_id);
    stops
}

fn reason_given(reason: Option<&str>) -> String {
    text::excerpt(reason.unwrap_or("no reason given"), MAX_REASON_BYTES).into_owned()
}

impl Gate {
    /// An agent's stop of itself or a descendant. `None` if a stop that holds stands for it, as one does for every
    /// repeat unless `may_replace`.
    pub fn plan_own_stop(
        &mut self,
        caller: &Caller,
        request: &StopRequest,
        may_replace: bool,
    ) -> Result<Option<Stop>, Problem> {
        let own = caller.require_agent()?;
        let target = match request.agent_did.as_ref().filter(|did| *did != caller.did()) {
            None => own.index,
            Some(did) => {
                let descendant =
                    self.directory.tokens_of(did).iter().rfind(|&&token| self.descends_from(token, own.index));
                *descendant.ok_or_else(|| {
                    Problem::at(Code::Forbidden, "agentDID", "an agent can stop only itself and its descendants")
                })?
            }
        };
        let (id, now) = (self.fresh_id(), self.now);
        let (authority, holding) = (self.directory.authority(target), self.state.holding(target));
        let ended_token = self.check_alive(own).is_err().then_some(authority.token.token_id);
        let agent_did = Some(authority.token.agent_did.clone());
        let asked = Stop::new(caller.did().clone(), caller.session_id.clone(), request, id, now);
        let stop = Stop { agent_did, lineage: authority.lineage(), ended_token, ..asked };
        let is_new = if ended_token.is_some() {
            !holding.made_last_stop
        } else {
            self.replaced_by(&stop).is_none()
                || (may_replace && self.stops_like(&stop).all(|other| other.at + OWN_STOPS_EVERY <= now))
        };
        Ok(is_new.then_some(stop))
    }

    /// Records a stop, and rolls back what it covers.
    pub fn stop(&mut self, stop: &Stop) {
        if self.state.stops.contains_key(&stop.stop_id) {
            return;
        }
        let covered = self.covered_by(stop);
        let holdings = || covered.iter().map(|&token| self.state.holding(token));
        let bindings =
            holdings().filter_map(|holding| holding.token.physical_constraints.e_stop_binding.clone()).collect();
        let trees: BTreeSet<_> = holdings().map(|holding| holding.tree).collect();
        let allowed = trees.into_iter().flat_map(|tree| self.state.tree(tree).allowed.iter().rev());
        let running = allowed.filter(|(id, token)| covered.binary_search(token).is_ok() && self.is_running(*token, id));
        let running: Vec<_> = running.take(MAX_ROLLBACK_EVENTS).cloned().collect();

        let session = Some(&stop.session_id);
        let about = About { session, agent: stop.agent_did.as_ref(), ..About::GATEWAY };
        let replaces = self.replaced_by(stop);
        self.record(about, Fact::Stopped(Triggered { stop: stop.clone(), bindings, separate: true, replaces }));
        let refusal =
            Refusal::circumstance("estop", format!("an e-stop came while the request waited: {}", stop.reason));
        let waiting = self.withdraw_approvals(session, &refusal, |holding| holding.stopped_by.is_some());
        for (requests, effect) in [(waiting, Effect::DidNotHappen), (running, Effect::Unknown)] {
            for (request_id, token) in requests {
                self.note_rollback(session, token, request_id, effect);
            }
        }
    }

    /// Clears stops, and returns how many. One that is named and no longer holds is passed over.
    pub fn clear_stop(&mut self, caller: &Caller, request: &ClearRequest) -> Result<usize, Problem> {
        self.require_proved(caller, Role::Approver)?;
        let named = request.stop_ids.as_deref().unwrap_or(self.directory.stops_on(request.agent_did.as_ref()));
        let named: BTreeSet<_> = named.iter().collect();
        let mut stops: Vec<_> = named.into_iter().filter_map(|id| self.state.stops.get(id)).collect();
        if request.agent_did.is_some() && stops.iter().any(|stop| stop.agent_did != request.agent_did) {
            return Err(Problem::invalid(
                "stopIds",
                "one of them is not a stop on `agentDID`; give either member alone",
            ));
        }
        stops.sort_by_key(|stop| &stop.agent_did);
        let by_agent = stops.chunk_by(|one, next| one.agent_did == next.agent_did).filter_map(|stops| {
            Some((stops.first()?.agent_did.clone(), stops.iter().map(|stop| stop.stop_id).collect()))
        });
        let count = stops.len();
        for (agent, stops) in by_agent.collect::<Vec<_>>() {
            let cleared = Cleared { stops, reason: reason_given(request.reason.as_deref()), by: caller.did().clone() };
            self.record(About { agent: agent.as_ref(), ..About::gateway(caller) }, Fact::StopCleared(cleared));
        }
        Ok(count)
    }

    /// The stops that hold: for an agent those that cover it, and for an operator all but [`Self::unlisted_stops`].
    pub fn stops(&self, caller: &Caller) -> Vec<Stop> {
        let mut listed = HashMap::<&Did, usize>::default();
        match caller.authority() {
            Some(own) => in_order(self.stops_covering(own)),
            None => in_order(self.state.stops.values().filter(|stop| {
                let count =
                    stop.lineage.first().map(|root| listed.entry(root).and_modify(|count| *count += 1).or_insert(1));
                count.is_none_or(|count| *count <= MAX_LISTED_OF_TREE)
            })),
        }
    }

    /// How many stops an operator's list leaves out.
    pub fn unlisted_stops(&self, caller: &Caller, listed: &[Stop]) -> usize {
        if caller.authority().is_some() { 0 } else { self.state.stops.len().saturating_sub(listed.len()) }
    }

    /// For an operator: every stop on one agent.
    pub fn stops_of(&self, caller: &Caller, agent: &Did) -> Result<Vec<Stop>, Problem> {
        let refusal = || Problem::at(Code::Forbidden, "agentDID", "this takes an operator");
        caller.authority().is_none().then(|| in_order(self.stops_on(Some(agent)))).ok_or_else(refusal)
    }

    /// How many live tokens a stop applies to.
    pub fn reach(&self, stop: &Stop) -> usize {
        self.covered_by(stop).into_iter().filter(|&token| !self.state.holding(token).is_spent(self.now)).count()
    }

    pub(crate) fn check_not_stopped(&self, token: usize) -> Result<(), Refusal> {
        let Some(id) = self.state.holding(token).stopped_by else { return Ok(()) };
        let cause =
            self.state.stops.get(&id).map(|stop| format!(" since {}: {}", stop.at, stop.reason)).unwrap_or_default();
        Err(Refusal::circumstance("estop", format!("an e-stop holds{cause}; an approver or admin can clear it")))
    }

    pub(crate) fn covering_stop(&self, token: usize) -> Option<Id> {
        self.stops_covering(self.directory.authority(token)).map(|stop| stop.stop_id).min()
    }

    fn stops_covering<'a>(&'a self, authority: &'a Authority) -> impl Iterator<Item = &'a Stop> {
        let agents = authority.chain().map(|link| Some(&link.token.agent_did)).chain([None]);
        agents.flat_map(|agent| self.stops_on(agent)).filter(|stop| stop.covers(authority))
    }

    /// The one that says the same, or else the oldest of an agent that has too many.
    fn replaced_by(&self, stop: &Stop) -> Option<Id> {
        let is_full = !stop.lineage.is_empty() && self.stops_like(stop).count() >= MAX_OWN_STOPS;
        let oldest = self.stops_like(stop).filter(|_| is_full).min_by_key(|other| (other.at, other.stop_id));
        self.stops_like(stop).find(|other| other.repeats(stop)).or(oldest).map(|other| other.stop_id)
    }

    fn stops_like<'a>(&'a self, stop: &'a Stop) -> impl Iterator<Item = &'a Stop> {
        self.stops_on(stop.agent_did.as_ref()).filter(|other| other.is_like(stop))
    }

    fn stops_on(&self, agent: Option<&Did>) -> impl Iterator<Item = &Stop> + use<'_> {
        self.directory.stops_on(agent).iter().filter_map(|id| self.state.stops.get(id))
    }

    /// In order.
    fn covered_by(&self, stop: &Stop) -> Vec<usize> {
        let Some(agent) = &stop.agent_did else { return (0..self.state.tokens.len()).collect() };
        let named = self.directory.tokens_of(agent).iter().copied();
        self.directory.families(named.filter(|&token| stop.covers(self.directory.authority(token))))
    }

    pub(crate) fn fold_stopped(&mut self, origin: Origin, Triggered { stop, separate, replaces, .. }: Triggered) {
        let latches = stop.ended_token.is_none() && (separate || self.stops_like(&stop).next().is_none());
        let covered = self.covered_by(&stop);
        for &token in &covered {
            let holding = self.state.holding_mut(token);
            holding.halt(Halt { seq: origin.seq, at: origin.at, e_stop: true });
            holding.stopped_by =
                holding.stopped_by.filter(|id| Some(*id) != replaces).or(latches.then_some(stop.stop_id));
            holding.made_last_stop |= stop.ended_token.is_some();
        }
        if latches {
            self.directory.add_stop(&stop);
            self.notices.push(Notice::Safeguard(Safeguard::Stopped(stop.clone().into())));
            self.state.stops.insert(stop.stop_id, stop);
        }
        replaces.and_then(|id| self.remove_stop(id));
        self.note_halted(&covered, origin.at);
    }

    pub(crate) fn fold_stop_cleared(&mut self, _: Origin, cleared: Cleared) {
        let mut lifted: Vec<_> = cleared.stops.iter().filter_map(|&id| self.remove_stop(id)).collect();
        lifted.dedup_by(|one, next| one.is_like(next));
        let covered: Vec<_> = lifted.iter().flat_map(|stop| self.covered_by(stop)).collect();
        for &token in &covered {
            if self.state.holding(token).stopped_by.is_some_and(|id| !self.state.stops.contains_key(&id)) {
                self.state.holding_mut(token).stopped_by = self.covering_stop(token);
            }
        }
        self.note_cleared(covered);
    }

    fn remove_stop(&mut self, id: Id) -> Option<Stop> {
        let stop = self.state.stops.remove(&id)?;
        self.directory.remove_stop(&stop);
        self.notices.push(Notice::Safeguard(Safeguard::Cleared(id)));
        Some(stop)
    }
}
