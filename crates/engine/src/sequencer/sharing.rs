//! Sharing a ledger with other gateways: following it as a standby, and taking over when its writer falls silent.
//!
//! The database decides who may write, at every commit. The clock here only decides when to ask for the right.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use countersign_gate::policy::{Policy, PolicyConfig};
use countersign_gate::{Safeguard, Stop, event_types};
use countersign_ledger::{Election, Filter, Lease, Order, Store, StoreError, Verifier};
use countersign_protocol::{Id, json};
use serde::{Deserialize, Serialize};

use super::{Outage, Sequencer, custody};

use crate::last_seen::LastSeen;
use crate::{Duty, OpenError, Pulse};

/// How often a standby looks at the ledger.
pub(super) const FOLLOW: Duration = Duration::from_millis(25);

/// A writer shows this many signs of life in the time that the others would wait for one.
const BEATS: u32 = 8;

/// A standby that is further behind than this starts again from the latest snapshot.
const FAR_BEHIND: u64 = 200_000;

const LETTER: &str = "letter 1";
pub(crate) const ADDRESS: &str = "address 1";
const STANDING_BY: &str = "another gateway was the writer";

/// What any gateway can leave for the writer, who must read it before it commits again.
#[derive(Serialize, Deserialize)]
enum Letter {
    Stop(Stop),
    Break(u64, String),
    /// What the sender knows of, and a database that has gone back in time may lack.
    Safeguards(Vec<Safeguard>),
}

pub(super) struct Sharing {
    last_seen: LastSeen,
    /// The writer's last sign of life, and since when it has been the last. `None` while the database is not reached.
    watched: Option<((i64, i64), Instant)>,
    /// When this gateway last gave one in its present term, and with which address.
    beaten: Option<(Instant, Vec<u8>)>,
    /// The stops that are in the database as letters.
    posted: Vec<(Id, Vec<u8>)>,
    /// A break that no writer has been told of.
    broken: Option<(u64, String)>,
    /// That break is a loss of events.
    has_lost: bool,
    tenures: u64,
}

impl Sharing {
    pub(super) fn new(last_seen: LastSeen, broken: Option<(u64, String)>) -> Self {
        Self { last_seen, watched: None, beaten: None, posted: Vec::new(), broken, has_lost: false, tenures: 0 }
    }

    /// Whether the last look at the database succeeded.
    pub(super) fn is_in_touch(&self) -> bool {
        self.watched.is_some()
    }

    pub(super) fn has_posted(&self, stop: Id) -> bool {
        self.posted.iter().any(|(id, _)| *id == stop)
    }
}

impl Sequencer {
    /// The first look. A gateway that has to record something at its start waits for its turn to write.
    pub(super) fn join(&mut self) -> Result<(), OpenError> {
        let (shared, size) = (self.shared.clone(), self.pending.chain.size());
        self.check_not_gone_back()?;
        self.renew_safeguards();
        self.outage = Some(Outage::new(self.gate.now(), STANDING_BY.into()));
        if !shared.options.inherit_policy {
            shared.policy_read_at.store(size.max(1), Ordering::SeqCst);
        }
        self.adopt_policy()?;
        let deadline = Instant::now() + shared.options.takeover_after * 3;
        loop {
            self.take_part(true)?;
            if self.outage.is_none() || (self.pending.chain.size() > 0 && !shared.options.new_admin) {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(OpenError::Other(
                    "only the ledger's writer can make its admin; stop the others first".into(),
                ));
            }
            std::thread::sleep(FOLLOW);
        }
    }

    /// One step of a gateway that is not writing.
    pub(super) fn stand_by(&mut self) {
        let Err(error) = self.take_part(false) else { return };
        if self.sharing.as_mut().and_then(|sharing| sharing.watched.take()).is_some() {
            tracing::error!(%error, "cannot follow the ledger");
        }
        self.outage.iter_mut().for_each(|outage| outage.cause = error.to_string());
        self.shared.duty.send_if_modified(|duty| match duty {
            Duty::Standby { pulse, .. } => std::mem::replace(pulse, Pulse::Unknown) != Pulse::Unknown,
            Duty::Writer(_) => false,
        });
    }

