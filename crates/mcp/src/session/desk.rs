//! A token's calls that outlive the request which made them: those that wait for a person, and those that wait for a
//! stateless client's retry.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use countersign_bridge::Ticket;
use countersign_engine::run_large;
use countersign_protocol::{Digest, Id, Timestamp};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use super::calls::{Call, Flight};
use super::{Client, Settings, replies, tasks};
use crate::config::Name;
use crate::guard::{APPROVAL_TIMEOUT, Guard, Refusal, approved};
use crate::notify;
use crate::task::{Owned, fresh_id};
use crate::wire::{Members, Message, Outgoing, meta};

/// How many delivered results are kept, for a client that resumes a second time.
const KEPT_RESULTS: usize = 32;

/// How many of the tasks that servers have made are remembered.
const KEPT_TASKS: usize = 10_000;

/// Starts a `requestState` of the bridge's. An id follows, and then the server's own state.
const STATE_PREFIX: &str = "countersign:";

type Handover = oneshot::Sender<oneshot::Sender<Flight>>;

pub(crate) struct Desk {
    pub(crate) guard: Arc<Guard>,
    pub(crate) settings: Settings,
    /// Oldest first.
    jobs: Mutex<Vec<Arc<Job>>>,
    /// By their `requestState`.
    paused: Mutex<HashMap<String, (Handover, Owned)>>,
    /// The tasks that servers have made for this token, oldest first.
    tasks: Mutex<VecDeque<(String, Name)>>,
}

/// A call that needed a person. One task holds its permit, so it runs at most once.
pub(super) struct Job {
    /// The approval's.
    pub(super) id: Id,
    pub(super) call: Call,
    pub(super) reason: String,
    pub(super) created: Timestamp,
    pub(super) stage: watch::Sender<Stage>,
    fingerprint: Digest,
    /// The requests that wait for it. Once approved, it runs as soon as there is one.
    present: watch::Sender<Vec<(Id, Client)>>,
    /// Its end has been told, so the same call again is a new one.
    pub(super) delivered: AtomicBool,
    worker: Mutex<Option<Owned>>,
}

#[derive(Clone)]
pub(super) enum Stage {
    Waiting,
    Running,
    Done(Message),
    Withdrawn,
}

/// A request's place at a job. If the last such request is cancelled, so is the job.
struct Presence<'a> {
    job: &'a Job,
    id: Id,
    cancelled: bool,
}

impl Desk {
    pub(crate) fn new(guard: Arc<Guard>, settings: Settings) -> Arc<Self> {
        Arc::new(Self { guard, settings, jobs: Mutex::default(), paused: Mutex::default(), tasks: Mutex::default() })
    }

    /// Withdraws everything.
    pub(crate) fn clear(&self) {
        std::mem::take(&mut *self.jobs.lock()).iter().for_each(|job| job.withdraw());
        drop(std::mem::take(&mut *self.paused.lock()));
    }

    /// Forgets what has long been over, and says whether anything is left.
    pub(crate) fn tidy(&self) -> bool {
        let (now, mut jobs) = (Timestamp::from(SystemTime::now()), self.jobs.lock());
        jobs.retain(|job| !job.is_over() || now.since(job.created).as_seconds() < 3 * APPROVAL_TIMEOUT.as_seconds());
        let is_spent = |job: &Arc<Job>| job.delivered.load(Ordering::SeqCst);
        let excess = jobs.iter().filter(|job| is_spent(job)).count().saturating_sub(KEPT_RESULTS);
        jobs.extract_if(.., |job| is_spent(job)).take(excess).for_each(drop);
        let mut paused = self.paused.lock();
        paused.retain(|_, (_, keeper)| !keeper.is_finished());
        !jobs.is_empty() || !paused.is_empty()
    }

    pub(super) fn job(&self, id: &str) -> Option<Arc<Job>> {
        let id: Id = id.trim().parse().ok()?;
        self.jobs.lock().iter().find(|job| job.id == id).cloned()
    }

    pub(super) fn note_task(&self, id: &str, server: &Name) {
        let mut tasks = self.tasks.lock();
        if tasks.len() == KEPT_TASKS {
            tasks.pop_front();
        }
        tasks.push_back((id.into(), server.clone()));
    }

