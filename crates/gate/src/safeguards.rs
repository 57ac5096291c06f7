//! What must stay in force even if the ledger loses its last events: stops, and rights that were taken away.

use std::collections::BTreeMap;

use countersign_protocol::{Digest, Id};
use serde::{Deserialize, Serialize};

use crate::{Gate, Stop};

const REASON: &str = "it had been revoked in events that the ledger has lost";

/// One change, as it is kept apart from the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Safeguard {
    Stopped(Box<Stop>),
    /// By the stop's id.
    Cleared(Id),
    /// A token, with its descendants.
    Revoked(Id),
    /// By the hash of their credential, since the same DID can be added again.
    OperatorRemoved(Digest),
    /// A lease or standing grant.
    GrantEnded(Id),
}

impl Gate {
    /// The stops and revocations in force.
    pub fn safeguards(&self) -> Vec<Safeguard> {
        let revoked = self.state.tokens.iter().filter(|holding| holding.revoked);
        let revoked = revoked.map(|holding| Safeguard::Revoked(holding.token.token_id));
        self.state.stops.values().map(|stop| Safeguard::Stopped(stop.clone().into())).chain(revoked).collect()
    }

    /// Records again those of `safeguards`, oldest first, that the state lacks.
    pub fn restore_safeguards(&mut self, safeguards: Vec<Safeguard>) {
        let mut stops = BTreeMap::new();
        for safeguard in safeguards {
            match safeguard {
                Safeguard::Stopped(stop) => _ = stops.insert(stop.stop_id, stop),
                Safeguard::Cleared(id) => _ = stops.remove(&id),
                Safeguard::Revoked(id) => {
                    self.directory.token(id).map(|token| self.revoke_family(None, token, Some(REASON)));
                }
                Safeguard::OperatorRemoved(credential) => self.remove_holder(credential),
                Safeguard::GrantEnded(id) => _ = self.end_cover_by_id(None, id, REASON),
            }
        }
        stops.values().for_each(|stop| self.stop(stop));
    }
}
