//! Searching the registry and those of peers by likeness, with the reference's scores. It plans nothing, so a
//! loose match is harmless.

use std::sync::Arc;
use std::time::Duration;

use countersign_engine::Share;
use countersign_gate::{Caller, KnownPeer, Peer};
use countersign_protocol::json::{self, Object, or_default};
use countersign_protocol::sip::{Binding, OperationClass};
use countersign_protocol::{Code, Did, Label, Problem, TrustLevel};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Broker;
use crate::registry::Entry;
use crate::swarm::PeerFault;

const DEFAULT_RESULTS: usize = 5;
const MAX_RESULTS: usize = 100;
const DEFAULT_HOPS: usize = 3;
const MAX_HOPS: usize = 5;
const DEFAULT_TIMEOUT_MS: usize = 2000;
const MAX_TIMEOUT_MS: usize = 30_000;
const MAX_VISITED: usize = 1000;
const MAX_ONWARD_BYTES: usize = 64 << 10;

/// What to look for. With neither a name nor a domain, everything is found.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CapabilitySearch")]
pub struct Discovery {
    intent_name: Option<String>,
    intent_domain: Option<String>,
    operation_class: Option<OperationClass>,
    #[serde(default, deserialize_with = "or_default")]
    preferred_bindings: Vec<Binding>,
    #[serde(default, deserialize_with = "or_default")]
    candidate_capabilities: Vec<String>,
    /// Capabilities that need more are left out. An agent's is at most its token's.
    trust_level: Option<TrustLevel>,
    #[schemars(range(min = 1, max = MAX_RESULTS))]
    max_results: Option<usize>,
    /// Whether peers are asked too, as they are by default.
    include_remote: Option<bool>,
    /// How far from this gateway to look; 3 by default.
    #[schemars(range(max = MAX_HOPS))]
    max_hops: Option<usize>,
    /// How long peers have; 2000 by default.
    #[schemars(range(min = 1, max = MAX_TIMEOUT_MS))]
    timeout_ms: Option<usize>,
    /// The gateways that have been asked or are being asked, and so are not asked again.
    #[serde(default, deserialize_with = "or_default")]
    visited: Vec<Did>,
}

/// A search as peers are sent it.
struct Onward {
    peers: Vec<Arc<Peer>>,
    search: Discovery,
    patience: Duration,
}

/// What was found, best first.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Discovered {
    candidates: Vec<Found>,
    total: usize,
    local_count: usize,
    remote_count: usize,
    peers_queried: Vec<Did>,
    peers_failed: Vec<Did>,
    /// Why each of those failed.
    peer_faults: Vec<PeerFault>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Found {
    capability_id: Label,
    name: String,
    description: String,
    operation_class: OperationClass,
    supported_bindings: Vec<Binding>,
    intent_domains: Vec<String>,
    minimum_trust_tier: TrustLevel,
    score: f64,
    source_broker_id: Option<Did>,
    source_broker_url: Option<String>,
    /// It is here or at a peer of this gateway's own, so an intent can reach it.
    routing_allowed: bool,
    discovery_path: Vec<Did>,
    extensions: Object,
}

impl Broker {
    /// Searches the registry, and those of peers.
    pub async fn discover(&self, caller: &Arc<Caller>, mut search: Discovery) -> Result<Discovered, Problem> {
        let limit = search.max_results.unwrap_or(DEFAULT_RESULTS);
        for (member, given, least, most) in [
            ("max_results", Some(limit), 1, MAX_RESULTS),
            ("max_hops", search.max_hops, 0, MAX_HOPS),
            ("timeout_ms", search.timeout_ms, 1, MAX_TIMEOUT_MS),
            ("visited", Some(search.visited.len()), 0, MAX_VISITED),
        ] {
            if given.is_some_and(|given| !(least..=most).contains(&given)) {
                return Err(Problem::at(Code::Malformed, member, format!("it must be from {least} to {most}")));
            }
        }
        let asked = search.trust_level.unwrap_or_default();
        let trust = caller.authority().map_or(asked, |authority| asked.min(crate::policy::held_trust(authority)));
        for words in [&mut search.intent_name, &mut search.intent_domain] {
            *words = words.as_deref().filter(|words| !words.is_empty()).map(str::to_lowercase);
        }
        search.candidate_capabilities.sort();
        let peers = self.engine.read(caller, |gate, caller| gate.peers(caller)).await?;
        let own = Some(self.engine.did().clone()).filter(|_| !peers.is_empty() || !search.visited.is_empty());
        let onward = search.onward(trust, self.engine.did(), peers);
        if !onward.peers.is_empty() && json::to_bytes(&onward.search).len() > MAX_ONWARD_BYTES {
            return Err(Problem::new(
                Code::TooLarge,
                format!("peers are sent no search of over {MAX_ONWARD_BYTES} bytes"),
            ));
        }
        let all: Vec<_> = self.registry.index.read().in_order().cloned().collect();
        let local = Share::heavy(caller).compute(move || {
            let trusted = all.iter().filter(|entry| entry.capability().minimum_trust_tier <= trust);
            let mut scored: Vec<_> = trusted.filter_map(|entry| Some((search.score(entry)?, entry))).collect();
            scored.sort_by(|a, b| b.0.total_cmp(&a.0));
            Ok(scored.into_iter().take(limit).map(|(score, entry)| found(entry, score, own.clone())).collect())
        });
        let (local, mut discovered) = tokio::join!(local, self.discover_at_peers(onward));
        let (local, remote): (Vec<_>, _) = (local?, std::mem::take(&mut discovered.candidates));
        let local_count = local.len();
        let candidates: Vec<_> = local.into_iter().chain(remote).take(limit).collect();
        let total = candidates.len();
        Ok(Discovered { candidates, total, local_count, remote_count: total - local_count, ..discovered })
    }

