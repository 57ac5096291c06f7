//! Connections to the robot's rosbridge server.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use countersign_protocol::text;
use futures_util::{SinkExt, StreamExt};
use reqwest::Url;
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use super::wire;
use crate::guard::SUCCEEDED;

const PATIENCE: Duration = Duration::from_secs(5);

pub(super) type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

#[derive(Clone)]
pub(super) struct Upstream(Arc<str>);

#[derive(Deserialize)]
struct Answer {
    op: String,
    result: Option<bool>,
    status: Option<u8>,
    #[serde(default)]
    values: Value,
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(url).ok().filter(|url| url.scheme() == "ws");
        url.map(|url| Self(url.as_str().into()))
            .ok_or("expected a ws:// URL; run the bridge on the robot, beside its rosbridge server")
    }
}

impl Upstream {
    pub(super) async fn connect(&self) -> Result<Socket, String> {
        let limits =
            WebSocketConfig::default().max_message_size(Some(wire::MAX_BYTES)).max_frame_size(Some(wire::MAX_BYTES));
        let connected =
            timeout(PATIENCE, tokio_tungstenite::connect_async_with_config(&*self.0, Some(limits), true)).await;
        let connected = connected
            .map_err(|late| late.to_string())
            .and_then(|connected| connected.map_err(|error| error.to_string()));
        connected
            .map(|(socket, _)| socket)
            .map_err(|cause| format!("cannot reach the rosbridge server at {}: {cause}", self.0))
    }

    /// Makes a call on a connection of its own: a server may read nothing more from one until its call has returned.
    pub(super) async fn call_apart(&self, frame: Value) -> Result<Value, String> {
        let mut socket = self.connect().await?;
        let values = call(&mut socket, frame).await;
        let _ = socket.close(None).await;
        values?
    }
}

/// The inner result is the robot's: the `values` of its first answer, or why it refuses.
pub(super) async fn call(socket: &mut Socket, frame: Value) -> Result<Result<Value, String>, String> {
    socket.send(wire::frame(frame)).await.map_err(|error| error.to_string())?;
    loop {
        let frame = socket.next().await.and_then(Result::ok).ok_or("the server hung up")?;
        let Message::Text(frame) = frame else { continue };
        let Answer { result, status, values, op } = serde_json::from_str(&frame).map_err(|error| error.to_string())?;
        let has_failed = op == "status" || result == Some(false) || status.is_some_and(|status| status != SUCCEEDED);
        return Ok(if has_failed { Err(text::excerpt(&frame, 300).into()) } else { Ok(values) });
    }
}