    /// Shows the standbys that the writer lives, if that is due.
    pub(super) fn beat(&mut self) -> Result<(), StoreError> {
        let Some(sharing) = &mut self.sharing else { return Ok(()) };
        sharing.last_seen.note(&self.shared.durable.borrow());
        let (now, address, patience) =
            (Instant::now(), self.shared.address.lock().clone(), self.shared.options.takeover_after);
        if sharing.beaten.as_ref().is_none_or(|(at, given)| now >= *at + patience / BEATS || address != *given) {
            election(&mut self.store)?.beat(&address)?;
            *self.shared.sure_until.lock() = Some(now + patience / 2);
            sharing.beaten = Some((now, address));
        }
        Ok(())
    }

    /// Called when the writer fails: whoever writes next is given the whole of the usual time to show it.
    pub(super) fn lose_touch(&mut self) {
        self.sharing.iter_mut().for_each(|sharing| sharing.watched = None);
    }

    /// Whether the gate has folded events that the ledger may not have: those of a failed commit, or a latched stop.
    pub(super) fn is_ahead(&self) -> bool {
        self.pending.chain.size() != self.shared.durable.borrow().size()
    }

    fn take_part(&mut self, is_starting: bool) -> Result<(), OpenError> {
        let mut lease = election(&mut self.store)?.look()?;
        if self.post()? {
            lease = election(&mut self.store)?.look()?;
        }
        let (silence, patience) = (self.watch(&lease), self.shared.options.takeover_after);
        let may_claim = lease.is_ours || lease.holder.is_none() || silence >= patience;
        if !lease.is_ours {
            self.step_down(&lease, if may_claim || silence >= patience / 2 { Pulse::Silent } else { Pulse::Beating });
        }
        // The slow part comes before the claim, so that a new writer is not itself taken for dead.
        if may_claim || !self.shared.latch.is_engaged() {
            self.catch_up(&lease)?;
        }
        // A standby that could not take over must not look healthy.
        custody::check(&self.shared, self.gate.state())?;
        if !may_claim || (lease.size == 0 && !is_starting) {
            return Ok(());
        }
        self.shared.hardware.probe().map_err(StoreError::Unsigned)?;
        match election(&mut self.store)?.claim(&lease)? {
            Some(lease) => self.lead(&lease, is_starting),
            None => Ok(()),
        }
    }

    /// Leaves letters for whoever writes. Returns whether there were any.
    fn post(&mut self) -> Result<bool, OpenError> {
        let (Some(sharing), shared) = (&mut self.sharing, &self.shared) else { return Ok(false) };
        let mut send = |letter: Letter| {
            let sealed = shared.keys.seal(LETTER, json::to_bytes(&letter)).ok_or(StoreError::Fenced)?;
            election(&mut self.store)?.post(&sealed).map(|()| sealed)
        };
        let stops = shared.latch.hand_over();
        sharing.posted.retain(|(id, _)| stops.iter().any(|stop| stop.stop_id == *id));
        let is_any = stops.len() > sharing.posted.len() || sharing.broken.is_some();
        for stop in stops {
            if !sharing.has_posted(stop.stop_id) {
                sharing.posted.push((stop.stop_id, send(Letter::Stop(stop))?));
            }
        }
        if let Some((at, reason)) = sharing.broken.clone() {
            if sharing.has_lost {
                send(Letter::Safeguards(self.safeguards.read()))?;
            }
            send(Letter::Break(at, reason))?;
            (sharing.broken, sharing.has_lost) = (None, false);
        }
        Ok(is_any)
    }

    /// Takes note of the lease, and returns how long its holder has been silent.
    fn watch(&mut self, lease: &Lease) -> Duration {
        let Some(sharing) = &mut self.sharing else { return Duration::ZERO };
        // A letter goes in the commit that records it.
        let read: Vec<_> =
            sharing.posted.iter().filter(|(_, letter)| !lease.mail.contains(letter)).map(|(id, _)| *id).collect();
        if !read.is_empty() {
            self.shared.release_stops(&read);
        }
        let sign = (lease.term, lease.beat);
        if sharing.watched.is_none_or(|(last, _)| last != sign) {
            sharing.watched = Some((sign, Instant::now()));
            for outage in self.outage.iter_mut().filter(|_| !lease.is_ours) {
                (outage.since, outage.cause) = (self.gate.now(), STANDING_BY.into());
            }
        }
        sharing.watched.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }

