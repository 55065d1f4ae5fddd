//! The scripts of a pool: a worker's batch script, and what its lanes read of a launch.

use serde::{Deserialize, Serialize};

use super::blueprint::Driver;
use super::{Stage, Stored};
use crate::base::shell::{assign, export, heredoc, quote};
use crate::model::task::Share;

pub(super) const DRIVER: Driver = Driver(
    &[super::managed::PARTS, &[part!("pool/entries"), part!("pool/peers"), part!("pool/worker")]],
    "run_managed",
);

pub(super) const DISPATCHER: &str = concat!(
    part!("processes"),
    part!("gpus"),
    part!("pool/entries"),
    part!("pool/code"),
    part!("pool/member"),
    part!("pool/lane"),
    part!("stacks"),
    part!("pool/silence"),
    part!("pool/dispatcher")
);

/// A stage's part in a pool.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolRole {
    Worker {
        /// The name of the launch directory that has the pool's own.
        home: String,
        /// That of the only launch that it serves, if its last worker is to take that one's secrets away.
        sweep: Option<String>,
    },
    Member(Share),
}

impl Stage {
    /// The end of a worker's part of the batch script.
    pub(super) fn render_worker(home: &str, sweep: Option<&str>) -> String {
        [
            format!("pool=${{launch%/*}}/{}/pool\n", quote(home)),
            assign("sweep", sweep.unwrap_or_default()),
            heredoc("\"$hold/dispatcher.sh\"", DISPATCHER),
            heredoc("\"$hold/starter.sh\"", part!("pool/starter")),
        ]
        .concat()
    }

    /// What stands in the place of a batch script for members: the variables that `load_batch` reads.
    pub(super) fn render_members(&self, first: u32) -> String {
        let recovery = &self.recovery;
        let stacks = recovery
            .max_silence
            .map_or("", |_| "export PYTHONFAULTHANDLER=${PYTHONFAULTHANDLER-1}\n");
        let codes = Vec::from_iter(recovery.exit_codes.iter().map(u8::to_string));
        [
            format!(
                "first={first} max_errors={} max_slots={}\n",
                recovery.on_errors, recovery.on_timeout
            ),
            assign("free_codes", &codes.join(" ")),
            assign("has_secrets", if self.has_secrets { "1" } else { "" }),
            assign(
                "needs_own_shell",
                if self.job.run.as_deref().is_some_and(needs_own_shell) { "1" } else { "" },
            ),
            assign("max_silence", &recovery.silence()),
            assign("task_variables", &(stacks.to_string() + &self.job.variables_text())),
        ]
        .concat()
    }
}

/// A member is usually a fork of a shell that is ready. Only `$$` and `$PPID` would tell, which are then the
/// same for many members. So a script that has those, or may read more shell text, gets a new shell.
fn needs_own_shell(script: &str) -> bool {
    let starts_command = |c: char| "\n;&|(){}!`".contains(c);
    let is_dot = |command: &str| {
        let mut words = command.split_whitespace().skip_while(|word| {
            ["if", "then", "elif", "else", "while", "until", "do", "time", "builtin", "command"]
                .contains(word)
                || word.contains('=')
        });
        words.next() == Some(".")
    };
    ["$$", "${$", "PPID", "source", "eval"].iter().any(|text| script.contains(text))
        || script.split(starts_command).any(is_dot)
}

impl Stored<Stage> {
    /// Shell text that gives a session on a worker the variables of one member, which has these parameters.
    pub fn join_member<'a>(
        &self,
        launch: &str,
        (first, member): (u32, u32),
        parameters: impl Iterator<Item = &'a (String, String)>,
    ) -> String {
        let Self::Values(stage) = self else { return String::new() };
        let own: String = parameters.map(|(name, value)| export(name, value)).collect();
        let secrets = if stage.has_secrets { super::read_secrets(0) } else { String::new() };
        let place = export("TOW_LAUNCH", launch);
        format!(
            "{place}export TOW_MEMBER={member} TOW_MANAGED={}\n{}{own}{secrets}",
            first + member,
            stage.job.variables_text()
        )
    }

    /// For members: what each takes of a worker, and their `run`.
    pub fn as_member(&self) -> Option<(Share, &str)> {
        let Self::Values(stage) = self else { return None };
        let Some(PoolRole::Member(share)) = stage.pool else { return None };
        Some((share, stage.job.run.as_deref().unwrap_or_default()))
    }
}

/// The text of a batch's file `variables`, given each member's own in order.
pub fn batch_variables<'a>(
    members: impl Iterator<Item = impl Iterator<Item = &'a (String, String)>>,
) -> String {
    let each = members.enumerate().filter_map(|(index, own)| {
        let text: String = own.map(|(name, value)| export(name, value)).collect();
        (!text.is_empty()).then(|| format!("[{index}]={}\n", quote(&text)))
    });
    format!("tow_variables=(\n{})\n", each.collect::<String>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_that_may_ask_for_its_pid_gets_a_shell_of_its_own() {
        for script in [
            "sort >tmp.$$",
            "kill ${$}",
            ". ./lib.sh",
            "cd a && . b",
            "if A=1 . b; then :; fi",
            "source env",
            "eval \"$X\"",
        ] {
            assert!(super::needs_own_shell(script), "{script}");
        }
        for script in ["python train.py --data . --lr $LR", "pip install .\n./run"] {
            assert!(!super::needs_own_shell(script), "{script}");
        }
    }
}
