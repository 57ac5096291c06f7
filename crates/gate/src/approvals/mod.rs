//! Requests that wait for people, and how the wait ends.

mod briefing;
mod cover;
mod grant;
mod vote;

use std::sync::Arc;

use countersign_protocol::cbor::Raw;
use countersign_protocol::sip::Priority;
use countersign_protocol::{Code, Did, Digest, Id, Label, Problem, Role, SintRequest, Tier, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use briefing::{Background, QueueEntry};
pub(crate) use cover::{Cover, Ended, Lease};
pub use cover::{GrantView, LeaseView};
pub(crate) use grant::Grant;
pub use grant::GrantTerms;
pub(crate) use vote::{Approved, Voted};
pub use vote::{Ballot, CheckedBallot, Choice, Tally};

use crate::decide::Escalation;
use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};
use crate::identity::Holding;
use crate::state::push_bounded;
use crate::{Authority, Caller, Decided, Gate, Hints, IntentBrief, Reason, Refusal};

/// How many ended approvals a late voter is still told the end of.
const REMEMBERED_ENDINGS: usize = 10_000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Approval {
    pub(crate) id: Id,
    /// The event that escalated it.
    pub(crate) seq: u64,
    pub(crate) token: usize,
    tier: Tier,
    created_at: Timestamp,
    asked: Escalation,
    decided: Decided,
    /// All of them yes: one no ends it.
    pub(crate) votes: Vec<Voted>,
}

/// Where an approval stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalStatus {
    Pending,
    Approved,
    Denied,
    /// Nobody answered in time.
    Expired,
    /// It was cancelled, or its token was stopped or ended.
    Withdrawn,
}

/// A request that waits for people.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PendingApproval {
    pub approval_id: Id,
    /// The whole request, with secrets masked.
    pub request: SintRequest,
    /// Large values in `request` were cut to fit this reply; the approval fetched alone has them whole.
    pub abridged: bool,
    pub tier: Tier,
    /// Why a person is needed, in words.
    pub reason: String,
    pub reasons: Vec<Reason>,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    /// How many distinct approvers must say yes.
    pub quorum: u32,
    /// Who may vote. Empty is any approver.
    pub approvers: Vec<String>,
    pub votes: Vec<VoteView>,
    /// On whose behalf the agent acts.
    #[serde(rename = "sponsorDID")]
    pub sponsor_did: Option<Did>,
    pub physical: bool,
    /// Whether a yes may carry `lease_s`.
    pub leasable: bool,
    /// Whether an admin's yes may carry `grant`.
    pub grantable: bool,
    /// What a vote signs.
    pub digest: Digest,
    /// The intent that the request serves, if it came as one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intent: Option<IntentBrief>,
}

/// A yes that has been cast.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VoteView {
    pub voter: Did,
    pub name: Label,
    pub reason: Option<String>,
}

/// A pending approval as the state has it: with its request as the ledger does.
pub struct Waiting {
    pub authority: Arc<Authority>,
    /// The ledger holds less than the whole request; the original is among the secrets, under the approval's id.
    pub masked: bool,
    approval: Approval,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Revealed {
    approval_id: Id,
    to: Did,
}

impl Approval {
    pub(crate) fn new(origin: Origin, mut decided: Decided) -> Option<Self> {
        let (id, token, asked) = (decided.approval_id?, origin.token?, *decided.escalation.take()?);
        Some(Self {
            id,
            seq: origin.seq,
            token,
            tier: origin.tier,
            created_at: origin.at,
            asked,
            decided,
            votes: Vec::new(),
        })
    }

    fn about<'a>(&self, session: Option<&'a Label>) -> About<'a> {
        About { session, ..About::token(self.token, self.tier) }
    }

    fn priority(&self) -> Priority {
        self.decided.hints.as_ref().and_then(|hints| Some(hints.intent.as_ref()?.priority)).unwrap_or_default()
    }

    fn is_grantable(&self) -> bool {
        self.tier == Tier::T2 && !self.decided.physical && grant::covers_reasons(&self.asked.reasons)
    }
}

impl Waiting {
    /// The approval's id.
    pub fn id(&self) -> Id {
        self.approval.id
    }

    /// `requestedAction` and `contextSnapshot` as the ledger has them.
    pub fn recorded(&self) -> &Raw {
        &self.approval.decided.request
    }

    /// What the bridge that brought the request knew of it.
    pub fn hints(&self) -> Option<Arc<Hints>> {
        self.approval.decided.hints.clone()
    }

    /// The approval for people, with `request` as its action and context.
    pub fn present(self, request: SintRequest, abridged: bool) -> PendingApproval {
        let (grantable, token) = (self.approval.is_grantable(), &self.authority.token);
        let Approval { id, tier, created_at, asked, decided, votes, .. } = self.approval;
        PendingApproval {
            approval_id: id,
            request: SintRequest {
                request_id: Some(decided.request_id),
                timestamp: decided.sent_at.or(Some(created_at)),
                agent_did: Some(token.agent_did.clone()),
                token_ref: Some(token.token_id.into()),
                ..request
            },
            abridged,
            tier,
            reason: decided.rationale.escalation_reason.unwrap_or_default(),
            created_at,
            expires_at: asked.expires_at,
            quorum: asked.panel.required(),
            approvers: asked.panel.named().map(String::from).collect(),
            votes: votes
                .into_iter()
                .map(|vote| VoteView { voter: vote.voter, name: vote.name, reason: vote.reason })
                .collect(),
            sponsor_did: token.human_sponsor.sponsor_did.clone(),
            physical: decided.physical,
            leasable: asked.leasable,
            grantable,
            digest: asked.digest,
            reasons: asked.reasons,
            intent: decided.hints.and_then(|hints| hints.intent.clone()),
        }
    }
}