    fn step_down(&self, lease: &Lease, pulse: Pulse) {
        let address = self.shared.keys.open(ADDRESS, lease.address.clone());
        let standby = Duty::Standby { writer: lease.holder.zip(address.map(Into::into)), pulse };
        self.shared.duty.send_if_modified(|duty| {
            if matches!(duty, Duty::Writer(_)) {
                tracing::warn!(term = lease.term, "this gateway is no longer the writer");
            }
            std::mem::replace(duty, standby.clone()) != standby
        });
    }

    /// Brings the gate to where the ledger was when `lease` was read, or further.
    fn catch_up(&mut self, lease: &Lease) -> Result<(), OpenError> {
        let before = self.shared.durable.borrow().clone();
        let is_near = !self.is_ahead() && lease.size < before.size() + FAR_BEHIND;
        self.pending.stops.clear();
        if !(is_near && self.follow(lease)?) {
            self.sharing.iter_mut().for_each(|sharing| sharing.last_seen.note(&before));
            self.check_not_gone_back()?;
            let broken = self.reload()?;
            self.sharing.iter_mut().for_each(|sharing| sharing.broken = sharing.broken.take().or(broken.clone()));
            self.renew_safeguards();
            self.adopt_policy()?;
        }
        // A commit that its callers were told had failed was made after all. What they left undone is taken up anew.
        if self.pending.chain.head() != before.head() && self.shared.tenure().is_some() {
            self.step_down(lease, Pulse::Silent);
        }
        if let Some(sharing) = self.sharing.as_mut().filter(|sharing| sharing.broken.is_none()) {
            sharing.last_seen.note(&self.pending.chain);
        }
        Ok(())
    }

    /// Folds the events that are new. False if they do not continue what the gate has folded.
    fn follow(&mut self, lease: &Lease) -> Result<bool, OpenError> {
        let Self { shared, gate, pending, .. } = self;
        if pending.chain.size() >= lease.size {
            return Ok(pending.chain.size() == lease.size && pending.chain.head() == lease.head);
        }
        let (mut verifier, mut has_policy) =
            (Verifier::after(pending.chain.clone()).with_hardware_key(gate.state().hardware_key()), false);
        let scanned = shared.reader.scan(pending.chain.size()..lease.size, |event| {
            let header = event.members().ok().filter(|_| verifier.push(event.borrowed()));
            let Some(header) = header.filter(|header| gate.follow(header, event.detail).is_ok()) else {
                return ControlFlow::Break(());
            };
            has_policy |= header.event_type == event_types::POLICY_LOADED;
            pending.chain.advance(event.hash);
            ControlFlow::Continue(())
        });
        // Whatever was folded is in the ledger, even if the rest could not be read.
        drop(gate.take_journal());
        self.turn_without_latch().link();
        self.announce();
        if has_policy {
            self.adopt_policy()?;
        }
        Ok(scanned?.is_continue() && self.pending.chain.head() == lease.head)
    }

    /// A restore, or a replica that was promoted too soon, takes back events that were acknowledged.
    fn check_not_gone_back(&mut self) -> Result<(), OpenError> {
        let Some(sharing) = &mut self.sharing else { return Ok(()) };
        if let Some((at, reason)) = sharing.last_seen.missing_from(&self.shared.reader)? {
            tracing::error!(at, reason, "the ledger is broken");
            sharing.broken.get_or_insert((at, reason));
            sharing.has_lost = true;
        }
        Ok(())
    }

    /// A gate that was loaded afresh has folded events without telling of them.
    fn renew_safeguards(&mut self) {
        if self.sharing.as_ref().is_some_and(|sharing| sharing.broken.is_none()) {
            self.safeguards.renew_from(&self.gate);
        }
    }

