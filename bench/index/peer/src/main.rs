//! Replays a script (see ../script.go) against Dynamo's production index.
//!
//! Usage: index-peer SCRIPT. Each line of standard input asks for one replay, in one
//! of the modes `index`, `idle` and `heap`, and gets one line of JSON.

mod heap;
mod replay;
mod script;

use replay::{Mode, replay};
use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("usage: index-peer SCRIPT")?;
    let steps = script::read(&path)?;
    for line in std::io::stdin().lines() {
        let mode = match line?.as_str() {
            "index" => Mode::Index,
            "idle" => Mode::Idle,
            "heap" => Mode::Heap,
            other => return Err(format!("unknown mode {other:?}").into()),
        };
        let r = replay(steps, mode);
        println!(
            r#"{{"cpu_ns":{},"query_ns":{:?},"wrong":{},"heap_bytes":{}}}"#,
            r.cpu_ns, r.query_ns, r.wrong, r.heap_bytes
        );
    }
    Ok(())
}
