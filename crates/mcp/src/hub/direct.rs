//! The configured servers for other parts of the gateway, which ask the gate themselves.

use std::sync::Arc;
use std::time::Instant;

use countersign_engine::Share;
use countersign_gate::{Caller, Hints, ServerId};
use countersign_protocol::json::{self, Object};
use countersign_protocol::{Code, Digest, Problem};
use serde_json::{Value, json};

use super::Hub;
use crate::guard::{Listing, Question};
use crate::upstream::{Catalogue, Event, Hello, Link, Tool};
use crate::wire::{Members, Message, Raw, code, headers};

impl Hub {
    /// A server's whole tool definitions, less those that are held or outside the caller's scope.
    pub async fn tools(&self, caller: &Arc<Caller>, server: &str) -> Result<Vec<Value>, Problem> {
        let link = self.link(caller, server)?;
        let catalogue = link.catalogue(Some(&Message::new("tools/list", json!({})))).await.map_err(upstream)?.1;
        let usable = self.report(caller, &link, &catalogue).await?;
        Ok(catalogue
            .tools
            .iter()
            .zip(usable)
            .filter(|(_, usable)| *usable)
            .filter_map(|(tool, _)| tool.definition.read())
            .collect())
    }

    /// What the gate needs to know of a call, which it knows as `SERVER.tool`.
    pub async fn hints(
        &self,
        caller: &Arc<Caller>,
        server: &str,
        tool: &str,
        arguments: &Object,
    ) -> Result<Hints, Problem> {
        let link = self.link(caller, server)?;
        let catalogue = link.catalogue(None).await.map_err(upstream)?.1;
        if catalogue.reported.get().is_none() {
            self.report(caller, &link, &catalogue).await?;
        }
        let (definition, bases) = (catalogue.get(tool).and_then(Tool::digest), self.server(server)?.1.bases());
        let question = Question::call(link.name.clone(), tool, definition, arguments.clone(), bases)
            .with_links(Share::heavy(caller))
            .await?;
        self.checkpoint.hints(caller, ServerId::configured(link.name.label()), &Arc::new(question)).await
    }

    /// Calls a tool for the holder of a permit, if its definition is still the one in the permit's hints. Dropping
    /// this cancels the call.
    pub async fn call(
        &self,
        caller: &Arc<Caller>,
        server: &str,
        tool: &str,
        definition: Option<Digest>,
        arguments: &Object,
    ) -> Result<Value, Problem> {
        let link = self.link(caller, server)?;
        let request =
            Message::new("tools/call", Members::default().with("name", tool).with("arguments", Raw::of(arguments)));
        for _ in 0..2 {
            let (live, catalogue) = link.catalogue(None).await.map_err(upstream)?;
            let known = catalogue.get(tool).filter(|known| definition.is_some() && known.digest() == definition);
            let known =
                known.ok_or_else(|| Problem::new(Code::Upstream, "the tool has changed since the call was allowed"))?;
            let mut exchange = live.start(request.clone(), true, headers::of_arguments(&known.definition, &request));
            loop {
                match exchange.next().await {
                    Event::Said(said) => said.answer(Message::error(code::NO_METHOD, "there is no client to ask")),
                    Event::Forgotten => break,
                    Event::Reply(reply) => {
                        let result = reply.into_result().map_err(upstream)?;
                        if result.text("resultType").is_some_and(|kind| kind != "complete") {
                            return Err(Problem::new(Code::Upstream, "the tool needs a client to ask for input"));
                        }
                        return json::value(Raw::from(result).bytes(), self.limits.nesting)
                            .map_err(|problem| Problem::new(Code::Upstream, format!("the tool's result: {problem}")));
                    }
                }
            }
        }
        Err(upstream(link.forgetful()))
    }

    fn link(&self, caller: &Caller, server: &str) -> Result<Arc<Link>, Problem> {
        let token = caller.authority().map(|authority| authority.token().token_id);
        let ((name, spec), mut links) = (self.server(server)?, self.direct.lock());
        let (link, used) = links.entry((token, name.clone())).or_insert_with(|| {
            let hello = Hello::of(&Message::new("tools/list", json!({})));
            (Arc::new(Link::new(name.clone(), spec.clone(), self.limits, hello)), Instant::now())
        });
        *used = Instant::now();
        Ok(link.clone())
    }

    async fn report(&self, caller: &Arc<Caller>, link: &Link, catalogue: &Catalogue) -> Result<Vec<bool>, Problem> {
        let screened = self
            .checkpoint
            .screen(caller, ServerId::configured(link.name.label()), Listing::of_tools(&link.name, catalogue))
            .await?;
        let _ = catalogue.reported.set(());
        Ok(screened.usable)
    }
}

fn upstream(reply: Message) -> Problem {
    Problem::new(Code::Upstream, reply.error_text())
}
