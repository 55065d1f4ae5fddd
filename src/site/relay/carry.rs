//! The daemon's half of `relay.sh`: one stream, from its opening to its close.

use std::collections::VecDeque;
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::{Sender, UnboundedReceiver};
use tokio::time::{Instant, interval_at, sleep_until, timeout};

use super::{Input, Piece, Relay};
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::timing;

/// Frames that may await a receipt. The relay gives one for every 8, or every 256 KiB.
const FRAMES_AHEAD: usize = 16;
const FRAME_BYTES: usize = 256 << 10;
/// Up to this, input travels inside its request's line and starts no process.
const KEYS_BYTES: usize = 100;
const RECEIPT_BYTES: u64 = 512 << 10;

#[derive(Default)]
struct Progress {
    delimiter: String,
    /// Output from before the delimiter, which is the last stream's. `None` once the delimiter is found.
    before_delimiter: Option<Vec<u8>>,
    ready: VecDeque<Piece>,
    received: u64,
    delivered: u64,
    total: Option<u64>,
    /// Whether the relay has said how the opening went. Nothing is handed over before.
    answered: bool,
    ended: bool,
    /// How the process ended.
    last: Option<Piece>,
    sent_frames: usize,
    fed_frames: usize,
    complaints: String,
}

pub async fn carry(
    relay: &mut Relay,
    script: &str,
    inputs: &mut UnboundedReceiver<Input>,
    pieces: &Sender<Piece>,
) -> Result<()> {
    if script.contains('\0') {
        return Err(Error::new("the command holds a NUL character"));
    }
    let delimiter = format!("tow-{}", random_hex(16));
    let mut request = format!("open {} {delimiter}\n{script}", script.len()).into_bytes();
    let mut at = Progress { delimiter, before_delimiter: Some(Vec::new()), ..Progress::default() };
    let beat = timing::LINK_HEARTBEAT;
    let mut heartbeat = interval_at(Instant::now() + beat, beat);
    let (mut input_ended, mut give_up_at) = (false, None::<Instant>);
    // What the sender wrote just before it hung up is still passed on.
    while !(input_ended && give_up_at.is_some()) {
        write(relay, &std::mem::take(&mut request)).await?;
        let may_send = !input_ended && at.sent_frames - at.fed_frames < FRAMES_AHEAD;
        let mut batch = Vec::new();
        tokio::select! {
            room = pieces.reserve(), if at.answered && !at.ready.is_empty() => {
                let Some(piece) = at.ready.pop_front() else { continue };
                request = at.receipt(&piece);
                room.into_iter().zip([piece]).for_each(|(room, piece)| room.send(piece));
            }
            () = pieces.closed(), if give_up_at.is_none() => {
                give_up_at = Some(Instant::now() + timing::PATIENCE);
            }
            () = sleep_until(give_up_at.unwrap_or_else(Instant::now)), if give_up_at.is_some() => break,
            chunk = relay.pipe.stdout.recv() => match chunk {
                Some(chunk) => at.take_output(chunk),
                None => return Err(at.lost(relay, pieces).await),
            },
            Some(line) = relay.reports.next() => at.take_report(&line),
            count = inputs.recv_many(&mut batch, 8), if may_send => {
                input_ended = count == 0;
                give_up_at = give_up_at.map(|_| Instant::now() + timing::PATIENCE);
                request = at.frames(batch);
            }
            _ = heartbeat.tick() => request = b"ping\n".into(),
        }
    }
    write(relay, b"close\n").await
}

async fn write(relay: &mut Relay, request: &[u8]) -> Result<()> {
    if request.is_empty() {
        return Ok(());
    }
    let stdin = &mut relay.pipe.stdin;
    let sending = async { stdin.write_all(request).await.and(stdin.flush().await) };
    // A closed pipe is explained by the reader.
    timeout(timing::CALL, sending).await.map(drop).map_err(|_| lost())
}

fn lost() -> Error {
    Error::no_answer("the connection to the node was lost")
        .hint("`tow status --all` and `tow jobs queue` show whether it is still held")
}

