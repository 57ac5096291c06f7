//! The table of routes, and the OpenAPI document that their handlers' types give.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use countersign_engine::{Share, without_panic};
use countersign_protocol::json::Object;
use countersign_protocol::{Code, PROTOCOL_VERSION, Problem, Timestamp, text};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, ready};
use hyper::Method;
use hyper::body::Incoming;
use hyper::header::{ALLOW, HeaderValue};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::input::{Input, LIGHT_BODY_BYTES, Open, Who};
use super::output::{Output, Response, problem};
use crate::App;

/// It is told whether its route is [quick](Route::quick).
type Handler = Box<dyn Fn(Open, Incoming, bool) -> BoxFuture<'static, Response> + Send + Sync>;

type Handling = BoxFuture<'static, Result<Response, Problem>>;

/// Every route.
#[derive(Default)]
pub struct Api {
    /// For each path, its place in `paths`.
    router: matchit::Router<usize>,
    paths: Vec<(&'static str, Vec<Route>)>,
    document: OnceLock<Value>,
}

/// One method on one path.
pub struct Route {
    method: Method,
    name: &'static str,
    summary: &'static str,
    deprecated_since: Option<Timestamp>,
    is_quick: bool,
    describe: fn(&mut Operation),
    handler: Handler,
}

/// An OpenAPI operation in the making.
pub struct Operation<'g> {
    pub members: Object,
    generator: &'g mut SchemaGenerator,
}

impl Route {
    /// Promises that with a small body the handler takes microseconds, whoever calls. It is then run on the thread of
    /// its connection. Any other runs on its caller's share of the threads.
    pub fn quick(&mut self) {
        self.is_quick = true;
    }

    /// Marks the route `deprecated: true` in OpenAPI (SINT §8), and gives its replies a `Deprecation` header (RFC 9745).
    pub fn deprecated_since(&mut self, since: Timestamp) {
        self.deprecated_since = Some(since);
    }
}

impl Operation<'_> {
    /// A type's schema, by reference.
    pub fn schema<T: JsonSchema>(&mut self) -> Value {
        self.generator.subschema_for::<T>().to_value()
    }

    /// Describes a reply.
    pub fn reply(&mut self, status: &str, description: &str, media_type: &str, schema: Value) {
        if let Some(responses) = self.members.entry("responses").or_insert(json!({})).as_object_mut() {
            responses.insert(
                status.into(),
                json!({ "description": description, "content": { media_type: { "schema": schema } } }),
            );
        }
    }

    /// Describes a parameter.
    pub fn parameter(&mut self, place: &str, name: &str, required: bool, schema: Value) {
        if let Some(parameters) = self.members.entry("parameters").or_insert(json!([])).as_array_mut() {
            parameters.push(json!({ "in": place, "name": name, "required": required, "schema": schema }));
        }
    }

    /// Describes each member of a type as a parameter of the query.
    pub fn query<T: JsonSchema>(&mut self) {
        let schema = T::json_schema(self.generator);
        let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
        for (name, member) in schema.get("properties").and_then(Value::as_object).into_iter().flatten() {
            self.parameter("query", name, required.contains(&name.as_str().into()), member.clone());
        }
    }
}

impl Api {
    /// Adds a route, written as in `POST /v1/tokens`. A path has at most one `{parameter}`.
    #[expect(clippy::expect_used, reason = "routes are literals, and every test builds the table")]
    pub fn route<W, I, O, F>(
        &mut self,
        route: &'static str,
        name: &'static str,
        summary: &'static str,
        handler: impl Fn(W, I) -> F + Copy + Send + Sync + 'static,
    ) -> &mut Route
    where
        W: Who,
        I: Input,
        O: Output,
        F: Future<Output = Result<O, Problem>> + Send + 'static,
    {
        let (method, path) = route
            .split_once(' ')
            .and_then(|(method, path)| Some((method.parse().ok()?, path)))
            .expect("a method and a path");
        let handler: Handler = Box::new(move |open, body, is_quick| {
            let handled = without_panic(async move {
                // Nothing of a body is read before its sender is known.
                let mut who = W::identify(open)?;
                let bytes = if I::HAS_BODY { who.open().receive(body).await? } else { Bytes::new() };
                let is_quick = is_quick && bytes.len() <= LIGHT_BODY_BYTES;
                let threads = (!is_quick).then(|| (who.open().share(bytes.len()), who.open().app.actions.clone()));
                let work = async move {
                    let input = I::read(who.open(), bytes)?;
                    handler(who, input).await.map(Output::into_response)
                };
                match threads {
                    Some((share, actions)) => run_on(share, &actions, Box::pin(work)).await,
                    None => work.await,
                }
            });
            Box::pin(handled.map(|handled| handled.unwrap_or_else(|refusal| problem(&refusal))))
        });
        let describe = |operation: &mut Operation| {
            W::describe(operation);
            I::describe(operation);
            O::describe(operation);
        };
        let place = self.paths.iter().position(|(known, _)| *known == path).unwrap_or_else(|| {
            self.router.insert(path, self.paths.len()).expect("a path that no other shadows");
            self.paths.push((path, Vec::new()));
            self.paths.len() - 1
        });
        let (_, routes) = self.paths.get_mut(place).expect("the place just found");
        routes.push_mut(Route { method, name, summary, deprecated_since: None, is_quick: false, describe, handler })
    }

