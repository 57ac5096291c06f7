//! The registry as every core sees it. The ledger has the truth; the gate refuses a plan made on a view that is behind.

mod check;
mod index;

use std::collections::BTreeMap;
use std::sync::Arc;

use countersign_engine::{Engine, Sealed, Share};
use countersign_gate::{Caller, Registered};
use countersign_protocol::sip::{Binding, Capability, Endpoint};
use countersign_protocol::{Code, Label, Problem, Role, cbor, json, text};
use parking_lot::RwLock;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) use self::check::is_extension_key;
pub(crate) use self::index::Index;
use crate::bindings::{Cache, credentials, template};
use crate::broker::to_its_end;
use crate::{Broker, store};

/// A large registration is recorded in parts of about this size, so that a stop or a decision waits for one at most.
const PART_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Part {
    registered: Vec<Arc<Registered>>,
    secrets: Vec<Sealed>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) index: RwLock<Index>,
    /// Changes reach the view in the order in which they reached the ledger.
    changing: tokio::sync::Mutex<()>,
}

/// A capability, with what matching and running need of it.
pub(crate) struct Entry {
    /// Its place in the order of registration.
    pub(crate) place: u64,
    pub(crate) registered: Arc<Registered>,
    /// What agents are shown.
    pub(crate) listed: Descriptor,
    /// Its id, name and aliases, in lower case.
    pub(crate) names: Vec<String>,
    /// In lower case.
    pub(crate) domains: Vec<String>,
    /// Those that a plan may use, in order of preference.
    pub(crate) bindings: Vec<Binding>,
    pub(crate) cache: Cache,
}

/// A capability's descriptor, already written as JSON.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Descriptor(#[schemars(with = "Capability")] Arc<RawValue>);

impl Descriptor {
    #[expect(clippy::expect_used, reason = "a capability has string keys and no failing serialiser")]
    fn of(capability: &Capability) -> Self {
        Self(serde_json::value::to_raw_value(capability).expect("serialisable type").into())
    }
}

impl Entry {
    pub(crate) fn new(place: u64, registered: Arc<Registered>) -> Arc<Self> {
        let capability = &registered.capability;
        let mut names: Vec<_> = [&*capability.capability_id, &capability.name]
            .into_iter()
            .chain(capability.aliases.iter().map(String::as_str))
            .map(str::to_lowercase)
            .collect();
        names.sort();
        names.dedup();
        let usable = |binding: &Binding| capability.endpoints.is_empty() || capability.endpoints.contains_key(binding);
        let person = capability.endpoints.contains_key(&Binding::Human).then_some(Binding::Human);
        let listed = Capability {
            operation_class: capability.operation_class.for_sdks(),
            endpoints: BTreeMap::new(),
            ..capability.clone()
        };
        Arc::new(Self {
            place,
            listed: Descriptor::of(&listed),
            names,
            domains: capability.intent_domains.iter().map(|domain| domain.to_lowercase()).collect(),
            bindings: capability.supported_bindings.iter().copied().filter(usable).chain(person).collect(),
            cache: Cache::default(),
            registered,
        })
    }

    pub(crate) fn capability(&self) -> &Capability {
        &self.registered.capability
    }

    pub(crate) fn id(&self) -> &Label {
        &self.capability().capability_id
    }

    /// The parameters without which no call can be made by `binding`.
    pub(crate) fn required(&self, binding: Binding) -> impl Iterator<Item = &str> {
        let capability = self.capability();
        let url = capability.endpoints.get(&binding).and_then(|endpoint| endpoint.url.as_deref());
        let declared = capability.input_schema.required_fields.iter().map(String::as_str);
        declared.chain(url.into_iter().flat_map(template::names))
    }

    /// An endpoint with its credentials.
    pub(crate) fn endpoint(&self, engine: &Engine, binding: Binding) -> Result<Endpoint, Problem> {
        let endpoint = match self.registered.sealed {
            true => store::open::<BTreeMap<Binding, Endpoint>>(engine, &self.registered.secret())?.remove(&binding),
            false => self.capability().endpoints.get(&binding).cloned(),
        };
        endpoint.ok_or_else(|| Problem::new(Code::NotFound, format!("`{}` has no {binding} endpoint", self.id())))
    }
}

impl Broker {
    /// Registers capabilities, each in place of any other with its id. If one is invalid, none is registered.
    pub async fn register(&self, caller: &Arc<Caller>, all: Vec<Capability>) -> Result<Vec<Descriptor>, Problem> {
        caller.require(&[Role::Admin])?;
        let (broker, caller) = (self.clone(), caller.clone());
        to_its_end(async move {
            let own = broker.clone();
            let parts = Share::heavy(&caller).compute(move || own.for_the_ledger(all)).await?;
            let (_alone, mut descriptors) = (broker.registry.changing.lock().await, Vec::new());
            for part in parts {
                let done = descriptors.len();
                descriptors.extend(broker.register_part(&caller, part).await.map_err(|mut problem| {
                    if done > 0 {
                        problem.detail += &format!("; the first {done} are registered, and sending all again is safe");
                    }
                    problem
                })?);
            }
            Ok(descriptors)
        })
        .await
    }

