//! What the fold over the ledger builds.

use std::collections::{BTreeMap, VecDeque};

use countersign_protocol::{Did, Digest, Id, Label, PublicKey, Timestamp};
use serde::{Deserialize, Serialize};

use crate::approvals::{Approval, ApprovalStatus};
use crate::csml::Score;
use crate::identity::{Calls, Holding, Operator};
use crate::intents::Intents;
use crate::pins::Pinned;
use crate::policy::{CsmlTuning, Tuning};
use crate::retention::Hold;
use crate::stops::Stop;
use crate::supervision::PhysicalActions;

/// Everything that the gate knows but its memory of request ids, which is too large to copy.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The number of events folded.
    pub(crate) size: u64,
    /// The last event's timestamp.
    pub(crate) clock: Timestamp,
    pub(crate) policy: Option<Digest>,
    pub(crate) tuning: Tuning,
    pub(crate) csml: CsmlTuning,
    /// In order of issue. Everything else refers to a token, agent, tree or score by its place.
    pub(crate) tokens: Vec<Holding>,
    pub(crate) agents: Vec<Agent>,
    pub(crate) trees: Vec<Tree>,
    pub(crate) scores: Vec<Score>,
    pub(crate) operators: BTreeMap<Did, Operator>,
    pub(crate) approvals: BTreeMap<Id, Approval>,
    /// How the latest approvals ended.
    pub(crate) closed_approvals: VecDeque<(Id, ApprovalStatus)>,
    pub(crate) stops: BTreeMap<Id, Stop>,
    pub(crate) intents: Intents,
    /// The tools of MCP servers.
    pub(crate) pins: BTreeMap<String, Pinned>,
    /// Where the ledger was found broken, until an admin acknowledges it.
    pub(crate) broken_at: Option<u64>,
    pub(crate) acknowledged_breaks: Vec<u64>,
    pub(crate) holds: Vec<Hold>,
    /// The last event whose detail was pruned.
    pub(crate) pruned_to: Option<u64>,
    pub(crate) key: Option<PublicKey>,
    pub(crate) hardware_key: Option<PublicKey>,
}

impl State {
    /// The number of events that it reflects.
    pub fn size(&self) -> u64 {
        self.size
    }
}

/// A DID at one place in a delegation tree.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Agent {
    /// A hash of its lineage. It keeps one agent's request ids apart from another's.
    pub(crate) salt: u64,
    /// Fingerprints of the tools of its latest allowed requests.
    pub(crate) familiar: VecDeque<u64>,
    pub(crate) backend: Option<Label>,
}

/// A root agent and everything delegated from its tokens. A new token for the same root joins the same tree.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tree {
    /// Its tokens, less some that can never act again.
    pub(crate) tokens: Vec<usize>,
    pub(crate) delegations: Calls,
    /// When a tool of each class was last allowed.
    pub(crate) first_steps: BTreeMap<Label, Timestamp>,
    pub(crate) sensors: Vec<Did>,
    pub(crate) waiting: usize,
    /// The latest allowed requests, with their tokens, so that a stop can name what it rolls back.
    pub(crate) allowed: VecDeque<(Label, usize)>,
    pub(crate) physical: PhysicalActions,
}

/// Access by place. Places come from the fold, and nothing is ever removed.
macro_rules! places {
    ($($list:ident: $type:ty => $get:ident $(, $get_mut:ident)?;)*) => {
        #[expect(clippy::indexing_slicing, reason = "places come from the fold, which removes nothing")]
        impl State {$(
            pub(crate) fn $get(&self, place: usize) -> &$type {
                &self.$list[place]
            }

            $(pub(crate) fn $get_mut(&mut self, place: usize) -> &mut $type {
                &mut self.$list[place]
            })?
        )*}
    };
}

places! {
    tokens: Holding => holding, holding_mut;
    agents: Agent => agent, agent_mut;
    trees: Tree => tree, tree_mut;
    scores: Score => score;
}

/// Appends to a list that keeps only its latest `limit` items.
pub(crate) fn push_bounded<T>(list: &mut VecDeque<T>, item: T, limit: usize) {
    list.push_back(item);
    while list.len() > limit {
        list.pop_front();
    }
}
