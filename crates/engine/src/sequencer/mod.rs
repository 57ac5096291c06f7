//! The one place that changes the gate and writes the ledger.
//!
//! Commits are grouped and have no timer: what arrived during one sync goes into the next. Nothing is answered, and
//! nobody is told anything, until its commit is on disk.
//!
//! A request that arrives alone is run by its own thread instead, since waking another and being woken by it takes
//! nearly as long as the sync.

mod custody;
mod progress;
mod queue;
mod recovery;
mod sharing;
mod snapshot;
mod turn;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use countersign_gate::{Gate, Notice};
use countersign_ledger::{Store, StoreError};
use countersign_protocol::Digest;
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

pub(crate) use progress::Progress;
pub(crate) use queue::{Admission, Lane, Queue};
pub(crate) use sharing::ADDRESS;
pub(crate) use turn::{Job, Turn};

use self::queue::Taken;
use self::recovery::Loaded;
use self::sharing::Sharing;
use self::snapshot::Snapshots;
use self::turn::{Outage, Pending};
use crate::OpenError;
use crate::engine::Shared;
use crate::folder::write_private;
use crate::keys::fresh_credential;
use crate::last_seen::LastSeen;
use crate::safeguards::Safeguards;
use crate::secrets::Parts;
use crate::watchers::News;
use crate::workers::is_heavy_thread;

/// After this many lone commits, the gateway is taken not to be busy.
const QUIET_AFTER: u32 = 4;

/// A stop that was left in the data folder is taken before any job that comes this much later.
const LOCAL_STOPS_EVERY: Duration = Duration::from_millis(5);

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_TALLY: u32 = 10;

/// Also how often a ledger that is down is tried again.
const TICKS_PER_CHECKPOINT: u32 = 3;

pub(crate) struct Sequencer {
    shared: Arc<Shared>,
    store: Store,
    gate: Gate,
    pending: Pending,
    snapshots: Snapshots,
    outage: Option<Outage>,
    /// Only where other gateways can use the same store.
    sharing: Option<Sharing>,
    /// Only where they cannot.
    last_seen: Option<LastSeen>,
    safeguards: Safeguards,
    parts: Parts,
    local_stops_due: Instant,
    /// The size of the last checkpoint that was stored.
    signed: u64,
    /// How many commits in a row have had one job and left none waiting.
    lone_commits: u32,
}

/// The sequencer, until it has finished.
pub(crate) type Seat = Mutex<Option<Sequencer>>;

impl Sequencer {
    /// Loads the state and records what a start has to. On a full disk it starts all the same, and defers.
    pub(crate) fn start(shared: Arc<Shared>, store: Store, last_seen: LastSeen) -> Result<Self, OpenError> {
        let Loaded { mut gate, chain, snapshots, broken } = recovery::load(&shared)?;
        if shared.options.always_require_proof {
            gate.always_require_proof();
        }
        let needs_admin = shared.options.new_admin || chain.size() == 0;
        let keeps_admin = last_seen.has_seen_any() && !shared.options.new_admin;
        let (sharing, last_seen) = match shared.options.database {
            Some(_) => (Some(Sharing::new(last_seen, broken.clone())), None),
            None => (None, Some(last_seen)),
        };
        let mut sequencer = Self {
            safeguards: Safeguards::new(&shared.options.folder),
            shared,
            store,
            gate,
            pending: Pending { chain, ..Pending::default() },
            snapshots,
            outage: None,
            sharing,
            last_seen,
            parts: Parts::default(),
            local_stops_due: Instant::now(),
            signed: 0,
            lone_commits: 0,
        };
        sequencer.publish_loaded();
        sequencer.take_local_stops();
        if sequencer.sharing.is_some() {
            sequencer.join()?;
        } else {
            sequencer.begin_alone(broken)?;
            if needs_admin {
                sequencer.add_admin(keeps_admin)?;
            }
            match sequencer.commit() {
                Err(error) if needs_admin => return Err(error.into()),
                Err(error) => sequencer.fail(&error),
                Ok(()) => sequencer.safeguards.renew_from(&sequencer.gate),
            }
        }
        sequencer.shared.progress.set_writing(sequencer.outage.is_none());
        Ok(sequencer)
    }

