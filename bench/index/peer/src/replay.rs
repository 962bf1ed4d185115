//! One replay, on one thread.
//!
//! The index takes events only through a blocking loop that reads a channel. Each
//! step's events are followed by a flush, whose reply runs the next step from inside
//! that loop. So queries and events keep their order, and no thread ever sleeps.

use crate::heap;
use crate::script::{NO_QUERY, Step};
use dynamo_kv_router::ConcurrentRadixTreeCompressed;
use dynamo_kv_router::indexer::{SyncIndexer, WorkerTask};
use dynamo_kv_router::protocols::LocalBlockHash;
use std::hint::black_box;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Instant;
use tokio::sync::oneshot;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Time the index.
    Index,
    /// Do all but call the index, to learn what the harness and the channel cost.
    Idle,
    /// Count the index's heap, after its sweep of dead nodes.
    Heap,
}

#[derive(Default)]
pub struct Outcome {
    pub cpu_ns: i64,
    pub query_ns: Vec<u64>,
    pub wrong: usize,
    pub heap_bytes: isize,
}

struct Player {
    mode: Mode,
    index: ConcurrentRadixTreeCompressed,
    tasks: flume::Sender<WorkerTask>,
    progress: Mutex<Progress>,
}

struct Progress {
    steps: std::slice::Iter<'static, Step>,
    prompt: Vec<LocalBlockHash>,
    flushed: Option<oneshot::Receiver<()>>,
    outcome: Outcome,
}

pub fn replay(steps: &'static [Step], mode: Mode) -> Outcome {
    let (tasks, queue) = flume::unbounded();
    let longest = steps.iter().map(|s| s.prompt.len()).max().unwrap_or(0);
    let progress = Mutex::new(Progress {
        steps: steps.iter(),
        prompt: Vec::with_capacity(longest),
        flushed: None,
        outcome: Outcome {
            query_ns: Vec::with_capacity(steps.len()),
            ..Outcome::default()
        },
    });
    if mode == Mode::Heap {
        heap::start();
    }
    let player = Arc::new(Player {
        mode,
        index: ConcurrentRadixTreeCompressed::new(),
        tasks,
        progress,
    });
    player.progress.lock().unwrap().outcome.cpu_ns = -cpu_ns();
    player.wake_by_ref();
    if mode == Mode::Idle {
        discard(&queue);
    } else {
        player.index.worker(queue, None).expect("the index failed");
    }
    let mut progress = player.progress.lock().unwrap();
    progress.flushed = None;
    std::mem::take(&mut progress.outcome)
}

fn discard(queue: &flume::Receiver<WorkerTask>) {
    for task in queue {
        match black_box(task) {
            WorkerTask::Flush(reply) => drop(reply.send(())),
            WorkerTask::Terminate => return,
            _ => {}
        }
    }
}

impl Wake for Player {
    fn wake(self: Arc<Self>) {
        let progress = &mut *self.progress.lock().unwrap();
        let Some(step) = progress.steps.next() else {
            return self.finish(&mut progress.outcome);
        };
        if step.answer != NO_QUERY {
            self.query(step, progress);
        }
        step.events().for_each(|e| self.send(WorkerTask::Event(e)));

        let (reply, flushed) = oneshot::channel();
        let waker = Waker::from(self.clone());
        let _ = Pin::new(progress.flushed.insert(flushed)).poll(&mut Context::from_waker(&waker));
        self.send(WorkerTask::Flush(reply));
    }
}

impl Player {
    fn query(&self, step: &Step, progress: &mut Progress) {
        progress.prompt.clear();
        progress
            .prompt
            .extend(step.prompt.iter().copied().map(LocalBlockHash));
        let prompt = black_box(&progress.prompt);
        let start = Instant::now();
        let found = (self.mode != Mode::Idle).then(|| self.index.find_matches(prompt, false));
        progress
            .outcome
            .query_ns
            .push(start.elapsed().as_nanos() as u64);
        if let Some(found) = found {
            let terms = found
                .scores
                .iter()
                .map(|(w, &n)| answer_term(w.worker_id, n));
            progress.outcome.wrong += usize::from(terms.fold(0, u64::wrapping_add) != step.answer);
        }
    }

    fn finish(&self, outcome: &mut Outcome) {
        outcome.cpu_ns += cpu_ns();
        if self.mode == Mode::Heap {
            self.index.run_cleanup_task();
            outcome.heap_bytes = heap::stop();
        }
        self.send(WorkerTask::Terminate);
    }

    fn send(&self, task: WorkerTask) {
        assert!(self.tasks.send(task).is_ok(), "the index stopped early");
    }
}

/// Equals answerTerm in ../script.go.
fn answer_term(worker: u64, blocks: u32) -> u64 {
    let weight = (worker + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (weight ^ (weight >> 29)).wrapping_mul(blocks.into())
}

fn cpu_ns() -> i64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut now) };
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}
