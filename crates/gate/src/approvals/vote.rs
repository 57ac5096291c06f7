//! Voting, and what the last yes sets in motion.

use std::sync::Arc;

use countersign_protocol::{
    Assertion, Code, Did, Id, Label, Overlay, Period, PhysicalConstraints, Problem, Role, Signature, Statement, Tier,
    Verdict, text,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Approval, ApprovalStatus, Grant, GrantTerms, Lease};
use crate::decide::{Course, Judgement, SEQUENCE_PREFIX, Weighing};
use crate::fact::{Fact, Origin};
use crate::physics::{Limits, check_limits};
use crate::sensors::Sensed;
use crate::stops::MAX_REASON_BYTES;
use crate::{Assessment, Authority, Caller, Decided, Gate, Inputs, Refusal, Submission, attenuation};

/// Yes or no.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    Approved,
    Denied,
}

/// A vote. The voter is whoever the credential stands for.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Ballot {
    pub decision: Choice,
    pub reason: Option<String>,
    /// Also allow the same token and tool, for the same reasons, for this many seconds.
    #[serde(rename = "lease_s")]
    pub lease_s: Option<u64>,
    /// Tighter limits, for this request and any lease.
    pub physical_constraints: Option<Overlay<PhysicalConstraints>>,
    /// For an admin: also allow this tool from now on, wherever these terms hold.
    pub grant: Option<GrantTerms>,
    /// From a voter who has enrolled a key: over `countersign-vote-v1:DECISION:DIGEST`.
    pub signature: Option<Signature>,
    /// Or from a voter who has enrolled a passkey: an assertion whose challenge is that same text.
    pub passkey: Option<Assertion>,
}

/// A ballot whose terms were checked against the request, away from the order: a fence or a condition can take long.
pub struct CheckedBallot {
    ballot: Ballot,
    /// What is wrong with them is told only to someone who may vote.
    limits: Result<Option<Arc<Limits>>, Problem>,
    grant: Result<Option<GrantTerms>, Problem>,
}

impl Ballot {
    /// Checks the terms of a yes against the request that it is for.
    pub fn check(mut self, original: &Assessment) -> CheckedBallot {
        let (yes, held) = (self.decision == Choice::Approved, &original.authority.limits);
        let limits = self.physical_constraints.take().filter(|_| yes).map(|tighter| {
            let tighter = tighter.over(&held.written)?;
            check_limits(&tighter, usize::MAX).and_then(|()| attenuation::limits(&held.written, &tighter))?;
            Ok(Arc::new(Limits::beneath(tighter, Some(held))))
        });
        let grant = self.grant.take().filter(|_| yes).map(|terms| terms.settled_on(original));
        CheckedBallot { ballot: self, limits: limits.transpose(), grant: grant.transpose() }
    }
}

/// An approval after a vote.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tally {
    pub status: ApprovalStatus,
    /// How many have said yes.
    pub votes: usize,
    pub quorum: u32,
    /// Why the request was blocked when it was checked again after the last yes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Voted {
    approval_id: Id,
    request_id: Label,
    pub(crate) voter: Did,
    pub(super) name: Label,
    decision: Choice,
    pub(super) reason: Option<String>,
    digest: countersign_protocol::Digest,
    signature: Option<Signature>,
    passkey: Option<Assertion>,
    #[serde(rename = "lease_s")]
    lease_s: Option<u64>,
    physical_constraints: Option<Arc<Limits>>,
    grant: Option<GrantTerms>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Approved {
    approval_id: Id,
    request_id: Label,
    approvers: Vec<Did>,
}

impl Approval {
    /// The tighter limits that its approvers set.
    pub(crate) fn limits(&self) -> Vec<Arc<Limits>> {
        self.votes.iter().filter_map(|vote| vote.physical_constraints.clone()).collect()
    }
}

impl Gate {
    /// What a waiting request has yet to be evaluated on, should this be its last yes, if that could take long.
    pub fn costly_inputs_for_vote(&self, id: Id, ballot: &CheckedBallot, original: &Assessment) -> Option<Inputs> {
        let mut limits = self.state.approvals.get(&id).filter(|_| ballot.ballot.decision == Choice::Approved)?.limits();
        limits.extend(ballot.limits.clone().ok()?);
        self.costly_inputs_under(original, &limits)
    }

