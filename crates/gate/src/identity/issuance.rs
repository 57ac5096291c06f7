//! Issuing, delegating and renewing tokens.

use std::sync::Arc;

use countersign_protocol::{
    Code, Delegation, Did, Digest, Id, Period, Problem, ProofReceipt, Role, Timestamp, Token, TokenSpec,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Holding, Principal};
use crate::csml::Score;
use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};
use crate::physics::check_limits;
use crate::state::{Agent, Tree};
use crate::{Authority, Gate, attenuation};

const DEFAULT_LIFETIME_S: u64 = 3600;
const MAX_HOPS: usize = 3;

/// A request to extend a token's life.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Renewal {
    /// By default, the caller's own.
    pub token_id: Option<Id>,
    /// Seconds from now. By default, the token's first lifetime, which is also the most that its holder gets.
    pub expires_in: Option<u64>,
    /// For an admin: makes the token renewable until this time.
    pub renew_until: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Issued {
    pub(crate) token: Arc<Token>,
    /// Null for an agent that holds a key, and for a renewal.
    credential_hash: Option<Digest>,
    by: Did,
}

/// A spec that has passed the checks that need no state, which can be slow for a large fence.
pub struct CheckedSpec(TokenSpec);

/// The same for a delegation: the child, lacking its id, times and signature.
pub struct CheckedDelegation {
    parent: Arc<Authority>,
    child: Token,
    request: Delegation,
}

/// Checks a spec, away from the order.
pub fn check_spec(spec: TokenSpec, max_vertices: usize) -> Result<CheckedSpec, Problem> {
    if spec.extensions.parent_token_id.is_some() {
        return Err(Problem::invalid("extensions.parentTokenId", "only a delegation makes a child"));
    }
    spec.validate()?;
    check_limits(&spec.physical_constraints, max_vertices)?;
    Ok(CheckedSpec(spec))
}

/// Checks that a delegation only narrows its parent, away from the order. `parent` is from [`Gate::delegator`].
pub fn check_delegation(
    (parent, held): (Arc<Authority>, Arc<Token>),
    request: Delegation,
    max_vertices: usize,
) -> Result<CheckedDelegation, Problem> {
    if parent.chain().count() > MAX_HOPS {
        return Err(Problem::invalid(
            "parentTokenId",
            format!("a delegation chain has a depth of at most {MAX_HOPS} hops"),
        ));
    }
    let mut inherited = held.extensions.clone();
    // A bridge delegates to the agents behind it, who are not trusted as it is.
    inherited.trusted_bridge = false;
    // A child that was given a short life must not be able to renew its way out of it.
    if request.expires_at.is_some() || request.expires_in.is_some() {
        inherited.renew_until = None;
    }
    let mut child = Token {
        agent_did: request.agent_did.clone(),
        tier: request.tier.unwrap_or(held.tier),
        scope: request.scope.over(&held.scope)?,
        physical_constraints: request.physical_constraints.over(&held.physical_constraints)?,
        human_sponsor: request.human_sponsor.over(&held.human_sponsor)?,
        model_binding: request.model_binding.over(&held.model_binding)?,
        extensions: request.extensions.over(&inherited)?,
        ..Token::clone(&held)
    };
    child.extensions.parent_token_id = Some(held.token_id);
    child.validate()?;
    if child.physical_constraints.geofence != held.physical_constraints.geofence {
        check_limits(&child.physical_constraints, max_vertices)?;
    }
    attenuation::check(&held, &child)?;
    Ok(CheckedDelegation { parent, child, request })
}

impl Gate {
    /// Issues a root token. `credential` is the hash of a fresh secret, unused if the agent holds a key.
    pub fn issue(
        &mut self,
        caller: &Caller,
        CheckedSpec(spec): CheckedSpec,
        credential: Digest,
        ledger_head: Digest,
    ) -> Result<Arc<Token>, Problem> {
        self.require_role(caller, Role::Admin)?;
        let mut human_sponsor = spec.human_sponsor;
        human_sponsor.sponsor_did.get_or_insert_with(|| caller.did().clone());
        let token = Token {
            schema: Some(Token::SCHEMA.into()),
            token_id: self.fresh_id(),
            issuer_id: self.did.clone(),
            issued_at: self.now,
            expires_at: self
                .expiry(spec.expires_at, spec.expires_in)?
                .unwrap_or(self.now + Period::seconds(DEFAULT_LIFETIME_S)),
            agent_did: spec.agent_did,
            tier: spec.tier,
            scope: spec.scope,
            physical_constraints: spec.physical_constraints,
            human_sponsor,
            model_binding: spec.model_binding,
            proof_receipt: ProofReceipt::default(),
            extensions: spec.extensions,
        };
        self.admit(self.directory.tree(&token.agent_did), &token)?;
        Ok(self.publish(caller, token, Some(credential), ledger_head, Fact::TokenIssued))
    }

