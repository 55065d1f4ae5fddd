//! The user's terminal. Data goes to stdout, and everything else to stderr.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, Once};
use std::time::Duration;

use base64::Engine;
use console::style;
use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios;

use crate::api::Listener;
use crate::base::caller::{Event, Question};
use crate::base::error::{Error, Result};
use crate::base::locked;
use crate::base::text::printable;

const INTERRUPTED: i32 = 130;
const BROKEN_PIPE: i32 = 141;

/// What to say if the user presses Ctrl-C now.
static INTERRUPT_MESSAGE: Mutex<String> = Mutex::new(String::new());

#[derive(Default)]
pub struct Terminal {
    bar: Option<ProgressBar>,
    /// Without a terminal, each wait is printed once.
    last_wait: String,
    pub on_report: Option<Box<dyn FnMut(serde_json::Value)>>,
}

/// Prints text that may hold a cluster's words.
pub fn print(text: impl AsRef<str>) {
    print_raw(printable(text.as_ref()));
}

/// For a job's own output, a script, and text that has been made printable piece by piece.
pub fn print_raw(bytes: impl AsRef<[u8]>) {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => {
            std::process::exit(BROKEN_PIPE)
        }
        Err(cause) => {
            error(&Error::new(format!("cannot write the output: {cause}")));
            std::process::exit(1);
        }
    }
}

pub fn say(text: impl Display) {
    say_after("", text);
}

pub fn warn(text: impl Display) {
    say_after(style("notice: ").for_stderr().yellow().bold(), text);
}

pub fn error(error: &Error) {
    say_after(style("error: ").for_stderr().red().bold(), error);
}

fn say_after(label: impl Display, text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{label}{}", printable(&text.to_string()));
}

/// Ctrl-C only ever ends this command; the daemon and the jobs go on.
pub fn on_interrupt(words: String) {
    static WATCHING: Once = Once::new();
    *locked(&INTERRUPT_MESSAGE) = words;
    WATCHING.call_once(|| {
        let modes = termios::tcgetattr(std::io::stdin()).ok();
        let interrupt = SigSet::from(Signal::SIGINT);
        let _ = interrupt.thread_block();
        std::thread::spawn(move || {
            let _ = interrupt.wait();
            // A password prompt may have turned the echo off.
            if let Some(modes) =
                modes.filter(|modes| termios::tcgetattr(std::io::stdin()).as_ref() != Ok(modes))
            {
                let _ = termios::tcsetattr(std::io::stdin(), termios::SetArg::TCSANOW, &modes);
            }
            say(format_args!("\n{}", locked(&INTERRUPT_MESSAGE)).to_string().trim_end());
            std::process::exit(INTERRUPTED);
        });
    });
}

impl Terminal {
    pub fn stop_waiting(&mut self) {
        self.bar.take().inspect(|bar| bar.finish_and_clear());
    }

    fn without_bar(&self, write: impl FnOnce()) {
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    fn bar(&mut self, template: &str) -> &ProgressBar {
        let bar = self.bar.get_or_insert_with(ProgressBar::new_spinner);
        bar.set_style(
            ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_spinner()),
        );
        bar
    }

    fn waiting(&mut self, text: String) {
        if text.is_empty() {
            self.stop_waiting();
        } else if std::io::stderr().is_terminal() {
            let bar = self.bar("{spinner} {msg} ({elapsed})");
            bar.set_message(printable(&text));
            bar.enable_steady_tick(Duration::from_millis(120));
        } else if text != self.last_wait {
            say(&text);
            self.last_wait = text;
        }
    }
}

impl Listener for Terminal {
    fn show(&mut self, event: Event) {
        match event {
            Event::Note(text) => self.without_bar(|| say(text)),
            Event::Warning(text) => self.without_bar(|| warn(text)),
            Event::Waiting(text) => self.waiting(text),
            Event::Progress { label, done, total } => {
                let bar = self.bar("{msg} {bar:30} {bytes}/{total_bytes} {bytes_per_sec}");
                bar.set_message(label);
                bar.set_length(total);
                bar.set_position(done);
            }
            Event::Log(encoded) => self.without_bar(|| {
                print_raw(base64::prelude::BASE64_STANDARD.decode(encoded).unwrap_or_default())
            }),
            Event::Report(part) => self.on_report.iter_mut().for_each(|show| show(part.clone())),
            Event::Question { .. }
            | Event::Piece(_)
            | Event::Submitted(_)
            | Event::Result(_)
            | Event::Error(_) => {}
        }
    }

    fn ask(&mut self, kind: Question, text: &str) -> Result<String> {
        self.stop_waiting();
        let choices = match kind {
            Question::Proceed => " [Y/n] ",
            Question::Trust => " [yes/no] ",
            Question::Text | Question::Secret => "",
        };
        // The echo goes off before the prompt shows, so that a pasted secret is never printed.
        let modes = termios::tcgetattr(std::io::stdin()).ok().filter(|_| kind == Question::Secret);
        let set = |modes: &termios::Termios| {
            termios::tcsetattr(std::io::stdin(), termios::SetArg::TCSANOW, modes)
        };
        if let Some(mut hidden) = modes.clone() {
            let words = locked(&INTERRUPT_MESSAGE).clone();
            on_interrupt(words);
            hidden.local_flags.remove(termios::LocalFlags::ECHO);
            let _ = set(&hidden);
        }
        let _ = write!(std::io::stderr(), "{}{choices}", printable(text));
        let mut line = String::new();
        let answered = std::io::stdin().read_line(&mut line).is_ok_and(|length| length > 0);
        if modes.as_ref().map(set).is_some() || !answered || !std::io::stdin().is_terminal() {
            say("");
        }
        let line = line.trim_end_matches(['\r', '\n']);
        Ok(match (kind, line.trim().to_lowercase().as_str()) {
            (Question::Proceed, _) if !answered => {
                return Err(Error::new("nobody answered, so nothing was changed")
                    .hint("pass -y to go ahead without being asked"));
            }
            (Question::Secret, _) if !answered => {
                return Err(Error::new("nothing was typed, so no login was tried"));
            }
            (Question::Proceed, "") | (Question::Proceed | Question::Trust, "y" | "yes") => {
                "yes".into()
            }
            _ => line.into(),
        })
    }
}
