//! The broker's handle: starting, carrying on what an earlier process left, and draining.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use countersign_engine::Engine;
use countersign_gate::IntentKey;
use countersign_mcp::Hub;
use countersign_protocol::{Code, Id, Problem};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};

use crate::bindings::Clients;
use crate::registry::Registry;
use crate::run::Run;
use crate::swarm::Links;

/// Those who wait on different intents seldom wake each other.
const BELLS: usize = 256;

/// A running broker. Clones share it.
#[derive(Clone)]
pub struct Broker(Arc<Shared>);

pub struct Shared {
    pub(crate) engine: Engine,
    pub(crate) mcp: Arc<Hub>,
    pub(crate) registry: Registry,
    pub(crate) clients: Clients,
    pub(crate) links: Links,
    /// The intents that wait for a person at a peer, or for one of a room's other requests.
    pub(crate) waiting: Mutex<BTreeSet<IntentKey>>,
    /// Held to read while a call is under way, and to write by a gateway that is stopping.
    pub(crate) calls: RwLock<()>,
    bells: [Notify; BELLS],
}

impl Broker {
    /// Loads the registry, and takes up the intents that had not ended when the gateway last stopped. All
    /// of the broker's work that no request causes starts here.
    pub async fn start(engine: Engine, mcp: Arc<Hub>) -> Result<Self, Problem> {
        let broker = Self(Arc::new(Shared {
            engine,
            mcp,
            registry: Registry::default(),
            clients: Clients::default(),
            links: Links::default(),
            waiting: Mutex::default(),
            calls: RwLock::default(),
            bells: std::array::from_fn(|_| Notify::new()),
        }));
        // On a standby there is nothing to do: intents are the writer's.
        if broker.engine.is_superseded() {
            return Ok(broker);
        }
        broker.reload_registry().await?;
        let (intents, mut contracts) = (broker.engine.open_intents().await?, broker.engine.open_purchases().await?);
        for (agent, open) in intents {
            // A peer has gone on with its contract, and can be asked for the answer. A room's answers are lost.
            let is_alone = open.plan.swarm.as_ref().is_some_and(|swarm| swarm.room_id.is_none());
            let place = contracts.iter().position(|(_, own)| {
                is_alone && own.receipt.is_none() && own.request_id.as_ref() == Some(&open.request_id)
            });
            tokio::spawn(Run::recover(broker.clone(), agent, open, place.map(|place| contracts.swap_remove(place).1)));
        }
        for (agent, open) in contracts {
            tokio::spawn(broker.clone().wind_up(agent, open));
        }
        Ok(broker)
    }

    /// Returns once no call is under way, and lets none start afterwards: those intents are left to the next start.
    pub async fn drain(&self) {
        std::mem::forget(self.calls.write().await);
    }

    /// What rings when this intent, among others, takes a step.
    #[expect(clippy::indexing_slicing, reason = "a remainder of the length")]
    pub(crate) fn bell(&self, key: IntentKey) -> &Notify {
        &self.bells[key.spread() as usize % BELLS]
    }
}

impl Deref for Broker {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

pub(crate) fn fresh_id() -> Id {
    Id::from_random(rand::random())
}

pub(crate) fn unavailable(error: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Unavailable, error.to_string())
}

/// Runs work that is not to be given up half done, even if whoever asked for it goes away.
pub(crate) async fn to_its_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Problem>> + Send + 'static,
) -> Result<T, Problem> {
    tokio::spawn(work).await.map_err(unavailable)?
}
