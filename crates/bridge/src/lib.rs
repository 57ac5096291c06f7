//! The life cycle of an action: ask, wait, begin, supervise, halt and report.
//!
//! A bridge translates, and says how its kind of action is halted. The rest is here, and is the same whether the
//! [`Transport`] leads to an engine in this process or over HTTP.

mod action;
mod follow;
#[cfg(feature = "http")]
mod http;
mod supervisor;
mod transport;

pub use action::{Gated, Permit, Running, Ticket};
pub use follow::Condition;
#[cfg(feature = "http")]
pub use http::{Credentials, Http, Locate};
pub use supervisor::{Mark, Supervisor};
pub use transport::{Reply, Transport};
