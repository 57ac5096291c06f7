//! A request after its decision: where it stands, its outcome, and taking its authority away.

use std::sync::Arc;

use countersign_protocol::cbor::{self, Raw};
use countersign_protocol::json::Object;
use countersign_protocol::{
    Code, Did, EventHeader, Evidence, Input, Label, Period, PolicyDecision, Problem, State, Timestamp, Verdict, text,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::assessment::fingerprint;
use crate::decide::MAX_SKEW;
use crate::fact::{Fact, Origin, event_types};
use crate::gate::{About, Notice};
use crate::mask::{KeyedHash, Mask};
use crate::memory::Memo;
use crate::stops::MAX_REASON_BYTES;
use crate::{Authority, Caller, Decided, Gate, Halted, Refusal, Stop, Submission};

/// How long a repeat or a poll goes on saying ALLOW.
pub(crate) const ALLOW_LIFETIME: Period = Period::seconds(60);

/// Where a request stands. With the event of its latest decision, it gives a [`RequestStatus`].
pub struct Standing {
    memo: Memo,
    state: State,
    /// Why an ALLOW no longer holds.
    lapse: Option<Refusal>,
    authority: Arc<Authority>,
    now: Timestamp,
}

/// A request's state and present decision.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RequestStatus {
    pub state: State,
    /// ALLOW once approved; BLOCK once denied, and once an ALLOW no longer holds.
    pub decision: PolicyDecision,
    /// In a final state: whether the action took place.
    pub effect: Option<Effect>,
}

/// Whether an action took place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Happened,
    DidNotHappen,
    Unknown,
}

/// The report of whoever acted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Outcome {
    pub status: OutcomeStatus,
    /// What went wrong, or anything else for the record.
    pub message: Option<String>,
    /// Recorded, masked as parameters are.
    pub result: Option<serde_json::Value>,
}

/// How an action ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OutcomeStatus {
    Completed,
    Failed,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Finished {
    request_id: Label,
    /// The sequence number of the request's latest decision.
    decision: u64,
    /// The state after this event.
    state: State,
    effect: Effect,
    /// It is the word of whoever acted.
    reported: bool,
    /// It came after a final state, and changed nothing.
    late: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    result: Option<Raw>,
}

impl Standing {
    /// The sequence number of the request's latest decision.
    pub fn decided_at(&self) -> u64 {
        self.memo.seq
    }

    /// The token that the request was made under.
    pub fn authority(&self) -> Arc<Authority> {
        self.authority.clone()
    }

    pub(crate) fn tier(&self) -> countersign_protocol::Tier {
        self.memo.tier
    }

    /// The request's state.
    pub fn state(&self) -> State {
        self.state
    }

    /// Why the request may no longer act, if it was allowed and may not.
    pub fn lapse(&self) -> Option<String> {
        self.lapse.clone().map(Refusal::into_message)
    }

    /// What is left of its time budget.
    pub(crate) fn remaining(&self) -> Period {
        self.memo.deadline.since(self.now)
    }

    pub(crate) fn is_stop_action(&self) -> bool {
        self.memo.stop_action
    }

