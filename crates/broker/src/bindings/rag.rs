//! The `rag` binding: passages from a retrieval service or a folder of text, each citing its source.

use countersign_gate::Effect;
use countersign_protocol::json::{self, Object};
use reqwest::Method;
use serde_json::{Value, json};

use super::folder::Folder;
use super::http::Request;
use super::{Call, Miss, max_reply_bytes};

const DEFAULT_RESULTS: u64 = 10;
const MAX_RESULTS: u64 = 100;

// The names that retrieval services give to the same things.
const QUERIES: [&str; 4] = ["query", "text", "topic", "question"];
const LISTS: [&str; 5] = ["passages", "results", "documents", "matches", "hits"];
const TEXTS: [&str; 4] = ["/text", "/content", "/page_content", "/metadata/text"];
const SOURCES: [&str; 8] =
    ["/source", "/metadata/source", "/url", "/metadata/url", "/uri", "/path", "/document_id", "/id"];

pub(super) async fn call(call: &Call<'_>) -> Result<Value, Miss> {
    let mut filters: Object = call.parameters.clone();
    let query = QUERIES.into_iter().find_map(|name| filters.remove(name));
    let query = query.as_ref().and_then(Value::as_str).filter(|query| !query.trim().is_empty());
    let query =
        query.ok_or_else(|| Miss::bad_parameters("give the words to look for in the parameter `query`"))?.to_owned();
    let limit = filters.remove("max_results").map_or(Some(DEFAULT_RESULTS), |limit| limit.as_u64());
    let limit = limit.filter(|limit| (1..=MAX_RESULTS).contains(limit));
    let limit = limit.ok_or_else(|| Miss::bad_parameters(format!("`max_results` must be from 1 to {MAX_RESULTS}")))?;
    let collection = filters.remove("collection");
    let mut result = match &call.endpoint.folder {
        Some(folder) => json!({ "passages": from_folder(call, folder, &query, collection, &filters, limit).await? }),
        None => {
            let asked = json!({ "query": query, "collection": collection, "filters": filters, "max_results": limit });
            let reply = call.json(call.exchange(Request::json(Method::POST, call.url()?, Some(&asked))).await?).await?;
            from_service(reply, limit)?
        }
    };
    result.as_object_mut().map(|members| members.insert("query".into(), query.into()));
    if json::to_bytes(&result).len() > max_reply_bytes(call.endpoint) {
        return Err(call.too_large());
    }
    Ok(result)
}

async fn from_folder(
    call: &Call<'_>,
    path: &str,
    query: &str,
    collection: Option<Value>,
    filters: &Object,
    limit: u64,
) -> Result<Vec<Value>, Miss> {
    if let Some(name) = filters.keys().next() {
        let name = countersign_protocol::text::excerpt(name, 100);
        return Err(Miss::bad_parameters(format!(
            "a folder cannot filter by `{name}`; it takes query, collection and max_results"
        )));
    }
    let under = match collection {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(name)) => format!("{}/", name.trim_matches('/')),
        Some(_) => return Err(Miss::bad_parameters("`collection` must be the name of a folder")),
    };
    let (cached, path, query) = (call.choice.entry.cache.folder.clone(), path.to_owned(), query.to_owned());
    let search = call.compute(true, move || {
        let mut cached = cached.lock();
        // An index that failed half way is made afresh the next time.
        let mut folder = cached.take().map_or_else(|| Folder::new(path.into()), Ok)?;
        let passages = folder.search(&query, &under, limit)?;
        *cached = Some(folder);
        Ok(passages)
    });
    let found: Result<_, Box<dyn std::error::Error + Send + Sync>> = search.await?;
    found.map_err(|error| Miss::upstream(Effect::DidNotHappen, format!("the folder cannot be searched: {error}")))
}

fn from_service(mut reply: Value, limit: u64) -> Result<Value, Miss> {
    let confidence = reply.get("confidence").cloned();
    let list = LISTS.into_iter().find_map(|name| reply.get_mut(name).map(Value::take));
    let Value::Array(found) = list.unwrap_or(reply) else {
        return Err(Miss::unusable(format!("with no list of passages under any of {}", LISTS.join(", "))));
    };
    let passage = |(index, found): (usize, &Value)| {
        let first = |places: &[&str], what| {
            let value = places
                .iter()
                .find_map(|place| super::template::scalar(found.pointer(place)?).filter(|text| !text.is_empty()));
            value.ok_or_else(|| Miss::unusable(format!("passage {} has no {what}", index + 1)))
        };
        let mut passage = Object::from_iter([
            ("text".into(), first(&TEXTS, "text")?.into()),
            ("source".into(), first(&SOURCES, "source")?.into()),
        ]);
        passage.extend(
            ["score", "title", "metadata"].into_iter().filter_map(|name| Some((name.into(), found.get(name)?.clone()))),
        );
        Ok(passage)
    };
    let passages = found.iter().take(limit as usize).enumerate().map(passage).collect::<Result<Vec<_>, Miss>>()?;
    let members = [("passages".to_owned(), json!(passages))]
        .into_iter()
        .chain(confidence.map(|figure| ("confidence".into(), figure)));
    Ok(members.collect())
}