    /// Each route's name and path.
    pub fn endpoints(&self) -> BTreeMap<&'static str, &'static str> {
        self.paths.iter().flat_map(|(path, routes)| routes.iter().map(move |route| (route.name, *path))).collect()
    }

    /// The OpenAPI 3.1 document.
    pub fn document(&self) -> &Value {
        self.document.get_or_init(|| {
            let settings = SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
            let mut generator = settings.into_generator();
            let mut paths = Object::new();
            for (path, routes) in &self.paths {
                let operations = routes.iter().map(|route| (route.method.as_str().to_lowercase(), route.operation(path, &mut generator)));
                paths.insert(path.replace("{*", "{"), operations.collect());
            }
            json!({
                "openapi": "3.1.0",
                "info": { "title": "Countersign", "version": env!("CARGO_PKG_VERSION"), "description": format!("Speaks SINT {PROTOCOL_VERSION}.") },
                "paths": paths,
                "security": [{ "bearer": [] }],
                "components": { "schemas": generator.take_definitions(true), "securitySchemes": { "bearer": { "type": "http", "scheme": "bearer" } } },
            })
        })
    }

    pub(crate) fn dispatch(
        &self,
        app: &Arc<App>,
        request: hyper::Request<Incoming>,
    ) -> impl Future<Output = Response> + use<> {
        let (mut head, body) = request.into_parts();
        let found =
            self.router.at(head.uri.path()).ok().and_then(|found| Some((self.paths.get(*found.value)?, found.params)));
        let Some(((path, routes), parameters)) = found else {
            let detail = format!(
                "there is nothing at {}; /v1/openapi.json lists what there is",
                text::excerpt(head.uri.path(), 100)
            );
            return Either::Left(ready(problem(&Problem::new(Code::NotFound, detail))));
        };
        let Some(route) = routes.iter().find(|route| route.method == head.method) else {
            let allowed = routes.iter().map(|route| route.method.as_str()).collect::<Vec<_>>().join(", ");
            let mut response = problem(&Problem::new(Code::MethodNotAllowed, format!("this path takes {allowed}")));
            response.headers_mut().extend(HeaderValue::try_from(allowed).map(|allowed| (ALLOW, allowed)));
            return Either::Left(ready(response));
        };
        let parameter = parameters
            .iter()
            .next()
            .map(|(_, value)| percent_encoding::percent_decode_str(value).decode_utf8_lossy().into_owned());
        let span = app.tracer.as_ref().and_then(|tracer| tracer.begin(&head.method, path, &head.headers));
        if let Some(span) = &span {
            head.extensions.insert(span.clone());
        }
        let (handled, deprecated_since) =
            ((route.handler)(Open::new(app.clone(), head, parameter), body, route.is_quick), route.deprecated_since);
        Either::Right(async move {
            let mut response = handled.await;
            if let Some(span) = span {
                span.answered(response.status());
            }
            if let Some(Ok(since)) =
                deprecated_since.map(|since| HeaderValue::try_from(format!("@{}", since.micros() / 1_000_000)))
            {
                response.headers_mut().insert("deprecation", since);
            }
            response
        })
    }
}

impl Route {
    fn operation(&self, path: &str, generator: &mut SchemaGenerator) -> Value {
        let members = [
            ("operationId", json!(self.name)),
            ("summary", json!(self.summary)),
            ("deprecated", json!(self.deprecated_since.is_some())),
        ];
        let mut operation =
            Operation { members: members.into_iter().map(|(name, value)| (name.into(), value)).collect(), generator };
        if let Some((name, _)) = path.split_once('{').and_then(|(_, rest)| rest.split_once('}')) {
            operation.parameter(
                "path",
                name.trim_start_matches('*'),
                true,
                json!({ "type": "string", "minLength": 1 }),
            );
        }
        (self.describe)(&mut operation);
        let schema = operation.schema::<Problem>();
        operation.reply("default", "An RFC 9457 problem.", "application/problem+json", schema);
        operation.members.into()
    }
}

fn run_on(share: Share, runtime: &Handle, work: Handling) -> impl Future<Output = Result<Response, Problem>> + use<> {
    let _entered = runtime.enter();
    share.run(work)
}
