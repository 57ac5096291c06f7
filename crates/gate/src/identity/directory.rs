//! Look-ups over the state's tokens. It can be built again from them, so no snapshot holds it.

use std::sync::Arc;

use countersign_protocol::{Did, Id, Label};
use foldhash::HashMap;

use super::Holding;
use crate::{Authority, State, Stop};

#[derive(Default)]
pub(crate) struct Directory {
    authorities: Vec<Arc<Authority>>,
    by_id: HashMap<Id, usize>,
    /// The tokens that were delegated from each token.
    children: HashMap<usize, Vec<usize>>,
    /// The stops that hold, by the agent that they name.
    stops: HashMap<Option<Did>, Vec<Id>>,
    /// Every token that a DID has held, oldest first.
    by_did: HashMap<Did, Vec<usize>>,
    /// By the delegating agent and the DID.
    agents: HashMap<(Option<usize>, Did), usize>,
    trees: HashMap<Did, usize>,
    /// By tree and model.
    scores: HashMap<(usize, Option<Label>), usize>,
}

impl Directory {
    pub(crate) fn of(state: &State) -> Self {
        let mut directory = Self::default();
        state.tokens.iter().for_each(|holding| directory.add(state, holding));
        state.stops.values().for_each(|stop| directory.add_stop(stop));
        directory
    }

    pub(crate) fn add(&mut self, state: &State, holding: &Holding) {
        let (index, token) = (self.authorities.len(), &holding.token);
        let parent = holding.parent.map(|parent| self.authority(parent).clone());
        self.authorities.push(Arc::new(Authority::new(token.clone(), parent, index, holding.tree)));
        self.by_id.insert(token.token_id, index);
        if let Some(parent) = holding.parent {
            self.children.entry(parent).or_default().push(index);
        }
        self.by_did.entry(token.agent_did.clone()).or_default().push(index);
        self.agents
            .insert((holding.parent.map(|parent| state.holding(parent).agent), token.agent_did.clone()), holding.agent);
        if holding.parent.is_none() {
            self.trees.insert(token.agent_did.clone(), holding.tree);
            self.scores.insert((holding.tree, token.model_binding.foundation_model_id.clone()), holding.score);
        }
    }

    #[expect(clippy::indexing_slicing, reason = "there is one authority for each token in the state")]
    pub(crate) fn authority(&self, token: usize) -> &Arc<Authority> {
        &self.authorities[token]
    }

    pub(crate) fn token(&self, id: Id) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub(crate) fn tokens_of(&self, did: &Did) -> &[usize] {
        self.by_did.get(did).map_or(&[], Vec::as_slice)
    }

    /// These tokens and all their descendants, in order of issue.
    pub(crate) fn families(&self, tokens: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let (mut found, mut next): (Vec<_>, _) = (tokens.into_iter().collect(), 0);
        while let Some(token) = found.get(next) {
            found.extend(self.children.get(token).into_iter().flatten());
            next += 1;
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    pub(crate) fn stops_on(&self, agent: Option<&Did>) -> &[Id] {
        self.stops.get(&agent.cloned()).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn add_stop(&mut self, stop: &Stop) {
        self.stops.entry(stop.agent_did.clone()).or_default().push(stop.stop_id);
    }

    pub(crate) fn remove_stop(&mut self, stop: &Stop) {
        self.stops.entry(stop.agent_did.clone()).or_default().retain(|id| *id != stop.stop_id);
    }

    pub(crate) fn agent(&self, delegator: Option<usize>, did: &Did) -> Option<usize> {
        self.agents.get(&(delegator, did.clone())).copied()
    }

    pub(crate) fn tree(&self, root: &Did) -> Option<usize> {
        self.trees.get(root).copied()
    }

    pub(crate) fn score(&self, tree: usize, model: &Option<Label>) -> Option<usize> {
        self.scores.get(&(tree, model.clone())).copied()
    }
}
