//! A remote bash that runs script after script. Its other half is `serve.sh`.

use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::{self, Receiver, UnboundedReceiver};

use super::Pipe;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;

pub struct Shell {
    pipe: Pipe,
    site: String,
    delimiter: String,
    /// Text to send ahead of the next script, which saves a round trip.
    unsent: String,
}

#[derive(Debug, Default)]
pub struct Output {
    pub status: i32,
    pub stderr: String,
    /// Standard output, split where the script called `section NAME`. The first has no name.
    sections: Vec<(String, Bytes)>,
}

impl Shell {
    pub(super) fn new(pipe: Pipe, site: &str) -> Self {
        let mut shell =
            Self { pipe, site: site.into(), delimiter: String::new(), unsent: String::new() };
        shell.serve("");
        shell
    }

    fn serve(&mut self, silence: &str) {
        self.delimiter = format!("tow-{}", random_hex(16));
        self.unsent +=
            &format!("{}tow_serve {} {silence}\n", include_str!("serve.sh"), self.delimiter);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.pipe.stdout.is_closed()
    }

    /// Has the shell itself run `script` before the next call, so that what it sets stays set.
    pub fn prepare(&mut self, script: &str) {
        self.unsent += &format!("here {}\n{script}", script.len());
    }

    /// Runs `script`, which must hand this shell's input and output to a `bash -s` elsewhere.
    /// That one ends after `silence` without a call.
    pub fn move_on(&mut self, script: &str, silence: Duration) {
        self.prepare(script);
        self.serve(&silence.as_secs().to_string());
    }

    /// Takes the shell's own standard error, which calls do not use.
    pub fn side_channel(&mut self) -> Lines {
        self.pipe.take_lines()
    }

    /// Runs `script`, which takes over the shell's input and output for good.
    pub(super) async fn hand_over(mut self, script: &str) -> Pipe {
        self.prepare(script);
        // The reader learns if this fails.
        let _ = self.pipe.stdin.write_all(self.unsent.as_bytes()).await;
        self.pipe
    }

    /// Runs `script` in a subshell. After an error, or if the future is dropped, the shell is spent.
    pub async fn call(&mut self, script: &str, limit: Duration) -> Result<Output> {
        self.exchange(script, None, limit).await
    }

    /// The same, with `input` as the script's standard input.
    pub async fn feed(
        &mut self,
        script: &str,
        input: Receiver<Bytes>,
        limit: Duration,
    ) -> Result<Output> {
        self.exchange(script, Some(input), limit).await
    }

    async fn exchange(
        &mut self,
        script: &str,
        input: Option<Receiver<Bytes>>,
        limit: Duration,
    ) -> Result<Output> {
        // bash would skip a NUL without counting it, and then wait for ever.
        if script.contains('\0') {
            return Err(Error::new("a name or value holds a NUL character").hint("remove it"));
        }
        let mode = if input.is_some() { "feed" } else { "call" };
        let request =
            format!("{}{mode} {}\n{script}", std::mem::take(&mut self.unsent), script.len());
        let Pipe { stdin, stdout, .. } = &mut self.pipe;
        let send = async {
            stdin.write_all(request.as_bytes()).await?;
            if let Some(mut input) = input {
                while let Some(chunk) = input.recv().await {
                    stdin.write_all(format!("{}\n", chunk.len()).as_bytes()).await?;
                    stdin.write_all(&chunk).await?;
                }
                stdin.write_all(b"0\n").await?;
            }
            stdin.flush().await
        };
        let done = format!("\n{} done\n", self.delimiter);
        let mut received = Vec::new();
        let receive = async {
            while let Some(chunk) = stdout.recv().await {
                let from = received.len().saturating_sub(done.len());
                received.extend_from_slice(&chunk);
                if memchr::memmem::find(&received[from..], done.as_bytes()).is_some() {
                    return true;
                }
            }
            false
        };
        // Only the reader tells how it ended: a writer can wait for ever on a closed channel.
        let both = async {
            tokio::select! {
                complete = receive => complete,
                never = async { drop(send.await); std::future::pending().await } => never,
            }
        };
        match tokio::time::timeout(limit, both).await {
            Ok(true) => {
                Output::parse(received.into(), &self.delimiter).ok_or_else(|| self.lost(&[]))
            }
            Ok(false) => Err(self.lost(&received)),
            Err(_) => Err(Error::no_answer(format!(
                "{} gave no answer within {} s",
                self.site,
                limit.as_secs()
            ))
            .hint(format!(
                "see whether the login node and Slurm are well: `tow check {}`",
                self.site
            ))),
        }
    }

