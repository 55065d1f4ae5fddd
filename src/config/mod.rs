//! The two kinds of configuration: which sites exist, and how to use them.

pub mod settings;
pub mod ssh;