    /// What the peers find, and their peers: best first, and each capability once, by its shortest path.
    async fn discover_at_peers(&self, Onward { peers, search, patience }: Onward) -> Discovered {
        let (mut all, own) = (Discovered::default(), self.engine.did());
        let replies = self.call_each::<Discovered>(&peers, "/sip/capabilities/discover", &search, patience).await;
        for (peer, reply) in peers.iter().zip(replies) {
            all.peers_queried.push(peer.issuer_id.clone());
            let Ok(theirs) = reply.map_err(|trouble| all.peer_faults.push(PeerFault::new(peer, trouble))) else {
                continue;
            };
            let found = theirs.candidates.into_iter().take(MAX_RESULTS).filter_map(|found| found.by_way_of(peer, own));
            all.candidates.extend(found);
            all.peers_queried.extend(theirs.peers_queried.into_iter().take(MAX_VISITED));
            all.peer_faults.extend(theirs.peer_faults.into_iter().take(MAX_VISITED));
        }
        let found = &mut all.candidates;
        found.sort_by_key(|one| (one.source_broker_id.clone(), one.capability_id.clone(), one.discovery_path.len()));
        found.dedup_by_key(|one| (one.source_broker_id.clone(), one.capability_id.clone()));
        found.sort_by(|a, b| {
            (b.routing_allowed.cmp(&a.routing_allowed))
                .then(b.score.total_cmp(&a.score))
                .then(a.capability_id.cmp(&b.capability_id))
        });
        all.peers_queried.sort();
        all.peers_queried.dedup();
        all.peer_faults.sort_by_key(|fault| fault.peer.clone());
        all.peer_faults.dedup_by_key(|fault| fault.peer.clone());
        all.peers_failed = all.peer_faults.iter().map(|fault| fault.peer.clone()).collect();
        all
    }
}

impl Found {
    /// A peer's find as this gateway lists it. Nothing in it may make an SDK refuse the whole list.
    fn by_way_of(mut self, peer: &Peer, own: &Did) -> Option<Self> {
        self.routing_allowed = self.source_broker_id.is_none();
        if self.routing_allowed {
            (self.source_broker_id, self.source_broker_url) = (Some(peer.issuer_id.clone()), Some(peer.url.clone()));
            self.discovery_path.clear();
        } else if self.discovery_path.last() != self.source_broker_id.as_ref() {
            return None;
        }
        self.discovery_path.insert(0, peer.issuer_id.clone());
        self.operation_class = self.operation_class.for_sdks();
        self.supported_bindings.retain(|binding| *binding != Binding::Human);
        self.extensions.retain(|key, _| crate::registry::is_extension_key(key));
        (self.discovery_path.len() <= MAX_HOPS && !self.discovery_path.contains(own)).then_some(self)
    }
}

impl Discovery {
    /// Each hop has less time than the one before, so that one slow gateway does not cost the finds of those before it.
    fn onward(&self, trust: TrustLevel, own: &Did, known: Vec<KnownPeer>) -> Onward {
        let hops = self.max_hops.unwrap_or(DEFAULT_HOPS).checked_sub(1).filter(|_| self.include_remote != Some(false));
        let is_due = |peer: &Arc<Peer>| hops.is_some() && !self.visited.contains(&peer.issuer_id);
        let peers: Vec<_> = known.into_iter().map(|known| known.peer).filter(is_due).collect();
        let asked = [own].into_iter().chain(peers.iter().map(|peer| &peer.issuer_id));
        let visited = self.visited.iter().chain(asked).cloned().collect();
        let timeout_ms = self.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS);
        let search = Self {
            trust_level: Some(trust),
            max_hops: hops,
            timeout_ms: Some((timeout_ms * 3).div_ceil(4)),
            visited,
            ..self.clone()
        };
        Onward { peers, search, patience: Duration::from_millis(timeout_ms as u64) }
    }

    fn score(&self, entry: &Entry) -> Option<f64> {
        if self.intent_name.is_none() && self.intent_domain.is_none() {
            return Some(0.0);
        }
        let likeness = |wanted: &Option<String>, known: &[String], whole, part| match wanted {
            Some(wanted) if known.contains(wanted) => whole,
            Some(wanted) if known.iter().any(|known| known.contains(wanted)) => part,
            _ => 0.0,
        };
        let alike = likeness(&self.intent_name, &entry.names, 3.0, 2.0)
            + likeness(&self.intent_domain, &entry.domains, 2.0, 1.0);
        let family = entry.capability().operation_class.family();
        let is_of_class = self.operation_class.is_none_or(|class| class.family() == family);
        let has_binding = self.preferred_bindings.first().is_some_and(|binding| entry.bindings.contains(binding));
        let is_listed = self.candidate_capabilities.binary_search_by(|id| id.as_str().cmp(entry.id())).is_ok();
        (alike > 0.0)
            .then(|| alike + 2.0 * f64::from(is_of_class) + 1.5 * f64::from(has_binding) + 0.5 * f64::from(is_listed))
    }
}

fn found(entry: &Entry, score: f64, federated_as: Option<Did>) -> Found {
    let capability = entry.capability();
    Found {
        capability_id: capability.capability_id.clone(),
        name: capability.name.clone(),
        description: capability.description.clone(),
        operation_class: capability.operation_class.for_sdks(),
        supported_bindings: capability.supported_bindings.clone(),
        intent_domains: capability.intent_domains.clone(),
        minimum_trust_tier: capability.minimum_trust_tier,
        score,
        source_broker_id: None,
        source_broker_url: None,
        routing_allowed: true,
        discovery_path: federated_as.into_iter().collect(),
        extensions: capability.extensions.clone(),
    }
}