    /// Reads the event at [`Self::decided_at`]. A repeat must pass its own submission, which has to be the same request.
    pub fn status(
        &self,
        header: &EventHeader<&str>,
        detail: &[u8],
        evidence: Evidence,
        repeat: Option<&Submission>,
    ) -> Result<RequestStatus, Problem> {
        let unreadable =
            |error| Problem::new(Code::Unavailable, format!("event {} cannot be read: {error}", self.memo.seq));
        let decided: Decided = cbor::decode(detail).map_err(unreadable)?;
        let is_same = |again: &Submission| {
            again.recorded == decided.request && again.assessment.authority.index == self.memo.token
        };
        if repeat.is_some_and(|again| !is_same(again)) {
            return Err(Problem::at(
                Code::Conflict,
                "requestId",
                "this id was used for a different request; use a fresh one",
            ));
        }
        let verdict = match header.event_type {
            event_types::POLICY_ALLOW => Verdict::Allow,
            event_types::POLICY_ESCALATE => Verdict::Escalate,
            _ => Verdict::Block,
        };
        let stale = (self.now.since(header.timestamp) > ALLOW_LIFETIME && !decided.stop_action).then(|| {
            Refusal::circumstance(
                "allow_expired",
                "the request was allowed more than 60 s ago; ask again with a fresh id",
            )
        });
        let decision = match self.lapse.clone().or(stale).filter(|_| verdict == Verdict::Allow) {
            Some(lapse) => {
                decided.overturned(decided.decision_id, lapse).to_decision(Verdict::Block, header.tier, self.now)
            }
            None => decided.to_decision(verdict, header.tier, header.timestamp),
        };
        let effect = self.state.is_final().then_some(match (verdict, self.state) {
            (Verdict::Allow, State::Completed) => Effect::Happened,
            (Verdict::Allow, _) => Effect::Unknown,
            _ => Effect::DidNotHappen,
        });
        Ok(RequestStatus {
            state: self.state,
            decision: PolicyDecision { evidence: Some(evidence), repeat: repeat.is_some(), ..decision },
            effect,
        })
    }
}

impl RequestStatus {
    /// How a running request will stand once `stop` is recorded.
    pub fn stopped_by(mut self, stop: &Stop) -> Self {
        self.decision.rationale = Refusal::circumstance("estop", stop.explanation()).into_grounds().rationale;
        (self.decision.decision, self.decision.execution_budget.max_duration_ms) = (Verdict::Block, 0);
        Self { state: State::Rolledback, effect: Some(Effect::Unknown), ..self }
    }
}

impl Outcome {
    /// The result as the ledger holds it. `named` is what the tool's entries mask besides.
    pub fn recorded_result(&mut self, named: &[String], hash: KeyedHash) -> Option<Raw> {
        let members = match self.result.take()? {
            serde_json::Value::Object(members) => members,
            other => Object::from_iter([("value".into(), other)]),
        };
        Some(Raw::of(Mask::new(hash, named).apply(&members).as_ref().unwrap_or(&members)))
    }
}

impl Gate {
    /// Where a request stands. An agent sees its own; an overseer sees any, and names the agent if the id is ambiguous.
    pub fn standing(&self, caller: &Caller, request_id: &str, agent: Option<&Did>) -> Result<Standing, Problem> {
        let id = fingerprint(request_id);
        let not_found =
            || Problem::new(Code::NotFound, "this agent has no recent request with that id; the ledger has older ones");
        if let Some(authority) = caller.authority() {
            return self.standing_by_fingerprint(authority.index, id).ok_or_else(not_found);
        }
        caller.require_overseer()?;
        let memos = self.state.agents.iter().filter_map(|agent| self.memory.get(id ^ agent.salt, self.horizon()));
        let mut memos =
            memos.filter(|memo| agent.is_none_or(|did| self.state.holding(memo.token).token.agent_did == *did));
        match (memos.next(), memos.next()) {
            (Some(memo), None) => Ok(self.standing_of(memo)),
            (None, _) => Err(not_found()),
            _ => Err(Problem::at(Code::Conflict, "agentDID", "several agents have a request with that id; name one")),
        }
    }