    /// A policy that was put in force after this gateway read its own must not be undone by a take-over.
    fn adopt_policy(&mut self) -> Result<(), OpenError> {
        #[derive(Deserialize)]
        struct Loaded {
            policy: PolicyConfig,
        }
        let (from, event_type) = (self.shared.policy_read_at.load(Ordering::SeqCst), event_types::POLICY_LOADED);
        let latest = Filter {
            from: Some(from),
            event_type: Some(event_type.into()),
            order: Order::Desc,
            limit: Some(1),
            ..Filter::default()
        };
        let Some(event) = self.shared.reader.query(&latest)?.events.pop() else { return Ok(()) };
        let policy = event.detail.decode().ok().and_then(|Loaded { policy }| Policy::new(policy).ok());
        let policy = policy
            .ok_or_else(|| OpenError::Other("the ledger's policy cannot be read; use a newer Countersign".into()))?;
        let mut own = self.shared.policy.write();
        if own.digest() != policy.digest() {
            tracing::info!(seq = event.header.sequence_number, "taking the ledger's policy");
            *own = policy.into();
        }
        Ok(())
    }

    /// Starts to write under a lease that has just been claimed.
    fn lead(&mut self, lease: &Lease, is_starting: bool) -> Result<(), OpenError> {
        self.catch_up(lease)?;
        custody::check(&self.shared, self.gate.state())?;
        let is_new_tenure = self.shared.tenure().is_none();
        if is_new_tenure {
            self.adopt_policy()?;
        }
        // The journals that this gate started from may have left the cache since, and it has kept none of its own.
        self.gate.restart_journal();
        (self.snapshots, self.signed) = (self.snapshots.without_journals(), 0);
        let mut breaks: Vec<_> = self.sharing.iter().filter_map(|sharing| sharing.broken.clone()).collect();
        let has_lost = self.sharing.as_ref().is_some_and(|sharing| sharing.has_lost);
        let mut safeguards = Vec::from_iter(has_lost.then(|| self.safeguards.read()));
        for sealed in &lease.mail {
            match self.shared.keys.open(LETTER, sealed.clone()).and_then(|plain| serde_json::from_slice(&plain).ok()) {
                Some(Letter::Stop(stop)) => _ = self.shared.latch.restore(&stop),
                Some(Letter::Safeguards(sent)) => safeguards.push(sent),
                Some(Letter::Break(at, reason)) => breaks.push((at, reason)),
                None => {
                    breaks.push((lease.size, "a letter for the writer cannot be read, and may have held a stop".into()))
                }
            }
        }
        let (needs_admin, outage) =
            (is_starting && (lease.size == 0 || self.shared.options.new_admin), self.outage.take());
        self.begin(breaks);
        safeguards.into_iter().for_each(|known| self.gate.restore_safeguards(known));
        if let Some(Outage { since, cause, deferred, stop_actions }) = outage.as_ref().filter(|_| !is_starting) {
            self.gate.note_recovery(*since, cause.clone(), *deferred, *stop_actions);
        }
        let admin = if needs_admin { self.add_admin(false) } else { Ok(()) };
        // The mail goes only with a commit.
        self.pending.batch.checkpoint =
            Some(self.shared.signer.sign(self.shared.durable.borrow().tree())).filter(|_| lease.size > 0);
        admin.and_then(|()| Ok(self.commit()?)).inspect_err(|_| self.outage = outage)?;
        self.shared.policy_read_at.store(0, Ordering::SeqCst);
        if let Some(sharing) = &mut self.sharing {
            (sharing.broken, sharing.has_lost, sharing.beaten) = (None, false, None);
            sharing.tenures += u64::from(is_new_tenure);
            self.shared.duty.send_replace(Duty::Writer(sharing.tenures));
        }
        tracing::info!(term = lease.term, "this gateway is the writer");
        let _ = self.beat().inspect_err(|error| self.fail(error));
        Ok(())
    }
}

fn election(store: &mut Store) -> Result<&mut dyn Election, StoreError> {
    store.election().ok_or(StoreError::Fenced)
}
