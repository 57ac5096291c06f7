//! The engine's handle: opening, authenticating, and putting work into the order.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use countersign_gate::policy::Policy;
use countersign_gate::{Caller, Gate, Retention, Stop, StopRequest};
use countersign_ledger::{Chain, CheckpointKey, Location, Reader, Store, StoreError};
use countersign_protocol::{Code, Did, Digest, Id, Problem, Timestamp};
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Semaphore, oneshot, watch};

use crate::halt_reports::HaltReports;
use crate::hardware::{Hardware, HardwareConfig};
use crate::keys::{Keys, fresh_id};
use crate::last_seen::LastSeen;
use crate::latch::Latch;
use crate::sequencer::{Admission, Job, Lane, Progress, Queue, Seat, Sequencer, Turn};
use crate::signing::Keyring;
use crate::watchers::Watchers;
use crate::{Address, DataFolder, Duty, LocalStops, Pulse, Stats};

/// Where the engine gets the time.
pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// How to open an engine.
pub struct Options {
    pub folder: DataFolder,
    /// By default, in the folder.
    pub key_file: Option<PathBuf>,
    /// A database that keeps the ledger in place of the folder, and that other gateways may share.
    pub database: Option<Location>,
    /// How long the writer of a shared ledger may be silent before this gateway takes over.
    pub takeover_after: Duration,
    pub policy: Arc<Policy>,
    /// Use the policy that a shared ledger has in force, and `policy` only for a new one.
    pub inherit_policy: bool,
    /// The most vertices in a geofence.
    pub max_fence_vertices: usize,
    /// Replace the first admin and `admin.key`, on the record.
    pub new_admin: bool,
    /// `admin.key` cannot vote, clear a stop or change operators, even before a passphrase is enrolled.
    pub always_require_proof: bool,
    /// How long details are kept before they may be pruned.
    pub retention: Retention,
    pub hardware: HardwareConfig,
    /// Put the configured hardware key, or none, in place of the one on the record.
    pub replace_hardware_key: bool,
    pub clock: Clock,
}

impl Options {
    /// The defaults, in `folder`.
    pub fn new(folder: DataFolder) -> Self {
        let clock = Arc::new(|| SystemTime::now().into());
        Self {
            folder,
            key_file: None,
            database: None,
            takeover_after: Duration::from_secs(2),
            policy: Arc::default(),
            inherit_policy: false,
            max_fence_vertices: 100_000,
            new_admin: false,
            always_require_proof: false,
            retention: Retention::default(),
            hardware: HardwareConfig::default(),
            replace_hardware_key: false,
            clock,
        }
    }
}

/// Why an engine could not start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another gateway is already running on {}{}", .0.display(), .1.as_ref().map(|at| format!(", as process {} at {}", at.pid, at.url)).unwrap_or_default())]
    InUse(PathBuf, Option<Address>),
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, std::io::Error),
    #[error("the ledger cannot be used: {0}")]
    Store(#[from] StoreError),
    #[error("the ledger was started by {0}, and the key file is another gateway's; give the right one with --key-file")]
    WrongKey(String),
    #[error("{0}")]
    Other(String),
}

impl OpenError {
    pub(crate) fn at(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::File(path.into(), error)
    }
}

/// A running gate. Clones share it.
#[derive(Clone)]
pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    sequencer: Arc<Worker>,
    /// The one tenure in which this handle works, if it is bound to one.
    pub(crate) tenure: Option<u64>,
}

/// What every core may touch.
pub(crate) struct Shared {
    pub(crate) options: Options,
    pub(crate) keys: Keys,
    pub(crate) signer: Keyring,
    pub(crate) hardware: Hardware,
    pub(crate) reader: Reader,
    pub(crate) latch: Latch,
    pub(crate) local_stops: LocalStops,
    pub(crate) queue: Queue,
    pub(crate) progress: Progress,
    pub(crate) policy: RwLock<Arc<Policy>>,
    pub(crate) callers: RwLock<HashMap<Digest, Arc<Caller>>>,
    /// The events that are on disk.
    pub(crate) durable: watch::Sender<Chain>,
    /// Rises whenever something running may have lost its authority. While it stands still, a permit needs no second look.
    pub(crate) halts: AtomicU64,
    /// No more sensor reports or stops will come.
    pub(crate) is_draining: AtomicBool,
    pub(crate) watchers: Watchers,
    pub(crate) halt_reports: HaltReports,
    pub(crate) stats: Mutex<Stats>,
    /// Verification reads the whole ledger, so one runs at a time.
    pub(crate) verifying: Semaphore,
    pub(crate) duty: watch::Sender<Duty>,
    /// Where the standbys find this gateway, sealed.
    pub(crate) address: Mutex<Vec<u8>>,
    /// On a shared ledger: until when no other gateway can be expected to have taken over.
    pub(crate) sure_until: Mutex<Option<Instant>>,
    /// On a shared ledger: a policy that is recorded at this event or later outranks this gateway's own.
    pub(crate) policy_read_at: AtomicU64,
}