    fn lost(&mut self, received: &[u8]) -> Error {
        // Before the first delimiter, all that was printed is the login shell's own complaint.
        let began = memchr::memmem::find(received, self.delimiter.as_bytes()).is_some();
        let mut words = if began { Vec::new() } else { received.to_vec() };
        while let Ok(chunk) = self.pipe.stderr.try_recv() {
            words.extend_from_slice(&chunk);
        }
        Error::no_answer(format!("the session on {} ended unexpectedly", self.site))
            .quoting(&String::from_utf8_lossy(&words[words.len().saturating_sub(1000)..]))
            .hint(format!("try again; `tow check {}` looks for the cause", self.site))
    }
}

impl Output {
    fn parse(all: Bytes, delimiter: &str) -> Option<Self> {
        let find = |bytes: &[u8], text: &str| memchr::memmem::find(bytes, text.as_bytes());
        let (begin, frame) = (format!("{delimiter} begin\n"), format!("\n{delimiter} "));
        let mut rest = all.slice(find(&all, &begin)? + begin.len()..);
        let (mut output, mut name) = (Self::default(), String::new());
        loop {
            let body = rest.split_to(find(&rest, &frame)?);
            output.sections.push((name, body));
            let header = rest.split_to(1 + find(&rest[1..], "\n")? + 1);
            let header =
                String::from_utf8_lossy(&header[frame.len()..header.len() - 1]).into_owned();
            if let Some(status) = header.strip_prefix("status ") {
                output.status = status.parse().ok()?;
                output.stderr = String::from_utf8_lossy(&rest[..find(&rest, &frame)?]).into_owned();
                return Some(output);
            }
            name = header.strip_prefix("section ")?.into();
        }
    }

    pub fn sections(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        self.sections.iter().map(|(name, bytes)| (name.as_str(), bytes))
    }

    /// Whether the script got as far as this section.
    pub fn has(&self, name: &str) -> bool {
        self.sections().any(|(own, _)| own == name)
    }

    /// The sections in runs, each from one with a name in `first` to the next such.
    pub fn parts(&self, first: &'static [&str]) -> impl Iterator<Item = Self> {
        let runs = self.sections.chunk_by(|_, (name, _)| !first.contains(&name.as_str()));
        let own = runs.filter(|run| first.contains(&run[0].0.as_str()));
        own.map(|run| Self { sections: run.to_vec(), ..Self::default() })
    }

    /// A section's bytes; empty if the script did not get there.
    pub fn bytes(&self, name: &str) -> &[u8] {
        self.sections().find(|(own, _)| *own == name).map_or(&[], |(_, bytes)| bytes)
    }

    /// A section's text; empty if the script did not get there.
    pub fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(self.bytes(name)).into_owned()
    }

    /// Itself if the script succeeded; otherwise `failure` with the script's own words.
    pub fn or(self, failure: impl FnOnce() -> Error) -> Result<Self> {
        if self.status == 0 { Ok(self) } else { Err(failure().quoting(&self.stderr)) }
    }
}

impl Pipe {
    /// Takes its standard error.
    pub fn take_lines(&mut self) -> Lines {
        let chunks = std::mem::replace(&mut self.stderr, mpsc::unbounded_channel().1);
        Lines { chunks, buffer: Vec::new() }
    }
}

pub struct Lines {
    chunks: UnboundedReceiver<Bytes>,
    buffer: Vec<u8>,
}

impl Lines {
    /// The next whole line. Safe to cancel.
    pub async fn next(&mut self) -> Option<String> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer) {
                let line: Vec<u8> = self.buffer.drain(..=end).collect();
                return Some(String::from_utf8_lossy(&line[..end]).into_owned());
            }
            self.buffer.extend_from_slice(&self.chunks.recv().await?);
        }
    }
}