    /// The sequencer's own thread.
    pub(crate) fn run(seat: &Seat, shared: &Shared) {
        let (mut jobs, mut next_tick, mut ticks) = (Vec::new(), Instant::now(), 0_u32);
        while shared.queue.take(&mut jobs, next_tick) {
            let Some(sequencer) = &mut *seat.lock() else { return };
            let _step = shared.progress.step();
            sequencer.take_local_stops();
            if Instant::now() >= next_tick {
                let pause = if sequencer.is_following() { sharing::FOLLOW } else { TICK };
                (next_tick, ticks) = (Instant::now() + pause, ticks.wrapping_add(1));
                sequencer.tick(ticks);
            }
            sequencer.process(&mut jobs);
        }
        seat.lock().take().into_iter().for_each(Self::finish);
    }

    /// Runs a job on this thread if the gateway is idle, and otherwise gives it back.
    pub(crate) fn run_alone(seat: &Seat, admission: &Admission, job: Box<dyn Job>) -> Option<Box<dyn Job>> {
        let is_idle =
            |sequencer: &&mut Self| sequencer.lone_commits >= QUIET_AFTER && sequencer.shared.queue.depth() == 0;
        // The runtime must be able to carry on without this thread: a stalled disk must not hold up an e-stop.
        let can_block = || {
            Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
                && !is_heavy_thread()
        };
        let mut seat = seat.try_lock();
        let Some(sequencer) = seat.as_deref_mut().and_then(Option::as_mut).filter(is_idle).filter(|_| can_block())
        else {
            return Some(job);
        };
        let shared = sequencer.shared.clone();
        tokio::task::block_in_place(|| {
            let _step = shared.progress.step();
            sequencer.take_local_stops();
            sequencer.process(&mut vec![Taken::new(admission, job)]);
        });
        None
    }

    fn process(&mut self, jobs: &mut Vec<Taken>) {
        // A standby answers only from a state that has all that was acknowledged before the question came.
        if !jobs.is_empty() && self.is_following() {
            self.stand_by();
        }
        self.run_jobs(jobs);
        let committed = self.settle(!jobs.is_empty());
        let is_lone = jobs.len() <= 1 && self.shared.queue.depth() == 0;
        self.lone_commits = if is_lone { self.lone_commits.saturating_add(1) } else { 0 };
        self.shared.progress.set_writing(self.outage.is_none());
        jobs.drain(..).for_each(|taken| taken.job.reply(committed));
    }

    /// Runs as many as one commit has time for, and gives the rest back.
    fn run_jobs(&mut self, jobs: &mut Vec<Taken>) {
        (self.pending.started, self.pending.bytes) = (Some(Instant::now()), 0);
        let last = jobs.iter_mut().position(|Taken { job, .. }| {
            let mut turn = self.turn();
            job.run(&mut turn);
            // A stop is committed with as little else as can be.
            turn.is_over() || (self.outage.is_none() && !self.pending.stops.is_empty())
        });
        if let Some((last, slow)) = last.and_then(|last| Some((last, jobs.get(last)?.lane))) {
            self.shared.queue.give_back(jobs.drain(last + 1..), slow);
        }
    }

    fn take_local_stops(&mut self) {
        let (now, shared) = (Instant::now(), &self.shared);
        if now >= self.local_stops_due {
            self.local_stops_due = now + LOCAL_STOPS_EVERY;
            let waiting = shared.local_stops.waiting(shared.signer.did(), (shared.options.clock)());
            waiting.iter().filter(|stop| shared.latch.restore(stop)).for_each(|stop| shared.announce_stop(stop));
        }
    }

