//! What old requests left in the state, put on the record before their details go. Without it, a gate that folded
//! the ledger again would give a spent token its uses back and an agent a clean score.

use std::collections::BTreeMap;

use countersign_protocol::{Id, Label, Tier, Timestamp};
use serde::{Deserialize, Serialize};

use crate::csml::Score;
use crate::fact::{Fact, Origin};
use crate::gate::About;
use crate::identity::{Calls, Halt};
use crate::{Caller, Gate};

/// For one delegation tree. Agents and scores are named by one of their tokens.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Carried {
    tokens: BTreeMap<Id, Counters>,
    agents: BTreeMap<Id, Habits>,
    scores: BTreeMap<Id, Score>,
    pub(crate) first_steps: BTreeMap<Label, Timestamp>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Counters {
    uses: u64,
    calls: Calls,
    supervised_at: Timestamp,
    last_allowed: Option<u64>,
    halts: Vec<Halt>,
}

#[derive(Serialize, Deserialize)]
struct Habits {
    /// As text, since a JavaScript number cannot hold 64 bits.
    familiar: Vec<String>,
    backend: Option<Label>,
}

impl Carried {
    pub(crate) fn tokens(&self) -> impl Iterator<Item = Id> {
        self.tokens.keys().copied()
    }
}

impl Gate {
    /// Records the state of these tokens, an event for each tree.
    pub(super) fn carry(&mut self, caller: Option<&Caller>, mut tokens: Vec<usize>) {
        tokens.sort_by_key(|&token| (self.state.holding(token).tree, token));
        let trees = tokens.chunk_by(|&one, &next| self.state.holding(one).tree == self.state.holding(next).tree);
        let carried: Vec<_> = trees.filter_map(|tokens| Some((*tokens.first()?, self.carried(tokens)?))).collect();
        for (token, carried) in carried {
            self.record(About::token(token, Tier::T0).by(caller), Fact::StateCarried(carried));
        }
    }

    fn carried(&self, tokens: &[usize]) -> Option<Carried> {
        let state = &self.state;
        let holdings = || tokens.iter().map(|&token| state.holding(token));
        let agents: BTreeMap<_, _> = holdings().map(|holding| (holding.agent, holding.token.token_id)).collect();
        let scores: BTreeMap<_, _> = holdings().map(|holding| (holding.score, holding.token.token_id)).collect();
        let counters = holdings().map(|holding| {
            let (uses, supervised_at, last_allowed) = (holding.uses, holding.supervised_at, holding.last_allowed);
            let (calls, halts) = (holding.calls.clone(), holding.halts.clone());
            (holding.token.token_id, Counters { uses, calls, supervised_at, last_allowed, halts })
        });
        let habits = agents.into_iter().map(|(agent, id)| {
            let agent = state.agent(agent);
            let familiar = agent.familiar.iter().map(|tool| format!("{tool:016x}")).collect();
            (id, Habits { familiar, backend: agent.backend.clone() })
        });
        Some(Carried {
            tokens: counters.collect(),
            agents: habits.collect(),
            scores: scores.into_iter().map(|(score, id)| (id, state.score(score).clone())).collect(),
            first_steps: state.tree(holdings().next()?.tree).first_steps.clone(),
        })
    }

    pub(crate) fn fold_carried(&mut self, origin: Origin, carried: Carried) {
        for (id, Counters { uses, calls, supervised_at, last_allowed, halts }) in carried.tokens {
            let Some(holding) = self.directory.token(id).map(|token| self.state.holding_mut(token)) else { continue };
            (holding.uses, holding.calls, holding.halts) = (uses, calls, halts);
            (holding.supervised_at, holding.last_allowed) = (supervised_at, last_allowed);
        }
        for (id, Habits { familiar, backend }) in carried.agents {
            let Some(agent) = self.directory.token(id).map(|token| self.state.holding(token).agent) else { continue };
            let agent = self.state.agent_mut(agent);
            agent.familiar = familiar.iter().filter_map(|tool| u64::from_str_radix(tool, 16).ok()).collect();
            agent.backend = backend;
        }
        for (id, carried) in carried.scores {
            if let Some((score, _)) = self.directory.token(id).and_then(|token| self.score_of(token)) {
                *score = carried;
            }
        }
        let Some(tree) = origin.token.map(|token| self.state.holding(token).tree) else { return };
        // The rest of these would otherwise keep the ids of pruned requests.
        let mut allowed = std::mem::take(&mut self.state.tree_mut(tree).allowed);
        allowed.retain(|(request_id, token)| self.is_running(*token, request_id));
        let tree = self.state.tree_mut(tree);
        (tree.first_steps, tree.allowed) = (carried.first_steps, allowed);
        tree.physical.forget_old(origin.at);
    }
}
