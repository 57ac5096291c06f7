//! One DDS domain, in ROS 2's names: who else is in it, and readers and writers whose QoS matches theirs.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use rustdds::no_key::{DataWriter, DeserializedCacheChange, SimpleDataReader};
use rustdds::policy::{Durability, History};
use rustdds::{
    DomainParticipant, GUID, Publisher, QosPolicies, RTPSEntity, SampleIdentity, Subscriber, Timestamp, Topic,
    TopicKind, WriteOptionsBuilder,
};
use tokio::sync::watch;

use super::cdr::Raw;
use crate::names::Name;

const SURVEY_EVERY: Duration = Duration::from_millis(100);

/// How many samples are kept. A reliable writer refuses more once this many are unacknowledged.
const DEPTH: i32 = 32;
const COMMAND_DEPTH: i32 = 16_384;

pub(super) struct Domain {
    participant: DomainParticipant,
    publisher: Publisher,
    subscriber: Subscriber,
    pub(super) others: watch::Sender<Others>,
}

/// The other participants' endpoints, by DDS topic.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Others {
    pub(super) readers: BTreeMap<String, Endpoints>,
    pub(super) writers: BTreeMap<String, Endpoints>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Endpoints {
    pub(super) dds_type: String,
    /// What all of them have.
    pub(super) quality: Quality,
    pub(super) one: GUID,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Quality {
    pub(super) reliable: bool,
    pub(super) durable: bool,
}

pub(super) struct Reader(SimpleDataReader<Bytes, Raw>);
pub(super) struct Writer(DataWriter<Bytes, Raw>);
pub(super) type Sample = DeserializedCacheChange<Bytes>;

pub(super) fn topic(name: &Name) -> String {
    format!("rt{name}")
}

/// The ROS topic behind a DDS topic.
pub(super) fn ros_name(topic: &str) -> Option<Name> {
    topic.strip_prefix("rt/")?.parse().ok()
}

/// `geometry_msgs/msg/Twist` is `geometry_msgs::msg::dds_::Twist_`.
pub(super) fn dds_type(type_name: &str) -> String {
    let (module, name) = type_name.rsplit_once('/').unwrap_or_default();
    format!("{}::dds_::{name}_", module.replace('/', "::"))
}

impl Domain {
    pub(super) fn join(id: u16) -> Result<Arc<Self>, String> {
        let joined = DomainParticipant::new(id).and_then(|participant| {
            let (qos, others) = (QosPolicies::qos_none(), watch::Sender::default());
            Ok(Self {
                publisher: participant.create_publisher(&qos)?,
                subscriber: participant.create_subscriber(&qos)?,
                participant,
                others,
            })
        });
        let domain = Arc::new(joined.map_err(|error| format!("cannot join DDS domain {id}: {error}"))?);
        // A survey copies every endpoint under a lock, which must not hold up a command.
        let surveyed = domain.clone();
        std::thread::spawn(move || {
            loop {
                let now = surveyed.survey();
                surveyed.others.send_if_modified(|known| {
                    *known != now && {
                        *known = now;
                        true
                    }
                });
                std::thread::sleep(SURVEY_EVERY);
            }
        });
        Ok(domain)
    }

    pub(super) fn reader(&self, name: &str, dds_type: &str, quality: Quality) -> Result<Reader, String> {
        let qos = qos(quality, DEPTH);
        let reader = self.subscriber.create_simple_datareader_no_key(&self.declare(name, dds_type, &qos)?, Some(qos));
        reader.map(Reader).map_err(|error| format!("cannot read {name}: {error}"))
    }

    /// It is reliable, which matches readers of either kind.
    pub(super) fn writer(&self, name: &str, dds_type: &str, durable: bool) -> Result<Writer, String> {
        self.writer_keeping(name, dds_type, qos(Quality { reliable: true, durable }, DEPTH))
    }

    /// A reader that has died acknowledges nothing until its lease ends, and that must leave room for a halt.
    pub(super) fn command_writer(&self, name: &str, dds_type: &str) -> Result<Writer, String> {
        self.writer_keeping(name, dds_type, qos(Quality { reliable: true, durable: false }, COMMAND_DEPTH))
    }

    /// Hears every other writer of a topic, for ever. A reader matches only writers that offer at least its own quality.
    pub(super) async fn follow(&self, name: &Name, type_name: &str, hear: impl FnMut(Bytes)) {
        self.follow_as(&topic(name), &dds_type(type_name), hear).await;
    }

    pub(super) async fn follow_as(&self, topic: &str, dds_type: &str, mut hear: impl FnMut(Bytes)) {
        let mut others = self.others.subscribe();
        let offered = |others: &Others| {
            others.writers.get(topic).filter(|writers| writers.dds_type == dds_type).map(|writers| writers.quality)
        };
        let mut quality = None;
        loop {
            let reader = quality.map(|quality| self.reader(topic, dds_type, quality)).transpose();
            let reader =
                reader.inspect_err(|error| tracing::error!(error, "a topic cannot be followed")).ok().flatten();
            let listen = async {
                match &reader {
                    Some(reader) => {
                        // The e-stop's topic can be both written and read.
                        let own = self.participant.guid().prefix;
                        reader.each(|sample| _ = (sample.writer_guid.prefix != own).then(|| hear(sample.sample))).await;
                    }
                    None => std::future::pending().await,
                }
            };
            let changed = async {
                others
                    .wait_for(|now| offered(now).is_some_and(|now| Some(now) != quality))
                    .await
                    .map(|now| offered(&now))
            };
            quality = tokio::select! {
                Ok(now) = changed => now,
                () = listen => quality,
            };
        }
    }

    fn writer_keeping(&self, name: &str, dds_type: &str, qos: QosPolicies) -> Result<Writer, String> {
        let writer = self.publisher.create_datawriter_no_key(&self.declare(name, dds_type, &qos)?, Some(qos));
        writer.map(Writer).map_err(|error| format!("cannot write {name}: {error}"))
    }

    fn declare(&self, name: &str, dds_type: &str, qos: &QosPolicies) -> Result<Topic, String> {
        let topic = self.participant.create_topic(name.into(), dds_type.into(), qos, TopicKind::NoKey);
        topic.map_err(|error| format!("cannot use the topic {name}: {error}"))
    }

    fn survey(&self) -> Others {
        let (mut others, own) = (Others::default(), self.participant.guid().prefix);
        let add = |known: &mut BTreeMap<String, Endpoints>,
                   one: GUID,
                   name: &str,
                   dds_type: &str,
                   qos: QosPolicies,
                   reliable_by_default| {
            let reliable = qos.reliability().map_or(reliable_by_default, |_| qos.is_reliable());
            let durable = qos.durability().is_some_and(|durability| durability != Durability::Volatile);
            if one.prefix != own {
                let first = || Endpoints { dds_type: dds_type.into(), quality: Quality { reliable, durable }, one };
                let all = &mut known.entry(name.into()).or_insert_with(first).quality;
                *all = Quality { reliable: all.reliable && reliable, durable: all.durable && durable };
            }
        };
        for reader in self.participant.discovered_readers().iter().map(|reader| &reader.subscription_topic_data) {
            add(&mut others.readers, reader.key(), reader.topic_name(), reader.type_name(), reader.qos(), false);
        }
        for writer in self.participant.discovered_writers().iter().map(|writer| &writer.publication_topic_data) {
            add(&mut others.writers, writer.key, &writer.topic_name, &writer.type_name, writer.qos(), true);
        }
        others
    }
}

impl Reader {
    pub(super) async fn each(&self, mut hear: impl FnMut(Sample)) {
        let mut samples = pin!(self.0.as_async_stream());
        while let Some(sample) = samples.next().await {
            match sample {
                Ok(sample) => hear(sample),
                Err(error) => tracing::warn!(%error, "a sample cannot be read"),
            }
            // The stream never yields by itself, so a flood would leave no turn for a halt.
            tokio::task::consume_budget().await;
        }
    }
}

impl Writer {
    pub(super) fn guid(&self) -> GUID {
        self.0.guid()
    }

    /// Returns once every reliable reader has all that was written.
    pub(super) async fn acknowledged(&self) {
        let _ = self.0.async_wait_for_acknowledgments().await;
    }

    pub(super) fn write(&self, sample: Bytes) -> Result<SampleIdentity, String> {
        self.write_about(sample, None)
    }

    pub(super) fn write_about(&self, sample: Bytes, request: Option<SampleIdentity>) -> Result<SampleIdentity, String> {
        let options =
            WriteOptionsBuilder::new().source_timestamp(Timestamp::now()).related_sample_identity_opt(request);
        self.0.write_with_options(sample, options.build()).map_err(|_| "its subscribers are not keeping up".into())
    }
}

/// No write ever waits.
fn qos(Quality { reliable, durable }: Quality, depth: i32) -> QosPolicies {
    let qos = QosPolicies::builder().history(History::KeepLast { depth });
    let qos = qos.durability(if durable { Durability::TransientLocal } else { Durability::Volatile });
    if reliable { qos.reliable(rustdds::Duration::ZERO) } else { qos.best_effort() }.build()
}
