//! ROS 2 services over DDS. Cyclone DDS puts a call's id in front of its payload; Fast DDS sends it beside the sample.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustdds::{GUID, SampleIdentity};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::domain::{Domain, Quality, Reader, Sample, Writer, dds_type};
use crate::messages::Encoded;
use crate::names::Name;

/// The vendor id that begins each of Cyclone's GUIDs.
const CYCLONE: [u8; 2] = [0x01, 0x10];

/// Eight bytes for the client and eight for the call, which leaves the payload's alignment as it is.
const HEADER_BYTES: usize = 16;

const RELIABLE: Quality = Quality { reliable: true, durable: false };

/// The bridge as a service's server.
pub(super) struct Server {
    requests: Reader,
    replies: Writer,
}

/// Whom a reply is for.
pub(super) enum Caller {
    InFront(Bytes),
    Beside(SampleIdentity),
}

/// The bridge as a service's client.
pub(super) struct Client {
    domain: Arc<Domain>,
    topic: String,
    requests: Writer,
    calls: Arc<Mutex<Calls>>,
}

#[derive(Default)]
struct Calls {
    /// The writer numbers its samples from 1, and so are calls numbered.
    sent: i64,
    open: HashMap<i64, oneshot::Sender<Bytes>>,
}

/// The DDS topic and type of a service's requests, and of its replies.
fn halves(service: &Name, type_name: &str) -> [(String, String); 2] {
    [
        (format!("rq{service}Request"), dds_type(&format!("{type_name}_Request"))),
        (format!("rr{service}Reply"), dds_type(&format!("{type_name}_Response"))),
    ]
}

fn is_cyclone(endpoint: GUID) -> bool {
    endpoint.to_bytes().starts_with(&CYCLONE)
}

impl Server {
    pub(super) fn new(domain: &Domain, service: &Name, type_name: &str) -> Result<Self, String> {
        let [(requests, request_type), (replies, reply_type)] = halves(service, type_name);
        Ok(Self {
            requests: domain.reader(&requests, &request_type, RELIABLE)?,
            replies: domain.writer(&replies, &reply_type, false)?,
        })
    }

    pub(super) async fn each(&self, mut serve: impl FnMut(Caller, Bytes)) {
        let take = |Sample { writer_guid, sequence_number, write_options, mut sample, .. }| {
            if !is_cyclone(writer_guid) {
                // The client may name the reader that awaits the reply, in place of its writer.
                let named = write_options.related_sample_identity().map(|related| related.writer_guid);
                let writer_guid = named.filter(|named| named.prefix == writer_guid.prefix).unwrap_or(writer_guid);
                serve(Caller::Beside(SampleIdentity { writer_guid, sequence_number }), sample);
            } else if sample.len() >= HEADER_BYTES {
                serve(Caller::InFront(sample.split_to(HEADER_BYTES)), sample);
            }
        };
        self.requests.each(take).await;
    }

    pub(super) fn reply(&self, caller: Caller, reply: &[u8]) {
        let written = match caller {
            Caller::InFront(header) => self.replies.write([&header, reply].concat().into()),
            Caller::Beside(request) => self.replies.write_about(Bytes::copy_from_slice(reply), Some(request)),
        };
        let _ = written.inspect_err(|error| tracing::warn!(error, "a reply to the agent was not sent"));
    }
}

impl Client {
    pub(super) fn new(domain: &Arc<Domain>, service: &Name, type_name: &str) -> Result<Self, String> {
        let [(topic, request_type), (replies, reply_type)] = halves(service, type_name);
        let (requests, replies) =
            (domain.command_writer(&topic, &request_type)?, domain.reader(&replies, &reply_type, RELIABLE)?);
        let (calls, own) = (Arc::<Mutex<Calls>>::default(), requests.guid());
        let open = calls.clone();
        tokio::spawn(async move {
            let take = |Sample { writer_guid, write_options, mut sample, .. }| {
                let number = if is_cyclone(writer_guid) && sample.len() >= HEADER_BYTES {
                    let header = sample.split_to(HEADER_BYTES);
                    header
                        .strip_prefix(&client_id(own))
                        .and_then(|number| number.try_into().ok())
                        .map(i64::from_le_bytes)
                } else {
                    let related = write_options.related_sample_identity().filter(|related| related.writer_guid == own);
                    related.map(|related| related.sequence_number.into())
                };
                number.and_then(|number| open.lock().open.remove(&number)).map(|call| call.send(sample));
            };
            replies.each(take).await;
        });
        Ok(Self { domain: domain.clone(), topic, requests, calls })
    }

    pub(super) fn has_server(&self) -> bool {
        self.domain.others.borrow().readers.contains_key(&self.topic)
    }

    /// Sends a request, and waits for its reply.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: &[u8]) -> Result<T, String> {
        self.call(request)?.await.map_err(|error| error.to_string())?.read()
    }

    /// Sends a request at once. Its reply may never come.
    pub(super) fn call(&self, request: &[u8]) -> Result<oneshot::Receiver<Bytes>, String> {
        let server = self.domain.others.borrow().readers.get(&self.topic).map(|server| server.one);
        let server = server.ok_or_else(|| format!("nothing in the robot's domain serves {}", self.topic))?;
        let mut calls = self.calls.lock();
        let number = calls.sent + 1;
        let header = if is_cyclone(server) {
            [client_id(self.requests.guid()), number.to_le_bytes()].concat()
        } else {
            Vec::new()
        };
        calls.sent = self.requests.write([&header, request].concat().into())?.sequence_number.into();
        let (answered, reply) = oneshot::channel();
        calls.open.retain(|_, call| !call.is_closed());
        calls.open.insert(number, answered);
        Ok(reply)
    }
}

fn client_id(writer: GUID) -> [u8; 8] {
    countersign_protocol::Digest::of(&writer.to_bytes()).prefix().to_le_bytes()
}
