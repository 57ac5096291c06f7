//! Showing people what waits for them, and taking their votes.

use std::sync::Arc;

use countersign_gate::{Assessment, Ballot, Caller, GrantView, LeaseView, PendingApproval, Tally, Waiting};
use countersign_protocol::{Id, Problem, SintRequest, cbor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::asking::{Asking, Detour};
use crate::engine::unavailable;
use crate::sequencer::{Lane, Turn};
use crate::{Engine, Share};

/// Once a list holds this much, the rest of it shows large values as the ledger does.
const MAX_LIST_BYTES: usize = 32 << 20;

/// The leases and standing grants in force.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Covers {
    pub leases: Vec<LeaseView>,
    pub grants: Vec<GrantView>,
}

impl Engine {
    /// Everything that waits for a person, oldest first.
    pub async fn pending(&self, caller: &Arc<Caller>) -> Result<Vec<PendingApproval>, Problem> {
        let (engine, waiting) = (self.clone(), self.read(caller, |gate, caller| gate.pending(caller)).await?);
        Share::own()
            .compute(move || {
                let mut bytes = 0;
                let present = |waiting: Waiting| {
                    // An approval that has just ended has no original any more; that should not fail the list.
                    let whole =
                        (waiting.masked && bytes < MAX_LIST_BYTES).then(|| engine.original(&waiting).ok()).flatten();
                    bytes += whole.as_ref().map_or(0, |(_, size)| *size);
                    let abridged = waiting.masked && whole.is_none();
                    let request = whole.map_or_else(
                        || waiting.recorded().decode().map_err(unavailable),
                        |(whole, _)| Ok(engine.for_approver(&whole)),
                    )?;
                    Ok(waiting.present(request, abridged))
                };
                waiting.into_iter().map(present).collect()
            })
            .await
    }

    /// One request that waits, whole. With `reveal` its secrets are shown too, on the record.
    pub async fn approval(&self, caller: &Arc<Caller>, id: Id, reveal: bool) -> Result<PendingApproval, Problem> {
        let waiting = match reveal {
            true => self.write(caller, move |gate, caller| gate.reveal(caller, id)).await?,
            false => self.read(caller, move |gate, caller| gate.waiting(caller, id)).await?,
        };
        let (waiting, original) = self.with_original(caller, waiting).await?;
        Ok(waiting.present(if reveal { original.request().clone() } else { self.for_approver(&original) }, false))
    }

    /// Casts the caller's vote. On the last yes the request is decided again, as things then stand.
    pub async fn vote(&self, caller: &Arc<Caller>, id: Id, ballot: Ballot) -> Result<Tally, Problem> {
        let waiting = self.read(caller, move |gate, caller| gate.waiting(caller, id)).await?;
        let (engine, own, original) = (self.clone(), caller.clone(), self.with_original(caller, waiting).await?.1);
        let check = move || Ok((ballot.check(&original), engine.submission(original)));
        let (ballot, original) = Share::own().compute(check).await?;
        let vote = move |turn: &mut Turn, mut original: Asking, (id, ballot)| {
            turn.require_ledger().and_then(|()| turn.gate.vote(&own, id, ballot, &mut original.submission))
        };
        self.run_for_request(Lane::of(caller), (original.into(), (id, ballot), vote), |original, gate, (id, ballot)| {
            gate.costly_inputs_for_vote(*id, ballot, original.submission.assessment())
                .map(Box::new)
                .map(Detour::Evaluate)
        })
        .await
    }

    /// The leases and standing grants in force.
    pub async fn covers(&self, caller: &Arc<Caller>) -> Result<Covers, Problem> {
        self.read(caller, |gate, caller| gate.covers(caller).map(|(leases, grants)| Covers { leases, grants })).await
    }

    async fn with_original(&self, caller: &Arc<Caller>, waiting: Waiting) -> Result<(Waiting, Assessment), Problem> {
        let (engine, id) = (self.clone(), waiting.id());
        match Share::own().compute(move || engine.original(&waiting).map(|(original, _)| (waiting, original))).await {
            // Most likely another vote has just ended the approval, and that is the better thing to say.
            Err(problem) => self.read(caller, move |gate, caller| gate.waiting(caller, id)).await.and(Err(problem)),
            found => found,
        }
    }

    /// The request as it was sent, assessed under today's policy, and its size.
    fn original(&self, waiting: &Waiting) -> Result<(Assessment, usize), Problem> {
        let name = waiting.id().to_string();
        let bytes = match waiting.masked {
            true => self.unseal(&name)?,
            false => Some(waiting.recorded().bytes().into()),
        };
        let bytes = bytes.ok_or_else(|| unavailable("the original of this request is missing from the store"))?;
        Ok((
            Assessment::new(
                self.policy(),
                waiting.authority.clone(),
                cbor::decode(&bytes).map_err(unavailable)?,
                waiting.hints(),
            )?,
            bytes.len(),
        ))
    }

    fn for_approver(&self, original: &Assessment) -> SintRequest {
        original.for_approver(&|secret| self.shared.keys.mask(secret))
    }
}