impl Shared {
    pub(crate) fn tenure(&self) -> Option<u64> {
        self.duty.borrow().tenure()
    }

    /// Whether another gateway may have acknowledged something that this one has not heard of.
    pub(crate) fn may_be_deposed(&self) -> bool {
        self.sure_until.lock().is_some_and(|until| Instant::now() >= until)
    }

    /// Tells running actions of a stop that is in the latch.
    pub(crate) fn announce_stop(&self, stop: &Stop) {
        self.halts.fetch_add(1, Ordering::SeqCst);
        self.watchers.tell_stop(stop);
    }

    /// Forgets latched stops that the ledger now has.
    pub(crate) fn release_stops(&self, recorded: &[Id]) {
        self.local_stops.release(recorded);
        // If this fails, a restart applies the stops again, which is the safe way to be wrong.
        let _ =
            self.latch.release(recorded).inspect_err(|error| tracing::error!(%error, "cannot clear the latch file"));
    }
}

/// Stops the sequencer when the last handle goes.
struct Worker {
    shared: Arc<Shared>,
    seat: Arc<Seat>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    fn stop(&self) {
        self.shared.queue.close();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The result of work in the order.
pub(crate) struct Done<T> {
    pub(crate) value: T,
    /// Whatever it recorded, and everything that it saw, is on disk.
    pub(crate) committed: bool,
}

impl Engine {
    /// Opens the folder, creating the keys, the ledger and the first admin if it is new.
    pub fn open(options: Options) -> Result<Self, OpenError> {
        let folder = &options.folder;
        let lock = folder.lock()?;
        let location = options.database.clone().map_or_else(|| folder.own_ledger(), Ok)?;
        let seen_in_file = options.database.is_none().then(|| LastSeen::of_own_ledger(folder)).transpose()?;
        let store = Store::open(&location)?;
        let reader = Reader::open(&location)?;
        let is_shared = seen_in_file.is_none();
        let last_seen = seen_in_file
            .map_or_else(|| LastSeen::open(folder, &reader, location.shared_name().unwrap_or_default()), Ok)?;
        let key_file = options.key_file.clone().unwrap_or_else(|| folder.key_file());
        if is_shared && !key_file.exists() && reader.size()? > 0 {
            let remedy = "every gateway of a ledger needs the first one's key; give a copy with --key-file";
            return Err(OpenError::Other(format!("there is no {}; {remedy}", key_file.display())));
        }
        // Gateways that start together on one key file must not each make a key.
        let making = (!key_file.exists()).then(|| File::open(key_file.with_file_name(".")).inspect(|it| _ = it.lock()));
        let keys = Keys::load(&key_file, reader.size()? == 0).map_err(OpenError::at(&key_file))?;
        drop(making);
        let signer = Keyring::load(&key_file).map_err(OpenError::at(&key_file))?;
        let damaged = || {
            let reason = Some("the latch file is damaged, and may have held a stop".into());
            Stop::by_gateway(
                signer.did().clone(),
                &StopRequest { reason, agent_did: None },
                fresh_id(),
                (options.clock)(),
            )
        };
        let latch = Latch::open(&folder.latch(), damaged).map_err(OpenError::at(&folder.latch()))?;
        let shared = Arc::new(Shared {
            local_stops: LocalStops::open(folder).map_err(OpenError::at(&folder.local_stops()))?,
            signer,
            hardware: Hardware::open(&options.hardware).map_err(OpenError::Other)?,
            policy: options.policy.clone().into(),
            options,
            keys,
            reader,
            latch,
            queue: Queue::default(),
            callers: RwLock::default(),
            durable: watch::Sender::default(),
            halts: AtomicU64::new(0),
            is_draining: AtomicBool::new(false),
            progress: Progress::default(),
            watchers: Watchers::default(),
            halt_reports: HaltReports::default(),
            stats: Mutex::default(),
            verifying: Semaphore::new(1),
            duty: watch::Sender::new(match is_shared {
                true => Duty::Standby { writer: None, pulse: Pulse::Unknown },
                false => Duty::Writer(1),
            }),
            address: Mutex::default(),
            sure_until: is_shared.then(Instant::now).into(),
            policy_read_at: AtomicU64::new(0),
        });
        let seat = Arc::new(Seat::new(Some(Sequencer::start(shared.clone(), store, last_seen)?)));
        let (its_seat, its_shared) = (seat.clone(), shared.clone());
        let thread = std::thread::Builder::new().name("sequencer".into()).spawn(move || {
            Sequencer::run(&its_seat, &its_shared);
            drop(lock);
        });
        let thread = thread.map_err(|error| OpenError::Other(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            sequencer: Arc::new(Worker { shared: shared.clone(), seat, thread: Some(thread).into() }),
            shared,
            tenure: None,
        })
    }

    /// Finishes the work in hand, signs a checkpoint, saves a snapshot and gives up the folder. It blocks.
    pub fn close(&self) {
        self.sequencer.stop();
    }

    /// Whom a bearer credential stands for.
    pub fn authenticate(&self, credential: &str) -> Option<Arc<Caller>> {
        let caller = self.shared.callers.read().get(&Digest::of(credential.as_bytes()))?.clone();
        caller.expires_at.is_none_or(|end| self.now() < end).then_some(caller)
    }

    /// The gateway's DID. It holds the signing key, and changes when that is rotated.
    pub fn did(&self) -> &Did {
        self.shared.signer.did()
    }

    /// The key that verifies the gateway's checkpoints; its Ed25519 key also verifies tokens.
    pub fn checkpoint_key(&self) -> &CheckpointKey {
        self.shared.signer.verifier()
    }

    /// The data folder.
    pub fn folder(&self) -> &DataFolder {
        &self.shared.options.folder
    }

    /// The time by the engine's clock.
    pub fn now(&self) -> Timestamp {
        (self.shared.options.clock)()
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.shared.policy.read().clone()
    }

    /// Looks at the gate, in order with everything else.
    pub async fn read<T>(
        &self,
        caller: &Arc<Caller>,
        look: impl FnOnce(&Gate, &Caller) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem>
    where
        T: Send + 'static,
    {
        let own = caller.clone();
        self.run(Lane::of(caller), move |turn| look(turn.gate, &own)).await
    }

    /// The same, for a caller that has to be able to give up on the ledger.
    pub(crate) async fn read_queued<T: Send + 'static>(
        &self,
        caller: &Arc<Caller>,
        look: impl FnOnce(&Gate, &Caller) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let (own, admission) = (caller.clone(), self.shared.queue.admit(Lane::of(caller), 1).ok_or_else(overloaded)?);
        self.run_admitted(admission.queued(), move |turn| look(turn.gate, &own)).await
    }

    /// Gives the gate a command. When this returns `Ok`, its events are on disk.
    pub async fn write<T>(
        &self,
        caller: &Arc<Caller>,
        command: impl FnOnce(&mut Gate, &Caller) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem>
    where
        T: Send + 'static,
    {
        let own = caller.clone();
        self.record(Lane::of(caller), move |turn| command(turn.gate, &own)).await
    }

    /// Runs work that records, unless the ledger is down.
    pub(crate) async fn record<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&mut Turn) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.run(lane, |turn| turn.require_ledger().and_then(|()| work(turn))).await
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&mut Turn) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.run_admitted(self.shared.queue.admit(lane, 1).ok_or_else(overloaded)?, work).await
    }

