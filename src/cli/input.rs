//! Notices input that was piped to a command whose job cannot read it.

use std::io::IsTerminal;
use std::path::Path;

use super::terminal::warn;

const NAMES_OF_STDIN: [&str; 3] = ["-", "/dev/stdin", "/dev/fd/0"];

pub struct DroppedInput {
    /// The input is used, is a terminal, or has been warned of.
    is_settled: bool,
}

impl DroppedInput {
    /// `file` is where the command reads its script or task from, which may be that input.
    pub fn unless_read_as(file: Option<&Path>) -> Self {
        let is_read = NAMES_OF_STDIN.iter().any(|name| file == Some(Path::new(name)));
        Self { is_settled: is_read || std::io::stdin().is_terminal() }
    }

    /// Warns once, if bytes are waiting. It reads none: they may be meant for the caller's own loop.
    pub fn warn_if_piped(&mut self) {
        let has_bytes =
            || rustix::io::ioctl_fionread(std::io::stdin()).is_ok_and(|count| count > 0);
        if !self.is_settled && has_bytes() {
            self.is_settled = true;
            warn("standard input is not passed to a job; `tow exec --raw` passes it on");
        }
    }
}
