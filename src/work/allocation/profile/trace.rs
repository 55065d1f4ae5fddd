//! Joins py-spy's traces of single processes into one, in Chrome's JSON format, which Perfetto opens.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};

use serde::{Deserialize, Serialize};
use serde_json::json;

/// A line of `sample.sh` about one process.
pub struct Process {
    /// In microseconds, by its node's clock.
    began: u64,
    pub name: String,
}

impl Process {
    pub fn parse(line: &str, node: &str) -> Option<Self> {
        let mut words = line.trim_end().splitn(5, ' ');
        let began = words.next()?.parse().ok()?;
        let mut number = || words.next()?.parse::<u32>().ok();
        let (job, rank, pid) = (number()?, number()?, number()?);
        let command = words.next().unwrap_or_default();
        Some(Self { began, name: format!("job {job} rank {rank}: {command} ({node}, pid {pid})") })
    }
}

/// The start or the end of a call.
#[derive(Serialize, Deserialize)]
struct Event {
    name: String,
    ph: char,
    ts: u64,
    pid: u64,
    tid: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Source>,
}

#[derive(Serialize, Deserialize)]
struct Source {
    filename: String,
    line: i64,
}

pub struct Trace<W> {
    output: W,
    pub processes: u32,
    /// Processes and threads are numbered anew, since two nodes may have the same ids and py-spy's are too long.
    last_id: u64,
}

impl<W: Write> Trace<W> {
    pub fn new(mut output: W) -> io::Result<Self> {
        output.write_all(br#"{"traceEvents":["#)?;
        Ok(Self { output, processes: 0, last_id: 0 })
    }

    pub fn add(&mut self, process: &Process, events: impl Read) -> io::Result<()> {
        let events: Vec<Event> = serde_json::from_reader(BufReader::new(events))?;
        let (pid, mut threads) = (self.last_id + 1, HashMap::new());
        let name =
            json!({"name": "process_name", "ph": "M", "pid": pid, "args": {"name": process.name}});
        write!(self.output, "{}\n{name}", if self.processes == 0 { "" } else { "," })?;
        for mut event in events {
            let next = pid + 1 + threads.len() as u64;
            (event.pid, event.tid) = (pid, *threads.entry(event.tid).or_insert(next));
            event.ts = event.ts.saturating_add(process.began);
            event.args.take_if(|_| event.ph == 'E');
            self.output.write_all(b",\n")?;
            serde_json::to_writer(&mut self.output, &event)?;
        }
        (self.processes, self.last_id) = (self.processes + 1, pid + threads.len() as u64);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.output.write_all(b"]}\n").and_then(|()| self.output.flush())
    }
}

#[test]
fn two_nodes_with_the_same_ids_keep_their_own_tracks_and_times() {
    let events = r#"[{"args":{"filename":"a.py","line":3},"cat":"py-spy","name":"f","ph":"B","pid":9,"tid":140232330184384,"ts":5},
        {"args":{"filename":"a.py","line":3},"cat":"py-spy","name":"f","ph":"E","pid":9,"tid":140232330184384,"ts":8}]"#;
    let mut text = Vec::new();
    let mut trace = Trace::new(&mut text).unwrap();
    for (line, node) in [("100 1 0 9 python a.py\n", "n1"), ("200 1 1 9 python \"a.py\n", "n2")] {
        trace.add(&Process::parse(line, node).unwrap(), events.as_bytes()).unwrap();
    }
    trace.finish().unwrap();
    let all: serde_json::Value = serde_json::from_slice(&text).unwrap();
    let all = all["traceEvents"].as_array().unwrap();
    assert_eq!(all[3]["args"]["name"], "job 1 rank 1: python \"a.py (n2, pid 9)");
    let calls =
        [1, 2, 4, 5].map(|at| ["pid", "tid", "ts"].map(|key| all[at][key].as_u64().unwrap()));
    assert_eq!(calls, [[1, 2, 105], [1, 2, 108], [3, 4, 205], [3, 4, 208]]);
}
