//! The `grpc` binding: a unary call, with its types from reflection or from a descriptor set.

mod reflection;

use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use countersign_gate::{Effect, FaultCode};
use countersign_protocol::sip::Endpoint;
use http_body_util::BodyExt;
use prost::Message;
use prost_reflect::prost_types::{FileDescriptorProto, FileDescriptorSet};
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, SerializeOptions};
use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderValue, TE};
use serde_json::Value;
use tokio::time::Instant;

use super::http::{Request, broken, refused};
use super::{Call, LARGE_BYTES, Miss, max_reply_bytes};

/// A server's types are asked for again after this long, since it may have been deployed anew.
const TYPES_LAST: Duration = Duration::from_secs(60);

/// The flag for compression, and the length.
const FRAME_HEAD: usize = 5;

/// `grpc-timeout` has at most eight digits.
const LONGEST_TIMEOUT_MS: u128 = 99_999_999;

const STATUSES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

pub(super) fn check(endpoint: &Endpoint) -> Result<(), (&'static str, String)> {
    let names = names(endpoint).ok_or(("method", "expected package.Service/Method".to_owned()))?;
    described(endpoint)
        .map_or(Ok(()), |types| unary(&types?, names).map(drop))
        .map_err(|fault| ("descriptor_set", fault))
}

pub(super) async fn call(call: &Call<'_>) -> Result<Value, Miss> {
    let method = method(call).await.map_err(|miss| miss.with_effect(Effect::DidNotHappen))?;
    let input =
        DynamicMessage::deserialize(method.input(), Value::Object(call.parameters.clone())).map_err(|error| {
            Miss::bad_parameters(format!("the parameters are not a {}", method.input().full_name()))
                .saying(error.to_string())
        })?;
    let path = format!("{}/{}", method.parent_service().full_name(), method.name());
    let reply = exchange(call, &path, &input, max_reply_bytes(call.endpoint)).await?;
    let reply = reply.ok_or_else(|| failure("UNIMPLEMENTED"))?;
    let read = call.compute(reply.len() > LARGE_BYTES, move || {
        let output = DynamicMessage::decode(method.output(), reply.as_slice()).map_err(|error| error.to_string())?;
        // A zero or a false is an answer too.
        let options = SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false);
        output.serialize_with_options(serde_json::value::Serializer, &options).map_err(|error| error.to_string())
    });
    read.await?.map_err(|fault| Miss::unusable("its reply cannot be read").saying(fault))
}

async fn method(call: &Call<'_>) -> Result<MethodDescriptor, Miss> {
    let cache = &call.choice.entry.cache.method;
    if let Some((_, method)) = cache.lock().clone().filter(|(since, _)| since.elapsed() < TYPES_LAST) {
        return Ok(method);
    }
    let fault = |fault: String| Miss::upstream(Effect::DidNotHappen, fault);
    let names = names(call.endpoint).unwrap_or_default();
    let types = match described(call.endpoint) {
        Some(types) => types.map_err(fault)?,
        None => reflection::types(call, names.0).await?,
    };
    let method = unary(&types, names).map_err(fault)?;
    *cache.lock() = Some((Instant::now(), method.clone()));
    Ok(method)
}

/// The service and the method.
fn names(endpoint: &Endpoint) -> Option<(&str, &str)> {
    let is_name =
        |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
    endpoint
        .method
        .as_deref()?
        .trim_start_matches('/')
        .split_once('/')
        .filter(|(service, method)| is_name(service) && is_name(method))
}

fn described(endpoint: &Endpoint) -> Option<Result<DescriptorPool, String>> {
    let bytes = BASE64_STANDARD.decode(endpoint.descriptor_set.as_ref()?.split_whitespace().collect::<String>());
    Some(bytes.map_err(|_| "it is not base64".to_owned()).and_then(|bytes| {
        let files = FileDescriptorSet::decode(bytes.as_slice()).map_err(|error| error.to_string());
        files
            .and_then(|set| pool_of(set.file))
            .map_err(|fault| format!("{fault}; make it with protoc --include_imports"))
    }))
}

