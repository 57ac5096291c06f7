//! Routing by a table from which the OpenAPI document is also made, so that the two cannot disagree.

mod api;
mod budget;
mod input;
mod output;
mod socket;

pub use api::{Api, Operation, Route};
pub(crate) use budget::BodyBudget;
pub(crate) use input::SMALL_BODY_BYTES;
pub use input::{Body, Call, Input, Json, Open, Query, Who};
pub use output::{Created, EventStream, Output, Response, ResponseBody, Text, problem, respond};
pub(crate) use socket::Socket;
