//! The built `tow`, on the sandbox's real Slurm and sshd.
#![cfg(target_os = "linux")]
#![expect(clippy::disallowed_methods, reason = "tests run programs")]

mod bad_input;
mod chaos;
mod completions;
mod containers;
mod daemon;
mod deleting;
mod doctor;
mod environment;
mod examples;
mod fabric;
mod faults;
mod files;
mod forms;
mod gateway;
mod interruptions;
mod jobs;
mod launchers;
mod lifecycle;
mod lifetime;
mod limits;
mod login;
mod managed;
mod mishap;
mod moving;
mod oracle;
mod production;
mod proxy;
mod ranks;
mod registry;
mod released_json;
mod released_work;
mod routes;
mod sizes;
mod strain;
mod terminal;
mod tracking;
mod transfers;
mod translator;
mod transports;
mod two_sites;
mod unreadable;
mod untrusted;
mod workers;
mod world;