    /// Casts a vote. `original` is the waiting request, assessed afresh, for the check that follows the last yes.
    pub fn vote(
        &mut self,
        caller: &Caller,
        id: Id,
        ballot: CheckedBallot,
        original: &mut Submission,
    ) -> Result<Tally, Problem> {
        self.require_role(caller, Role::Approver)?;
        let approval = self.open_approval(id)?;
        let vote = self.check_ballot(caller, approval, ballot, &original.assessment)?;
        let (about, quorum) = (approval.about(Some(&caller.session_id)), approval.asked.panel.required());
        let tally = |status, votes| Tally { status, votes, quorum, blocked: None };
        let yeses = approval.votes.len();
        if vote.decision == Choice::Denied {
            let message = format!(
                "{} denied it{}",
                vote.name,
                vote.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
            );
            self.record(about, Fact::Voted(vote));
            self.end_approval(about.session, id, Refusal::circumstance("human_denied", message), Fact::Denied);
            return Ok(tally(ApprovalStatus::Denied, yeses));
        }
        if approval.votes.iter().any(|earlier| earlier.voter == vote.voter) {
            return Ok(tally(ApprovalStatus::Pending, yeses));
        }
        self.record(about, Fact::Voted(vote));
        let approval = self.open_approval(id)?.clone();
        let voters: Vec<_> = approval.votes.iter().map(|vote| [&*vote.voter, &*vote.name]).collect();
        if !approval.asked.panel.is_met_by(&voters) {
            return Ok(tally(ApprovalStatus::Pending, voters.len()));
        }
        let tree = original.assessment.authority.tree;
        self.complete_given(&mut original.assessment, &approval.limits(), || self.sensed(tree));
        Ok(Tally {
            blocked: self.conclude(caller, &approval, original),
            ..tally(ApprovalStatus::Approved, voters.len())
        })
    }

    /// Refuses an operator who has no say in this approval.
    pub(super) fn require_seat(&self, caller: &Caller, approval: &Approval) -> Result<(), Problem> {
        let (operator, panel) = (self.operator(caller)?, &approval.asked.panel);
        let sponsor = &self.state.holding(approval.token).token.human_sponsor.sponsor_did;
        let refusal = if operator.added_seq > approval.seq {
            "you became an operator after this request was made".into()
        } else if panel.exclude_sponsor && sponsor.as_ref() == Some(caller.did()) {
            "the agent's sponsor may not vote on this request".into()
        } else if !panel.admits([&operator.view.did, &operator.view.name]) {
            format!("only these may vote on this request: {}", panel.named().collect::<Vec<_>>().join(", "))
        } else {
            return Ok(());
        };
        Err(Problem::new(Code::Forbidden, refusal))
    }

    /// Refuses a vote that does not bear the proof that its voter has enrolled, or that the policy asks for.
    fn check_signature(&self, caller: &Caller, approval: &Approval, ballot: &Ballot) -> Result<(), Problem> {
        let (operator, yes) = (self.operator(caller)?, ballot.decision == Choice::Approved);
        let (view, statement) = (&operator.view, Statement::vote(approval.asked.digest, yes));
        let lacking = |field, why| Err(Problem::at(Code::ProofRequired, field, why));
        match (&ballot.passkey, &ballot.signature, view.enrolment) {
            (Some(_), Some(_), _) => Err(Problem::invalid("signature", "give it or `passkey`, not both")),
            (Some(assertion), None, _) => assertion
                .verify(&view.passkeys, &statement)
                .map_err(|fault| Problem::at(Code::Forbidden, "passkey", fault)),
            _ if yes && approval.asked.panel.passkey => {
                lacking("passkey", "the policy asks for one on this request; approve it in the console")
            }
            (None, Some(signature), Some(key)) if key.public_key.verifies(statement.as_bytes(), signature) => Ok(()),
            (None, Some(_), _) => Err(Problem::at(
                Code::Forbidden,
                "signature",
                "it is not by your enrolled key, over this vote on this request",
            )),
            (None, None, Some(_)) => {
                lacking("signature", "you have enrolled a passphrase or key, so your votes must be signed with it")
            }
            (None, None, None) if !view.passkeys.is_empty() => {
                lacking("passkey", "you have enrolled one, so your votes must be signed with it, in the console")
            }
            (None, None, None) if operator.visit(caller).is_some() => {
                lacking("signature", "enrol a passphrase or passkey before your first vote from the console")
            }
            (None, None, None) => self.require_proof(caller),
        }
    }

