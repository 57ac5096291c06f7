//! A token's changing side: whether it has ended, and what it has used.

use std::collections::VecDeque;
use std::sync::Arc;

use countersign_protocol::{Code, Did, Digest, Id, Period, Problem, RateLimit, Timestamp, Token};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::approvals::{Grant, Lease};
use crate::{Authority, Caller, Gate, Refusal};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holding {
    /// As last issued or renewed.
    pub(crate) token: Arc<Token>,
    /// From issue to first expiry: the most that a holder's renewal adds.
    pub(crate) lifetime: u64,
    pub(crate) parent: Option<usize>,
    pub(crate) agent: usize,
    pub(crate) tree: usize,
    pub(crate) score: usize,
    pub(crate) credential: Option<Digest>,
    pub(crate) sessions: Vec<Session>,
    pub(crate) revoked: bool,
    /// It had expired when the clock was set back.
    pub(crate) lapsed: bool,
    pub(crate) stopped_by: Option<Id>,
    /// It has made the one stop that an ended token may.
    pub(crate) made_last_stop: bool,
    /// Its own allowed requests and its descendants'.
    pub(crate) uses: u64,
    pub(crate) calls: Calls,
    /// Its issue, or the last human approval beneath it.
    pub(crate) supervised_at: Timestamp,
    pub(crate) last_allowed: Option<u64>,
    pub(crate) halts: Vec<Halt>,
    pub(crate) leases: Vec<Lease>,
    pub(crate) grants: Vec<Grant>,
}

/// A moment at which everything that a token had running lost its authority.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Halt {
    pub(crate) seq: u64,
    pub(crate) at: Timestamp,
    pub(crate) e_stop: bool,
}

/// The allowed requests in a rate limit's window, in at most a thousand buckets.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Calls {
    /// When each bucket leaves the window, and how many calls it has.
    buckets: VecDeque<(Timestamp, u32)>,
    total: u32,
}

impl Calls {
    pub(crate) fn add(&mut self, limit: RateLimit, at: Timestamp) {
        while let Some((_, count)) = self.buckets.pop_front_if(|(leaves, _)| *leaves <= at) {
            self.total -= count;
        }
        let window = u64::from(limit.window_s.get());
        let leaves = at + Period::seconds(window);
        match self.buckets.back_mut() {
            Some((last, count)) if *last >= leaves => *count += 1,
            // Rounding up by a thousandth of the window errs on the side of the limit.
            _ => self.buckets.push_back((leaves + Period::millis(window), 1)),
        }
        self.total += 1;
    }

    /// How long until there is room for one more call, if there is none now.
    pub(crate) fn wait(&self, limit: RateLimit, now: Timestamp) -> Option<Period> {
        let mut excess = self.total.checked_sub(limit.max_calls.get())?;
        let frees = self
            .buckets
            .iter()
            .find(|(_, count)| excess.checked_sub(*count).inspect(|left| excess = *left).is_none())?;
        (frees.0 > now).then(|| (frees.0 + Period::millis(1)).since(now))
    }
}

/// Whether a token can act.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TokenStatus {
    Active,
    /// An e-stop covers it.
    Stopped,
    Expired,
    Revoked,
}

/// A token and how it stands.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    pub token: Arc<Token>,
    pub status: TokenStatus,
    /// Allowed requests, its descendants' included.
    pub uses: u64,
}

impl Holding {
    /// Ends the authority of whatever it has been allowed so far.
    pub(crate) fn halt(&mut self, halt: Halt) {
        self.leases.clear();
        self.halt_running(halt);
    }

    /// The same, but its leases stay.
    pub(crate) fn halt_running(&mut self, halt: Halt) {
        if self.last_allowed > self.halts.last().map(|last| last.seq) {
            self.halts.push(halt);
        }
    }

    /// Whether it can never act again.
    pub(crate) fn is_spent(&self, now: Timestamp) -> bool {
        self.revoked || self.token.expires_at.max(self.token.extensions.renew_until.unwrap_or_default()) <= now
    }
}

impl Gate {
    /// One token. An agent sees its own and its descendants.
    pub fn token(&self, caller: &Caller, id: Id) -> Result<TokenView, Problem> {
        let token = self.find_token(id, "tokenId")?;
        self.require_holder_or(caller, token, Caller::require_overseer)?;
        Ok(self.view(token))
    }