    pub(super) fn server_of_task(&self, id: &str) -> Option<Name> {
        self.tasks.lock().iter().rfind(|(known, _)| known == id).map(|(_, server)| server.clone())
    }

    /// The job that a call repeats.
    pub(super) fn joinable(&self, call: &Call) -> Option<Arc<Job>> {
        find_open(&self.jobs.lock(), call)
    }

    pub(super) fn open(&self, ticket: Ticket, call: Call) -> Arc<Job> {
        let id = ticket.decision().approval_id.unwrap_or_default();
        self.tidy();
        let mut jobs = self.jobs.lock();
        // The same call was being decided at the same moment. Dropping this approval withdraws it.
        if let Some(job) = find_open(&jobs, &call) {
            return job;
        }
        if self.settings.notify {
            let (server, name) = (&call.server, &call.name);
            notify::show(&format!("{server}.{name} waits for your approval: countersign approvals show {id}"));
        }
        let job = Arc::new(Job {
            id,
            fingerprint: call.fingerprint(),
            call,
            reason: ticket.decision().rationale.explanation().into(),
            created: SystemTime::now().into(),
            stage: watch::Sender::new(Stage::Waiting),
            present: watch::Sender::default(),
            delivered: AtomicBool::new(false),
            worker: Mutex::default(),
        });
        let own = job.clone();
        job.work(async move { run_large(own.call.request.is_large(), own.see_through(ticket)).await });
        jobs.push(job.clone());
        job
    }

    /// Waits for a job's end, but for less long than clients do. A client that gave up would cancel it, even halfway
    /// through a call that was approved late.
    pub(super) async fn attend(&self, job: &Job, client: &Client, request: &Message) -> Message {
        let (mut presence, mut stage) = (job.enter(client), job.stage.subscribe());
        let is_running = || matches!(*job.stage.borrow(), Stage::Running);
        let left_waiting = async {
            client.session.draining().await;
            if is_running() {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            _ = stage.wait_for(Stage::is_over) => {}
            () = sleep(self.settings.hold) => {}
            () = left_waiting => {}
        }
        let reply = if job.is_over() {
            job.end().await
        } else if tasks::are_wanted(request, client) {
            // A task runs as soon as it is approved.
            job.present.send_modify(|present| present.insert(0, (job.id, client.absent())));
            tasks::handle(job, client)
        } else if is_running() {
            replies::running(&job.call.request.method, job.id)
        } else {
            replies::waiting(&job.call.request.method, job.id, &job.reason)
        };
        presence.cancelled = false;
        reply
    }

    /// The `countersign_resume` tool.
    pub(super) async fn resume(&self, arguments: &Members, client: &Client) -> Message {
        let job = arguments.text("approvalId").and_then(|id| self.job(&id));
        let is_here =
            |job: &Arc<Job>| job.call.request.method == "tools/call" && client.session.link(&job.call.server).is_some();
        let Some(job) = job.filter(is_here) else {
            let fault = "no call to this server has that `approvalId`; make the call again";
            return replies::refused("tools/call", &Refusal::new("unknown_approval", fault));
        };
        if arguments.is("cancel") {
            job.withdraw();
        }
        self.attend(&job, client, &Message::new("tools/call", Members::default())).await
    }

    /// Keeps a call, still under its permit, until the client retries with the `requestState` in the result returned.
    pub(super) fn pause(&self, mut flight: Flight, result: Members) -> Members {
        let state = format!("{STATE_PREFIX}{}:{}", fresh_id(), result.text("requestState").unwrap_or_default());
        let (handover, claimed) = oneshot::channel::<oneshot::Sender<Flight>>();
        let keeper = Owned::spawn(async move {
            tokio::select! {
                biased;
                _halted = flight.run.halted() => {}
                Ok(claimant) = claimed => drop(claimant.send(flight)),
            }
        });
        self.tidy();
        self.paused.lock().insert(state.clone(), (handover, keeper));
        result.with("requestState", state.as_str())
    }

    pub(super) async fn unpause(&self, state: &str) -> Option<Flight> {
        let ((handover, _keeper), (claimant, flight)) = (self.paused.lock().remove(state)?, oneshot::channel());
        handover.send(claimant).ok()?;
        flight.await.ok()
    }
}

/// For a retry whose call is no longer kept: gives the server its own state back. The gate then sees a new call.
pub(super) fn unwrap_state(params: &mut Members, state: &str) {
    match state.strip_prefix(STATE_PREFIX).and_then(|rest| rest.split_once(':')) {
        Some((_, "")) => params.remove("requestState"),
        Some((_, own)) => params.set("requestState", own),
        None => {}
    }
}

fn find_open(jobs: &[Arc<Job>], call: &Call) -> Option<Arc<Job>> {
    let mut alike =
        jobs.iter().filter(|job| !job.delivered.load(Ordering::SeqCst) && job.call.name == call.name).peekable();
    let fingerprint = alike.peek().map(|_| call.fingerprint())?;
    alike.find(|job| job.fingerprint == fingerprint).cloned()
}

impl Stage {
    fn is_over(&self) -> bool {
        matches!(self, Self::Done(_) | Self::Withdrawn)
    }
}

impl Job {
    /// Runs `work` as the job's one task, and keeps its reply.
    pub(super) fn work(self: &Arc<Self>, work: impl Future<Output = Message> + Send + 'static) {
        let (job, mut worker) = (self.clone(), self.worker.lock());
        *worker = Some(Owned::spawn(async move {
            job.stage.send_replace(Stage::Done(work.await));
            job.present.send_replace(Vec::new());
        }));
    }