    fn check_ballot(
        &self,
        caller: &Caller,
        approval: &Approval,
        CheckedBallot { ballot, limits, grant }: CheckedBallot,
        original: &Assessment,
    ) -> Result<Voted, Problem> {
        let (operator, digest, yes) =
            (self.operator(caller)?, approval.asked.digest, ballot.decision == Choice::Approved);
        self.require_seat(caller, approval)?;
        self.check_signature(caller, approval, &ballot)?;
        let lease_s = ballot.lease_s.filter(|_| yes);
        lease_s.iter().try_for_each(|&seconds| check_lease(approval, original, seconds))?;
        let physical_constraints = limits?;
        if grant != Ok(None) {
            self.require_role(caller, Role::Admin)?;
            if !approval.is_grantable() || approval.asked.panel.required() > 1 {
                return Err(Problem::invalid(
                    "grant",
                    "a standing grant is for a tool that is not physical, needs one vote, and waits only for its own tier of 2",
                ));
            }
        }
        Ok(Voted {
            approval_id: approval.id,
            request_id: approval.decided.request_id.clone(),
            voter: caller.did().clone(),
            name: operator.view.name.clone(),
            decision: ballot.decision,
            reason: ballot.reason.map(|reason| text::excerpt(&reason, MAX_REASON_BYTES).into_owned()),
            digest,
            signature: ballot.signature,
            passkey: ballot.passkey,
            lease_s,
            physical_constraints,
            grant: grant?,
        })
    }

    /// Records the approval and decides the request again. Returns why it was blocked, if it was.
    fn conclude(&mut self, caller: &Caller, approval: &Approval, original: &Submission) -> Option<String> {
        let (assessment, about) = (&original.assessment, approval.about(Some(&caller.session_id)));
        let (judgement, stands) = self.judge_approved(approval, assessment, self.sensed(assessment.authority.tree));
        let approvers: Vec<_> = approval.votes.iter().map(|vote| vote.voter.clone()).collect();
        let request_id = approval.decided.request_id.clone();
        self.record(
            about,
            Fact::Approved(Approved {
                approval_id: approval.id,
                request_id: request_id.clone(),
                approvers: approvers.clone(),
            }),
        );

        if stands {
            // A lease is the least that any of its approvers gave.
            if let Some(seconds) = approval.votes.iter().map(|vote| vote.lease_s).min().flatten() {
                self.record(
                    about,
                    Fact::LeaseGranted(Lease::new(
                        approval,
                        self.now + Period::seconds(seconds),
                        approval.limits(),
                        approvers,
                    )),
                );
            }
            if let Some((terms, by)) =
                approval.votes.iter().find_map(|vote| Some((vote.grant.clone()?, vote.voter.clone())))
            {
                self.record(about, Fact::GrantMade(Grant::new(approval, assessment, terms, by)));
            }
        }
        let verdict = if matches!(judgement.course, Course::Allow(..)) { Verdict::Allow } else { Verdict::Block };
        let ruling = self.ruling(original, judgement);
        let blocked = ruling.rationale.message.clone();
        // The agent asked in good faith, so a BLOCK now is no mark against it; and it is final, so it has no retry.
        let decided = Decided {
            request_id,
            request: approval.decided.request.clone(),
            sent_at: approval.decided.sent_at,
            approval_id: Some(approval.id),
            scored: verdict == Verdict::Allow,
            retry_after_ms: None,
            accepted: approval.asked.reasons.iter().map(|reason| reason.code.clone()).collect(),
            ..ruling
        };
        let accepted = decided.accepted.clone();
        let seq = self.record(about, Fact::of_decision(verdict, decided));
        self.keep_motion(seq, assessment, accepted);
        self.report_score(self.state.holding(approval.token).score);
        blocked
    }

