//! Tasks, settings, Slurm's output and the choice of a placement, as values. It does no I/O.

pub mod autostop;
pub mod catalog;
pub mod filter;
pub mod git;
pub mod gpu;
pub mod name;
pub mod notify;
pub mod plan;
pub mod results;
pub mod sbatch;
pub mod settings;
pub mod slurm;
pub mod state;
pub mod task;
pub mod usage;
pub mod yaml;