    pub(super) fn withdraw(&self) {
        if !self.is_over() {
            self.worker.lock().take();
            self.stage.send_replace(Stage::Withdrawn);
            self.present.send_replace(Vec::new());
            self.delivered.store(true, Ordering::SeqCst);
        }
    }

    /// The job's reply, once it has one.
    pub(super) async fn end(&self) -> Message {
        let mut stage = self.stage.subscribe();
        let end = stage.wait_for(Stage::is_over).await.map(|end| end.clone());
        self.delivered.store(true, Ordering::SeqCst);
        match end {
            Ok(Stage::Done(reply)) => reply,
            _ => replies::refused(&self.call.request.method, &Refusal::new("cancelled", "")),
        }
    }

    fn is_over(&self) -> bool {
        self.stage.borrow().is_over()
    }

    fn enter(&self, client: &Client) -> Presence<'_> {
        let id = fresh_id();
        self.present.send_modify(|present| present.push((id, client.clone())));
        Presence { job: self, id, cancelled: true }
    }

    async fn see_through(&self, ticket: Ticket) -> Message {
        let refused = |refusal| replies::refused(&self.call.request.method, &refusal);
        let permit = match approved(ticket).await {
            Ok(permit) => permit,
            Err(refusal) => return refused(refusal),
        };
        let mut present = self.present.subscribe();
        let claimant = async { present.wait_for(|present| !present.is_empty()).await.ok()?.last().cloned() };
        let Ok(Some((first, client))) = timeout(APPROVAL_TIMEOUT.into(), claimant).await else {
            return refused(Refusal::new("lapsed", "it was approved, but not resumed within an hour; call again"));
        };
        self.stage.send_replace(Stage::Running);
        let (sink, said) = mpsc::channel(1);
        let own = Client { sink, ..client.clone() };
        let perform = async move { own.session.perform(permit, &self.call, &own).await };
        tokio::join!(perform, self.pass_on(said, first, client.absent())).0
    }

    /// Gives what the server says during the call to the request that began it; once that has been answered, to the one
    /// that waits now. Progress goes by a request's own token, so it is for the first alone.
    async fn pass_on(&self, mut said: mpsc::Receiver<Outgoing>, first: Id, absent: Client) {
        while let Some(outgoing) = said.recv().await {
            let is_progress = matches!(&outgoing, Outgoing::One(message) if message.params().has(meta::PROGRESS));
            let sink = {
                let present = self.present.borrow();
                let other = || (!is_progress).then(|| present.last().map_or(&absent, |(_, client)| client));
                let own = present.iter().find(|(id, _)| *id == first).map(|(_, client)| client);
                own.or_else(other).map(|client| client.sink.clone())
            };
            if let Some(sink) = sink {
                let _ = sink.send(outgoing).await;
            }
        }
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.job.present.send_modify(|present| present.retain(|(id, _)| *id != self.id));
        let alone = self.job.present.borrow().is_empty();
        if self.cancelled && alone {
            self.job.withdraw();
        }
    }
}
