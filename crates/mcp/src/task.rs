//! Tasks that end with their owner, and ids.

use countersign_protocol::Id;
use tokio::task::AbortHandle;

/// A task that is aborted when this is dropped.
pub(crate) struct Owned(AbortHandle);

impl Owned {
    pub(crate) fn spawn(work: impl Future<Output: Send> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) fn fresh_id() -> Id {
    Id::from_random(rand::random())
}
