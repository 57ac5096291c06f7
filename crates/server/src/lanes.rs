//! The threads that connections are served on. Control shares none with agents, and an agent that keeps many
//! connections busy shares none with the rest.

use std::io;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{BoxFuture, poll_fn};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::connections::Connection;

/// Where a connection is served.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lane {
    /// Operators, and every connection until it has said whose it is.
    Control,
    Agents,
    /// A tree's connections past its first few.
    Overflow,
}

pub(crate) struct Lanes {
    control: Threads,
    agents: Handle,
    overflow: Threads,
    /// For the calls that the gateway itself makes for agents, to MCP servers and responders.
    actions: Threads,
}

/// A runtime that can be dropped from within another.
struct Threads(Option<Runtime>, Handle);

impl Lanes {
    /// Agents are served on the present runtime.
    pub(crate) fn start() -> io::Result<Arc<Self>> {
        let agents = Handle::current();
        let workers = agents.metrics().num_workers();
        Ok(Arc::new(Self {
            control: Threads::start("control", 1)?,
            overflow: Threads::start("overflow", workers.div_ceil(2))?,
            actions: Threads::start("actions", workers.max(2))?,
            agents,
        }))
    }

    pub(crate) fn handle(&self, lane: Lane) -> &Handle {
        match lane {
            Lane::Control => &self.control.1,
            Lane::Agents => &self.agents,
            Lane::Overflow => &self.overflow.1,
        }
    }

    pub(crate) fn actions(&self) -> &Handle {
        &self.actions.1
    }

    /// Runs `serving` on its connection's lane, and moves it whenever a request belongs on another.
    pub(crate) fn serve(self: &Arc<Self>, connection: Arc<Connection>, mut serving: BoxFuture<'static, ()>) {
        let lanes = Arc::downgrade(self);
        self.handle(connection.lane()).spawn(async move {
            let moves = poll_fn(|context| match serving.as_mut().poll(context) {
                Poll::Ready(()) => Poll::Ready(false),
                Poll::Pending if connection.take_move() => Poll::Ready(true),
                Poll::Pending => Poll::Pending,
            });
            if let (true, Some(lanes)) = (moves.await, lanes.upgrade()) {
                lanes.serve(connection, serving);
            }
        });
    }
}

impl Threads {
    fn start(name: &str, workers: usize) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(workers).thread_name(name).enable_all().build()?;
        let handle = runtime.handle().clone();
        Ok(Self(Some(runtime), handle))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
