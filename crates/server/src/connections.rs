//! Whose each connection is, which lane it belongs on, and which give way at the limit.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::{AbortHandle, AbortRegistration, poll_fn};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::lanes::Lane;

/// An owner's further connections go to the overflow lane.
const MAX_ON_AGENTS_LANE: usize = 128;

/// A connection that has had no request in hand for this long is idle.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// How many may be open beyond the limit, while those that give way are being closed.
const CLOSING: usize = 64;

/// One connection in this many gives way at a time, since choosing them looks at all.
const EVICTED_SHARE: usize = 64;

/// Whom a connection's latest request was from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    /// It has sent no request yet.
    Unknown,
    /// It has sent one with no valid credential.
    Stranger,
    Tree(usize),
    /// A tree's streams of halts, and its own stops. They are counted apart, so that its other work cannot drown them.
    HaltsOf(usize),
    Sensor,
    Operator,
}

pub(crate) struct Connections {
    limit: usize,
    table: Mutex<Table>,
    /// Those that are closing too.
    open: watch::Sender<usize>,
    pub(crate) evicted: AtomicU64,
}

#[derive(Default)]
struct Table {
    /// Those that have not been told to give way, by number.
    kept: HashMap<u64, Arc<Connection>>,
    owned: HashMap<Owner, usize>,
    admitted: u64,
}

pub(crate) struct Connection {
    number: u64,
    abort: AbortHandle,
    state: Mutex<State>,
}

struct State {
    owner: Owner,
    lane: Lane,
    wanted: Lane,
    /// `None` while it has a request in hand.
    quiet_since: Option<Instant>,
}

/// A connection's place in the table, for as long as it is open.
pub(crate) struct Admitted {
    connections: Arc<Connections>,
    pub(crate) connection: Arc<Connection>,
}

impl Connections {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, table: Mutex::default(), open: watch::Sender::new(0), evicted: AtomicU64::new(0) })
    }

    /// Takes in a connection, at the cost of others if need be. The registration aborts it when it has to give way.
    pub(crate) fn admit(self: &Arc<Self>) -> (Admitted, AbortRegistration) {
        if self.table.lock().kept.len() >= self.limit {
            self.evict();
        }
        let ((abort, registration), table) = (AbortHandle::new_pair(), &mut *self.table.lock());
        let state = State {
            owner: Owner::Unknown,
            lane: Lane::Control,
            wanted: Lane::Control,
            quiet_since: Some(Instant::now()),
        };
        let connection = Arc::new(Connection { number: table.admitted, abort, state: state.into() });
        table.admitted += 1;
        table.kept.insert(connection.number, connection.clone());
        *table.owned.entry(Owner::Unknown).or_default() += 1;
        self.open.send_modify(|open| *open += 1);
        (Admitted { connections: self.clone(), connection }, registration)
    }

    /// Closes a few: first those that are idle, unauthenticated ones before others, and then those of whoever has most.
    pub(crate) fn evict(&self) {
        let (table, now) = (&mut *self.table.lock(), Instant::now());
        let rank = |connection: &Arc<Connection>| {
            let State { owner, quiet_since, .. } = *connection.state.lock();
            let is_idle = quiet_since.is_some_and(|since| now - since >= IDLE_AFTER);
            let class = match owner {
                Owner::Unknown | Owner::Stranger if is_idle => 0,
                _ if is_idle => 1,
                Owner::Operator => 3,
                _ => 2,
            };
            // A new one may be about to say that it is an operator's. Of an agent's, the old ones are most likely at work.
            let age = if owner == Owner::Unknown || is_idle { connection.number } else { u64::MAX - connection.number };
            (class, Reverse(table.owned.get(&owner).copied()), age, connection.number)
        };
        let mut ranked: Vec<_> = table.kept.values().map(rank).collect();
        ranked.sort_unstable();
        for (.., number) in ranked.iter().take(ranked.len().div_ceil(EVICTED_SHARE)) {
            table.remove(*number).inspect(|connection| connection.abort.abort());
            self.evicted.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(crate) fn open(&self) -> usize {
        *self.open.borrow()
    }

    /// Returns when another connection may be accepted.
    pub(crate) async fn have_room(&self) {
        let _ = self.open.subscribe().wait_for(|&open| open < self.limit + self.limit.min(CLOSING)).await;
    }

    pub(crate) async fn all_closed(&self) {
        let _ = self.open.subscribe().wait_for(|&open| open == 0).await;
    }
}

impl Table {
    fn remove(&mut self, number: u64) -> Option<Arc<Connection>> {
        let connection = self.kept.remove(&number)?;
        self.disown(connection.state.lock().owner);
        Some(connection)
    }

    fn disown(&mut self, owner: Owner) {
        if let Some(count @ 1..) = self.owned.remove(&owner).map(|count| count - 1) {
            self.owned.insert(owner, count);
        }
    }
}

impl Admitted {
    /// Notes a request, and returns once the connection is on the lane for it. With `may_stay`, a stranger's first
    /// request is answered on the control lane.
    pub(crate) async fn begin(&self, owner: Owner, may_stay: bool) {
        let (before, lane) = {
            let mut state = self.connection.state.lock();
            state.quiet_since = None;
            (state.owner, state.lane)
        };
        if before == owner && (lane != Lane::Control || owner == Owner::Operator) {
            return;
        }
        {
            let (table, state) = (&mut *self.connections.table.lock(), &mut *self.connection.state.lock());
            if table.kept.contains_key(&self.connection.number) {
                table.disown(before);
                *table.owned.entry(owner).or_default() += 1;
            }
            state.owner = owner;
            state.wanted = match owner {
                Owner::Operator => Lane::Control,
                Owner::Stranger if may_stay && before == Owner::Unknown => Lane::Control,
                _ if table.owned.get(&owner).is_some_and(|&count| count > MAX_ON_AGENTS_LANE) => Lane::Overflow,
                _ => Lane::Agents,
            };
        }
        // The move itself polls this again.
        poll_fn(|_| {
            let state = self.connection.state.lock();
            if state.lane == state.wanted { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Notes that the whole reply is ready.
    pub(crate) fn end(&self) {
        self.connection.state.lock().quiet_since = Some(Instant::now());
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.connections.table.lock().remove(self.connection.number);
        self.connections.open.send_modify(|open| *open -= 1);
    }
}

impl Connection {
    pub(crate) fn lane(&self) -> Lane {
        self.state.lock().lane
    }

    /// Whether it has to move. If so, [`Self::lane`] now says where to.
    pub(crate) fn take_move(&self) -> bool {
        let state = &mut *self.state.lock();
        std::mem::replace(&mut state.lane, state.wanted) != state.wanted
    }
}
