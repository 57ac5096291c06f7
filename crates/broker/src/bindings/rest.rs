//! The `rest` binding: parameters go in the path, the query, headers and the body.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use countersign_protocol::json::{self, Object};
use countersign_protocol::sip::{Endpoint, Family};
use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};

use super::http::{Received, Request};
use super::{Call, Miss, Returned, template};

const METHODS: [Method; 7] =
    [Method::GET, Method::HEAD, Method::OPTIONS, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

/// With these a parameter could send the request elsewhere, or smuggle another.
const FRAMING_HEADERS: [&str; 5] = ["host", "content-length", "transfer-encoding", "connection", "upgrade"];

pub(super) fn check(endpoint: &Endpoint) -> Result<(), (&'static str, String)> {
    if endpoint.method.as_deref().is_some_and(|name| method_named(name).is_none()) {
        return Err(("method", format!("expected one of {}", METHODS.map(|method| method.to_string()).join(", "))));
    }
    let is_usable =
        |name: &String| HeaderName::try_from(name).is_ok_and(|name| !FRAMING_HEADERS.contains(&name.as_str()));
    match endpoint.header_parameters.iter().find(|name| !is_usable(name)) {
        Some(name) => Err(("header_parameters", format!("`{name}` is not a header that a parameter may set"))),
        None => Ok(()),
    }
}

pub(super) async fn call(call: &Call<'_>) -> Result<Returned, Miss> {
    let received = call.exchange(request(call).map_err(Miss::bad_parameters)?).await?;
    let Received { media_type, body } = &received;
    let is_markdown = media_type == "text/markdown";
    let result = match str::from_utf8(json::without_bom(body)) {
        Ok("") => Value::Null,
        _ if media_type == "application/json" || media_type.ends_with("+json") => call.json(received).await?,
        Ok(text) => text.into(),
        Err(_) => json!({ "media_type": media_type, "base64": BASE64_STANDARD.encode(body) }),
    };
    Ok(Returned { result, is_markdown })
}

fn request(call: &Call) -> Result<Request, String> {
    let (endpoint, address) = (call.endpoint, call.endpoint.url.as_deref().unwrap_or_default());
    let reads = call.choice.entry.capability().operation_class.family() == Family::Read;
    let method =
        endpoint.method.as_deref().and_then(method_named).unwrap_or(if reads { Method::GET } else { Method::POST });
    let has_body = matches!(method, Method::POST | Method::PUT | Method::PATCH) || endpoint.body.is_some();
    let mut url = template::fill(address, call.parameters, &endpoint.slashes)?;
    let fixed: Vec<_> = url.query_pairs().map(|(name, _)| name.into_owned()).collect();
    let accepted = match call.intent.envelope.desired_outcome.output_format.as_deref() {
        Some("text") => "text/plain, application/json;q=0.9, */*;q=0.8",
        Some("markdown") => "text/markdown, application/json;q=0.9, */*;q=0.8",
        Some("csv") => "text/csv, application/json;q=0.9, */*;q=0.8",
        _ => "application/json, */*;q=0.8",
    };
    let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(accepted))]);
    let (mut members, mut whole) = (Object::new(), None);
    for (name, value) in
        call.parameters.iter().filter(|(name, _)| template::names(address).all(|placed| placed != *name))
    {
        if endpoint.body.as_ref() == Some(name) {
            whole = Some(value.clone());
        } else if endpoint.header_parameters.contains(name) {
            let header = template::scalar(value)
                .and_then(|text| Some((HeaderName::try_from(name).ok()?, text.try_into().ok()?)));
            let (header, value) =
                header.ok_or_else(|| format!("`{name}` goes in a header, and must be one line of text"))?;
            headers.insert(header, value);
        } else if has_body && endpoint.body.is_none() && !endpoint.query.contains(name) {
            members.insert(name.clone(), value.clone());
        } else if fixed.iter().any(|fixed| fixed.eq_ignore_ascii_case(name)) {
            return Err(format!("`{name}` is set by the capability's address, and cannot be given again"));
        } else {
            for text in texts(name, value)? {
                url.query_pairs_mut().append_pair(name, &text);
            }
        }
    }
    let body = whole.or((has_body && endpoint.body.is_none()).then(|| members.into()));
    let body =
        body.map(|body| if endpoint.form { form(&body) } else { Ok(("application/json", json::to_bytes(&body))) });
    Ok(Request { method, url, headers, body: body.transpose()? })
}

fn form(body: &Value) -> Result<(&'static str, Vec<u8>), String> {
    let mut form = form_urlencoded::Serializer::new(String::new());
    for (name, value) in body.as_object().ok_or("a form's body must be an object")? {
        form.extend_pairs(texts(name, value)?.into_iter().map(|text| (name, text)));
    }
    Ok(("application/x-www-form-urlencoded", form.finish().into()))
}

/// A parameter's values in a query or form. One that has no such form is refused: to drop a filter would widen the call.
fn texts(name: &str, value: &Value) -> Result<Vec<String>, String> {
    let items = match value {
        Value::Null => &[],
        Value::Array(items) => items.as_slice(),
        one => std::slice::from_ref(one),
    };
    let texts = items.iter().map(template::scalar).collect::<Option<_>>();
    texts.ok_or_else(|| {
        format!("`{name}` goes in a query or form, and must be a string, number, boolean or list of them")
    })
}

fn method_named(name: &str) -> Option<Method> {
    METHODS.into_iter().find(|method| method.as_str().eq_ignore_ascii_case(name))
}
