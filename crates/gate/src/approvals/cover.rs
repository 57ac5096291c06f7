//! Leases and standing grants: an earlier approval that covers a later request.

use std::borrow::Cow;
use std::sync::Arc;

use countersign_protocol::{Code, Did, Id, PhysicalConstraints, Problem, Role, Tier, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Approval, Grant, GrantTerms, grant};
use crate::decide::{Course, Weighing};
use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};
use crate::identity::Holding;
use crate::physics::Limits;
use crate::policy::Panel;
use crate::{Assessment, Caller, Gate, Safeguard};

pub(crate) enum Cover {
    /// No person is needed: the request is allowed, or is over the lease's limits.
    Holds(Course),
    Lacking {
        ends: Option<Id>,
    },
}

/// The same token and tool without asking again, for the reasons that its approvers saw.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Lease {
    approval_id: Id,
    tool: Arc<str>,
    until: Timestamp,
    reasons: Vec<Cow<'static, str>>,
    panel: Panel,
    limits: Vec<Arc<Limits>>,
    approvers: Vec<Did>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Ended {
    approval_id: Id,
    reason: String,
}

/// A lease in force. It has the id of the approval that granted it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeaseView {
    pub id: Id,
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub token_id: Id,
    pub tool: String,
    pub until: Timestamp,
    pub reasons: Vec<Cow<'static, str>>,
    pub limits: Vec<PhysicalConstraints>,
    pub approvers: Vec<Did>,
}

/// A standing grant. It has the id of the approval that made it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GrantView {
    pub id: Id,
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub token_id: Id,
    pub tool: String,
    pub terms: GrantTerms,
    pub by: Did,
}

impl Lease {
    pub(super) fn new(approval: &Approval, until: Timestamp, limits: Vec<Arc<Limits>>, approvers: Vec<Did>) -> Self {
        let reasons = approval.asked.reasons.iter().map(|reason| reason.code.clone()).collect();
        Self {
            approval_id: approval.id,
            tool: approval.decided.tool.clone(),
            until,
            reasons,
            panel: approval.asked.panel.clone(),
            limits,
            approvers,
        }
    }
}

impl Gate {
    /// The leases and standing grants in force.
    pub fn covers(&self, caller: &Caller) -> Result<(Vec<LeaseView>, Vec<GrantView>), Problem> {
        caller.require_overseer()?;
        let (mut leases, mut grants) = (Vec::new(), Vec::new());
        let shown = |tool: &str| tool.split_whitespace().collect::<Vec<_>>().join(" ");
        for Holding { token, leases: its_leases, grants: its_grants, .. } in
            self.state.tokens.iter().filter(|holding| !holding.is_spent(self.now))
        {
            let (agent_did, token_id) = (&token.agent_did, token.token_id);
            leases.extend(its_leases.iter().filter(|lease| lease.until > self.now).map(|lease| LeaseView {
                id: lease.approval_id,
                agent_did: agent_did.clone(),
                token_id,
                tool: shown(&lease.tool),
                until: lease.until,
                reasons: lease.reasons.clone(),
                limits: lease.limits.iter().map(|limits| limits.written.clone()).collect(),
                approvers: lease.approvers.clone(),
            }));
            grants.extend(its_grants.iter().map(|Grant { approval_id, tool, terms, by, .. }| GrantView {
                id: *approval_id,
                agent_did: agent_did.clone(),
                token_id,
                tool: shown(tool),
                terms: terms.clone(),
                by: by.clone(),
            }));
        }
        Ok((leases, grants))
    }

    /// Ends the lease or standing grant that an approval gave. It only tightens, so any approver may.
    pub fn revoke_cover(&mut self, caller: &Caller, id: Id) -> Result<(), Problem> {
        let name = self.require_role(caller, Role::Approver)?.view.name.clone();
        let ended = self.end_cover_by_id(Some(caller), id, &format!("{name} revoked it"));
        ended.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no lease or standing grant {id}")))
    }

    pub(crate) fn end_cover_by_id(&mut self, caller: Option<&Caller>, id: Id, reason: &str) -> Option<()> {
        let token =
            self.state.tokens.iter().position(|holding| holds_lease(holding, id) || holds_grant(holding, id))?;
        self.end_cover(About::token(token, Tier::T2).by(caller), id, reason);
        self.supervise(self.state.holding(token).tree);
        Some(())
    }

    /// The limits of the lease that may cover a request.
    pub(crate) fn lease_limits(&self, assessment: &Assessment) -> &[Arc<Limits>] {
        self.lease_for(assessment).map_or(&[], |lease| &lease.limits)
    }

