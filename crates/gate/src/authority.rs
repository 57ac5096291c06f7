//! The part of a token that never changes, in the form that checks need. It is shared with every core.

use std::sync::Arc;

use countersign_protocol::{Did, Token};
use foldhash::HashSet;

use crate::glob;
use crate::physics::Limits;

/// A token with its ancestors.
pub struct Authority {
    /// As issued; the state has its present expiry.
    pub(crate) token: Arc<Token>,
    pub(crate) parent: Option<Arc<Authority>>,
    /// The token's place in the state.
    pub(crate) index: usize,
    pub(crate) tree: usize,
    /// `deniedPatterns`, without case, less those that an ancestor has.
    pub(crate) denials: Vec<String>,
    pub(crate) limits: Arc<Limits>,
    /// At most how many steps its patterns take for each byte of a tool's name, and for each byte of the parameters.
    pub(crate) pattern_costs: [usize; 2],
}

impl Authority {
    pub(crate) fn new(token: Arc<Token>, parent: Option<Arc<Self>>, index: usize, tree: usize) -> Self {
        let inherited: HashSet<_> =
            parent.iter().flat_map(|parent| parent.chain()).flat_map(|link| &link.denials).collect();
        let denials: Vec<_> = token
            .scope
            .denied_patterns
            .iter()
            .map(|pattern| glob::fold_case(pattern))
            .filter(|pattern| !inherited.contains(pattern))
            .collect();
        let limits = Arc::new(Limits::beneath(
            token.physical_constraints.clone(),
            parent.as_ref().map(|parent| &*parent.limits),
        ));
        let [allowed @ .., _] = token.scope.lists();
        let allowed = allowed.into_iter().flat_map(|(_, patterns)| patterns);
        let pattern_costs = [allowed.map(|one| glob::cost(one)).sum(), denials.iter().map(|one| glob::cost(one)).sum()];
        Self { token, parent, index, tree, denials, limits, pattern_costs }
    }

    /// The token as it was issued.
    pub fn token(&self) -> &Token {
        &self.token
    }

    /// A number that is this token's alone.
    pub fn index(&self) -> usize {
        self.index
    }

    /// A number that the tokens of one root agent share.
    pub fn tree(&self) -> usize {
        self.tree
    }

    /// This token, then each ancestor. A request is checked against all of them.
    pub fn chain(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::successors(Some(self), |link| link.parent.as_deref())
    }

    pub(crate) fn root(&self) -> &Self {
        self.chain().last().unwrap_or(self)
    }

    /// The agents from the root down to this one. Two holders are the same agent only if all of these agree, so
    /// delegating to someone's DID gives no access to what is theirs.
    pub(crate) fn lineage(&self) -> Vec<Did> {
        let mut lineage: Vec<_> = self.chain().map(|link| link.token.agent_did.clone()).collect();
        lineage.reverse();
        lineage
    }
}
