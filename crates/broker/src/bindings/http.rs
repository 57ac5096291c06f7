//! What the bindings over HTTP share: headers, redirects, the cap on a reply, and what a failure says of the effect.

use countersign_client::{http_builder, is_loopback, root_cause};
use countersign_gate::Effect;
use countersign_protocol::{Digest, json};
use foldhash::HashMap;
use parking_lot::Mutex;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

use super::{Call, LARGE_BYTES, Miss, max_reply_bytes};

const MAX_REDIRECTS: usize = 5;

/// So much of a failure's body is read.
const MAX_ERROR_BYTES: usize = 64 << 10;

/// Connection pools, by whether the address has TLS, is on this machine, and speaks only HTTP/2.
#[derive(Default)]
pub(crate) struct Clients(Mutex<HashMap<[bool; 3], Client>>);

/// A request that can be sent again after a redirect.
pub(super) struct Request {
    pub(super) method: Method,
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) body: Option<(&'static str, Vec<u8>)>,
}

/// A successful reply.
pub(super) struct Received {
    /// In lower case, without its parameters.
    pub(super) media_type: String,
    pub(super) body: Vec<u8>,
}

impl Clients {
    fn get(&self, url: &Url, only_http2: bool) -> Result<Client, String> {
        let (kind, mut clients) = ([url.scheme() == "https", is_loopback(url), only_http2], self.0.lock());
        if let Some(client) = clients.get(&kind) {
            return Ok(client.clone());
        }
        let builder = http_builder(url, None)?.user_agent(concat!("countersign/", env!("CARGO_PKG_VERSION")));
        #[cfg(feature = "grpc")]
        let builder = if only_http2 { builder.http2_prior_knowledge() } else { builder };
        let client = builder.build().map_err(|error| root_cause(&error))?;
        Ok(clients.entry(kind).or_insert(client).clone())
    }
}

impl Request {
    /// A request for JSON, with a JSON body if it has one.
    pub(super) fn json(method: Method, url: Url, body: Option<&Value>) -> Self {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("application/json"))]);
        Self { method, url, headers, body: body.map(|body| ("application/json", json::to_bytes(body))) }
    }
}