    /// Sets the time and applies any stop, before anything else may happen.
    fn turn(&mut self) -> Turn<'_> {
        let mut turn = self.turn_without_latch();
        turn.apply_latch();
        turn
    }

    fn turn_without_latch(&mut self) -> Turn<'_> {
        let (wall, is_apart) = ((self.shared.options.clock)(), self.outage.is_some() && self.sharing.is_some());
        if is_apart && self.shared.tenure().is_none() {
            self.gate.follow_time(wall)
        } else {
            self.gate.set_time(wall)
        }
        Turn {
            is_current: !is_apart || (self.is_following() && !self.is_ahead() && !self.shared.latch.is_engaged()),
            gate: &mut self.gate,
            shared: &self.shared,
            outage: self.outage.as_mut(),
            sharing: self.sharing.as_ref(),
            parts: &mut self.parts,
            pending: &mut self.pending,
        }
    }

    /// Whether the gateway reaches a ledger that it does not write.
    fn is_following(&self) -> bool {
        self.outage.is_some() && self.sharing.as_ref().is_some_and(Sharing::is_in_touch)
    }

    /// With `keeps_credential`, for a ledger that has gone: `admin.key` stays, and is the new ledger's admin too.
    fn add_admin(&mut self, keeps_credential: bool) -> Result<(), OpenError> {
        let path = self.shared.options.folder.admin_key();
        let kept = std::fs::read_to_string(&path).ok().filter(|kept| keeps_credential && !kept.trim().is_empty());
        let hash = match kept {
            Some(credential) => Digest::of(credential.trim().as_bytes()),
            None => {
                let (credential, hash) = fresh_credential();
                write_private(&path, format!("{credential}\n").as_bytes())
                    .map_err(OpenError::at(&path))
                    .map(|()| hash)?
            }
        };
        self.gate.add_local_admin(hash).map(drop).map_err(|problem| OpenError::Other(problem.detail))
    }

    /// The first events after loading: the latched stops, any break that was found, and the policy.
    fn begin(&mut self, broken: impl IntoIterator<Item = (u64, String)>) {
        self.turn_without_latch().adopt_keys(None);
        // A ledger's first event names its gateway, so there a stop on an agent has to come later.
        let turn = if self.gate.state().size() == 0 { self.turn_without_latch() } else { self.turn() };
        for (at, reason) in broken {
            tracing::error!(at, reason, "the ledger is broken");
            turn.gate.note_verification(None, at, 0, Some((at, reason)));
        }
        turn.gate.load_policy(turn.shared.policy.read().clone());
    }

    /// The same on the folder's own ledger, which may have lost events since the gateway last saw it.
    fn begin_alone(&mut self, broken: Option<(u64, String)>) -> Result<(), OpenError> {
        let lost = self.last_seen.as_ref().map(|seen| seen.missing_from(&self.shared.reader)).transpose()?.flatten();
        // The loss is news only until it is on the record.
        let lost = lost.filter(|_| self.gate.condition().broken_at.is_none());
        let mut broken = broken.or(lost);
        if let Some((_, reason)) = broken.as_mut().filter(|_| !self.safeguards.is_whole()) {
            *reason += "; safeguards.jsonl is missing or damaged too, so make any lost stops and revocations again";
        }
        self.begin(broken);
        self.gate.restore_safeguards(self.safeguards.read());
        Ok(())
    }

    fn tick(&mut self, ticks: u32) {
        match (&self.outage, &self.sharing) {
            (Some(_), Some(_)) => self.stand_by(),
            (Some(_), None) if ticks.is_multiple_of(TICKS_PER_CHECKPOINT) => self.recover(),
            (Some(_), None) => {}
            (None, _) => _ = self.beat().inspect_err(|error| self.fail(error)),
        }
        if self.outage.is_some() {
            return;
        }
        // Here everything that the gate has folded is on disk, so it can be signed and saved.
        if ticks.is_multiple_of(TICKS_PER_CHECKPOINT) {
            self.sign();
        }
        self.pending.batch.cached = self.snapshots.step(&self.shared, &mut self.gate, &self.pending.chain);
        let unused = self.parts.sweep(&self.shared.reader).unwrap_or_default();
        self.pending.batch.secrets.extend(unused.into_iter().map(|name| (name, None)));
        let gate = self.turn().gate;
        gate.tick();
        if ticks.is_multiple_of(TICKS_PER_TALLY) {
            gate.tally();
            self.shared.watchers.tidy();
            self.safeguards.keep(&[]);
        }
    }

    fn sign(&mut self) {
        let tree = self.pending.chain.tree();
        if std::mem::replace(&mut self.signed, tree.size()) != tree.size() {
            self.pending.batch.checkpoint = Some(self.shared.signer.sign(tree));
        }
    }

    /// Commits, and says whether the jobs that just ran may be answered with what they found.
    fn settle(&mut self, has_answers: bool) -> bool {
        if self.outage.is_some() {
            // Only latched stops get here. They hold in memory, and are recorded from the latch on recovery.
            self.turn().link();
            self.pending.batch.clear();
            self.pending.notices.clear();
            return true;
        }
        self.turn().link();
        let settled = match self.store.election() {
            // An answer that records nothing must not come from a writer that has been replaced either.
            Some(election) if has_answers && self.pending.is_empty() => election.confirm(),
            _ => self.commit(),
        };
        settled.inspect_err(|error| self.fail(error)).is_ok()
    }

    fn commit(&mut self) -> Result<(), StoreError> {
        self.turn().link();
        let Self { shared, store, pending, .. } = self;
        if pending.is_empty() {
            return Ok(());
        }
        shared.hardware.sign(&mut pending.batch.records).map_err(StoreError::Unsigned)?;
        let started = Instant::now();
        store.commit(&pending.batch)?;
        shared.stats.lock().count_commit(started.elapsed());
        self.announce();
        let stops = std::mem::take(&mut self.pending.stops);
        if !stops.is_empty() {
            self.shared.release_stops(&stops);
        }
        Ok(())
    }

    /// Makes known what the gate has folded, now that it is on disk.
    fn announce(&mut self) {
        let Self { shared, pending, .. } = self;
        shared.durable.send_if_modified(|durable| {
            let has_grown = durable.size() != pending.chain.size();
            durable.clone_from(&pending.chain);
            has_grown
        });
        pending.batch.clear();
        let (mut changed, mut safeguards) = (BTreeSet::new(), Vec::new());
        for notice in pending.notices.drain(..) {
            match notice {
                Notice::Credential(hash, Some(caller)) => _ = shared.callers.write().insert(hash, caller),
                Notice::Credential(hash, None) => _ = shared.callers.write().remove(&hash),
                Notice::ApprovalClosed(id, token) => shared.watchers.tell_token(&token, News::ApprovalClosed(id)),
                Notice::Halted(token, halted) => shared.watchers.tell_token(&token, News::Halted(halted.into())),
                Notice::Changed(tree) => _ = changed.insert(tree),
                Notice::Safeguard(safeguard) => safeguards.push(safeguard),
                Notice::SecretSpent(_) => {}
            }
        }
        changed.into_iter().for_each(|tree| shared.watchers.tell_changed(tree));
        self.safeguards.keep(&safeguards);
        // What was seen before a break stays, until an admin has acknowledged that.
        if let Some(last_seen) = self.last_seen.as_mut().filter(|_| self.gate.condition().broken_at.is_none()) {
            last_seen.note(&self.pending.chain);
            if !safeguards.is_empty() {
                last_seen.sync();
            }
        }
    }

    /// After a failed write the gate is ahead of the ledger, and has to forget what was never answered.
    fn fail(&mut self, error: &StoreError) {
        tracing::error!(%error, "the ledger cannot be written; deferring until it can");
        self.shared.stats.lock().failed_commits += 1;
        self.outage = Some(Outage::new(self.gate.now(), error.to_string()));
        if self.sharing.is_some() {
            // The database may hang, and those who wait are to be answered first.
            self.lose_touch();
            self.pending.batch.clear();
        } else if let Err(error) = self.reload() {
            tracing::error!(%error, "the ledger cannot be read either");
            self.pending.batch.clear();
        }
    }

    fn recover(&mut self) {
        let probed = self.shared.hardware.probe().map_err(StoreError::Unsigned).and_then(|()| self.store.probe());
        let Ok(broken) = probed.map_err(OpenError::from).and_then(|()| self.reload()) else { return };
        let Some(outage) = self.outage.take() else { return };
        if self.begin_alone(broken).is_err() {
            return self.outage = Some(outage);
        }
        self.gate.note_recovery(outage.since, outage.cause.clone(), outage.deferred, outage.stop_actions);
        if let Err(error) = self.commit() {
            self.fail(&error);
            self.outage = Some(outage);
        }
    }

    /// Replaces the gate with one built from the store. Returns any break that was found.
    fn reload(&mut self) -> Result<Option<(u64, String)>, OpenError> {
        let Loaded { mut gate, chain, snapshots, broken } = recovery::load(&self.shared)?;
        gate.inherit(&mut self.gate);
        (self.gate, self.pending, self.snapshots, self.signed) =
            (gate, Pending { chain, ..Pending::default() }, snapshots, 0);
        self.publish_loaded();
        self.shared.halts.fetch_add(1, Ordering::SeqCst);
        self.shared.watchers.tell_changed(None);
        Ok(broken)
    }

    fn publish_loaded(&self) {
        *self.shared.callers.write() = self.gate.credentials().collect();
        self.shared.durable.send_replace(self.pending.chain.clone());
    }

    fn finish(mut self) {
        if self.outage.is_none() {
            self.turn().gate.tally();
            let saved = self.commit().and_then(|()| {
                self.sign();
                self.pending.batch.cached = self.snapshots.finish(&self.shared, &mut self.gate, &self.pending.chain);
                self.commit().and_then(|()| self.beat()).and_then(|()| self.store.close())
            });
            let _ = saved.inspect_err(|error| tracing::error!(%error, "cannot save the last checkpoint"));
        }
        if !self.shared.latch.stops().is_empty() {
            let _ = self.shared.latch.save().inspect_err(|error| tracing::error!(%error, "cannot save the latch"));
        }
    }
}
