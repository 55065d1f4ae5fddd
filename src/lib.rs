//! Towline runs SkyPilot tasks on Slurm. The interface is the program `tow`; see
//! `docs/architecture.md` for the map of these modules.

mod api;
mod base;
mod cli;
mod daemon;
#[cfg(test)]
mod layers;
mod model;
mod sandbox;
mod script;
mod site;
mod ssh;
mod store;
mod work;

/// The program's entry point, and no API.
#[doc(hidden)]
pub use cli::main;