    async fn register_part(
        &self,
        caller: &Arc<Caller>,
        Part { registered, secrets, .. }: Part,
    ) -> Result<Vec<Descriptor>, Problem> {
        let (broker, own) = (self.clone(), registered.clone());
        let places =
            self.engine.write_keeping(caller, secrets, move |gate, caller| gate.register(caller, &own)).await?;
        let list = move |(place, new)| {
            let entry = Entry::new(place, new);
            broker.registry.index.write().insert(entry.clone());
            Descriptor::of(entry.capability())
        };
        Share::heavy(caller).compute(|| Ok(places.into_iter().zip(registered).map(list).collect())).await
    }

    /// Removes a capability.
    pub async fn unregister(&self, caller: &Arc<Caller>, id: Label) -> Result<(), Problem> {
        let (broker, caller) = (self.clone(), caller.clone());
        to_its_end(async move {
            let (_alone, own) = (broker.registry.changing.lock().await, id.clone());
            broker.engine.write(&caller, move |gate, caller| gate.unregister(caller, own)).await?;
            broker.registry.index.write().remove(&id);
            Ok(())
        })
        .await
    }

    /// How many capabilities there are.
    pub fn capability_count(&self) -> usize {
        self.registry.index.read().count()
    }

    /// Every capability, in order of registration. An auditor who asks for them `whole` gets them as the ledger has them.
    pub async fn capabilities(&self, caller: &Arc<Caller>, whole: bool) -> Result<Vec<Descriptor>, Problem> {
        let show = self.shown_to(caller, whole).await?;
        Ok(self.registry.index.read().in_order().map(|entry| show(entry)).collect())
    }

    /// One capability.
    pub async fn capability(&self, caller: &Arc<Caller>, id: &Label, whole: bool) -> Result<Descriptor, Problem> {
        let show = self.shown_to(caller, whole).await?;
        let found = self.registry.index.read().get(id).map(|entry| show(entry));
        found.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no capability `{id}`")))
    }

    pub(crate) async fn require_reader(&self, caller: &Arc<Caller>) -> Result<(), Problem> {
        self.engine.read(caller, |gate, caller| gate.require_registry_reader(caller)).await
    }

    /// Makes the view again from the gate's state.
    pub(crate) async fn reload_registry(&self) -> Result<(), Problem> {
        let _alone = self.registry.changing.lock().await;
        let all = self.engine.registry().await?;
        let mut index = self.registry.index.write();
        let ids: foldhash::HashSet<_> = all.iter().map(|(_, known)| &known.capability.capability_id).collect();
        let gone: Vec<_> = index.in_order().map(|entry| entry.id()).filter(|id| !ids.contains(id)).cloned().collect();
        gone.iter().for_each(|id| index.remove(id));
        for (place, registered) in all {
            let known = index.get(&registered.capability.capability_id);
            if known.is_none_or(|known| (known.place, known.registered.definition) != (place, registered.definition)) {
                index.insert(Entry::new(place, registered));
            }
        }
        Ok(())
    }

    async fn shown_to(&self, caller: &Arc<Caller>, whole: bool) -> Result<fn(&Entry) -> Descriptor, Problem> {
        self.require_reader(caller).await?;
        if !whole {
            return Ok(|entry| entry.listed.clone());
        }
        caller.require(&[Role::Auditor])?;
        Ok(|entry| Descriptor::of(entry.capability()))
    }

    /// Checks descriptors, and parts each from its credentials.
    fn for_the_ledger(&self, all: Vec<Capability>) -> Result<Vec<Part>, Problem> {
        let (mut parts, mut part, mut ids) = (Vec::new(), Part::default(), foldhash::HashSet::default());
        for mut capability in all {
            let id = capability.capability_id.clone();
            let of_this = |problem: Problem| Problem { detail: format!("`{id}`: {}", problem.detail), ..problem };
            if !ids.insert(id.clone()) {
                return Err(of_this(Problem::invalid("capability_id", "two descriptors have it")));
            }
            check::complete(self, &mut capability).map_err(of_this)?;
            let (encoded, whole) = (cbor::encode(&capability), capability.endpoints.clone());
            capability.endpoints.values_mut().for_each(credentials::remove);
            let new = Registered {
                sealed: capability.endpoints != whole,
                capability,
                definition: self.engine.keyed_hash(&encoded),
            };
            if part.bytes >= PART_BYTES {
                parts.push(std::mem::take(&mut part));
            }
            part.secrets.extend(new.sealed.then(|| store::seal(&self.engine, new.secret(), &whole)).transpose()?);
            part.registered.push(Arc::new(new));
            part.bytes += encoded.len();
        }
        parts.push(part);
        Ok(parts)
    }
}

/// Reads one descriptor, or an array of them.
pub fn descriptors(written: serde_json::Value) -> Result<Vec<Capability>, Problem> {
    let serde_json::Value::Array(all) = written else { return Ok(vec![json::typed(written)?]) };
    let read = |(index, one): (usize, serde_json::Value)| {
        let id = one.get("capability_id").and_then(|id| id.as_str()).map(|id| text::excerpt(id, 100).into_owned());
        let which = id.map_or_else(|| format!("descriptor {}", index + 1), |id| format!("`{id}`"));
        json::typed(one).map_err(|problem| Problem { detail: format!("{which}: {}", problem.detail), ..problem })
    };
    all.into_iter().enumerate().map(read).collect()
}