    /// Records an outcome, and returns the request's state.
    pub fn finish(
        &mut self,
        caller: &Caller,
        request_id: &Label,
        outcome: &Outcome,
        result: Option<Raw>,
    ) -> Result<State, Problem> {
        let Standing { memo, state, .. } = self.own_standing(caller, request_id)?;
        let (inputs, effect, fact): (&[Input], _, fn(_) -> _) = match (outcome.status, state) {
            (OutcomeStatus::Completed, State::Observing) => {
                (&[Input::Observed, Input::LedgerCommitted], Effect::Happened, Fact::Completed)
            }
            (OutcomeStatus::Completed, _) => {
                (&[Input::Done, Input::LedgerCommitted], Effect::Happened, Fact::Completed)
            }
            (OutcomeStatus::Failed, State::Observing) => (&[Input::Abort], Effect::Unknown, Fact::Failed),
            (OutcomeStatus::Failed, _) => (&[Input::Error], Effect::Unknown, Fact::Failed),
        };
        let late = state.is_final();
        let state = if late { Some(state) } else { state.run(inputs) };
        let state = state.ok_or_else(|| {
            Problem::new(
                Code::Conflict,
                "the request still waits for a person, so it has no outcome; cancel it instead",
            )
        })?;
        let message = outcome.message.as_deref().map(|message| text::excerpt(message, MAX_REASON_BYTES).into_owned());
        let finished = Finished {
            request_id: request_id.clone(),
            decision: memo.seq,
            state,
            effect,
            reported: true,
            late,
            message,
            result,
        };
        self.record(About::token(memo.token, memo.tier).by(Some(caller)), fact(finished));
        self.report_score(self.state.holding(memo.token).score);
        Ok(state)
    }

    /// Withdraws the caller's own request, waiting or running, and returns its state.
    pub fn cancel(&mut self, caller: &Caller, request_id: &Label) -> Result<State, Problem> {
        let standing = self.own_standing(caller, request_id)?;
        let message = "the agent cancelled the request";
        let mut approvals = self.state.approvals.values().take_while(|_| standing.state == State::Escalating);
        match approvals.find(|approval| approval.seq == standing.memo.seq) {
            Some(approval) => {
                self.withdraw(Some(&caller.session_id), approval.id, Refusal::circumstance("cancelled", message))
            }
            None => self.interrupt(
                About::token(standing.memo.token, standing.memo.tier).by(Some(caller)),
                request_id,
                &standing,
                Input::Abort,
                message.into(),
            ),
        }
        Ok(self.own_standing(caller, request_id)?.state)
    }

    /// Writes `ACTION_ROLLEDBACK` for a request that a stop has just ended.
    pub(crate) fn note_rollback(&mut self, session: Option<&Label>, token: usize, request_id: Label, effect: Effect) {
        let Some(standing) = self.standing_by_fingerprint(token, fingerprint(&request_id)) else { return };
        let (decision, message) = (standing.memo.seq, Some("an e-stop withdrew its authority".into()));
        let finished = Finished {
            request_id,
            decision,
            state: State::Rolledback,
            effect,
            reported: false,
            late: false,
            message,
            result: None,
        };
        self.record(About { session, ..About::token(token, standing.memo.tier) }, Fact::RolledBack(finished));
    }

    /// Ends a request as its budget would. It is for a fold, and has no event of its own.
    pub(crate) fn end_early(&mut self, token: usize, request_id: Label, reason: String) {
        let id = fingerprint(&request_id);
        if let Some(standing) = self.standing_by_fingerprint(token, id).filter(|standing| standing.state.is_running()) {
            self.remember(id, Memo { state: State::Failed, ..standing.memo });
            self.notices.push(Notice::Halted(standing.authority, Halted { request_id, reason }));
        }
    }

    /// Whether a request is running and a stop would end it.
    pub(crate) fn is_running(&self, token: usize, request_id: &str) -> bool {
        self.standing_by_fingerprint(token, fingerprint(request_id)).is_some_and(|standing| standing.state.is_running())
    }

    pub(crate) fn standing_by_fingerprint(&self, token: usize, id: u64) -> Option<Standing> {
        let agent = self.state.holding(token).agent;
        let memo = self.memory.get(id ^ self.state.agent(agent).salt, self.horizon())?;
        (self.state.holding(memo.token).agent == agent).then(|| self.standing_of(memo))
    }