impl Gate {
    /// Everything that waits, oldest first. An intent's priority changes its place among its own agent's, and no other.
    pub fn pending(&self, caller: &Caller) -> Result<Vec<Waiting>, Problem> {
        self.require_role(caller, Role::Approver)?;
        let mut approvals: Vec<_> =
            self.state.approvals.values().filter(|approval| approval.asked.expires_at > self.now).collect();
        approvals.sort_by_key(|approval| approval.seq);
        let agent = |approval: &Approval| self.state.holding(approval.token).agent;
        let mut by_agent = foldhash::HashMap::<_, Vec<_>>::default();
        approvals.iter().rev().for_each(|&approval| by_agent.entry(agent(approval)).or_default().push(approval));
        by_agent.values_mut().for_each(|own| own.sort_by_key(|approval| approval.priority()));
        let in_turn = approvals.into_iter().filter_map(|approval| by_agent.get_mut(&agent(approval))?.pop());
        Ok(in_turn.map(|approval| self.as_waiting(approval)).collect())
    }

    /// One request that waits.
    pub fn waiting(&self, caller: &Caller, id: Id) -> Result<Waiting, Problem> {
        self.require_role(caller, Role::Approver)?;
        self.open_approval(id).map(|approval| self.as_waiting(approval))
    }

    /// The same, for an approver who is about to see its secrets, on the record.
    pub fn reveal(&mut self, caller: &Caller, id: Id) -> Result<Waiting, Problem> {
        let waiting = self.waiting(caller, id)?;
        self.require_proof(caller)?;
        self.require_seat(caller, &waiting.approval)?;
        self.record(
            waiting.approval.about(Some(&caller.session_id)),
            Fact::Revealed(Revealed { approval_id: id, to: caller.did().clone() }),
        );
        Ok(waiting)
    }

    /// Times out the approvals that nobody answered, and withdraws those whose token has expired.
    pub(crate) fn expire_approvals(&mut self) {
        let ended = |approval: &Approval| self.check_alive(self.directory.authority(approval.token)).err();
        let due = self
            .state
            .approvals
            .values()
            .filter(|approval| approval.asked.expires_at <= self.now || ended(approval).is_some());
        let mut due: Vec<_> = due.map(|approval| (approval.seq, approval.id, ended(approval))).collect();
        due.sort_by_key(|(seq, ..)| *seq);
        for (_, id, ended) in due {
            match ended {
                Some(refusal) => self.withdraw(None, id, refusal),
                None => self.end_approval(
                    None,
                    id,
                    Refusal::circumstance("human_timeout", "nobody answered in time"),
                    Fact::TimedOut,
                ),
            }
        }
    }

    /// Withdraws the approvals of the tokens that `chosen` picks. Returns each request's id and token.
    pub(crate) fn withdraw_approvals(
        &mut self,
        session: Option<&Label>,
        refusal: &Refusal,
        chosen: impl Fn(&Holding) -> bool,
    ) -> Vec<(Label, usize)> {
        let approvals = self.state.approvals.values().filter(|approval| chosen(self.state.holding(approval.token)));
        let mut approvals: Vec<_> = approvals
            .map(|approval| (approval.seq, approval.id, approval.decided.request_id.clone(), approval.token))
            .collect();
        approvals.sort_unstable();
        approvals.iter().for_each(|(_, id, ..)| self.withdraw(session, *id, refusal.clone()));
        approvals.into_iter().map(|(.., request_id, token)| (request_id, token)).collect()
    }

    pub(crate) fn withdraw(&mut self, session: Option<&Label>, id: Id, refusal: Refusal) {
        self.end_approval(session, id, refusal, Fact::Withdrawn);
    }

    /// Part of the fold of every event that ends an approval.
    pub(crate) fn close_approval(&mut self, id: Id, status: ApprovalStatus) {
        let Some(approval) = self.state.approvals.remove(&id) else { return };
        let tree = self.state.holding(approval.token).tree;
        self.state.tree_mut(tree).waiting -= 1;
        push_bounded(&mut self.state.closed_approvals, (id, status), REMEMBERED_ENDINGS);
        self.notices.push(Notice::ApprovalClosed(id, self.directory.authority(approval.token).clone()));
    }

    fn end_approval(&mut self, session: Option<&Label>, id: Id, refusal: Refusal, fact: fn(Decided) -> Fact) {
        let decision_id = self.fresh_id();
        let Some(approval) = self.state.approvals.get(&id) else { return };
        let (about, score) = (approval.about(session), self.state.holding(approval.token).score);
        self.record(about, fact(approval.decided.overturned(decision_id, refusal)));
        self.report_score(score);
    }

    fn open_approval(&self, id: Id) -> Result<&Approval, Problem> {
        let over = |status| {
            Problem::new(
                Code::Conflict,
                format!("the approval is already over: {}", format!("{status:?}").to_lowercase()),
            )
        };
        match self.state.approvals.get(&id) {
            Some(approval) if approval.asked.expires_at > self.now => Ok(approval),
            Some(_) => Err(over(ApprovalStatus::Expired)),
            None => Err(match self.state.closed_approvals.iter().rfind(|(closed, _)| *closed == id) {
                Some((_, status)) => over(*status),
                None => Problem::new(Code::NotFound, format!("there is no approval {id}")),
            }),
        }
    }

    fn as_waiting(&self, approval: &Approval) -> Waiting {
        Waiting {
            authority: self.directory.authority(approval.token).clone(),
            masked: approval.decided.masked,
            approval: approval.clone(),
        }
    }
}