    fn lease_for(&self, assessment: &Assessment) -> Option<&Lease> {
        let leases = &self.state.holding(assessment.authority.index).leases;
        leases.iter().find(|lease| lease.tool == assessment.profile.key && lease.until > self.now)
    }

    /// Whether an earlier approval speaks for a request that would otherwise need a person.
    pub(crate) fn cover(&self, assessment: &Assessment, weighing: &Weighing, panel: &Panel) -> Cover {
        let (holding, profile, tiering) =
            (self.state.holding(assessment.authority.index), &assessment.profile, &weighing.tiering);
        let mut ends = None;
        for grant in holding.grants.iter().filter(|grant| grant.tool == profile.key) {
            if grant.definition != profile.definition {
                ends = Some(grant.approval_id);
            } else if tiering.tier == Tier::T2
                && !weighing.physical
                && grant::covers_reasons(&tiering.reasons)
                && (!grant.has_terms() || assessment.evaluation.grants.contains(&(grant.approval_id, true)))
            {
                return Cover::Holds(Course::Allow("standing_grant", Some(grant.approval_id)));
            }
        }
        let Some(lease) = self.lease_for(assessment) else {
            return Cover::Lacking { ends };
        };
        let seen = tiering.tier == Tier::T2
            && lease.panel == *panel
            && tiering.reasons.iter().all(|reason| lease.reasons.contains(&reason.code));
        match (seen && weighing.checked).then(|| Self::check_tighter(assessment, &weighing.surroundings)) {
            Some(Ok(true)) => Cover::Holds(Course::Allow("lease", Some(lease.approval_id))),
            Some(Err(refusal)) => Cover::Holds(Course::Refuse(refusal)),
            Some(Ok(false)) | None => Cover::Lacking { ends: Some(lease.approval_id) },
        }
    }

    /// The reasons that a lease covers and the limits that it sets, while it lasts.
    #[expect(clippy::type_complexity, reason = "two slices, named above")]
    pub(crate) fn lease_terms(&self, token: usize, id: Id) -> Option<(&[Cow<'static, str>], &[Arc<Limits>])> {
        let lease =
            self.state.holding(token).leases.iter().find(|lease| lease.approval_id == id && lease.until > self.now)?;
        Some((&lease.reasons, &lease.limits))
    }

    pub(crate) fn end_cover(&mut self, about: About, approval_id: Id, reason: &str) {
        let Some(holding) = about.token.map(|token| self.state.holding(token)) else { return };
        let ended: [(bool, fn(_) -> _); 2] = [
            (holds_lease(holding, approval_id), Fact::LeaseEnded),
            (holds_grant(holding, approval_id), Fact::GrantEnded),
        ];
        for (_, fact) in ended.into_iter().filter(|(held, _)| *held) {
            self.record(about, fact(Ended { approval_id, reason: reason.into() }));
        }
    }

    pub(crate) fn fold_lease_granted(&mut self, origin: Origin, lease: Lease) {
        let Some(holding) = origin.token.map(|token| self.state.holding_mut(token)) else { return };
        holding.leases.retain(|other| other.tool != lease.tool && other.until > origin.at);
        holding.leases.push(lease);
    }

    pub(crate) fn fold_lease_ended(&mut self, origin: Origin, ended: Ended) {
        let Some(holding) = origin.token.map(|token| self.state.holding_mut(token)) else { return };
        holding.leases.retain(|lease| lease.approval_id != ended.approval_id);
        self.notices.push(Notice::Safeguard(Safeguard::GrantEnded(ended.approval_id)));
    }

    pub(crate) fn fold_grant_made(&mut self, origin: Origin, grant: Grant) {
        if let Some(token) = origin.token {
            self.state.holding_mut(token).grants.push(grant);
        }
    }

    pub(crate) fn fold_grant_ended(&mut self, origin: Origin, ended: Ended) {
        if let Some(token) = origin.token {
            self.state.holding_mut(token).grants.retain(|grant| grant.approval_id != ended.approval_id);
            self.notices.push(Notice::Safeguard(Safeguard::GrantEnded(ended.approval_id)));
        }
    }
}

fn holds_lease(holding: &Holding, id: Id) -> bool {
    holding.leases.iter().any(|lease| lease.approval_id == id)
}

fn holds_grant(holding: &Holding, id: Id) -> bool {
    holding.grants.iter().any(|grant| grant.approval_id == id)
}
