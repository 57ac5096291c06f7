//! Operators: the people and sensors that oversee agents.

use std::sync::Arc;

use countersign_protocol::{Code, Did, Digest, Label, Passkey, PassphraseKdf, Problem, PublicKey, Role, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Principal, Session, Visit};
use crate::Gate;
use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};

/// A request to add an operator.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewOperator {
    pub name: Label,
    pub roles: Vec<Role>,
    /// Made up if left out. One that holds an Ed25519 key must sign its votes.
    pub did: Option<Did>,
}

/// The public half of a key that only the operator holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Enrolment {
    pub public_key: PublicKey,
    /// How the key comes from a passphrase, if it does.
    pub kdf: Option<PassphraseKdf>,
}

/// An operator, as others see them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OperatorView {
    pub did: Did,
    pub name: Label,
    pub roles: Vec<Role>,
    pub added_at: Timestamp,
    /// Once there is one, their bearer credential alone cannot vote, clear a stop or change operators.
    pub enrolment: Option<Enrolment>,
    /// Any of these has the same effect.
    pub passkeys: Vec<Passkey>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Operator {
    pub(crate) view: OperatorView,
    pub(crate) credential: Digest,
    pub(crate) sessions: Vec<Session>,
    pub(crate) visits: Vec<Visit>,
    /// They vote only on requests made after this event.
    pub(crate) added_seq: u64,
    /// Their credential is the one in the data folder.
    pub(crate) local: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OperatorAdded {
    did: Did,
    name: Label,
    roles: Vec<Role>,
    credential_hash: Digest,
    by: Did,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Enrolled {
    did: Did,
    enrolment: Enrolment,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OperatorRemoved {
    did: Did,
    by: Did,
}

impl Operator {
    /// The holder of their lasting credential or, with `expires_at`, of a session that they proved themselves for.
    pub(crate) fn caller(&self, credential: Digest, expires_at: Option<Timestamp>) -> Arc<Caller> {
        Caller::new(credential, expires_at, self.principal(expires_at.is_some()))
    }

    pub(crate) fn visitor(&self, visit: Visit) -> Arc<Caller> {
        Caller::new(visit.credential_hash, Some(visit.expires_at), self.principal(false))
    }

    /// When their keys change, whatever the old ones proved ends.
    pub(crate) fn end_sessions(&mut self) -> impl Iterator<Item = Notice> {
        self.sessions.drain(..).map(|session| Notice::Credential(session.credential_hash, None))
    }

    fn principal(&self, proved: bool) -> Principal {
        Principal::Operator { did: self.view.did.clone(), roles: self.view.roles.clone(), proved }
    }
}

impl Gate {
    /// Adds an admin on the gateway's own authority, in place of any that it added before.
    pub fn add_local_admin(&mut self, credential: Digest) -> Result<(), Problem> {
        let earlier =
            self.state.operators.values().find(|operator| operator.local).map(|operator| operator.view.clone());
        if let Some(earlier) = &earlier {
            self.record(
                About::GATEWAY,
                Fact::OperatorRemoved(OperatorRemoved { did: earlier.did.clone(), by: self.did.clone() }),
            );
        }
        let free = ["admin", "local admin"]
            .into_iter()
            .find(|name| self.operator_named(name).is_none())
            .and_then(|name| name.parse().ok());
        let name = free.unwrap_or_else(|| self.fresh_id().into());
        self.admit_operator(
            None,
            NewOperator { name, roles: vec![Role::Admin], did: earlier.map(|earlier| earlier.did) },
            credential,
        )
        .map(drop)
    }

    /// Makes the credential in the data folder too weak for guarded commands, passphrase or not.
    pub fn always_require_proof(&mut self) {
        self.always_require_proof = true;
    }

    /// Adds an operator. `credential` is the hash of a fresh secret.
    pub fn add_operator(
        &mut self,
        caller: &Caller,
        new: NewOperator,
        credential: Digest,
    ) -> Result<OperatorView, Problem> {
        self.require_proved(caller, Role::Admin)?;
        self.admit_operator(Some(caller), new, credential)
    }

    /// Removes an operator, by DID or name. Their credentials end, and their open votes no longer count.
    pub fn remove_operator(&mut self, caller: &Caller, who: &str) -> Result<OperatorView, Problem> {
        self.require_proved(caller, Role::Admin)?;
        let view = self
            .operator_named(who)
            .ok_or_else(|| Problem::new(Code::NotFound, "no operator has that DID or name"))?
            .view
            .clone();
        if !self
            .state
            .operators
            .values()
            .any(|other| other.view.did != view.did && other.view.roles.contains(&Role::Admin))
        {
            return Err(Problem::new(Code::Conflict, "this is the last admin; add another first"));
        }
        self.record(
            About::gateway(caller),
            Fact::OperatorRemoved(OperatorRemoved { did: view.did.clone(), by: caller.did().clone() }),
        );
        Ok(view)
    }

    /// Removes the operator who holds a credential, on the gateway's own authority.
    pub(crate) fn remove_holder(&mut self, credential: Digest) {
        if let Some(operator) = self.state.operators.values().find(|operator| operator.credential == credential) {
            let removed = OperatorRemoved { did: operator.view.did.clone(), by: self.did.clone() };
            self.record(About::GATEWAY, Fact::OperatorRemoved(removed));
        }
    }

    /// Enrols the caller's key. If they already have a key or a passkey, that takes proof of it.
    pub fn enrol(&mut self, caller: &Caller, enrolment: Enrolment) -> Result<OperatorView, Problem> {
        let view = self.operator(caller)?.view.clone();
        if view.enrolment.is_some() || !view.passkeys.is_empty() {
            self.require_proof(caller)?;
        }
        self.record(About::gateway(caller), Fact::OperatorEnrolled(Enrolled { did: view.did.clone(), enrolment }));
        Ok(OperatorView { enrolment: Some(enrolment), ..view })
    }

    /// Every operator, oldest first.
    pub fn operators(&self, caller: &Caller) -> Result<Vec<OperatorView>, Problem> {
        self.require_role(caller, Role::Auditor)?;
        let mut operators: Vec<_> = self.state.operators.values().collect();
        operators.sort_by_key(|operator| operator.added_seq);
        Ok(operators.into_iter().map(|operator| operator.view.clone()).collect())
    }

    /// The caller's own entry, if they are an operator.
    pub fn own_entry(&self, caller: &Caller) -> Option<OperatorView> {
        self.operator(caller).ok().map(|operator| operator.view.clone())
    }

    /// The caller, if they are still an operator at this place in the order.
    pub(crate) fn operator(&self, caller: &Caller) -> Result<&Operator, Problem> {
        let operator = self.state.operators.get(caller.did()).filter(|_| caller.authority().is_none());
        operator.ok_or_else(|| Problem::new(Code::Forbidden, "this takes an operator's credential"))
    }

    pub(crate) fn require_role(&self, caller: &Caller, role: Role) -> Result<&Operator, Problem> {
        caller.require(&[role]).and_then(|()| self.operator(caller))
    }

    /// For commands that an agent which has read its user's files must not be able to give.
    pub(crate) fn require_proved(&self, caller: &Caller, role: Role) -> Result<(), Problem> {
        self.require_role(caller, role).and_then(|_| self.require_proof(caller))
    }

    pub(crate) fn require_proof(&self, caller: &Caller) -> Result<(), Problem> {
        let operator = self.operator(caller)?;
        let remedy = match (&caller.principal, operator.view.enrolment) {
            (Principal::Operator { proved: true, .. }, _) => return Ok(()),
            (_, Some(_)) => "give your passphrase to the command line, or sign in with your key",
            (_, None) if !operator.view.passkeys.is_empty() => "do it in the console, with your passkey",
            (_, None) if operator.local && self.always_require_proof => {
                "enrol a passphrase with `countersign operator enrol`"
            }
            (_, None) => return Ok(()),
        };
        Err(Problem::new(Code::ProofRequired, format!("this credential alone cannot do that; {remedy}")))
    }

    fn operator_named(&self, who: &str) -> Option<&Operator> {
        self.state.operators.values().find(|operator| *operator.view.did == *who || *operator.view.name == *who)
    }

    fn admit_operator(
        &mut self,
        caller: Option<&Caller>,
        new: NewOperator,
        credential_hash: Digest,
    ) -> Result<OperatorView, Problem> {
        let NewOperator { name, mut roles, did } = new;
        let did = match did {
            Some(did) => did,
            None => {
                format!("did:sint:human:{}", self.fresh_id()).parse().map_err(|fault| Problem::invalid("did", fault))?
            }
        };
        roles.sort();
        roles.dedup();
        if roles.is_empty() {
            return Err(Problem::invalid("roles", "name at least one of admin, approver, auditor and sensor"));
        }
        // A quorum names its approvers by DID or by name, so the two must never be confused.
        if name.starts_with("did:") || did.has_broken_key() {
            return Err(Problem::invalid(
                if did.has_broken_key() { "did" } else { "name" },
                "a name cannot be a DID, and a DID's key must decode",
            ));
        }
        if let Some((field, taken)) =
            [("name", &*name), ("did", &*did)].into_iter().find(|(_, who)| self.operator_named(who).is_some())
        {
            return Err(Problem::at(Code::Conflict, field, format!("`{taken}` is already an operator")));
        }
        if !self.directory.tokens_of(&did).is_empty() || did.is_gateway() {
            return Err(Problem::invalid(
                "did",
                format!("{did} is an agent or the gateway, which an operator never is"),
            ));
        }
        let by = caller.map_or(&self.did, Caller::did).clone();
        let added = OperatorAdded { did, name, roles, credential_hash, by };
        let view = added.view(self.now);
        self.record(About::GATEWAY.by(caller), Fact::OperatorAdded(added));
        Ok(view)
    }

    pub(crate) fn fold_operator_added(&mut self, origin: Origin, added: OperatorAdded) {
        let (view, credential) = (added.view(origin.at), added.credential_hash);
        let operator = Operator {
            view,
            credential,
            sessions: Vec::new(),
            visits: Vec::new(),
            added_seq: origin.seq,
            local: added.by.is_gateway(),
        };
        self.notices.push(Notice::Credential(credential, Some(operator.caller(credential, None))));
        self.state.operators.insert(added.did, operator);
    }

    pub(crate) fn fold_enrolled(&mut self, _: Origin, fact: Enrolled) {
        if let Some(operator) = self.state.operators.get_mut(&fact.did) {
            operator.view.enrolment = Some(fact.enrolment);
            self.notices.extend(operator.end_sessions());
        }
    }

    pub(crate) fn fold_operator_removed(&mut self, _: Origin, fact: OperatorRemoved) {
        let Some(operator) = self.state.operators.remove(&fact.did) else { return };
        // The gateway removes its own admin only to add another, and a ledger must not be left with none.
        if self.state.operators.contains_key(&fact.by) || fact.by == fact.did {
            self.notices.push(Notice::Safeguard(crate::Safeguard::OperatorRemoved(operator.credential)));
        }
        let credentials = operator.sessions.iter().map(|session| session.credential_hash).chain([operator.credential]);
        let credentials = credentials.chain(operator.visits.iter().map(|visit| visit.credential_hash));
        self.notices.extend(credentials.map(|hash| Notice::Credential(hash, None)));
        self.state.approvals.values_mut().for_each(|approval| approval.votes.retain(|vote| vote.voter != fact.did));
    }
}

impl OperatorAdded {
    fn view(&self, added_at: Timestamp) -> OperatorView {
        let enrolment = self.did.key().map(|public_key| Enrolment { public_key, kdf: None });
        OperatorView {
            did: self.did.clone(),
            name: self.name.clone(),
            roles: self.roles.clone(),
            added_at,
            enrolment,
            passkeys: Vec::new(),
        }
    }
}