    async fn run_admitted<T: Send + 'static>(
        &self,
        admission: Admission,
        work: impl FnOnce(&mut Turn) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let done = self.submit(admission, |turn| if turn.is_current { work(turn) } else { Err(ledger_down()) }).await?;
        if done.committed { done.value } else { Err(ledger_down()) }
    }

    pub(crate) async fn submit<T: Send + 'static>(
        &self,
        admission: Admission,
        work: impl FnOnce(&mut Turn) -> T + Send + 'static,
    ) -> Result<Done<T>, Problem> {
        let (reply, done) = oneshot::channel();
        let job = Box::new(Task { work: Some(work), value: None, reply, tenure: self.tenure });
        let waiting = if admission.may_run_alone() {
            Sequencer::run_alone(&self.sequencer.seat, &admission, job)
        } else {
            Some(job as _)
        };
        if let Some(job) = waiting {
            self.shared.queue.push(admission, job);
        }
        done.await.map_err(|_| self.check_running().err().unwrap_or_else(shutting_down))
    }

    /// Refuses once this handle can do nothing more.
    pub(crate) fn check_running(&self) -> Result<(), Problem> {
        match self.is_superseded() {
            true => Err(Problem::new(Code::Superseded, "another gateway has taken over; try again")),
            false if self.shared.queue.is_closed() => Err(shutting_down()),
            false => Ok(()),
        }
    }
}

struct Task<F, T> {
    work: Option<F>,
    value: Option<T>,
    reply: oneshot::Sender<Done<T>>,
    tenure: Option<u64>,
}

impl<F: FnOnce(&mut Turn) -> T + Send, T: Send> Job for Task<F, T> {
    fn run(&mut self, turn: &mut Turn) {
        let may_run = self.tenure.is_none() || self.tenure == turn.shared.tenure();
        self.value = self.work.take().filter(|_| may_run).map(|work| work(turn));
    }

    fn reply(self: Box<Self>, committed: bool) {
        if let Some(value) = self.value {
            let _ = self.reply.send(Done { value, committed });
        }
    }
}

pub(crate) const LEDGER_DOWN: &str = "the ledger cannot be written; the gateway tries again by itself";
pub(crate) const OVERLOADED: &str = "the gateway has more work queued than it takes; try again shortly";

pub(crate) fn ledger_down() -> Problem {
    Problem::new(Code::Unavailable, LEDGER_DOWN)
}

pub(crate) fn overloaded() -> Problem {
    Problem::new(Code::TooMany, OVERLOADED)
}

fn shutting_down() -> Problem {
    Problem::new(Code::Unavailable, "the gateway is shutting down")
}

pub(crate) fn unavailable(error: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Unavailable, error.to_string())
}