/// The process that waited for the command was killed with it, and so reported no status.
fn cut_off() -> Error {
    Error::no_answer("the command was cut off, as happens when its job ends")
        .hint("`tow status --all` and `tow jobs queue` show how the job stands")
}

impl Progress {
    fn take_output(&mut self, mut chunk: Bytes) {
        if let Some(before) = &mut self.before_delimiter {
            before.extend_from_slice(&chunk);
            let Some(found) = memchr::memmem::find(before, self.delimiter.as_bytes()) else {
                before.drain(..before.len().saturating_sub(self.delimiter.len()));
                return;
            };
            chunk = before.split_off(found + self.delimiter.len()).into();
            self.before_delimiter = None;
        }
        self.received += chunk.len() as u64;
        self.ready.extend((!chunk.is_empty()).then_some(Piece::Out(chunk)));
        self.finish();
    }

    fn take_report(&mut self, line: &str) {
        let Some(report) = line.strip_prefix(&self.delimiter) else {
            if !line.starts_with("tow-") && self.complaints.len() < 1000 {
                self.complaints += &format!("{line}\n");
            }
            return;
        };
        let (kind, value) = report.trim().split_once(' ').unwrap_or((report.trim(), ""));
        self.answered |= matches!(kind, "opened" | "refused");
        match kind {
            "opened" => self.ready.push_front(Piece::Opened),
            "refused" => {
                let why = value.rsplit(": ").next().unwrap_or(value);
                self.ready.push_back(Piece::Lost(Error::new(why)));
            }
            "fed" => self.fed_frames = value.parse().unwrap_or(0).min(self.sent_frames),
            "err" => {
                let bytes = base64::prelude::BASE64_STANDARD.decode(value).unwrap_or_default();
                self.ready.push_back(Piece::Err(bytes.into()));
            }
            "end" => self.total = value.parse().ok(),
            "exit" => {
                self.last = Some(value.parse().map_or_else(|_| Piece::Lost(cut_off()), Piece::Exit))
            }
            _ => {}
        }
        self.finish();
    }

    /// The reports may overtake the output.
    fn finish(&mut self) {
        if !self.ended && self.total == Some(self.received) {
            self.ended = true;
            self.ready.push_back(Piece::Eof);
        }
        self.ready.extend(self.last.take_if(|_| self.ended));
    }

    fn receipt(&mut self, piece: &Piece) -> Vec<u8> {
        match piece {
            Piece::Out(bytes) => {
                let before = self.delivered / RECEIPT_BYTES;
                self.delivered += bytes.len() as u64;
                let due = self.delivered / RECEIPT_BYTES > before;
                if due { format!("seen {}\n", self.delivered).into() } else { Vec::new() }
            }
            Piece::Err(_) => b"heard\n".into(),
            _ => Vec::new(),
        }
    }

    fn frames(&mut self, batch: Vec<Input>) -> Vec<u8> {
        let (mut request, mut data) = (Vec::new(), Vec::new());
        let mut ended = false;
        for input in batch {
            match input {
                Input::Data(bytes) => data.extend_from_slice(&bytes),
                Input::Eof => ended = true,
                Input::Resize { columns, rows } => {
                    request.extend(format!("size {columns} {rows}\n").bytes())
                }
            }
        }
        for frame in data.chunks(FRAME_BYTES) {
            self.sent_frames += 1;
            if frame.len() <= KEYS_BYTES {
                let escaped: String = frame.iter().map(|byte| format!("\\x{byte:02x}")).collect();
                request.extend(format!("keys {escaped}\n").bytes());
            } else {
                request.extend(format!("data {}\n", frame.len()).bytes());
                request.extend_from_slice(frame);
            }
        }
        if ended {
            self.sent_frames += 1;
            request.extend(b"eof\n");
        }
        request
    }

    /// Hands over what did arrive, and gives srun's words.
    async fn lost(&mut self, relay: &mut Relay, pieces: &Sender<Piece>) -> Error {
        while let Ok(Some(line)) = timeout(Duration::from_millis(200), relay.reports.next()).await {
            self.take_report(&line);
        }
        for piece in self.ready.drain(..) {
            let _ = pieces.send(piece).await;
        }
        lost().quoting(&self.complaints)
    }
}