    /// The token that a delegation starts from, if the caller may delegate it.
    pub fn delegator(&self, caller: &Caller, id: Id) -> Result<(Arc<Authority>, Arc<Token>), Problem> {
        let parent = self.find_token(id, "parentTokenId")?;
        match caller.authority() {
            Some(own) if own.index != parent => {
                return Err(Problem::at(Code::Forbidden, "parentTokenId", "an agent delegates only its own token"));
            }
            Some(_) => {}
            None => _ = self.require_role(caller, Role::Admin)?,
        }
        Ok((self.directory.authority(parent).clone(), self.state.holding(parent).token.clone()))
    }

    /// Issues a child token.
    pub fn delegate(
        &mut self,
        caller: &Caller,
        checked: CheckedDelegation,
        credential: Digest,
        ledger_head: Digest,
    ) -> Result<Arc<Token>, Problem> {
        let CheckedDelegation { parent, child, request } = checked;
        self.delegator(caller, parent.token.token_id)?;
        let latest =
            self.check_alive(&parent).map_err(|ended| Problem::invalid("parentTokenId", ended.into_message()))?;
        let expires_at = self.expiry(request.expires_at, request.expires_in)?.unwrap_or(latest);
        let field = if request.expires_in.is_some() { "expiresIn" } else { "expiresAt" };
        attenuation::require(expires_at <= latest, field, || format!("the parent's expiry (expiresAt) is {latest}"))?;
        if self.directory.tokens_of(&child.agent_did).iter().any(|&token| self.state.holding(token).tree != parent.tree)
        {
            return Err(Problem::invalid(
                "agentDID",
                format!("{} belongs to another delegation tree", child.agent_did),
            ));
        }
        let rate = self.state.tuning.delegation_rate();
        let wait = self.state.tree(parent.tree).delegations.wait(rate, self.now);
        if let Some(wait) = wait.filter(|_| caller.authority().is_some()) {
            let limit = format!("the delegation tree is at its limit of {} delegations an hour", rate.max_calls);
            return Err(Problem::new(Code::TooMany, format!("{limit}; try again at {}", self.now + wait)));
        }
        let token = Token { token_id: self.fresh_id(), issued_at: self.now, expires_at, ..child };
        self.admit(Some(parent.tree), &token)?;
        Ok(self.publish(caller, token, Some(credential), ledger_head, Fact::TokenDelegated))
    }

    /// Extends a token's life. It keeps its id, credential, counters, history and grants.
    pub fn renew(&mut self, caller: &Caller, renewal: Renewal, ledger_head: Digest) -> Result<Arc<Token>, Problem> {
        let index = match renewal.token_id {
            Some(id) => self.find_token(id, "tokenId")?,
            None => caller.authority().ok_or_else(|| Problem::invalid("tokenId", "name the token to renew"))?.index,
        };
        self.require_holder_or(caller, index, |caller| caller.require(&[Role::Admin]))?;
        let (authority, holding) = (self.directory.authority(index), self.state.holding(index));
        let refuse = |detail: String| Problem::at(Code::Forbidden, "tokenId", detail);
        if holding.revoked {
            return Err(refuse("a revoked token cannot be renewed".into()));
        }
        let mut token = Token::clone(&holding.token);
        if renewal.renew_until.is_some() {
            self.require_role(caller, Role::Admin)?;
            token.extensions.renew_until = renewal.renew_until;
        }
        let until = token.extensions.renew_until.filter(|until| *until > self.now);
        let until = until
            .ok_or_else(|| refuse("the token is not renewable, or no longer; an admin can set `renewUntil`".into()))?;
        let parent_expiry = authority.parent.as_ref().map(|parent| self.check_alive(parent)).transpose();
        let parent_expiry =
            parent_expiry.map_err(|ended| refuse(format!("its parent has ended: {}", ended.into_message())))?;
        let longest = self.state.holding(authority.root().index).lifetime;
        let asked = renewal.expires_in.map_or(longest, |seconds| seconds.saturating_mul(1000));
        let lifetime = Period::millis(if caller.authority().is_some() { asked.min(longest) } else { asked });
        token.expires_at =
            token.expires_at.max((self.now + lifetime).min(until).min(parent_expiry.unwrap_or(Timestamp::MAX)));
        Ok(self.publish(caller, token, None, ledger_head, Fact::TokenRenewed))
    }

    fn expiry(&self, at: Option<Timestamp>, seconds: Option<u64>) -> Result<Option<Timestamp>, Problem> {
        if at.is_some() && seconds.is_some() {
            return Err(Problem::invalid("expiresIn", "give `expiresAt` or `expiresIn`, not both"));
        }
        Ok(at.or(seconds.map(|seconds| self.now + Period::seconds(seconds))))
    }