impl Call<'_> {
    pub(super) async fn json(&self, Received { body, .. }: Received) -> Result<Value, Miss> {
        let read = self.compute(body.len() > LARGE_BYTES, move || json::value(&body, json::MAX_NESTING));
        read.await?.map_err(|fault| Miss::unusable("its reply is not JSON").saying(fault.detail))
    }

    /// The endpoint's address, for a binding that puts no parameter in it.
    pub(super) fn url(&self) -> Result<Url, Miss> {
        super::template::check(self.endpoint.url.as_deref(), false)
            .map_err(|fault| Miss::upstream(Effect::DidNotHappen, fault))
    }

    /// Sends a request, following redirects within its origin and no others, since the credentials would go along.
    pub(super) async fn exchange(&self, mut request: Request) -> Result<Received, Miss> {
        // After a redirect that turns a write into a GET, the write has been dealt with, whatever becomes of the GET.
        let mut least = None;
        for _ in 0..=MAX_REDIRECTS {
            let at_least = move |miss: Miss| match least {
                Some(effect) => miss.with_effect(effect).passing(false),
                None => miss,
            };
            let response = self.build(&request, false)?.send().await.map_err(broken).map_err(at_least)?;
            let status = response.status();
            if !status.is_redirection() || !response.headers().contains_key(LOCATION) {
                return self.receive(response).await.map_err(at_least);
            }
            let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
            let next = location.and_then(|location| request.url.join(location).ok());
            request.url = next.filter(|next| next.origin() == request.url.origin()).ok_or_else(|| {
                Miss::upstream(
                    Effect::Unknown,
                    format!("the responder answered {status} to another origin, which is not followed"),
                )
            })?;
            if !matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT)
                && !request.method.is_safe()
            {
                if status != StatusCode::SEE_OTHER {
                    // It may mean "done, look there" or "send it there", and a GET's answer would pass for the write's.
                    let fault =
                        format!("the responder answered a {} with {status}; register its new address", request.method);
                    return Err(Miss::upstream(Effect::Unknown, fault));
                }
                (request.method, request.body, least) = (Method::GET, None, Some(Effect::Unknown));
            }
        }
        Err(Miss::upstream(Effect::Unknown, format!("the responder redirected more than {MAX_REDIRECTS} times")))
    }

    /// A request with the trace, the time that is left, and the endpoint's credentials.
    pub(super) fn build(&self, request: &Request, only_http2: bool) -> Result<RequestBuilder, Miss> {
        let client = self
            .broker
            .clients
            .get(&request.url, only_http2)
            .map_err(|fault| Miss::upstream(Effect::DidNotHappen, fault))?;
        let (intent, mut headers) = (self.intent, request.headers.clone());
        let text = |id| utf8_percent_encode(&countersign_protocol::text::excerpt(id, 256), CONTROLS).to_string();
        let own = [
            ("x-sip-intent-id", text(intent.id())),
            ("x-sip-trace-id", text(intent.trace_id())),
            ("x-sip-span-id", text(intent.span_id())),
            ("x-sip-time-budget-ms", self.time_left().as_millis().to_string()),
            ("traceparent", format!("00-{}-{}-01", trace_hex(intent.trace_id(), 32), trace_hex(intent.span_id(), 16))),
        ];
        let media_type = request.body.as_ref().map(|(media_type, _)| (CONTENT_TYPE.as_str(), *media_type));
        let registered = self.endpoint.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in own.iter().map(|(name, value)| (*name, value.as_str())).chain(media_type).chain(registered)
        {
            if let (Ok(name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
                value.set_sensitive(true);
                headers.insert(name, value);
            }
        }
        let builder = client.request(request.method.clone(), request.url.clone()).headers(headers);
        Ok(request.body.iter().fold(builder, |builder, (_, body)| builder.body(body.clone())))
    }

    async fn receive(&self, mut response: Response) -> Result<Received, Miss> {
        let status = response.status();
        let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        let media_type = media_type.unwrap_or_default().trim().to_ascii_lowercase();
        let limit = if status.is_success() { max_reply_bytes(self.endpoint) } else { MAX_ERROR_BYTES };
        let (mut body, mut cut_short) = (Vec::new(), None);
        while body.len() <= limit {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => break,
                Err(error) => {
                    cut_short = Some(broken(error));
                    break;
                }
            }
        }
        match cut_short {
            _ if !status.is_success() => Err(refused(status).saying(String::from_utf8_lossy(&body))),
            Some(miss) => Err(miss),
            None if body.len() > limit => Err(self.too_large()),
            None => Ok(Received { media_type, body }),
        }
    }
}

/// A connection that was never made carried no request; one that broke may have.
pub(super) fn broken(error: reqwest::Error) -> Miss {
    let (effect, what) = match error.is_connect() {
        true => (Effect::DidNotHappen, "the responder cannot be reached"),
        false => (Effect::Unknown, "the connection to the responder broke"),
    };
    Miss::upstream(effect, format!("{what}: {}", root_cause(&error.without_url()))).passing(true)
}

/// A 4xx is a refusal. After a 5xx nobody knows how far the responder got.
pub(super) fn refused(status: StatusCode) -> Miss {
    let effect = if status.is_client_error() { Effect::DidNotHappen } else { Effect::Unknown };
    Miss::upstream(effect, format!("the responder answered {status}"))
        .passing(matches!(status.as_u16(), 408 | 429 | 500 | 502..=504))
}

/// An id as W3C Trace Context wants it: its own digits if it is a UUID or hex, else its hash's.
fn trace_hex(id: &str, digits: usize) -> String {
    let own = id.replace('-', "").to_ascii_lowercase();
    let is_hex = matches!(own.len(), 16 | 32) && own.bytes().all(|byte| byte.is_ascii_hexdigit());
    let own = own.get(..digits).filter(|start| is_hex && start.bytes().any(|byte| byte != b'0'));
    own.map_or_else(|| Digest::of(id.as_bytes()).to_string().chars().take(digits).collect(), String::from)
}
