//! The lines that pass between the daemon and the batch scripts. A running script may be that of any
//! release, so none of them ever changes its meaning.

pub mod journal;
pub mod pool;
pub mod ranks;
pub mod state_file;
pub mod usage;

use std::fmt;

/// More jobs, holds, attempts or recoveries than anything counts, with room to count on.
pub const MAX_COUNT: u32 = 1 << 30;

/// A line for the runner's inbox: a word and a number above 0. Each is safe to repeat.
#[derive(Debug, Clone, Copy)]
pub enum Request {
    /// The job's directory is there.
    Submit(u32),
    Cancel(u32),
    /// Start the session host of this node.
    Sessions {
        node: u32,
    },
    /// The file `autostop` has changed.
    Autostop,
    /// A session is open.
    Active,
    /// Slurm is taking the nodes, so no more jobs may start.
    Ending,
    /// Run the hooks, finish the uploads, and give the nodes back. Only a runner with workers knows it.
    Leave {
        down: bool,
    },
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Submit(id) => write!(f, "submit {id}"),
            Self::Cancel(id) => write!(f, "cancel {id}"),
            Self::Sessions { node } => write!(f, "sessions {}", node + 1),
            Self::Autostop => f.write_str("autostop 1"),
            Self::Active => f.write_str("active 1"),
            Self::Ending => f.write_str("ending 1"),
            Self::Leave { down: true } => f.write_str("release_nodes 1"),
            Self::Leave { down: false } => f.write_str("stop_nodes 1"),
        }
    }
}

/// The command with which a link passes requests on. It does not wait for the runner.
pub fn tell(requests: &[Request]) -> String {
    format!(
        "printf '%s\\n' {} >&7",
        crate::base::shell::join(requests.iter().map(Request::to_string))
    )
}