    /// Tokens in order of issue, from the `from`th ever issued, and where the next page starts.
    pub fn tokens(
        &self,
        caller: &Caller,
        agent: Option<&Did>,
        with_ended: bool,
        from: usize,
        limit: usize,
    ) -> Result<(Vec<TokenView>, Option<usize>), Problem> {
        if caller.authority().is_none() {
            caller.require_overseer()?;
        }
        let candidates: Box<dyn Iterator<Item = usize>> = match (agent, caller.authority()) {
            (Some(did), _) => Box::new(self.directory.tokens_of(did).iter().copied().filter(|&token| token >= from)),
            (None, Some(own)) => {
                Box::new(self.directory.families([own.index]).into_iter().filter(|&token| token >= from))
            }
            (None, None) => Box::new(from..self.state.tokens.len()),
        };
        let mut visible = candidates
            .filter(|&token| caller.authority().is_none_or(|own| self.descends_from(token, own.index)))
            .filter(|&token| with_ended || self.check_alive(self.directory.authority(token)).is_ok());
        Ok((visible.by_ref().take(limit).map(|token| self.view(token)).collect(), visible.next()))
    }

    /// The token that an operator names, by id or as an agent's newest live one.
    pub fn authority_named(&self, id: Option<Id>, agent: Option<&Did>) -> Result<Arc<Authority>, Problem> {
        let token = match (id, agent) {
            (Some(id), _) => self.find_token(id, "tokenRef")?,
            (None, Some(did)) => {
                let alive = |&&token: &&usize| self.check_alive(self.directory.authority(token)).is_ok();
                *self.tokens_of(did)?.iter().max_by_key(|token| alive(token)).unwrap_or(&0)
            }
            (None, None) => return Err(Problem::invalid("tokenRef", "name a token by its id, or an agent")),
        };
        Ok(self.directory.authority(token).clone())
    }

    /// Refuses a token that has ended, or whose ancestor has. Otherwise gives the time at which it will.
    pub(crate) fn check_alive(&self, authority: &Authority) -> Result<Timestamp, Refusal> {
        authority.chain().try_fold(Timestamp::MAX, |earliest, link| {
            let Holding { token, revoked, lapsed, .. } = self.state.holding(link.index);
            if *revoked {
                return Err(Refusal::circumstance("token_revoked", format!("token {} was revoked", token.token_id))
                    .at("tokenRef"));
            }
            if *lapsed || token.expires_at <= self.now {
                let message =
                    format!("token {} expired at {}; renew it or ask for another", token.token_id, token.expires_at);
                return Err(Refusal::circumstance("token_expired", message).at("tokenRef"));
            }
            Ok(earliest.min(token.expires_at))
        })
    }

    pub(crate) fn find_token(&self, id: Id, field: &str) -> Result<usize, Problem> {
        self.directory.token(id).ok_or_else(|| Problem::at(Code::NotFound, field, format!("there is no token {id}")))
    }

    /// Every token that an agent has held; at least one.
    pub(crate) fn tokens_of(&self, agent: &Did) -> Result<&[usize], Problem> {
        let tokens = Some(self.directory.tokens_of(agent)).filter(|tokens| !tokens.is_empty());
        tokens.ok_or_else(|| Problem::at(Code::NotFound, "agentDID", format!("{agent} has never held a token")))
    }

    /// Whether `token` is `ancestor` or was delegated from it.
    pub(crate) fn descends_from(&self, token: usize, ancestor: usize) -> bool {
        self.directory.authority(token).chain().any(|link| link.index == ancestor)
    }

    /// Admits the holder of the token or of an ancestor, and operators who pass `rule`.
    pub(crate) fn require_holder_or(
        &self,
        caller: &Caller,
        token: usize,
        rule: impl FnOnce(&Caller) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        match caller.authority() {
            Some(own) if self.descends_from(token, own.index) => Ok(()),
            Some(_) => Err(Problem::new(
                Code::Forbidden,
                "this credential acts only on its own token and those delegated from it",
            )),
            None => self.operator(caller).and_then(|_| rule(caller)),
        }
    }

    fn view(&self, token: usize) -> TokenView {
        let holding = self.state.holding(token);
        let status = match self.check_alive(self.directory.authority(token)) {
            Err(_) if holding.revoked => TokenStatus::Revoked,
            Err(_) => TokenStatus::Expired,
            Ok(_) if holding.stopped_by.is_some() => TokenStatus::Stopped,
            Ok(_) => TokenStatus::Active,
        };
        TokenView { token: holding.token.clone(), status, uses: holding.uses }
    }
}
