//! Reaching login nodes, and the Hosts by which OpenSSH reaches allocations.

pub mod config;
pub mod hosts;
pub mod transport;
