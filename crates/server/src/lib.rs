//! The HTTP API. It translates; every decision is the engine's.

pub mod http;

mod app;
mod config;
mod connections;
mod console;
mod front;
mod lanes;
mod listener;
mod relay;
mod routes;

pub use app::App;
pub use config::{Limits, ServerConfig};
pub use console::SignInLink;
pub use listener::{Server, ServerError};
