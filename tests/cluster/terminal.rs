//! A program on a real terminal, to type at and watch.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};

use crate::world::{World, eventually, finish};

pub struct Terminal {
    child: Child,
    keyboard: File,
    name: String,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn start(w: &World, words: &[&str]) -> Self {
        let size = Winsize { ws_row: 30, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let name = nix::unistd::ttyname(&pty.slave).unwrap().display().to_string();
        let mut command: Command = w.command("setsid");
        command.args(["--ctty", "--wait"]).args(words).env("TERM", "xterm");
        command.stdin(pty.slave.try_clone().unwrap()).stdout(pty.slave.try_clone().unwrap());
        let child = command.stderr(pty.slave).spawn().unwrap();
        let (keyboard, screen) = (File::from(pty.master), Arc::new(Mutex::new(Vec::new())));
        let (mut reader, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { child, keyboard, name, screen }
    }

    pub fn types(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for the words, and forgets all up to them.
    #[track_caller]
    pub fn shows(&mut self, words: &str) -> &mut Self {
        let mut told = 0;
        eventually(|| {
            let mut screen = self.screen.lock().unwrap();
            print!("{}", screen[told..].escape_ascii());
            told = screen.len();
            let found = memchr::memmem::find(&screen, words.as_bytes());
            found.map(|at| drop(screen.drain(..at + words.len()))).is_some()
        });
        self
    }

    pub fn resize(&self, w: &World, rows: &str, columns: &str) {
        finish(w.command("stty").args(["-F", &self.name, "rows", rows, "cols", columns]), "")
            .exits(0);
    }

    pub fn ends(&mut self) -> i32 {
        self.child.wait().unwrap().code().unwrap_or(-1)
    }
}
