//! Room in memory for bodies that are not small. No tree can take it all, and operators have their own.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use countersign_gate::Caller;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How many bodies of the largest size all agents together may have in memory, and so may operators. A tree has one.
const LARGE_BODIES: usize = 4;

pub(crate) struct BodyBudget {
    largest: usize,
    agents: Arc<Semaphore>,
    operators: Arc<Semaphore>,
    trees: Mutex<HashMap<usize, Weak<Semaphore>>>,
}

/// A body's share, until it is dropped.
pub(super) type Room = [Option<OwnedSemaphorePermit>; 2];

impl BodyBudget {
    pub(crate) fn new(largest: usize) -> Self {
        let all = || Semaphore::new(LARGE_BODIES * largest).into();
        Self { largest, agents: all(), operators: all(), trees: Mutex::default() }
    }

    /// Waits for room for `bytes`.
    pub(super) async fn take(&self, caller: Option<&Caller>, bytes: usize) -> Room {
        let take = async |budget: Arc<Semaphore>| budget.acquire_many_owned(bytes as u32).await.ok();
        match caller.and_then(Caller::authority) {
            Some(authority) => [take(self.of_tree(authority.tree())).await, take(self.agents.clone()).await],
            None => [take(self.operators.clone()).await, None],
        }
    }

    fn of_tree(&self, tree: usize) -> Arc<Semaphore> {
        let mut trees = self.trees.lock();
        trees.get(&tree).and_then(Weak::upgrade).unwrap_or_else(|| {
            let budget = Arc::new(Semaphore::new(self.largest));
            trees.retain(|_, other| other.strong_count() > 0);
            trees.insert(tree, Arc::downgrade(&budget));
            budget
        })
    }
}
