//! The physical actions that a tree has running, as the fold keeps them.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque, vec_deque};
use std::sync::Arc;

use countersign_protocol::{Context, Id, Label, Period, Timestamp};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::decide::MAX_SKEW;
use crate::fact::Origin;
use crate::gate::Notice;
use crate::identity::Halt;
use crate::physics::Motion;
use crate::policy::{Policy, Profile};
use crate::{Assessment, Authority, Decided, Gate};

/// Each is checked at every sensor report, so this bounds that step.
const MAX_ACTIONS: usize = 256;

const UNLISTED: &str = "more physical actions than can be listed, from before this one";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PhysicalActions {
    /// Oldest first.
    actions: VecDeque<PhysicalAction>,
    /// Until when one may be running that was dropped for want of room, while there was nothing to check it against.
    unlisted_until: Timestamp,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct PhysicalAction {
    pub(super) request_id: Label,
    pub(super) token: usize,
    /// Of its ALLOW.
    seq: u64,
    pub(super) tool: Arc<str>,
    deadline: Timestamp,
    pub(super) lease: Option<Id>,
    /// Its authority was withdrawn, and no outcome has confirmed that it has halted.
    pub(super) halted_at: Option<Timestamp>,
    #[serde(skip)]
    pub(super) allowed: Unsaved,
}

/// What was allowed, and until when its velocity holds. Like the sensors' readings it is not part of the state.
#[derive(Clone, Default)]
pub(super) struct Unsaved(pub(super) Option<(Arc<Allowed>, Timestamp)>);

pub(super) struct Allowed {
    pub(super) authority: Arc<Authority>,
    pub(super) policy: Arc<Policy>,
    pub(super) profile: Arc<Profile>,
    pub(super) motion: Motion,
    pub(super) claimed: Option<Context>,
    /// The reasons that its approvers saw.
    pub(super) accepted: Vec<Cow<'static, str>>,
}

impl PartialEq for Unsaved {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl PhysicalAction {
    pub(super) fn is_running(&self, now: Timestamp) -> bool {
        self.halted_at.is_none() && now <= self.deadline
    }

    /// Whether its request may have been forgotten.
    pub(super) fn is_old(&self, now: Timestamp) -> bool {
        now > self.deadline + MAX_SKEW
    }
}

impl PhysicalActions {
    pub(crate) fn is_empty(&self) -> bool {
        self.actions.is_empty()
    }

    /// Takes note of an action's end, and says whether it stays. One that was halted does, until its outcome.
    pub(crate) fn end(&mut self, seq: u64, halted_at: Option<Timestamp>) -> bool {
        let Some(place) = self.place_of(seq) else { return false };
        match self.actions.get_mut(place).zip(halted_at) {
            Some((action, at)) => _ = action.halted_at.get_or_insert(at),
            None => _ = self.actions.remove(place),
        }
        halted_at.is_some()
    }

    /// Leaves nothing that a fold without the pruned decisions would lack.
    pub(crate) fn forget_old(&mut self, now: Timestamp) {
        self.actions.retain(|action| !action.is_old(now));
        self.unlisted_until = self.unlisted_until.max(now);
    }

    pub(super) fn iter(&self) -> vec_deque::Iter<'_, PhysicalAction> {
        self.actions.iter()
    }

    pub(super) fn place_of(&self, seq: u64) -> Option<usize> {
        self.actions.binary_search_by_key(&seq, |action| action.seq).ok()
    }

    pub(super) fn hold_until(&mut self, place: usize, time: Timestamp) {
        if let Some((_, until)) = self.actions.get_mut(place).and_then(|action| action.allowed.0.as_mut()) {
            *until = time;
        }
    }

    /// Those that were dropped from the list cannot be named, so one entry, which no outcome confirms, stands for them.
    fn stand_in_for_unlisted(&mut self, now: Timestamp, is_covered: impl Fn(&PhysicalAction) -> bool) {
        let is_needed = now < self.unlisted_until && self.place_of(0).is_none();
        if let Some(like) = self.iter().find(|action| is_needed && is_covered(action)) {
            let (tool, deadline) = (UNLISTED.into(), self.unlisted_until);
            let stand_in = PhysicalAction { seq: 0, tool, deadline, lease: None, halted_at: None, ..like.clone() };
            self.actions.push_front(stand_in);
        }
    }

    /// The place of the action that is missed least: one that is over, or else the oldest call of the busiest tool.
    fn most_dispensable(&self, now: Timestamp) -> usize {
        self.iter().position(|action| !action.is_running(now)).unwrap_or_else(|| {
            let mut tools = HashMap::<_, (usize, usize)>::default();
            for (place, action) in self.iter().enumerate() {
                tools.entry((action.token, &action.tool)).or_insert((0, place)).0 += 1;
            }
            tools.into_values().max().map_or(0, |(_, oldest)| oldest)
        })
    }
}

impl Gate {
    /// Part of the fold of a physical action's ALLOW.
    pub(crate) fn list_action(&mut self, token: usize, origin: Origin, decided: &Decided) {
        let place = self.state.holding(token).tree;
        let tree = self.state.tree_mut(place);
        let (has_sensors, list) = (!tree.sensors.is_empty(), &mut tree.physical);
        while list.actions.pop_front_if(|action| action.is_old(origin.at)).is_some() {}
        if crate::ros::is_stream(&decided.tool) {
            // The machine follows only the latest command of a stream.
            list.actions.retain(|earlier| earlier.token != token || earlier.tool != decided.tool);
        }
        let mut crowded_out = None;
        if list.actions.len() >= MAX_ACTIONS {
            let is_checked = |action: &PhysicalAction| has_sensors || action.lease.is_some();
            match list.actions.pop_front_if(|oldest| !is_checked(oldest)) {
                Some(oldest) => list.unlisted_until = list.unlisted_until.max(oldest.deadline),
                None => crowded_out = list.actions.remove(list.most_dispensable(origin.at)),
            }
        }
        list.actions.push_back(PhysicalAction {
            request_id: decided.request_id.clone(),
            token,
            seq: origin.seq,
            tool: decided.tool.clone(),
            deadline: origin.at + Period::millis(decided.budget_ms),
            lease: decided.covered_by,
            halted_at: None,
            allowed: Unsaved::default(),
        });
        if has_sensors || decided.covered_by.is_some() {
            self.supervised.insert(place);
        }
        if let Some(PhysicalAction { token, request_id, .. }) = crowded_out {
            let reason =
                format!("the gate supervises {MAX_ACTIONS} physical actions of a tree, and later ones have come");
            self.end_early(token, request_id, reason);
        }
    }

    /// Keeps what it takes to check the action that event `seq` has just allowed.
    pub(crate) fn keep_motion(&mut self, seq: u64, assessment: &Assessment, accepted: Vec<Cow<'static, str>>) {
        let Assessment { authority, policy, profile, request, finding, .. } = assessment;
        let action = self.state.tree_mut(authority.tree).physical.actions.back_mut();
        let Some((action, finding)) = action.filter(|action| action.seq == seq).zip(finding.as_ref().ok()) else {
            return;
        };
        let allowed = Allowed {
            authority: authority.clone(),
            policy: policy.clone(),
            profile: profile.clone(),
            motion: finding.motion.lasting(Period::default()),
            claimed: request.context_snapshot.clone(),
            accepted,
        };
        action.allowed = Unsaved(Some((allowed.into(), self.now + finding.motion.duration())));
    }

    /// Part of the fold of a sensor's binding. What was dropped from the list cannot be checked, so it is ended.
    pub(crate) fn start_supervising(&mut self, tree: usize, origin: Origin) {
        self.supervised.insert(tree);
        let list = &mut self.state.tree_mut(tree).physical;
        if list.unlisted_until <= origin.at {
            return;
        }
        *list = PhysicalActions::default();
        for token in self.state.tree(tree).tokens.clone() {
            self.state.holding_mut(token).halt_running(Halt { seq: origin.seq, at: origin.at, e_stop: false });
        }
        self.notices.push(Notice::Changed(Some(tree)));
    }

    /// Part of the fold of a stop or revocation of these tokens, which are in order.
    pub(crate) fn note_halted(&mut self, tokens: &[usize], at: Timestamp) {
        for tree in self.note_changed(tokens) {
            let list = &mut self.state.tree_mut(tree).physical;
            let is_covered = |action: &PhysicalAction| tokens.binary_search(&action.token).is_ok();
            list.stand_in_for_unlisted(at, is_covered);
            for action in list.actions.iter_mut().filter(|action| action.is_running(at) && is_covered(action)) {
                action.halted_at = Some(at);
                self.supervised.insert(tree);
            }
        }
    }

    /// Part of the fold of a clear. Whoever lets a token run again has taken its halts as done.
    pub(crate) fn note_cleared(&mut self, mut tokens: Vec<usize>) {
        let trees = self.note_changed(&tokens);
        tokens.retain(|&token| self.state.holding(token).stopped_by.is_none());
        tokens.sort_unstable();
        for tree in trees {
            let actions = &mut self.state.tree_mut(tree).physical.actions;
            actions.retain(|action| action.halted_at.is_none() || tokens.binary_search(&action.token).is_err());
        }
    }

    /// Returns the tokens' trees.
    fn note_changed(&mut self, tokens: &[usize]) -> BTreeSet<usize> {
        let trees: BTreeSet<_> = tokens.iter().map(|&token| self.state.holding(token).tree).collect();
        self.notices.extend(trees.first().map(|&first| Notice::Changed(Some(first).filter(|_| trees.len() == 1))));
        trees
    }
}