fn pool_of(files: Vec<FileDescriptorProto>) -> Result<DescriptorPool, String> {
    // The library panics on these.
    if let Some(file) = files.iter().find(|file| !["", "proto2", "proto3"].contains(&file.syntax())) {
        return Err(format!("{} uses Protobuf Editions, and only proto2 and proto3 can be read", file.name()));
    }
    DescriptorPool::from_file_descriptor_set(FileDescriptorSet { file: files }).map_err(|error| error.to_string())
}

fn unary(types: &DescriptorPool, (service, name): (&str, &str)) -> Result<MethodDescriptor, String> {
    match types.get_service_by_name(service).and_then(|found| found.methods().find(|method| method.name() == name)) {
        Some(method) if method.is_client_streaming() || method.is_server_streaming() => {
            Err(format!("{service}/{name} streams, and only unary calls can be made"))
        }
        method => method.ok_or_else(|| format!("there is no method {service}/{name}")),
    }
}

/// Sends one message and reads one. `None` if the server does not have the method.
async fn exchange(call: &Call<'_>, path: &str, message: &impl Message, limit: usize) -> Result<Option<Vec<u8>>, Miss> {
    let (mut url, message) = (call.url()?, message.encode_to_vec());
    url.set_path(&format!("{}/{path}", url.path().trim_end_matches('/')));
    let body = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let headers = HeaderMap::from_iter([(TE, HeaderValue::from_static("trailers"))]);
    let request = Request { method: Method::POST, url, headers, body: Some(("application/grpc", body)) };
    let timeout = format!("{}m", call.time_left().as_millis().clamp(1, LONGEST_TIMEOUT_MS));
    let response = call.build(&request, true)?.header("grpc-timeout", timeout).send().await.map_err(broken)?;
    if !response.status().is_success() {
        return Err(refused(response.status()));
    }
    // A call that fails at once has its status among the headers.
    let (head, mut body) = hyper::Response::<reqwest::Body>::from(response).into_parts();
    let (mut trailers, mut framed) = (head.headers, Vec::new());
    while let Some(frame) = body.frame().await {
        match frame.map_err(broken)?.into_data() {
            Ok(data) if framed.len() + data.len() > FRAME_HEAD + limit => return Err(call.too_large()),
            Ok(data) => framed.extend_from_slice(&data),
            Err(frame) => trailers.extend(frame.into_trailers().unwrap_or_default()),
        }
    }
    let trailer = |name| trailers.get(name).map(HeaderValue::as_bytes).unwrap_or_default();
    let status = str::from_utf8(trailer("grpc-status")).ok().and_then(|code| STATUSES.get(code.parse::<usize>().ok()?));
    match (status.copied().unwrap_or("no gRPC status"), framed.split_first_chunk::<FRAME_HEAD>()) {
        ("OK", Some(([0, length @ ..], message))) if u32::from_be_bytes(*length) as usize == message.len() => {
            Ok(Some(message.into()))
        }
        ("OK", _) => Err(Miss::unusable("not with one uncompressed message")),
        ("UNIMPLEMENTED", _) => Ok(None),
        (status, _) => {
            Err(failure(status).saying(percent_encoding::percent_decode(trailer("grpc-message")).decode_utf8_lossy()))
        }
    }
}

fn failure(status: &str) -> Miss {
    let (code, effect) = match status {
        "INVALID_ARGUMENT"
        | "NOT_FOUND"
        | "ALREADY_EXISTS"
        | "PERMISSION_DENIED"
        | "FAILED_PRECONDITION"
        | "OUT_OF_RANGE"
        | "UNIMPLEMENTED"
        | "UNAUTHENTICATED" => (FaultCode::Upstream, Effect::DidNotHappen),
        "DEADLINE_EXCEEDED" => (FaultCode::TimedOut, Effect::Unknown),
        _ => (FaultCode::Upstream, Effect::Unknown),
    };
    Miss::new(code, effect, format!("the responder answered {status}"))
        .passing(matches!(status, "UNAVAILABLE" | "ABORTED"))
}