    pub(crate) fn remember(&mut self, id: u64, memo: Memo) {
        let holding = self.state.holding(memo.token);
        self.memory.put(id ^ self.state.agent(holding.agent).salt, memo, holding.tree, self.horizon());
    }

    /// A stop, a revocation or the end of its budget changes no memo: each is seen here, when someone looks.
    fn standing_of(&self, memo: Memo) -> Standing {
        let holding = self.state.holding(memo.token);
        let halts = &holding.halts;
        let halt = halts.get(halts.partition_point(|halt| halt.seq < memo.seq)).filter(|_| !memo.stop_action);
        let input = match halt {
            Some(halt) if halt.at <= memo.deadline && halt.e_stop => Some(Input::EStop),
            _ if halt.is_some() || self.now > memo.deadline => Some(Input::Abort),
            _ => None,
        };
        let state =
            input.filter(|_| memo.state.is_running()).and_then(|input| memo.state.step(input)).unwrap_or(memo.state);
        let lapse = self.check_alive(self.directory.authority(memo.token)).err().or_else(|| match halt {
            Some(halt) if halt.e_stop => {
                Some(Refusal::circumstance("estop", "an e-stop came after the request was allowed"))
            }
            Some(_) => Some(Refusal::circumstance(
                "token_expired",
                "the token's authority ended after the request was allowed",
            )),
            None if memo.state.is_final() => {
                Some(Refusal::circumstance("request_over", format!("the request is over: {}", memo.state)))
            }
            None if memo.reported => Some(Refusal::circumstance("request_over", "the request has had its outcome")),
            None => None,
        });
        Standing { memo, state, lapse, authority: self.directory.authority(memo.token).clone(), now: self.now }
    }

    /// Only who acts may speak for a request.
    pub(crate) fn own_standing(&self, caller: &Caller, request_id: &str) -> Result<Standing, Problem> {
        caller.require_agent().and_then(|_| self.standing(caller, request_id, None))
    }

    /// Ends a running request, if δ lets `input` do so.
    pub(crate) fn interrupt(
        &mut self,
        about: About,
        request_id: &Label,
        standing: &Standing,
        input: Input,
        message: String,
    ) {
        let Some(state) = standing.state.step(input) else { return };
        let (request_id, decision, message) = (request_id.clone(), standing.memo.seq, Some(message));
        let finished = Finished {
            request_id,
            decision,
            state,
            effect: Effect::Unknown,
            reported: false,
            late: false,
            message,
            result: None,
        };
        self.record(
            about,
            if state == State::Rolledback { Fact::RolledBack(finished) } else { Fact::Failed(finished) },
        );
    }

    pub(crate) fn fold_finished(&mut self, origin: Origin, finished: Finished) {
        let id = fingerprint(&finished.request_id);
        let Some(Standing { memo, .. }) = origin.token.and_then(|token| self.standing_by_fingerprint(token, id)) else {
            return;
        };
        // Its timestamp was at most a skew ahead when it was decided, and must be too old before the id is forgotten.
        let forget_at = memo.forget_at.min(origin.at + MAX_SKEW + MAX_SKEW);
        self.remember(
            id,
            Memo { state: finished.state, reported: memo.reported || finished.reported, forget_at, ..memo },
        );
        let is_unconfirmed = !finished.reported && finished.effect == Effect::Unknown;
        let tree = self.state.holding(memo.token).tree;
        if self.state.tree_mut(tree).physical.end(memo.seq, is_unconfirmed.then_some(origin.at)) {
            self.supervised.insert(tree);
        }
        if !finished.reported {
            let halted = Halted { request_id: finished.request_id, reason: finished.message.unwrap_or_default() };
            self.notices.push(Notice::Halted(self.directory.authority(memo.token).clone(), halted));
        } else if let Some((score, tuning)) =
            self.score_of(memo.token).filter(|_| finished.state == State::Failed && !finished.late)
        {
            score.note_failure(finished.decision, origin.at, tuning);
        }
    }
}
