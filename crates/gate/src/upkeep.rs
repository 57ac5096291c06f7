//! The gate's own affairs: its policy, its timers, its clock, and the soundness of its ledger.

use std::sync::Arc;

use countersign_protocol::{Code, Did, Digest, Period, Problem, Role, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::decide::MAX_SKEW;
use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};
use crate::identity::Halt;
use crate::policy::{Policy, PolicyConfig};
use crate::{Caller, Gate, Refusal};

/// What keeps the gate from deciding, and what it holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// Where the ledger was found broken, until an admin acknowledges it.
    pub broken_at: Option<u64>,
    /// The clock is more than 60 s behind the ledger, until it catches up or an admin accepts it.
    pub clock_behind: bool,
    pub events: u64,
    pub tokens: usize,
    pub pending_approvals: usize,
    pub stops: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PolicyLoaded {
    digest: Digest,
    pub(crate) policy: PolicyConfig,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ChainVerified {
    from: u64,
    events: u64,
    valid: bool,
    broken_at: Option<u64>,
    reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BreakAcknowledged {
    broken_at: u64,
    reason: String,
    by: Did,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ClockAccepted {
    /// The time that the gate had reached.
    was: Timestamp,
    reason: String,
    by: Did,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LedgerRecovered {
    down_since: Timestamp,
    cause: String,
    deferred: u64,
    stop_actions_allowed: u64,
}

impl Gate {
    /// Puts a policy in force, and records it if it differs from the last. Returns whether it did.
    pub fn load_policy(&mut self, policy: Arc<Policy>) -> bool {
        let changed = self.state.policy != Some(policy.digest());
        if changed {
            self.record(
                About::GATEWAY,
                Fact::PolicyLoaded(PolicyLoaded { digest: policy.digest(), policy: policy.config().clone() }),
            );
        }
        self.policy = policy;
        if changed {
            self.supervised.extend(0..self.state.trees.len());
        }
        changed
    }

    /// Does what is due. Call it about ten times a second.
    pub fn tick(&mut self) {
        self.expire_approvals();
        self.expire_intents();
        self.supervise_all();
        self.memory.sweep_some(self.horizon());
    }

    /// Writes the counts and scores that are due. Call it about once a second, and before shutting down.
    pub fn tally(&mut self) {
        self.write_refusal_counts();
        (0..self.state.scores.len()).for_each(|score| self.report_score(score));
    }

    /// How the gate stands.
    pub fn condition(&self) -> Condition {
        let state = &self.state;
        Condition {
            broken_at: state.broken_at,
            clock_behind: self.is_clock_behind(),
            events: state.size,
            tokens: state.tokens.len(),
            pending_approvals: state.approvals.len(),
            stops: state.stops.len(),
        }
    }

    /// Records a verification of `events` events starting at `from`. A new break makes the gate defer.
    pub fn note_verification(
        &mut self,
        caller: Option<&Caller>,
        from: u64,
        events: u64,
        broken: Option<(u64, String)>,
    ) {
        let (broken_at, reason) = broken.unzip();
        self.record(
            About::GATEWAY.by(caller),
            Fact::ChainVerified(ChainVerified { from, events, valid: broken_at.is_none(), broken_at, reason }),
        );
    }

    /// Lets the gate decide again on a ledger that was found broken. The break stays in it for anyone to find.
    pub fn acknowledge_break(&mut self, caller: &Caller, reason: String) -> Result<(), Problem> {
        self.require_proved(caller, Role::Admin)?;
        let broken_at = self
            .state
            .broken_at
            .ok_or_else(|| Problem::new(Code::Conflict, "no break is waiting to be acknowledged"))?;
        self.record(
            About::gateway(caller),
            Fact::BreakAcknowledged(BreakAcknowledged { broken_at, reason, by: caller.did().clone() }),
        );
        Ok(())
    }

    /// Lets the gate go on from a clock that was set back. Whatever had ended stays ended.
    pub fn accept_clock(&mut self, caller: &Caller, reason: String) -> Result<(), Problem> {
        self.require_proved(caller, Role::Admin)?;
        if !self.is_clock_behind() {
            return Err(Problem::new(Code::Conflict, "the clock is not behind the ledger"));
        }
        self.withdraw_approvals(
            Some(&caller.session_id),
            &Refusal::circumstance("clock_set_back", "the gateway's clock was set back"),
            |_| true,
        );
        let was = std::mem::replace(&mut self.now, self.wall);
        self.record(
            About::gateway(caller),
            Fact::ClockAccepted(ClockAccepted { was, reason, by: caller.did().clone() }),
        );
        Ok(())
    }

    /// Records that the ledger could not be written for a while, and what was answered meanwhile.
    pub fn note_recovery(&mut self, down_since: Timestamp, cause: String, deferred: u64, stop_actions_allowed: u64) {
        self.record(
            About::GATEWAY,
            Fact::LedgerRecovered(LedgerRecovered { down_since, cause, deferred, stop_actions_allowed }),
        );
    }

    pub(crate) fn is_clock_behind(&self) -> bool {
        self.now.since(self.wall) > MAX_SKEW
    }

    pub(crate) fn check_condition(&self) -> Result<(), Refusal> {
        let (rule, message) = match self.state.broken_at {
            Some(seq) => (
                "ledger_broken",
                format!("the ledger is broken at event {seq}; an admin can run `countersign ledger acknowledge`"),
            ),
            None if self.is_clock_behind() => (
                "clock_behind",
                format!(
                    "the clock says {} and the ledger {}; an admin can run `countersign ledger accept-clock`",
                    self.wall, self.now
                ),
            ),
            None => return Ok(()),
        };
        Err(Refusal::defer(rule, Period::seconds(10), message))
    }

    pub(crate) fn fold_policy_loaded(&mut self, _: Origin, loaded: PolicyLoaded) {
        (self.state.policy, self.state.tuning, self.state.csml) =
            (Some(loaded.digest), loaded.policy.gate, loaded.policy.csml);
    }

    pub(crate) fn fold_chain_verified(&mut self, _: Origin, verified: ChainVerified) {
        self.state.broken_at =
            self.state.broken_at.or(verified.broken_at.filter(|seq| !self.state.acknowledged_breaks.contains(seq)));
    }

    pub(crate) fn fold_break_acknowledged(&mut self, _: Origin, acknowledged: BreakAcknowledged) {
        self.state.broken_at = None;
        self.state.acknowledged_breaks.push(acknowledged.broken_at);
    }

    pub(crate) fn fold_clock_accepted(&mut self, origin: Origin, accepted: ClockAccepted) {
        let (state, now) = (&mut self.state, origin.at);
        self.now = now;
        for holding in &mut state.tokens {
            // One that was issued at a time still to come would live far longer than its issuer meant.
            holding.lapsed |= holding.token.expires_at <= accepted.was || holding.token.issued_at > now;
            holding.halt(Halt { seq: origin.seq, at: now, e_stop: false });
            holding.calls = Default::default();
            holding.supervised_at = holding.supervised_at.min(now);
        }
        let sessions = state
            .tokens
            .iter_mut()
            .map(|holding| &mut holding.sessions)
            .chain(state.operators.values_mut().map(|operator| &mut operator.sessions));
        self.notices.extend(
            sessions
                .flat_map(|sessions| sessions.drain(..))
                .map(|session| Notice::Credential(session.credential_hash, None)),
        );
        state.trees.iter_mut().flat_map(|tree| tree.first_steps.values_mut()).for_each(|at| *at = now.min(*at));
        state.scores.iter_mut().for_each(|score| score.rewind(now));
        state.trees.iter_mut().for_each(|tree| tree.physical = Default::default());
        self.notices.push(Notice::Changed(None));
    }
}
