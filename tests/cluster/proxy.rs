//! A TCP proxy that counts what passes, and can act at any one of those moments.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

type Action = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Proxy {
    pub passed: AtomicUsize,
    pub refusing: AtomicBool,
    trap: Mutex<Option<(usize, Action)>>,
    sockets: Mutex<Vec<TcpStream>>,
}

impl Proxy {
    /// Returns it and its port.
    pub fn to(port: u16) -> (Arc<Self>, u16) {
        let (proxy, listener) = (Arc::<Self>::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (own, shared) = (listener.local_addr().unwrap().port(), proxy.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().filter(|_| !shared.refusing.load(SeqCst)) {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    from.set_nodelay(true).unwrap();
                    shared.sockets.lock().unwrap().push(from.try_clone().unwrap());
                    let (proxy, from, to) =
                        (shared.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    std::thread::spawn(move || proxy.pass(from, to));
                }
            }
        });
        (proxy, own)
    }

    fn pass(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let count = self.passed.fetch_add(1, SeqCst);
            let sprung = self.trap.lock().unwrap().take_if(|(at, _)| *at <= count);
            sprung.into_iter().for_each(|(_, action)| action());
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }

    /// Runs `action` when `steps` more pieces have passed, and holds the next one up meanwhile.
    pub fn after(&self, steps: usize, action: impl FnOnce() + Send + 'static) {
        *self.trap.lock().unwrap() = Some((self.passed.load(SeqCst) + steps, Box::new(action)));
    }

    /// Returns whether the action never ran.
    pub fn disarm(&self) -> bool {
        self.trap.lock().unwrap().take().is_some()
    }

    pub fn cut(&self) {
        self.sockets
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}
