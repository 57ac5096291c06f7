//! Revoking a token and everything delegated from it.

use countersign_protocol::{Did, Id, Problem, Role, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Halt};
use crate::fact::{Fact, Origin};
use crate::gate::{About, Notice};
use crate::stops::MAX_REASON_BYTES;
use crate::{Gate, Refusal, Safeguard};

/// A request to end a token for good.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Revocation {
    pub token_id: Id,
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Revoked {
    /// The token, then its descendants.
    revoked: Vec<Id>,
    reason: Option<String>,
    by: Did,
}

impl Gate {
    /// Revokes a token and its descendants, and returns those that were not revoked before.
    pub fn revoke(&mut self, caller: &Caller, revocation: Revocation) -> Result<Vec<Id>, Problem> {
        let target = self.find_token(revocation.token_id, "tokenId")?;
        self.require_holder_or(caller, target, |caller| caller.require(&[Role::Admin]))?;
        Ok(self.revoke_family(Some(caller), target, revocation.reason.as_deref()))
    }

    /// With no caller it is the gateway's own doing.
    pub(crate) fn revoke_family(&mut self, caller: Option<&Caller>, target: usize, reason: Option<&str>) -> Vec<Id> {
        let holding = self.state.holding(target);
        // Its descendants went with it, and it can have had no more.
        if holding.revoked {
            return Vec::new();
        }
        let (id, tier) = (holding.token.token_id, holding.token.tier);
        let family = self.directory.families([target]).into_iter().map(|token| self.state.holding(token));
        let revoked: Vec<_> = family.filter(|holding| !holding.revoked).map(|holding| holding.token.token_id).collect();
        let reason = reason.map(|reason| text::excerpt(reason, MAX_REASON_BYTES).into_owned());
        let by = caller.map_or(&self.did, Caller::did).clone();
        let fact = Fact::TokenRevoked(Revoked { revoked: revoked.clone(), reason, by });
        self.record(About::token(target, tier).by(caller), fact);
        let refusal =
            Refusal::circumstance("token_revoked", format!("token {id} was revoked while the request waited"));
        self.withdraw_approvals(caller.map(|caller| &caller.session_id), &refusal, |holding| holding.revoked);
        revoked
    }

    pub(crate) fn fold_revoked(&mut self, origin: Origin, fact: Revoked) {
        let mut tokens: Vec<_> = fact.revoked.iter().filter_map(|&id| self.directory.token(id)).collect();
        tokens.sort_unstable();
        for &token in &tokens {
            let holding = self.state.holding_mut(token);
            holding.revoked = true;
            holding.grants.clear();
            holding.halt(Halt { seq: origin.seq, at: origin.at, e_stop: false });
        }
        self.notices.extend(fact.revoked.first().map(|&id| Notice::Safeguard(Safeguard::Revoked(id))));
        self.note_halted(&tokens, origin.at);
    }
}