    /// The check after the last yes, and whether the approval stands even if this request is over its tighter limits.
    pub(crate) fn judge_approved(
        &self,
        approval: &Approval,
        assessment: &Assessment,
        sensed: Option<Sensed>,
    ) -> (Judgement, bool) {
        let weighed = self
            .weigh(assessment, sensed.as_ref())
            .and_then(|weighing| self.check_unchanged(approval, assessment, weighing));
        let stands = weighed.is_ok();
        let allowed = weighed.and_then(|weighing| Self::check_tighter(assessment, &weighing.surroundings));
        let course = allowed.map_or_else(Course::Refuse, |_| Course::Allow("human_approved", None));
        (Judgement { tier: approval.tier, course, sensed, ends: None }, stands)
    }

    /// An approval is for the situation that its approvers saw.
    fn check_unchanged(
        &self,
        approval: &Approval,
        assessment: &Assessment,
        weighing: Weighing,
    ) -> Result<Weighing, Refusal> {
        let seen = |code: &str| approval.asked.reasons.iter().any(|reason| reason.code == code);
        let mut unseen = weighing.tiering.reasons.iter().filter(|reason| !seen(&reason.code));
        let voters: Vec<_> = approval.votes.iter().map(|vote| [&*vote.voter, &*vote.name]).collect();
        let panel = self.panel(assessment, &weighing);
        let change = match unseen.find(|reason| weighing.physical || reason.tier > approval.tier) {
            Some(reason) => reason.message.as_str(),
            None if !panel.is_met_by(&voters) => "the policy now asks for other approvers",
            None if panel.passkey && approval.votes.iter().any(|vote| vote.passkey.is_none()) => {
                "the policy now asks for a passkey"
            }
            None => return Ok(weighing),
        };
        Err(Refusal::circumstance(
            "circumstances_changed",
            format!("things changed while the request waited: {change}; ask again"),
        ))
    }

    pub(crate) fn fold_voted(&mut self, _: Origin, vote: Voted) {
        if let Some(approval) =
            self.state.approvals.get_mut(&vote.approval_id).filter(|_| vote.decision == Choice::Approved)
        {
            approval.votes.push(vote);
        }
    }

    pub(crate) fn fold_approved(&mut self, origin: Origin, approved: Approved) {
        let Some(approval) = self.state.approvals.get(&approved.approval_id) else { return };
        let cleared: Vec<_> = approval
            .asked
            .reasons
            .iter()
            .filter_map(|reason| reason.code.strip_prefix(SEQUENCE_PREFIX))
            .map(String::from)
            .collect();
        let (authority, asked_at) = (self.directory.authority(approval.token), approval.created_at);
        // A first step taken after the question was put is one that the approver knew nothing of.
        self.state
            .tree_mut(authority.tree)
            .first_steps
            .retain(|class, at| *at > asked_at || !cleared.iter().any(|cleared| **class == *cleared));
        self.state.holding_mut(authority.root().index).supervised_at = origin.at;
    }
}

pub(super) fn longest_lease_s(authority: &Authority) -> Option<u64> {
    authority.chain().filter_map(|link| link.token.human_sponsor.max_autonomous_duration_s).min()
}

fn check_lease(approval: &Approval, original: &Assessment, seconds: u64) -> Result<(), Problem> {
    if !approval.asked.leasable {
        let why = if approval.tier == Tier::T3 {
            "tier 3"
        } else {
            "a fence or guard that cannot be checked without a position or distance"
        };
        return Err(Problem::invalid("lease_s", format!("{why} is never leased; approve this request alone")));
    }
    match longest_lease_s(&original.authority).filter(|&longest| seconds > longest) {
        Some(longest) => {
            Err(Problem::invalid("lease_s", format!("the token allows at most {longest} s (maxAutonomousDuration_s)")))
        }
        None if seconds == 0 => Err(Problem::invalid("lease_s", "must be at least 1")),
        None => Ok(()),
    }
}
