//! Being one of several gateways on a ledger.

use std::sync::Arc;

use tokio::sync::watch;

use crate::Engine;
use crate::sequencer::{ADDRESS, Admission, Lane};

/// What a gateway does for its ledger. One on SQLite is always the writer.
#[derive(Clone, Debug, PartialEq)]
pub enum Duty {
    /// It writes, or did when it last reached the database. The number is that of its tenure, which ends when the
    /// ledger moves on without it.
    Writer(u64),
    /// It follows the ledger and records nothing.
    Standby {
        /// Which process writes, and the address that it gave.
        writer: Option<(i64, Arc<[u8]>)>,
        pulse: Pulse,
    },
}

/// What a standby sees of the writer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pulse {
    Beating,
    /// A take-over is near.
    Silent,
    /// The database cannot be reached.
    Unknown,
}

impl Duty {
    /// The writer's tenure.
    pub fn tenure(&self) -> Option<u64> {
        match *self {
            Self::Writer(tenure) => Some(tenure),
            Self::Standby { .. } => None,
        }
    }
}

impl Engine {
    /// Whether the ledger is one that other gateways can share.
    pub fn is_shared(&self) -> bool {
        self.shared.options.database.is_some()
    }

    /// The gateway's duty, now and as it changes.
    pub fn duty(&self) -> watch::Receiver<Duty> {
        self.shared.duty.subscribe()
    }

    /// A handle for whatever only the writer may do. Once the present tenure is over, or at once on a standby, all its
    /// work in the order ends in [`Code::Superseded`](countersign_protocol::Code::Superseded).
    pub fn for_this_tenure(&self) -> Self {
        let mut bound = self.clone();
        bound.tenure = Some(self.shared.tenure().unwrap_or(0));
        bound
    }

    /// The tenure that this handle is bound to, if it was a writer's.
    pub fn tenure(&self) -> Option<u64> {
        self.tenure.filter(|&tenure| tenure > 0)
    }

    /// Whether this handle's tenure is over.
    pub fn is_superseded(&self) -> bool {
        self.tenure.is_some() && self.tenure != self.shared.tenure()
    }

    /// Tells the standbys where to find this gateway while it writes. The database cannot read or change what is said.
    pub fn advertise(&self, address: Vec<u8>) {
        *self.shared.address.lock() = self.shared.keys.seal(ADDRESS, address).unwrap_or_default();
    }

    /// Returns once a standby has folded all that was acknowledged before, or has found that it cannot.
    pub async fn catch_up(&self) {
        let _ = self.submit(Admission::urgent(Lane::Strangers), |_| ()).await;
    }

    /// Whether other gateways may have recorded, some time ago, what this one has not heard of.
    pub fn is_out_of_touch(&self) -> bool {
        let duty = self.shared.duty.borrow().clone();
        match duty {
            Duty::Writer(_) => self.shared.may_be_deposed(),
            Duty::Standby { pulse, .. } => pulse == Pulse::Unknown,
        }
    }

    pub(crate) fn has_other_writer(&self) -> bool {
        matches!(*self.shared.duty.borrow(), Duty::Standby { pulse: Pulse::Beating, .. })
    }

    /// Whether a stop holds here that the writer may not have recorded.
    pub fn has_latched_stop(&self) -> bool {
        self.shared.latch.is_engaged()
    }
}