    fn admit(&self, tree: Option<usize>, token: &Token) -> Result<(), Problem> {
        token.validate()?;
        if self.state.operators.contains_key(&token.agent_did) || token.agent_did == self.did {
            return Err(Problem::invalid(
                "agentDID",
                format!("{} is an operator or the gateway, which an agent never is", token.agent_did),
            ));
        }
        let limit = self.state.tuning.tokens_per_tree;
        let tokens = tree.map_or(&[][..], |tree| &self.state.tree(tree).tokens);
        if tokens.len() >= limit
            && tokens.iter().filter(|&&token| !self.state.holding(token).is_spent(self.now)).count() >= limit
        {
            return Err(Problem::new(
                Code::TooMany,
                format!("the delegation tree is at its limit of {limit} live tokens; revoke some"),
            ));
        }
        Ok(())
    }

    fn publish(
        &mut self,
        caller: &Caller,
        mut token: Token,
        credential: Option<Digest>,
        ledger_hash: Digest,
        fact: fn(Issued) -> Fact,
    ) -> Arc<Token> {
        token.proof_receipt = ProofReceipt { ledger_hash, tee_attestation: self.attestation.clone(), signature: None };
        // A renewed or delegated token may come from one that an earlier key signed.
        token.issuer_id = self.did.clone();
        token.sign(&self.key);
        let token = Arc::new(token);
        let credential_hash = credential.filter(|_| token.agent_did.key().is_none());
        let about = About { token: self.directory.token(token.token_id), tier: token.tier, ..About::gateway(caller) };
        let issued = Issued { token: token.clone(), credential_hash, by: caller.did().clone() };
        self.record_named(about, (token.agent_did.clone(), Some(token.token_id)), fact(issued));
        token
    }

    pub(crate) fn fold_issued(&mut self, origin: Origin, Issued { token, credential_hash, .. }: Issued) {
        let parent = token.extensions.parent_token_id.map(|id| self.directory.token(id));
        // Only a damaged ledger has a child with no parent. It must not become a root.
        let Some(parent) = parent.map_or(Some(None), |found| found.map(Some)) else { return };
        let (state, directory, did) = (&mut self.state, &mut self.directory, &token.agent_did);
        let above = parent.map(|parent| state.holding(parent)).map(|parent| (parent.agent, parent.tree, parent.score));
        let delegator = above.map(|(agent, ..)| agent);
        let salt = Digest::of_value(&(delegator.map(|agent| state.agent(agent).salt), did)).prefix();
        let agent = directory
            .agent(delegator, did)
            .unwrap_or_else(|| push(&mut state.agents, Agent { salt, ..Agent::default() }));
        let tree = above
            .map(|(_, tree, _)| tree)
            .or(directory.tree(did))
            .unwrap_or_else(|| push(&mut state.trees, Tree::default()));
        let (model, index) = (&token.model_binding.foundation_model_id, state.tokens.len());
        let score = above
            .map(|(.., score)| score)
            .or(directory.score(tree, model))
            .unwrap_or_else(|| push(&mut state.scores, Score::new(index)));
        let holding = Holding {
            lifetime: token.expires_at.since(token.issued_at).as_millis(),
            token,
            parent,
            agent,
            tree,
            score,
            credential: credential_hash,
            sessions: Vec::new(),
            revoked: false,
            lapsed: false,
            stopped_by: None,
            made_last_stop: false,
            uses: 0,
            calls: Default::default(),
            supervised_at: origin.at,
            last_allowed: None,
            halts: Vec::new(),
            leases: Vec::new(),
            grants: Vec::new(),
        };
        directory.add(state, &holding);
        state.tokens.push(holding);
        let mut tokens = std::mem::take(&mut state.tree_mut(tree).tokens);
        if tokens.len() >= state.tuning.tokens_per_tree {
            tokens.retain(|&token| !state.holding(token).is_spent(origin.at));
        }
        tokens.push(index);
        state.tree_mut(tree).tokens = tokens;
        if parent.is_some() {
            let rate = state.tuning.delegation_rate();
            state.tree_mut(tree).delegations.add(rate, origin.at);
        }
        self.state.holding_mut(index).stopped_by = self.covering_stop(index);
        let principal = Principal::Agent(self.directory.authority(index).clone());
        self.notices
            .extend(credential_hash.map(|hash| Notice::Credential(hash, Some(Caller::new(hash, None, principal)))));
    }

    pub(crate) fn fold_renewed(&mut self, origin: Origin, Issued { token, .. }: Issued) {
        let Some(index) = origin.token else { return };
        let holding = self.state.holding_mut(index);
        if std::mem::take(&mut holding.lapsed) || holding.token.expires_at <= origin.at {
            // Renewal revives the token, not the permissions that ended with it.
            holding.halt(super::Halt { seq: origin.seq, at: holding.token.expires_at, e_stop: false });
            self.notices.push(Notice::Changed(Some(holding.tree)));
        }
        (holding.token, holding.made_last_stop) = (token, false);
        let tree = holding.tree;
        let tokens = &mut self.state.tree_mut(tree).tokens;
        if let Err(place) = tokens.binary_search(&index) {
            tokens.insert(place, index);
        }
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
